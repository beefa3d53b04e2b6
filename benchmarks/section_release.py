"""Before and after: this version beside the released one, each with its own client, and the same callers."""

import dataclasses

import h2load
import routes
from bench import Bench, Entry
from launchers import Batchloom, Launcher
from section_pressure import SIZED
from section_throughput import unbatched
from works import GREENLETS, KERNEL_BOUND, MIXED_K, MIXED_WIDTHS, ROUND_TRIP, THREADS


def _released(launcher: Launcher) -> Batchloom:
    assert isinstance(launcher, Batchloom)
    return dataclasses.replace(launcher, release=True)


def _cases(bench: Bench) -> dict[str, dict[str, Entry]]:
    """By workload, then by name."""
    default = Entry(Batchloom(), routes.TASKS)
    cases = {work: {"defaults": default} for work in (*bench.works, MIXED_K, MIXED_WIDTHS, ROUND_TRIP)}
    for work in bench.works:
        if work == "small":
            cases[work][THREADS] = Entry(Batchloom(), routes.THREADS)
            cases[work]["ModelInfer"] = Entry(Batchloom(), h2load.MODEL_INFER)
        else:
            cases[work]["shared memory"] = Entry(Batchloom(shared_memory=True), routes.TASKS)
        cases[work]["batching off"] = Entry(unbatched(work), routes.TASKS)
    return cases | {KERNEL_BOUND: {"batches of 8": Entry(SIZED, routes.TASKS)}}


async def release(bench: Bench) -> None:
    for work, cases in _cases(bench).items():
        entries = {}
        for name, entry in cases.items():
            entries[f"{name}, before"] = entry._replace(launcher=_released(entry.launcher))
            entries[f"{name}, after"] = entry
            if name == THREADS:  # The released client does not run under gevent.
                entries[GREENLETS] = Entry(Batchloom(), routes.GREENLETS)
        await bench.compare("release", work, entries, rounds=5, seconds=0.5)
