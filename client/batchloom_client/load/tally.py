"""Counts what happens in a run. A request only appends to a list, and `fold` does the arithmetic in bulk.

A request belongs to the run if it was due in the measured window, however late it ends, so the slowest are not lost.
Throughput counts the replies that arrive in the window, so a backlog that drains afterwards does not raise it.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from batchloom_client.load.drivers import Reply
from batchloom_client.load.report import Batches, Spread
from batchloom_client.results import Receipt
from batchloom_proto.tensors import Array

_HIGHEST = 2**40
_BITS = 8  # Values that agree in their first eight bits are within 1% of each other, and share a bucket.
_PER_DOUBLING = 2 ** (_BITS - 1)
_SHARES = (0.5, 0.9, 0.99, 0.999)


def _bucket_of(values: Array) -> Array:
    shift = np.maximum(np.frexp(values)[1] - _BITS, 0).astype(np.int64)
    buckets: Array = shift * _PER_DOUBLING + (values >> shift)
    return buckets


def _lowest_in(buckets: Array) -> Array:
    shift = np.maximum(buckets // _PER_DOUBLING - 1, 0)
    values: Array = (buckets - shift * _PER_DOUBLING) << shift
    return values


class Distribution:
    """Of whole numbers, in constant memory."""

    def __init__(self) -> None:
        self._counts = np.zeros(_bucket_of(np.array([_HIGHEST]))[0] + 1, np.int64)
        self._count = self._sum = self._max = 0

    def add(self, numbers: ArrayLike) -> None:
        values = np.clip(np.asarray(numbers, np.int64), 0, _HIGHEST)
        if not values.size:
            return
        self._counts += np.bincount(_bucket_of(values), minlength=len(self._counts))
        self._count += values.size
        self._sum += int(values.sum())
        self._max = max(self._max, int(values.max()))

    def __len__(self) -> int:
        return self._count

    def spread(self, divisor: int = 1, *, round_up: bool = True) -> Spread:
        buckets = np.searchsorted(self._counts.cumsum(), np.multiply(_SHARES, self._count))
        percentiles = _lowest_in(buckets + 1) - 1 if round_up else _lowest_in(buckets)
        values = [self._sum / self._count, *np.minimum(percentiles, self._max).tolist(), self._max]
        return Spread(*(round(value / divisor, 4) for value in values))


class _BatchTally:
    def __init__(self) -> None:
        self._rows, self._queue_micros, self._compute_micros = Distribution(), Distribution(), Distribution()
        self._real_rows = self._padded_rows = 0
        self._reasons: Counter[str] = Counter()
        self._recent: dict[int, Receipt] = {}

    def add(self, receipts: Counter[Receipt]) -> None:
        if not receipts:
            return
        self._queue_micros.add(np.repeat([receipt.queue_micros for receipt in receipts], list(receipts.values())))
        # A batch's replies arrive together, so only those at the edge of the last fold can have been seen before.
        earlier, self._recent = self._recent, {receipt.batch_id: receipt for receipt in receipts}
        if batches := [receipt for batch_id, receipt in self._recent.items() if batch_id not in earlier]:
            self._rows.add(sizes := [batch.size for batch in batches])
            self._compute_micros.add([batch.compute_micros for batch in batches])
            self._real_rows += sum(sizes)
            self._padded_rows += sum(batch.padded_size for batch in batches)
            self._reasons.update(batch.reason for batch in batches)

    def summary(self) -> Batches | None:
        if not self._padded_rows:
            return None
        padding = round(1 - self._real_rows / self._padded_rows, 4)
        queue_ms, compute_ms = self._queue_micros.spread(1000), self._compute_micros.spread(1000)
        rows = self._rows.spread(round_up=False)  # So that a batch of 512 is not shown as 515.
        return Batches(len(self._rows), rows, padding, queue_ms, compute_ms, dict(self._reasons))


class Tally:
    """Times are in nanoseconds."""

    def __init__(self, start: int, end: int, max_samples: int, kinds: Iterable[Sequence[int]] = ()) -> None:
        self.start, self.end = start, end
        self.latency_micros, self.late_micros = Distribution(), Distribution()
        self.kinds = [(np.array(positions), Distribution()) for positions in kinds]
        """The positions of each kind of request in a mix, and its latency in microseconds."""
        self.batches = _BatchTally()
        self.replies_in_window = 0
        self.errors: Counter[str] = Counter()
        self.error_examples: dict[str, str] = {}
        self.samples: list[tuple[int, Reply]] = []
        """(the request's position in the rotation, its reply), spread evenly over the run."""
        self.late: list[int] = []
        """How late each request was sent, since the last fold."""
        self._positions: list[int] = []
        self._due: list[int] = []
        self._ended: list[int] = []
        self._receipts: list[Sequence[Receipt]] = []
        self._max_samples = max_samples
        self._stride = self._until_sample = 1

    def answered(self, position: int, due: int, now: int, reply: Reply) -> None:
        if due < self.start:
            self.replies_in_window += self.start <= now < self.end
            return
        self._positions.append(position)
        self._due.append(due)
        self._ended.append(now)
        self._receipts.append(reply.receipts)
        self._until_sample -= 1
        if not self._until_sample:
            self._sample(position, reply)

    def _sample(self, position: int, reply: Reply) -> None:
        self.samples.append((position, reply))
        if len(self.samples) > self._max_samples:
            del self.samples[::2]
            self._stride = self._stride * 2 + 1  # Odd, so as not to keep meeting the same few inputs.
        self._until_sample = self._stride

    def failed(self, due: int, status: str, message: str, count: int = 1) -> None:
        if due >= self.start and count:
            self.errors[status] += count
            self.error_examples.setdefault(status, message)

    def fold(self) -> None:
        due, ended = np.array(self._due, np.int64), np.array(self._ended, np.int64)
        self.latency_micros.add(micros := (ended - due) // 1000)
        if self.kinds:
            answered = np.array(self._positions, np.int64)
            for positions, latency in self.kinds:
                latency.add(micros[np.isin(answered, positions)])
        self.replies_in_window += int((ended < self.end).sum())
        receipts: Counter[Receipt] = Counter()
        for own, alike in itertools.groupby(self._receipts):  # Neighbours share theirs, which are then hashed once.
            count = len(list(alike))
            for receipt in own:
                receipts[receipt] += count
        self.batches.add(receipts)
        if self.late:
            self.late_micros.add(np.array(self.late, np.int64) // 1000)
        self._positions, self._due, self._ended, self._receipts, self.late = [], [], [], [], []
