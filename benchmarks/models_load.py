"""The loads of benchmarks/models.py. Every answer is checked once the clock has stopped."""

import asyncio
import itertools
import math
import random
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from models_ops import Arrays
from models_servers import Send
from models_workloads import Request

from batchloom_client import BatchloomError


@dataclass
class Tally:
    """One contender's rounds of one load."""

    send: Send
    latencies: list[float] = field(default_factory=list)
    seconds: float = 0.0
    _answers: list[tuple[Request, Arrays]] = field(default_factory=list)

    @property
    def rate(self) -> float:
        """Requests answered a second."""
        return len(self.latencies) / self.seconds if self.latencies else 0.0

    @property
    def p99_ms(self) -> float | None:
        return float(np.percentile(self.latencies, 99)) * 1000 if self.latencies else None

    async def closed_loop(self, requests: Iterable[Request], callers: int, give_up: float | None = None) -> float:
        """Each caller sends the next request as soon as its last is answered. Returns the seconds taken.

        After `give_up` seconds the rest are cancelled, and the clock is read at the last answer.
        """
        waiting, began = iter(requests), time.perf_counter()
        ended = began

        async def caller() -> None:
            nonlocal ended
            for request in waiting:
                await self._timed(request, time.perf_counter())
                ended = time.perf_counter()

        try:
            async with asyncio.timeout(give_up):
                await asyncio.gather(*(caller() for _ in range(callers)))
        except TimeoutError:
            await self.send(self._answers[0][0] if self._answers else next(iter(requests)))  # Lets the worker finish.
        self.seconds += ended - began
        return ended - began

    async def open_loop(self, requests: list[Request], per_second: float, seconds: float, within: float = 0) -> None:
        """Poisson arrivals, the same for every contender, timed from when each was due.

        With `within`, requests may fail, and only those answered within so many seconds count.
        """
        rng, calls = random.Random(0), []
        gaps = [rng.expovariate(1) for _ in range(math.ceil(per_second * seconds))]

        async def call(request: Request, due: float) -> None:
            try:
                await self._timed(request, due, within or math.inf)
            except BatchloomError:
                if not within:
                    raise

        began = time.perf_counter()
        for request, offset in zip(itertools.cycle(requests), np.cumsum(gaps) * seconds / sum(gaps)):
            if (early := began + offset - time.perf_counter()) > 0:
                await asyncio.sleep(early)
            calls.append(asyncio.create_task(call(request, began + offset)))
        await asyncio.gather(*calls)
        self.seconds += max(time.perf_counter() - began, seconds)

    def check(self, name: str) -> None:
        for request, outputs in self._answers:
            if not request.is_right(outputs):
                raise RuntimeError(f"{name} gave a wrong answer to {request.inputs}")
        self._answers.clear()

    async def _timed(self, request: Request, since: float, within: float = math.inf) -> None:
        self._answers.append((request, await self.send(request)))
        if (latency := time.perf_counter() - since) <= within:
            self.latencies.append(latency)
