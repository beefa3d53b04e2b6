"""Throughput with 64 requests in flight, against each peer at its best, and with metrics on."""

import time
import urllib.request

import routes
from bench import Bench, Entry
from launchers import Batchloom, MLServer, Mosec, Triton
from peer_settings import and_without_delay, fastest, from_h2load
from peers import numpy_ops
from works import IN_FLIGHT, MIXED_K, MIXED_WIDTHS, workload, workloads


def unbatched(work: str) -> Batchloom:
    """A batch's size is counted in rows, so this is one request a batch."""
    rows = len(next(iter(workload(work).requests[0].values())))
    return Batchloom(f"--max-batch-size {rows} --max-enqueued-batches {2 * IN_FLIGHT}", shared_memory=work != "small")


async def _triton_entries(bench: Bench, work: str) -> dict[str, Entry | None]:
    triton = await fastest(bench, Triton, work)
    launchers = and_without_delay(triton)
    groups = {"Triton, its Python client": routes.TRITON_CLIENTS, "Triton, varied": (routes.V2_UNARY, routes.V2_STREAM)}
    if work != "small":
        groups["Triton, shared memory"] = routes.TRITON_SHARED_MEMORY
    entries: dict[str, Entry | None] = {"Triton, one payload": from_h2load(triton)}
    for name, group in groups.items():
        entries[name] = await bench.best(work, [Entry(launcher, route) for launcher in launchers for route in group])
    return entries


def _in_process(bench: Bench, work: str) -> None:
    load, calls = workload(work), 0
    started = time.perf_counter()
    while (elapsed := time.perf_counter() - started) < 0.3:
        for request in load.requests:
            if load.k is None:
                numpy_ops.segment_max(request["data"], request["segment_ids"])
            else:
                numpy_ops.top_k(request["input"], load.k)
        calls += len(load.requests)
    sample = {"per_second": calls / elapsed, "mean_ms": elapsed / calls * 1000}
    bench.record(f"in-process/{work}/numpy", "one call at a time, no server", [sample])


async def throughput(bench: Bench) -> None:
    for work in bench.works:
        entries: dict[str, Entry | None] = {"batchloom": Entry(Batchloom(), routes.ASYNC_CLIENT)}
        if work == "small":
            for mix in (MIXED_K, MIXED_WIDTHS):
                entries[f"batchloom, {mix}"] = Entry(
                    Batchloom(), routes.driven("AsyncClient", routes.native, instead=workloads(mix))
                )
        else:
            entries["batchloom, shared memory"] = Entry(Batchloom(shared_memory=True), routes.ASYNC_CLIENT)
        entries["batchloom, batching off"] = Entry(unbatched(work), routes.ASYNC_CLIENT)
        entries |= await _triton_entries(bench, work)
        mosec = await fastest(bench, Mosec, work)
        entries |= {"mosec, one payload": from_h2load(mosec), "mosec, varied": Entry(mosec, routes.HTTP)}
        entries["MLServer"] = from_h2load(await fastest(bench, MLServer, work))
        await bench.compare("throughput", work, entries)
        bench.stop_servers()
        _in_process(bench, work)


async def metrics(bench: Bench) -> None:
    entries = {
        "off": Entry(Batchloom(), routes.ASYNC_CLIENT),
        "on": Entry(Batchloom(metrics=True), routes.ASYNC_CLIENT),
    }
    await bench.compare("metrics", "small", entries, rounds=12, seconds=0.4)
    server = await bench.server(entries["on"].launcher)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{server.http_address}/metrics", timeout=10) as page:
        if b'op="top_k"' not in page.read():
            raise RuntimeError("the server with metrics on counted no request")
