"""The loads of benchmarks/models.py. Every answer is checked once the clock has stopped."""

import asyncio
import itertools
import math
import random
import time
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
    _arrivals: random.Random = field(default_factory=lambda: random.Random(0))
    _answers: list[tuple[Request, Arrays]] = field(default_factory=list)

    @property
    def rate(self) -> float:
        """Requests answered a second."""
        return len(self.latencies) / self.seconds if self.latencies else 0.0

    @property
    def p99_ms(self) -> float | None:
        return float(np.percentile(self.latencies, 99)) * 1000 if self.latencies else None

    async def closed_loop(self, requests: list[Request], callers: int, give_up: float | None = None) -> None:
        """Each caller sends the next request as soon as its last is answered.

        If less than 40% are done after `give_up` seconds, the rest are cancelled and the clock is read at the last
        answer.
        """
        waiting, began = iter(requests), time.perf_counter()
        ended, before = began, len(self.latencies)

        async def caller() -> None:
            nonlocal ended
            for request in waiting:
                await self._timed(request, time.perf_counter())
                ended = time.perf_counter()

        calling = asyncio.gather(*(caller() for _ in range(callers)))
        await asyncio.wait([calling], timeout=give_up)
        if not calling.done() and 0 < len(self.latencies) - before < 0.4 * len(requests):
            calling.cancel()
            await asyncio.gather(calling, self.send(requests[0]), return_exceptions=True)  # Lets the worker finish.
        else:
            await calling
        self.seconds += ended - began

    async def open_loop(self, requests: list[Request], per_second: float, seconds: float, within: float = 0) -> None:
        """Poisson arrivals, the same for every contender, timed from when each was due.

        With `within`, requests may fail, and only those answered within so many seconds count.
        """
        calls = []
        gaps = [self._arrivals.expovariate(1) for _ in range(math.ceil(per_second * seconds))]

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
