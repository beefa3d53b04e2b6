"""When requests are sent: in a closed loop or an open one. Times are in nanoseconds."""

import asyncio
import bisect
import itertools
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from batchloom_client.load.drivers import Send
from batchloom_client.load.tally import Tally
from batchloom_proto.errors import BatchloomError

NOT_SENT, UNANSWERED = "NOT_SENT", "UNANSWERED"
_GAVE_UP = "no reply had come when the load tester stopped waiting"
_GRACE = 10**9  # How long after the window the arrivals that were due in it may still be sent.
_ARRIVALS_AT_ONCE = 512
_BURST = 128  # A generator that has fallen behind must still read its replies.

now = time.perf_counter_ns


async def closed_loop(sends: Sequence[Send], tally: Tally, concurrency: int) -> None:
    """Each of `concurrency` callers sends its next request when its last one ends."""
    rotation = itertools.cycle(enumerate(sends))
    answered, end = tally.answered, tally.end

    async def caller() -> None:
        began = now()
        for position, send in rotation:
            if began >= end:
                return
            try:
                reply = await send()
            except BatchloomError as error:
                tally.failed(began, error.code.name, error.message)
                await asyncio.sleep(0)  # A request that the client refuses never leaves the loop.
                began = now()
            except asyncio.CancelledError:
                tally.failed(end, UNANSWERED, _GAVE_UP)
                raise
            else:
                ended = now()
                answered(position, began, ended, reply)
                began = ended

    async with asyncio.TaskGroup() as callers:
        for _ in range(concurrency):
            callers.create_task(caller())


def poisson_arrivals(rate: float, start: int, end: int, seed: int | None = None) -> Iterator[list[int]]:
    rng = np.random.default_rng(seed)
    elapsed = 0.0
    while elapsed < end - start:
        offsets = elapsed + rng.exponential(1e9 / rate, _ARRIVALS_AT_ONCE).cumsum()
        elapsed = offsets[-1]
        yield (start + offsets[offsets < end - start].astype(np.int64)).tolist()


class OpenLoop:
    """Requests arrive at random, whatever the server does. Each is timed from when it should have been sent."""

    def __init__(self, sends: Sequence[Send], tally: Tally, rate: float, max_in_flight: int) -> None:
        self._rotation = itertools.cycle(enumerate(sends))
        self._tally = tally
        self._rate = rate
        self._max_in_flight = max_in_flight
        self._in_flight: dict[int, asyncio.Task[None]] = {}
        self._numbers = itertools.count()
        self._crash: Exception | None = None

    async def run(self) -> None:
        tally = self._tally
        try:
            with ThreadPoolExecutor(1, "batchloom-pacer") as sleeper:
                await self._send_between(now(), tally.start, tally.start, sleeper)
                missed_from = await self._send_between(tally.start, tally.end, tally.end + _GRACE, sleeper)
            if missed_from is not None:
                missed = max(round((tally.end - missed_from) / 1e9 * self._rate), 1)
                tally.failed(tally.end, NOT_SENT, "the generator could not keep up with the rate", missed)
            await asyncio.gather(*self._in_flight.values())
        finally:
            tally.failed(tally.end, UNANSWERED, _GAVE_UP, len(self._in_flight))
            for task in self._in_flight.values():
                task.cancel()
        if self._crash is not None:
            raise self._crash

    async def _send_between(self, start: int, end: int, give_up: int, sleeper: ThreadPoolExecutor) -> int | None:
        """Send the arrivals of a period. If still behind at `give_up`, returns the time of the first one left."""
        loop = asyncio.get_running_loop()
        for arrivals in poisson_arrivals(self._rate, start, end):
            sent = 0
            while sent < len(arrivals):
                wait = (arrivals[sent] - now()) / 1e9
                if wait > 0.003:
                    await asyncio.sleep(wait - 0.002)
                elif wait > 0:
                    # The loop's timers tick in milliseconds, and spinning would take the CPU from gRPC's threads.
                    await loop.run_in_executor(sleeper, _sleep_until, arrivals[sent])
                else:
                    await asyncio.sleep(0)
                if self._crash is not None:
                    raise self._crash
                if (moment := now()) > give_up:
                    return arrivals[sent]
                ready = min(bisect.bisect_right(arrivals, moment, sent), sent + _BURST)
                for due in arrivals[sent:ready]:
                    self._start(loop, due, moment)
                sent = ready
        return None

    def _start(self, loop: asyncio.AbstractEventLoop, due: int, moment: int) -> None:
        if due >= self._tally.start:
            self._tally.late.append(moment - due)
        if len(self._in_flight) >= self._max_in_flight:
            self._tally.failed(due, NOT_SENT, f"{self._max_in_flight} requests were already in flight")
            return
        number = next(self._numbers)
        self._in_flight[number] = loop.create_task(self._request(number, due))

    async def _request(self, number: int, due: int) -> None:
        position, send = next(self._rotation)
        try:
            reply = await send()
            self._tally.answered(position, due, now(), reply)
        except BatchloomError as error:
            self._tally.failed(due, error.code.name, error.message)
        except Exception as error:
            self._crash = error
        # Not on cancellation: what is still here then is counted as unanswered.
        del self._in_flight[number]


def _sleep_until(when: int) -> None:
    time.sleep(max(when - now(), 0) / 1e9)
