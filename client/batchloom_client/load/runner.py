"""One run: a trial request, the warm-up, the measured window, the stragglers, then the checks."""

import asyncio
import contextlib
import math
import os
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from grpc import StatusCode

from batchloom_client.load import checking, pacing
from batchloom_client.load.drivers import Driver, Reply, Send
from batchloom_client.load.mix import Mix
from batchloom_client.load.pacing import now
from batchloom_client.load.report import Generator, Kind, Report
from batchloom_client.load.tally import Tally
from batchloom_client.load.workload import Outputs, Workload
from batchloom_proto.errors import BatchloomError, expired, invalid

MAX_IN_FLIGHT = 10_000
_FOLD_SECONDS = 0.05
_MAX_SAMPLES, _SAMPLE_BYTES = 512, 64 * 2**20
_SATURATED = 0.9


class Progress(NamedTuple):
    seconds: float
    """Into the measured window, so negative during the warm-up."""
    ok: int
    errors: int


async def run_load(
    driver: Driver,
    workload: Workload | Sequence[Workload],
    *,
    concurrency: int | None = None,
    rate: float | None = None,
    duration: float = 10,
    warm_up: float = 1,
    patience: float = 30,
    max_in_flight: int = MAX_IN_FLIGHT,
    check: bool = True,
    on_progress: Callable[[Progress], None] | None = None,
) -> Report:
    """Keep `concurrency` requests in flight, or send `rate` a second. Times are in seconds.

    Several workloads are a mix, in which each has an equal share.

    Raises BatchloomError if a trial request fails for any reason but load. `patience` bounds the wait for that
    request, and for those still in flight at the end.
    """
    if (concurrency is None) == (rate is None):
        raise invalid("give either concurrency or rate")
    for name, value in {"concurrency": concurrency, "rate": rate, "duration": duration, "patience": patience}.items():
        if value is not None and not 0 < value < math.inf:
            raise invalid(f"{name}={value} must be a finite number above 0")
    if not 0 <= warm_up < math.inf:
        raise invalid(f"warm_up={warm_up} must be a finite number, 0 or more")

    mix = Mix([workload] if isinstance(workload, Workload) else workload)
    prepared = {turn: driver.prepare(turn.workload, turn.request) for turn in dict.fromkeys(mix.turns)}
    sends = [prepared[turn] for turn in mix.turns]
    for position, *_ in mix.kinds or [[0]]:
        await _send_alone(sends[position], patience)
    max_samples = min(max(_SAMPLE_BYTES // (mix.largest_request_bytes + 1), 8), _MAX_SAMPLES)
    start = now() + int(warm_up * 1e9)
    tally = Tally(start, start + int(duration * 1e9), max_samples, mix.kinds)
    watcher = asyncio.create_task(_watch(tally, on_progress))
    try:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(warm_up + duration + patience):
                if rate is not None:
                    await pacing.OpenLoop(sends, tally, rate, max_in_flight).run()
                elif concurrency is not None:
                    await pacing.closed_loop(sends, tally, concurrency)
        busy = await watcher
    finally:
        watcher.cancel()
    tally.fold()

    verdicts = await _check(driver, mix, sends, tally.samples, patience) if check else []
    faults = [verdict for verdict in verdicts if verdict]
    ok, failed = len(tally.latency_micros), tally.errors.total()
    return Report(
        server=str(driver),
        interface=driver.interface,
        workload=str(mix),
        concurrency=concurrency,
        rate=rate,
        seconds=duration,
        throughput=round(tally.replies_in_window / duration, 1),
        ok=ok,
        errors=dict(tally.errors.most_common()),
        error_rate=failed / max(ok + failed, 1),
        error_examples=tally.error_examples,
        latency_ms=tally.latency_micros.spread(1000) if ok else None,
        kinds=[
            Kind(mix.label_of(positions), len(micros), micros.spread(1000) if micros else None)
            for positions, micros in tally.kinds
        ],
        batches=tally.batches.summary(),
        checked=len(verdicts),
        wrong=len(faults),
        wrong_example=faults[0] if faults else None,
        generator=judge_generator(tally, busy),
    )


async def _send_alone(send: Send, patience: float) -> Reply | None:
    """None if the server is there but too busy, or the deadline too short: both are for the run to count."""
    try:
        async with asyncio.timeout(patience):
            return await send()
    except TimeoutError:
        raise expired(f"a single request had no reply in {patience:g} seconds") from None
    except BatchloomError as error:
        if error.pushback_ms is None and error.code is not StatusCode.DEADLINE_EXCEEDED:
            raise
    return None


async def _watch(tally: Tally, on_progress: Callable[[Progress], None] | None) -> float:
    """Folds the tally until the window ends. Returns how busy this process was in it."""

    async def until(when: int) -> tuple[int, int, int]:
        while (left := when - now()) > 0:
            await asyncio.sleep(min(max(left / 1e9, 0.001), _FOLD_SECONDS))
            tally.fold()
            if on_progress is not None:
                on_progress(Progress((now() - tally.start) / 1e9, len(tally.latency_micros), tally.errors.total()))
        return now(), time.thread_time_ns(), time.process_time_ns()

    before, after = await until(tally.start), await until(tally.end)
    elapsed, loop_thread, all_threads = (later - earlier for earlier, later in zip(before, after))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return round(min(max(loop_thread, all_threads / cores) / max(elapsed, 1), 1), 3)


def judge_generator(tally: Tally, busy: float) -> Generator:
    if not tally.late_micros:
        return Generator(busy >= _SATURATED, busy, None)
    late = tally.late_micros.spread(1000)
    latency_p99 = tally.latency_micros.spread(1000).p99 if tally.latency_micros else 0
    # A busy generator can send on time and still read its replies late. One that is starved of CPU is late but idle.
    return Generator(busy >= _SATURATED or late.p99 > max(1, latency_p99 / 2), busy, late)


async def _check(
    driver: Driver, mix: Mix, sends: Sequence[Send], samples: Sequence[tuple[int, Reply]], patience: float
) -> list[str | None]:
    """The fault, or None, in each sample that can be checked. A user's op is held to the answer it gives alone."""
    wanted: dict[int, Outputs | None] = {}
    verdicts = []
    for position, reply in samples:
        turn = mix.turns[position]
        if position not in wanted:
            wanted[position] = turn.expected()
            if wanted[position] is None:
                try:
                    alone = await _send_alone(sends[position], patience)
                except BatchloomError:
                    break  # The server has gone, which must not lose the run's figures.
                wanted[position] = None if alone is None else driver.outputs(alone)
        if (want := wanted[position]) is not None:
            try:
                got = driver.outputs(reply)
                verdicts.append(checking.fault(turn.workload, turn.request, got, want, driver.breaks_ties_by_index))
            except BatchloomError as error:
                verdicts.append(f"the reply cannot be read: {error.message}")
    return verdicts
