"""Latency: a lone request, an open loop at Triton's peak rate, and how punctual a batch timeout is."""

import statistics

import own_drivers
import peer_drivers
import routes
from bench import Bench, Entry
from launchers import Batchloom, MLServer, Mosec, Triton
from peer_settings import fastest, from_h2load
from routes import MakeDriver, by_address
from works import workload

from batchloom_client import AsyncClient

TIMEOUTS_MICROS = (200, 1000, 10_000)


def _alone(name: str, make: MakeDriver) -> routes.Route:
    return routes.driven(name, make, in_flight=1)


async def lone(bench: Bench) -> None:
    triton = Triton("small")
    blocking = _alone("tritonclient", routes.tritonclient(peer_drivers.TritonBlockingClient))
    entries = {
        "batchloom, AsyncClient": Entry(Batchloom(), _alone("AsyncClient", routes.native)),
        "batchloom, Client": Entry(Batchloom(), _alone("Client", by_address(own_drivers.BlockingClient))),
        "batchloom, Triton's blocking client": Entry(Batchloom(), blocking),
        "Triton, blocking client": Entry(triton, blocking),
        "Triton, aio client": Entry(triton, _alone("tritonclient aio", by_address(peer_drivers.TritonClient))),
        "Triton, aio stream": Entry(
            triton, _alone("tritonclient aio stream", by_address(peer_drivers.TritonStreamClient))
        ),
        "mosec": Entry(Mosec("small", 1), _alone("HTTP/1.1", routes.plain_driver)),
        "mosec, batching": Entry(Mosec("small"), _alone("HTTP/1.1", routes.plain_driver)),
        "MLServer": Entry(MLServer("small", 1), _alone("ModelInfer", routes.v2)),
    }
    await bench.compare("lone", "small", entries, seconds=0.4)


async def open_loop(bench: Bench) -> None:
    keys = [key for key in bench.results.rows if key.startswith("throughput/small/Triton")]
    if not (peak := max([bench.results.figure(key) or 0 for key in keys], default=0)):
        triton = from_h2load(await fastest(bench, Triton, "small"))
        peak = (await bench.measure(triton, "small", 1))["per_second"]
    route = routes.driven(f"AsyncClient, {peak:,.0f} Poisson arrivals a second", routes.native, rate=peak)
    await bench.compare("open-loop", "small", {"batchloom": Entry(Batchloom(), route)}, seconds=2)


async def timer(bench: Bench) -> None:
    for timeout in TIMEOUTS_MICROS:
        with bench.attempt(key := f"timer/small/{timeout}"):
            server = await bench.server(Batchloom(f"--batch-timeout-micros {timeout}"))
            async with AsyncClient(server.address) as client:
                inputs = [request["input"] for request in workload("small").requests] * (1 if bench.quick else 3)
                late = [(await client.top_k(x, 10)).receipts[0].queue_micros - timeout for x in inputs]
            sample = {"least_micros": min(late), "median_micros": statistics.median(late), "most_micros": max(late)}
            bench.record(key, f"{len(late)} lone requests", [sample])
        bench.stop_servers()
