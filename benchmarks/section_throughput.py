"""Throughput with 64 requests in flight, against each peer at its best."""

import dataclasses
import time

import routes
from bench import Bench, Entry
from launchers import Batchloom, MLServer, Mosec, Triton
from peers import numpy_ops
from works import IN_FLIGHT, workload

# (max_batch_size, delay_micros, instances). With half of the requests in a batch, one fills while the other runs.
_TRITON_SETTINGS = ((64, 0, 1), (64, 2000, 1), (32, 2000, 1), (64, 0, 2), (8, 0, 1))
_MOSEC_SETTINGS = ((64, 1), (32, 2), (8, 1))


async def fastest_triton(bench: Bench, work: str) -> Triton:
    """The settings with which h2load gets the most from Triton. They are looked for once in a run."""
    if work not in bench.results.triton_settings:
        settings = _TRITON_SETTINGS[:1] if bench.quick else _TRITON_SETTINGS
        launchers = [Triton(work, *each, tuned=True) for each in settings] + [Triton(work)]
        best = await bench.best(work, [Entry(launcher, routes.H2LOAD) for launcher in launchers])
        bench.results.triton_settings[work] = dataclasses.asdict(best.launcher if best else Triton(work))
    return Triton(**bench.results.triton_settings[work])


async def _triton_entries(bench: Bench, work: str) -> dict[str, Entry | None]:
    fastest = await fastest_triton(bench, work)
    # A slower client cannot fill batches as h2load does, so each is also tried with no delay.
    launchers = dict.fromkeys([fastest, dataclasses.replace(fastest, delay_micros=0, max_batch_size=64)])
    groups = {"Triton, its Python client": routes.TRITON_CLIENTS, "Triton, varied": (routes.V2_UNARY, routes.V2_STREAM)}
    if work != "small":
        groups["Triton, shared memory"] = routes.TRITON_SHARED_MEMORY
    entries: dict[str, Entry | None] = {"Triton, one payload": Entry(fastest, routes.H2LOAD)}
    for name, group in groups.items():
        entries[name] = await bench.best(work, [Entry(launcher, route) for launcher in launchers for route in group])
    return entries


async def _mosec_entries(bench: Bench, work: str) -> dict[str, Entry | None]:
    settings = _MOSEC_SETTINGS[:1] if bench.quick else _MOSEC_SETTINGS
    launchers = [Mosec(work, size, instances=instances, tuned=True) for size, instances in settings]
    best = await bench.best(work, [Entry(launcher, routes.H2LOAD) for launcher in [*launchers, Mosec(work)]])
    return {"mosec, one payload": best, "mosec, varied": best and best._replace(route=routes.HTTP)}


async def _mlserver_entry(bench: Bench, work: str) -> Entry | None:
    size = 8 if work == "large" else 64  # With 64 large requests in a batch, it answers none within a round.
    launchers = [MLServer(work, size, 2000, tuned=True), MLServer(work, 1, tuned=True)]
    return await bench.best(
        work, [Entry(each, routes.H2LOAD) for each in (launchers[:1] if bench.quick else launchers)]
    )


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
        is_large = work != "small"
        # A batch's size is counted in rows, so this is one request a batch.
        rows = len(next(iter(workload(work).requests[0].values())))
        unbatched = Batchloom(f"--max-batch-size {rows} --max-enqueued-batches {2 * IN_FLIGHT}", shared_memory=is_large)
        entries: dict[str, Entry | None] = {"batchloom": Entry(Batchloom(), routes.ASYNC_CLIENT)}
        if is_large:
            entries["batchloom, shared memory"] = Entry(Batchloom(shared_memory=True), routes.ASYNC_CLIENT)
        entries["batchloom, batching off"] = Entry(unbatched, routes.ASYNC_CLIENT)
        entries |= await _triton_entries(bench, work) | await _mosec_entries(bench, work)
        entries["MLServer"] = await _mlserver_entry(bench, work)
        await bench.compare("throughput", work, entries)
        bench.stop_servers()
        _in_process(bench, work)
