"""Each way into our server: the protocols, the transports, Batch and Unbatch, and what metrics cost."""

import dataclasses
import urllib.request

import numpy as np
import own_drivers
import routes
from bench import Bench, Entry
from launchers import Batchloom
from processes import Server
from results import Sample
from routes import by_address, driven
from section_throughput import fastest_triton
from works import IN_FLIGHT, TRANSPORTS

from batchloom_client.load import Generated, Workload, run_load


async def protocols(bench: Bench) -> None:
    for work in [work for work in bench.works if work != "segment"]:
        entries = {
            "native unary": Entry(Batchloom(), driven("TopK", by_address(own_drivers.NativeUnary))),
            "ModelInfer": Entry(Batchloom(), driven("ModelInfer", by_address(own_drivers.ModelInfer))),
            "Predict": Entry(Batchloom(), driven("Predict", by_address(own_drivers.Predict))),
        }
        await bench.compare("protocols", work, entries)


async def streams(bench: Bench) -> None:
    """ModelStreamInfer. A Python client runs out of CPU before a fast server does, so h2load drives it too."""
    triton = await fastest_triton(bench, "small")
    launchers = dict.fromkeys([triton, dataclasses.replace(triton, delay_micros=0, max_batch_size=64)])
    entries: dict[str, Entry | None] = {}
    for driver, ways in {"Python": (routes.V2_STREAM,), "h2load": routes.H2LOAD_STREAMS}.items():
        best = await bench.best("small", [Entry(launcher, route) for launcher in launchers for route in ways])
        for name, flags in TRANSPORTS.items():
            entries[f"{name}, from {driver}"] = Entry(Batchloom(flags), best.route if best else ways[0])
        entries[f"Triton, from {driver}"] = best
    await bench.compare("streams", "small", entries)


async def transports(bench: Bench) -> None:
    for work in bench.works:
        entries = {name: Entry(Batchloom(flags), routes.H2LOAD) for name, flags in TRANSPORTS.items()}
        entries["grpcio, with a timeout"] = Entry(Batchloom("--batch-timeout-micros 2000"), routes.H2LOAD)
        entries["Triton"] = Entry(await fastest_triton(bench, work), routes.H2LOAD)
        await bench.compare("transports", work, entries)


async def metrics(bench: Bench) -> None:
    entries = {
        "off": Entry(Batchloom(), routes.ASYNC_CLIENT),
        "on": Entry(Batchloom(metrics=True), routes.ASYNC_CLIENT),
    }
    await bench.compare("metrics", "small", entries, rounds=12, seconds=0.4)
    server = await bench.server(entries["on"].launcher)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{server.place.second_port}/metrics", timeout=10) as page:
        if b'op="top_k"' not in page.read():
            raise RuntimeError("the server with metrics on counted no request")


async def _round_trips(server: Server, work: str, seconds: float) -> Sample:
    load = Workload.generate("round trip", {"x": Generated((1, 1000), np.float32)})
    async with own_drivers.BatchThenUnbatch(server.address) as driver:
        report = await run_load(driver, load, concurrency=IN_FLIGHT, duration=seconds, warm_up=routes.WARM_UP_SECONDS)
    return routes.sample_of(report)


async def batch_op(bench: Bench) -> None:
    route = routes.Route(f"AsyncClient, batches of {own_drivers.BatchThenUnbatch.SIZE}", _round_trips)
    await bench.compare(
        "batch-op", "small", {name: Entry(Batchloom(flags), route) for name, flags in TRANSPORTS.items()}
    )
