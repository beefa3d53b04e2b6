"""Measures batches that size themselves, on real models and on simulated costs, with no batching settings.

They are compared with fixed sizes, with batching off, with no server at all, and with mosec and Infinity. The servers
and the load share the machine's cores. Contenders take turns at the same requests, and a wrong answer fails the part.
"""

import argparse
import asyncio
import contextlib
import gc
import itertools
import math
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from subprocess import PIPE
from typing import Any

import models_ops
import models_servers as servers
import models_workloads as workloads
from models_load import Tally
from models_report import Report
from models_servers import Send
from models_workloads import ROWS, Request, Workload

from batchloom_client import AsyncClient

ROUND_SECONDS = {2: 0.3, 16: 0.75, 256: 1.5}  # By the number of callers.
CALLERS = tuple(ROUND_SECONDS)
ROWS_IN_FLIGHT = 64  # Beside the peers.
MOSEC_SIZES, INFINITY_SIZES, OFFLINE_SIZES = [1, 2, 4], [2, 4, 8], [8, 16]
WAIT_MICROS = 3000
BURST = 10_000
DEFAULT, OFF = "default", "size_1"


@dataclass
class Served:
    """One workload on batchloom, as an op for each way of batching it."""

    workload: Workload
    client: AsyncClient
    report: Report
    effort: float
    """Scales how long everything runs."""
    peak: float = 0.0
    peak_callers: int = 0

    def tally(self, op: str, timeout: float = servers.TIMEOUT_SECONDS) -> Tally:
        return Tally(servers.sender(self.client, op, timeout))

    def requests(self, count: float, skip: int = 0) -> list[Request]:
        return list(itertools.islice(itertools.cycle(self.workload.requests), skip, skip + round(count)))


def _ops(workload: Workload) -> dict[str, dict[str, Any]]:
    ops = {DEFAULT: workload.op}
    for size in (1, *workload.rival_sizes):
        ops[f"size_{size}"] = workload.op | {"max_batch_size": size}
        ops[f"size_{size}_waiting"] = ops[f"size_{size}"] | {"batch_timeout_micros": WAIT_MICROS}
    return ops


def _rivals(workload: Workload, callers: int) -> list[str]:
    """A size that takes every caller's rows fills only if it waits for them, so that one does."""
    rows = callers * workload.rows
    sizes = [size for size in (1, *workload.rival_sizes) if size <= rows]
    return [f"size_{size}_waiting" if size == rows else f"size_{size}" for size in sizes]


