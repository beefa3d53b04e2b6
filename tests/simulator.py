"""Runs the real scheduler against made-up cost curves, on a clock of its own. Times here are in milliseconds."""

import heapq
import itertools
import math
import random
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from batchloom_server.batching.scheduler import Queue, Scheduler, Slots
from batchloom_server.ops.function import rows

MS = 1_000_000

# What a batch costs, given the lengths of its rows.
CURVES = {
    "flat": lambda lengths: 20 + 0.02 * len(lengths),
    "linear": lambda lengths: 5 * len(lengths),
    "affine": lambda lengths: 20 + len(lengths),
    "worse than linear": lambda lengths: 5 * len(lengths) ** 1.3,
    "best at 8": lambda lengths: 16 + 0.25 * len(lengths) ** 2,
    "cliff past 12": lambda lengths: 10 + len(lengths) * (0.5 if len(lengths) <= 12 else 3),
    "step past 1": lambda lengths: 8 if len(lengths) == 1 else 40 + 0.4 * len(lengths),
    "longest row": lambda lengths: 8 + len(lengths) * min(max(lengths), 256) * (0.14 + min(max(lengths), 256) / 8000),
    "total length": lambda lengths: 8 + 0.15 * sum(lengths),
}


def skewed(rng):
    """A median of 34 and a 95th percentile of 168."""
    return max(round(rng.lognormvariate(math.log(34), 0.97)), 1)


def bucket(length):
    return math.ceil(2 ** (math.ceil(4 * math.log2(length)) / 4))


@dataclass(eq=False)
class Request:
    rows: int
    arrived: int
    deadline: int | None
    limit: int
    caller: Any
    length: int
    then: Any
    place: Any = None
    rows_done: int = 0
    ended: int | None = None
    failed: bool = False
    refused: bool = False
    """It failed before its deadline."""
    has_begun: bool = False
    strain: float = 0

    def __post_init__(self):
        self.request, self.pieces = self, [self]

    @property
    def is_whole(self):
        return len(self.request.pieces) == 1

    def cut(self, lengths):
        """Into a piece for each class of length, as the engine does."""
        lengths = np.array(lengths)
        groups = rows.groups([rows.length_classes(lengths)])
        self.pieces = [replace(self, rows=len(group), length=int(lengths[group].max())) for group in groups]
        for piece in self.pieces:
            piece.request = self


class Simulation:
    """`size` fixes the batch size. `lengths` draws a request's length, and `padded` gives each bucket a signature."""

    def __init__(self, curve, size=None, *, workers=1, lengths=None, padded=False, noise=0.05, wait=0, seed=0):
        self.curve, self.lengths, self.padded, self.noise = CURVES.get(curve, curve), lengths, padded, noise
        self.rng, self.arrivals = random.Random(seed), random.Random(seed + 1)
        self.scheduler, self.limit = Scheduler(), size or 64
        self.queue = Queue("", (Slots(workers),), batch_timeout_micros=round(wait * 1000), self_sizing=size is None)
        self.now = self.since = 0
        self.requests, self.batches = [], []
        self.hand_off = 0.1
        self.cold = lambda rows: 0 if self.batches else 500
        self._events, self._order = [], itertools.count()

    def after(self, ms, action):
        heapq.heappush(self._events, (self.now + round(ms * MS), next(self._order), action))

    def send(self, caller=None, rows=1, timeout=None, length=None, mixed=False, then=lambda: None):
        """With `mixed`, each row has a length of its own."""
        length = self._length(length)
        request = Request(rows, self.now, timeout and self.now + round(timeout * MS), self.limit, caller, length, then)
        self.requests.append(request)
        if mixed:
            request.cut([self._length() for _ in range(rows)])

        def place(piece):
            return self.queue, piece.length if self.padded else 0, False, self.now

        request.strain = self.scheduler.strain(request.pieces, *place(request.pieces[0]))
        is_barred = request.strain and not self.queue.gate(request, False).admits(caller, request.strain, self.now)
        if is_barred or any(self.scheduler.add(piece, *place(piece)) for piece in request.pieces):
            self._fail(request)
        elif timeout:
            self.after(timeout, lambda: self._fail(request))
        return request

    def closed_loop(self, callers, turnaround=1.0, **request):
        def call():
            self.send(then=lambda: self.after(turnaround * self.rng.uniform(0.5, 1.5), call), **request)

        for _ in range(callers):
            self.after(self.rng.uniform(0, turnaround), call)
        return self

    def open_loop(self, per_second, seconds=math.inf, callers=1, **request):
        until = self.now + seconds * 1000 * MS

        def arrive():
            if self.now < until:
                self.send(len(self.requests) % callers, **request)
                self.after(self.arrivals.expovariate(per_second / 1000), arrive)

        self.after(0, arrive)
        return self

    def run(self, seconds):
        """The figures below are for the latest run."""
        self.since, end = self.now, self.now + round(seconds * 1000 * MS)
        while self.now < end:
            while self._events and self._events[0][0] <= self.now:
                heapq.heappop(self._events)[2]()
            while batch := self.scheduler.take(self.now):
                self._start(batch)
            for piece in self.scheduler.pop_hopeless():
                self._fail(piece.request)
            self.now = min(self._events[0][0] if self._events else end, self.scheduler.next_wakeup() or end, end)
        return self

    def answered(self):
        return [r for r in self.requests if r.ended and r.ended >= self.since and r.ended <= (r.deadline or math.inf)]

    def rate(self):
        """Rows answered in time, a second."""
        return sum(request.rows for request in self.answered()) / (self.now - self.since) * 1000 * MS

    def p99(self):
        return np.percentile([request.ended - request.arrived for request in self.answered()], 99) / MS

    def sizes(self):
        return [batch.rows for began, batch in self.batches if began >= self.since]

    def _length(self, given=None):
        length = given or (self.lengths(self.arrivals) if self.lengths else 0)
        return bucket(length) if self.padded else length

    def _fail(self, request):
        if request.failed or request.ended:
            return
        if request.strain and request.has_begun:
            self.queue.gate(request, False).lost(request.caller, request.strain, self.now)
        for piece in request.pieces:
            if piece.place is not None:
                self.scheduler.remove(piece, self.now)
        request.failed, request.refused = True, self.now < (request.deadline or math.inf)
        request.then()

    def _start(self, batch):
        lengths = [item.length for item, size in zip(batch.items, batch.sizes) for _ in range(size)]
        cost = self.curve(lengths) * self.rng.lognormvariate(0, self.noise) + self.cold(len(lengths))
        if self.rng.random() < self.noise / 5:  # Something else took the core.
            cost += min(2 * cost, 40)
        self.batches.append((self.now, batch))
        requests = [item.request for item in batch.items]
        for request in requests:
            request.has_begun = True

        def finish():
            self.scheduler.release(batch, round(cost * MS), self.now)
            for request, size in zip(requests, batch.sizes):
                request.rows_done += size
                if request.rows_done == request.rows:
                    request.ended = self.now
                    if not request.failed:
                        request.then()

        self.after(cost + self.hand_off, finish)
