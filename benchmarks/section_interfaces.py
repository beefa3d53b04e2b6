"""What stock clients get: unary gRPC, Triton's stream and REST, beside the peers."""

import dataclasses
import functools

import h2load
import own_drivers
import peer_drivers
import routes
from bench import Bench, Entry
from launchers import Batchloom, MLServer, Mosec, Triton
from peer_settings import and_without_delay, fastest, from_h2load
from works import workload

from batchloom_client.load.v2 import V2Driver


def _top_k_works(bench: Bench) -> list[str]:
    return [work for work in bench.works if work != "segment"]


async def unary(bench: Bench) -> None:
    for work in bench.works:
        entries = {
            "ModelInfer": Entry(Batchloom(), h2load.MODEL_INFER),
            "Triton": from_h2load(await fastest(bench, Triton, work)),
            "native": Entry(Batchloom(), h2load.NATIVE),
            "Predict": Entry(Batchloom(), h2load.PREDICT),
            "mosec": from_h2load(await fastest(bench, Mosec, work)),
        }
        await bench.compare("unary", work, entries)


async def streams(bench: Bench) -> None:
    """ModelStreamInfer. A Python client runs out of CPU before a fast server does, so h2load drives it too."""
    launchers = and_without_delay(await fastest(bench, Triton, "small"))
    entries: dict[str, Entry | None] = {}
    for driver, ways in {"Python": (routes.V2_STREAM,), "h2load": h2load.STREAMS}.items():
        best = await bench.best("small", [Entry(launcher, route) for launcher in launchers for route in ways])
        entries[f"batchloom, from {driver}"] = Entry(Batchloom(), best.route if best else ways[0])
        entries[f"Triton, from {driver}"] = best
    await bench.compare("streams", "small", entries)


async def stock_callers(bench: Bench) -> None:
    """Clients in Python and Node, whose own core is the limit. What matters is whether their calls share batches."""
    tritonclient = routes.driven("tritonclient aio", routes.tritonclient(peer_drivers.TritonClient))
    tritons = and_without_delay(await fastest(bench, Triton, "small"))
    entries = {
        "Python tasks": Entry(Batchloom(), routes.STOCK_TASKS),
        "Python threads": Entry(Batchloom(), routes.STOCK_THREADS),
        "Node": Entry(Batchloom(), routes.NODE),
        "tritonclient": Entry(Batchloom(), tritonclient),
        "Triton, tritonclient": await bench.best("small", [Entry(triton, tritonclient) for triton in tritons]),
    }
    await bench.compare("stock-callers", "small", entries)


async def rest(bench: Bench) -> None:
    for work in _top_k_works(bench):
        tritons = and_without_delay(dataclasses.replace(await fastest(bench, Triton, work), rest=True))
        entries: dict[str, Entry | None] = {}
        for form, route in {"binary": h2load.REST_BINARY, "JSON": h2load.REST_JSON}.items():
            entries[f"batchloom, {form}"] = Entry(Batchloom(rest=True), route)
            entries[f"Triton, {form}"] = await bench.best(work, [Entry(triton, route) for triton in tritons])
        entries["mosec"] = from_h2load(await fastest(bench, Mosec, work))
        await bench.compare("rest", work, entries)


async def same_function(bench: Bench) -> None:
    """batchloom runs the peers' numpy function as an own op, so that its kernels play no part."""
    for work in _top_k_works(bench):
        ours = Batchloom(own_op=own_drivers.numpy_top_k_name(workload(work)))
        model_infer = h2load.closed_loop(
            "ModelInfer", routes.by_address(functools.partial(V2Driver, model=ours.own_op, k_as="none"))
        )
        entries = {
            "batchloom, unary": Entry(ours, model_infer),
            "batchloom, AsyncClient": Entry(
                ours, routes.driven("AsyncClient", routes.by_address(own_drivers.NumpyTopK))
            ),
        }
        for kind in (Triton, Mosec, MLServer):
            entries[kind.name] = from_h2load(await fastest(bench, kind, work))
        await bench.compare("same-function", work, entries)