@contextlib.asynccontextmanager
async def _serving(workload: Workload, report: Report, effort: float) -> AsyncIterator[Served]:
    async with servers.batchloom(_ops(workload)) as target, servers.connect(target) as client:
        served = Served(workload, client, report, effort)
        await served.tally(OFF).closed_loop(served.requests(4), 1)
        # The default learns here, as it would in a server's first seconds.
        warm_until = time.monotonic() + 2 * effort
        while not served.peak or time.monotonic() < warm_until:
            warm_up = served.tally(DEFAULT)
            await warm_up.closed_loop(workload.requests, ROWS_IN_FLIGHT // workload.rows)
            served.peak = warm_up.rate
        # A full collection of PyTorch's objects would stop the load for 200 ms, and so set the p99.
        gc.collect()
        gc.freeze()
        try:
            yield served
        finally:
            gc.unfreeze()


async def _in_turn(runs: list[Awaitable[Any]]) -> None:
    for run in runs:
        await run


async def _together(runs: list[Awaitable[Any]]) -> None:
    """For functions that only sleep."""
    await asyncio.gather(*runs)


Schedule = Callable[[list[Awaitable[Any]]], Awaitable[None]]


async def against_fixed_sizes(served: Served, schedule: Schedule, seconds: float, rounds: int = 1) -> None:
    """With each number of callers, each contender runs for about `seconds`, and for at least so many rounds."""
    workload, report = served.workload, served.report
    found: dict[int, dict[str, Tally]] = {}
    for callers in CALLERS:
        tallies = found[callers] = {op: served.tally(op) for op in [DEFAULT, *_rivals(workload, callers)]}
        # Short rounds, taken in turn, spread the machine's changes of pace over all the contenders.
        pace = await _pace(served, callers)
        # Callers send several times each, or a round would be little but its start and its end.
        count = max(ROUND_SECONDS[callers] * pace, min(callers + ROWS / workload.rows / 2, 4 * callers))
        # A rival that is far behind has lost, and is judged on what it has done by then.
        give_up = {op: None if op == DEFAULT else max(count / pace / 2, 1.2) for op in tallies}
        running = list(tallies)
        for turn in range(math.ceil(served.effort * max(seconds * pace / count, rounds))):
            requests = served.requests(count, turn * round(count))
            await schedule([tallies[op].closed_loop(requests, callers, give_up[op]) for op in running])
            behind = 0.6 * max(tally.rate for tally in tallies.values())
            lost = {op for op in running if op != DEFAULT and tallies[op].seconds > 1 and tallies[op].rate < behind}
            running = [op for op in reversed(running) if op not in lost]
        for op, tally in tallies.items():
            report.row(workload.name, f"{callers} callers", "batchloom", op.replace("_", " "), tally)
    served.peak, served.peak_callers = max((found[callers][DEFAULT].rate, callers) for callers in CALLERS)

    best = {callers: max(tally.rate for op, tally in found[callers].items() if op != DEFAULT) for callers in CALLERS}
    off = {callers: found[callers][OFF].rate for callers in CALLERS}
    for against, theirs, goal in (("the best fixed size", best, 0.9), ("batching off", off, 0.95)):
        ours, worst = min(((found[n][DEFAULT].rate, n) for n in CALLERS), key=lambda pair: pair[0] / theirs[pair[1]])
        report.target(f"{workload.name}, at worst ({worst} callers)", against, ours, theirs[worst], goal)


async def _pace(served: Served, callers: int) -> float:
    """Roughly how many requests a second the default answers with this many callers."""
    if callers * served.workload.rows >= ROWS_IN_FLIGHT:
        return served.peak
    trial = served.tally(DEFAULT)
    await trial.closed_loop(served.requests(10**4), callers, 0.5 * served.effort)
    return trial.rate


async def _capacity(served: Served, tally: Tally, requests: list[Request], callers: int) -> float:
    """Requests a second now, since the machine's pace can change by half within a minute."""
    answered, seconds = len(tally.latencies), tally.seconds
    await tally.closed_loop(requests, callers)
    return (len(tally.latencies) - answered) / (tally.seconds - seconds)


async def below_capacity(served: Served, schedule: Schedule, turns: int, seconds: float) -> None:
    workload, report, load = served.workload, served.report, "arrivals at 80% of the unbatched capacity"
    ours, off, unbatched = served.tally(DEFAULT), served.tally(OFF), served.tally(OFF)
    probe = ROWS // 4 // workload.rows
    for turn in range(math.ceil(turns * served.effort)):
        per_second = 0.8 * await _capacity(served, unbatched, served.requests(probe, turn * probe), 16)
        requests = served.requests(ROWS, len(ours.latencies))
        order = (off, ours) if turn % 2 else (ours, off)
        await schedule([tally.open_loop(requests, per_second, seconds) for tally in order])
    unbatched.check("batchloom (size 1)")
    report.row(workload.name, load, "batchloom", "default", ours)
    report.row(workload.name, load, "batchloom", "size 1", off)
    report.target(f"{workload.name}, p99 with {load}", "batching off", ours.p99_ms, off.p99_ms, 1.0, " ms")


async def overloaded(served: Served, turns: int, seconds: float) -> None:
    workload, report, timeout = served.workload, served.report, served.workload.timeout
    load = f"arrivals at twice capacity, {timeout * 1000:.0f} ms timeouts"
    hurried, peak = served.tally(DEFAULT, timeout), served.tally(DEFAULT)
    probe = workload.requests * math.ceil(2 * served.peak / len(workload.requests))
    for _ in range(math.ceil(turns * served.effort)):
        per_second = 2 * await _capacity(served, peak, probe, served.peak_callers)
        await hurried.open_loop(workload.requests, per_second, seconds, within=timeout)
    peak.check("batchloom (default)")
    report.row(workload.name, load, "batchloom", "default", hurried)
    report.target(f"{workload.name}, answered in time with {load}", "its peak", hurried.rate, peak.rate, 0.8)


async def against_peers(served: Served) -> None:
    """Every size of each peer runs once, and then the best of each runs again, in turn with batchloom."""
    workload, report = served.workload, served.report
    assert workload.offline
    callers, quick = ROWS_IN_FLIGHT // workload.rows, served.effort < 1
    load = f"{callers} callers"
    few = slice(1, 2) if quick else slice(None)
    launchers = {
        ("mosec", size): servers.mosec(workload, size) for size in MOSEC_SIZES[few] if size * workload.rows <= 8
    }
    launchers |= {("Infinity", size): servers.infinity(workload, size) for size in INFINITY_SIZES[few]}
    async with contextlib.AsyncExitStack() as stack:
        async with asyncio.TaskGroup() as starting:
            started = {key: starting.create_task(stack.enter_async_context(each)) for key, each in launchers.items()}
        sends: dict[tuple[str, int], Send] = {key: task.result() for key, task in started.items()}
        for send in sends.values():
            await Tally(send).closed_loop(served.requests(8 / workload.rows), 8)
        trials = {key: Tally(send) for key, send in sends.items()}
        for (peer, size), trial in trials.items():
            await trial.closed_loop(served.requests(ROWS / workload.rows / 2), callers)
            report.row(workload.name, f"{load}, to choose a size", peer, f"size {size}", trial)
        tallies = {("batchloom", "defaults"): served.tally(DEFAULT), ("batching off", "size 1"): served.tally(OFF)}
        for peer in ("mosec", "Infinity"):
            key = max((key for key in trials if key[0] == peer), key=lambda key: trials[key].rate)
            tallies[peer, f"size {key[1]}"] = Tally(sends[key])
        offline = dict.fromkeys(OFFLINE_SIZES[few], 0.0)
        rounds = 1 if quick else 8
        ours, *others = tallies.values()
        for _ in range(rounds):
            for size in offline:  # These two are the closest contenders, so they run back to back.
                await ours.closed_loop(workload.requests, callers)
                offline[size] += workload.offline(size)
            await _in_turn([tally.closed_loop(workload.requests, callers) for tally in others])

    for (server, how), tally in tallies.items():
        report.row(workload.name, load, server, how, tally, headline=True)
    size = min(offline, key=offline.__getitem__)
    sorted_rate = rounds * len(workload.requests) / offline[size]
    report.figure(workload.name, load, "offline", f"all sorted by length, size {size}", sorted_rate, None, True)
    rates, work = {server: tally.rate for (server, _), tally in tallies.items()}, f"{workload.name}, {load}"
    report.target(work, "no server, all sorted by length", rates["batchloom"], sorted_rate, 0.85)
    report.target(work, "mosec at its best size", rates["batchloom"], rates["mosec"], 1.5, is_peer=True)
    report.target(work, "Infinity at its best size", rates["batchloom"], rates["Infinity"], 1.0, is_peer=True)


async def real_model(make: Callable[[], Workload], report: Report, effort: float) -> None:
    workload = make()
    async with _serving(workload, report, effort) as served:
        # Where sorting by length plays no part, the default and the best size are close, and take longer to tell apart.
        seconds, rounds = (6, 1) if workload.offline else (20, 10)
        await against_fixed_sizes(served, _in_turn, seconds, rounds)
        longer = math.sqrt(workload.timeout / Workload.timeout)  # Slow requests need longer turns to form a queue.
        turns = round((20 if workload.offline else 6) / longer)
        await below_capacity(served, _in_turn, turns, seconds=2.5 * longer)
        await overloaded(served, turns=3, seconds=5 * longer)
        if workload.offline:
            await against_peers(served)
        else:
            for row in report.rows:
                if (row["model"], row["load"]) == (workload.name, "256 callers") and row["how"] in HEADLINES:
                    row.update(HEADLINES[row["how"]], headline=True)


HEADLINES = {"default": {"how": "defaults"}, "size 1": {"server": "batching off"}}


async def simulated(report: Report, effort: float) -> None:
    for curve in models_ops.CURVES:  # One at a time, since one's bursts would hold up another's arrivals.
        async with _serving(workloads.simulated(curve), report, effort) as served:
            await against_fixed_sizes(served, _together, seconds=4.5)
            await below_capacity(served, _together, turns=4, seconds=4)
            await overloaded(served, turns=1, seconds=8)


async def burst(report: Report, effort: float) -> None:
    """One client sends thousands of calls at once, while a second sends one at a time."""
    request = workloads.simulated("flat").requests[0]
    count = round(BURST * effort)
    op = {"function": "models_ops:fifty_milliseconds"}
    async with servers.batchloom({DEFAULT: op}) as target, servers.connect(target) as client:
        # A process of its own keeps the second client's clock apart from the work of sending the flood.
        script = Path(__file__).with_name("models_second_client.py")
        second = await asyncio.create_subprocess_exec(sys.executable, script, target, DEFAULT, stdin=PIPE, stdout=PIPE)
        assert second.stdout
        await second.stdout.readline()
        flood = Tally(servers.sender(client, DEFAULT))
        try:
            await flood.closed_loop([request] * count, count)  # Raises if any call fails.
        finally:
            latencies, _ = await second.communicate(b"stop\n")
        if second.returncode:
            raise RuntimeError("the second client lost a call")
    longest_wait = max(map(float, latencies.split())) / 0.05 - 1  # In batches, not counting its own.
    work = f"{count:,} calls at once to a 50 ms op"
    report.row("a 50 ms op", f"{count:,} calls at once", "batchloom", "default", flood)
    report.target(
        f"{work}, all answered: a second client's longest wait", "the limit", longest_wait, 3, 1.0, " batches"
    )


PARTS: dict[str, Callable[[Report, float], Awaitable[None]]] = {
    "embedding": partial(real_model, workloads.embedding),
    "reranking": partial(real_model, workloads.reranking),
    "next-token": partial(real_model, workloads.next_tokens),
    "search": partial(real_model, workloads.vector_search),
    "simulated": simulated,
    "burst": burst,
}


async def run(parts: list[str], report: Report, effort: float) -> None:
    for part in parts:
        began = time.monotonic()
        try:
            await PARTS[part](report, effort)
        except Exception as error:
            report.failures[part] = repr(error)
        report.save()
        print(f"{part} took {time.monotonic() - began:.0f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="OUT", help="write the figures here too")
    parser.add_argument("--only", nargs="+", choices=list(PARTS), default=list(PARTS), help="run these parts")
    parser.add_argument("--quick", action="store_true", help="short rounds and one size of each peer, for a trial")
    options = parser.parse_args()
    report = Report(options.json)
    asyncio.run(run(options.only, report, 0.3 if options.quick else 1.0))
    report.show()
    raise SystemExit(bool(report.failures))


if __name__ == "__main__":
    main()
