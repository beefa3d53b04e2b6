"""Requests with known answers, callers that keep sending them, and a tally of how they ended."""

import asyncio
import contextlib
import random
from collections import Counter
from dataclasses import dataclass

import numpy as np

from batchloom_client import BatchloomError, reference
from tests.servers import until


@dataclass
class Case:
    method: str
    arguments: tuple
    expected: dict

    def send(self, client, **options):
        return getattr(client, self.method)(*self.arguments, **options)

    def is_answered_by(self, result):
        got = {name: getattr(result, name) for name in self.expected}
        return all(got[n].shape == x.shape and got[n].tobytes() == x.tobytes() for n, x in self.expected.items())


def top_k_case(rng, rows, width, k):
    x = rng.standard_normal((rows, width), np.float32)
    return Case("top_k", (x, k), dict(zip(("values", "indices"), reference.top_k(x, k))))


def segment_max_case(rng, rows, width):
    data, ids = rng.standard_normal((rows, width), np.float32), np.sort(rng.integers(8, size=rows))
    return Case("segment_max", (data, ids), {"output": reference.segment_max(data, ids)})


def mixed_cases(count=400, large_every=5):
    """Few shapes, so that they share batches, and all different. The large ones can go through shared memory."""
    rng, cases = np.random.default_rng(0), []
    for number in range(count // 2):
        is_large = number % large_every == 0
        cases.append(top_k_case(rng, rng.choice([1, 3]), 20_000 if is_large else 100, rng.choice([1, 10])))
        cases.append(segment_max_case(rng, 300 if is_large else rng.choice([4, 20]), 32))
    return cases


class Tally:
    def __init__(self):
        self.right = 0
        self.wrong = 0
        self.errors = Counter()
        """By code name, whether there was pushback, and message."""

    async def record(self, case, call):
        """Wait for a call, and return its error if it has one."""
        try:
            result = await call
        except BatchloomError as error:
            self.errors[error.code.name, error.pushback_ms is not None, error.message[:120]] += 1
            return error.copy()
        if case.is_answered_by(result):
            self.right += 1
        else:
            self.wrong += 1
        return None

    async def progress(self, count):
        """Wait for this many more right answers, or for anything else."""
        goal = self.right + count
        await until(lambda: self.right >= goal or self.wrong or self.errors)

    def __repr__(self):
        return f"{self.right} right, {self.wrong} wrong, errors {dict(self.errors)}"


@contextlib.asynccontextmanager
async def traffic(clients, cases, callers_each=8):
    """Callers send one case after another until the block ends or they meet an error. Closes the clients."""
    tally, is_running = Tally(), True

    async def caller(client):
        while is_running:
            case = random.choice(cases)
            if await tally.record(case, case.send(client, timeout=60)):
                return

    async with contextlib.AsyncExitStack() as stack:
        for client in clients:
            await stack.enter_async_context(client)
        callers = asyncio.gather(*(caller(client) for client in clients for _ in range(callers_each)))
        try:
            yield tally
        finally:
            is_running = False
            await callers
