"""Decides which requests leave together, and when.

It knows sizes and times only, and is told `now`, in nanoseconds. A queue sorts its requests into lanes, one for each
signature and priority. A lane is a line of batches of which only the last can still fill, so every batch but the
last is ready. Lanes exist only while they hold something.
"""

import bisect
import enum
import itertools
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from batchloom_proto.deadlines import Deadlines


class Reason(enum.IntEnum):
    """Why a batch was ready. The numbers are those of Receipt.Reason."""

    FULL = 1
    OVERFLOW = 2
    TIMEOUT = 3
    DEADLINE = 4
    DRAIN = 5


@dataclass(slots=True)
class Slots:
    """How many batches may run at once. Queues that share workers share one of these."""

    capacity: int
    busy: int = 0


@dataclass(slots=True, eq=False)
class Queue:
    name: str
    slots: tuple[Slots, ...]
    """A batch needs a free one of each: the workers', then any tighter limit."""
    allowed_batch_sizes: tuple[int, ...] = ()
    batch_timeout_micros: int = 0
    max_enqueued_batches: int = 10
    batch_down: bool = False

    def padded(self, rows: int) -> int:
        sizes = self.allowed_batch_sizes
        return sizes[bisect.bisect_left(sizes, rows)] if sizes else rows

    def can_run(self) -> bool:
        for slots in self.slots:  # noqa: SIM110 (a generator would treble the cost)
            if slots.busy >= slots.capacity:
                return False
        return True


class Item(Protocol):
    rows: int
    arrived: int
    leave_by: int | None
    """When its batch must leave for it to meet its deadline."""
    limit: int
    """The most rows of any batch that it rides in. An item with more rows than this is split."""
    place: Any
    """The scheduler's own record of where it waits; None when it does not."""


T = TypeVar("T", bound=Item)


@dataclass(slots=True)
class Departure(Generic[T]):
    """A batch on its way to a worker. Item i gives `sizes[i]` rows; the first item's start at its row `skip`."""

    queue: Queue
    reason: Reason
    items: list[T]
    sizes: list[int]
    skip: int


@dataclass(slots=True, eq=False)
class _Batch(Generic[T]):
    lane: "_Lane[T]"
    limit: int
    timeout_at: int
    ready_at: int
    items: dict[T, None] = field(default_factory=dict)
    rows: int = 0
    skip: int = 0  # Rows of the first item that have already left.
    closed: bool = False


@dataclass(slots=True, eq=False)
class _Lane(Generic[T]):
    queue: Queue
    signature: Hashable
    low: bool
    batches: deque[_Batch[T]] = field(default_factory=deque)
    ready: bool = False
    timer: int = 0  # Its key among the waiting lanes, or 0.


def _batch_down(allowed: tuple[int, ...], sizes: list[int]) -> int:
    """How many items make the next smaller allowed size, or all of them if that cut would fall inside one."""
    ends = list(itertools.accumulate(sizes))
    smaller = bisect.bisect_right(allowed, ends[-1]) - 1
    return ends.index(allowed[smaller]) + 1 if smaller >= 0 and allowed[smaller] in ends else len(sizes)


class Scheduler(Generic[T]):
    """Holds at most `max_enqueued_batches` batches a lane. An item that needs splitting counts as one."""

    def __init__(self, low_priority_rows: Callable[[T, int], int] = lambda first, now: first.limit) -> None:
        """`low_priority_rows` can hold a low-priority batch to fewer rows, down to its first item's."""
        self._low_priority_rows = low_priority_rows
        self._lanes: dict[tuple[Queue, Hashable, bool], _Lane[T]] = {}
        # Ready lanes, by priority (high, low) and then by queue. Each dict is in turn order.
        self._ready: tuple[dict[Queue, dict[_Lane[T], None]], ...] = ({}, {})
        self._waiting: dict[int, _Lane[T]] = {}
        self._timers = Deadlines(self._waiting)
        self._timer_keys = itertools.count(1)
        self._draining = False

    def lane_count(self) -> int:
        return len(self._lanes)

    def queued_rows(self) -> int:
        return sum(batch.rows for lane in self._lanes.values() for batch in lane.batches)

    def next_wakeup(self) -> int | None:
        """When a batch next becomes ready with nothing else happening."""
        return self._timers.earliest()

    def add(self, item: T, queue: Queue, signature: Hashable, low: bool, now: int) -> bool:
        """Queue `item`, unless its lane is full."""
        lane = self._lanes.get((queue, signature, low))
        if lane is None:
            lane = self._lanes[queue, signature, low] = _Lane(queue, signature, low)
        batches = lane.batches
        batch = batches[-1] if batches else None
        changed = False
        if batch is None or batch.closed or not batch.limit >= batch.rows + item.rows <= item.limit:
            if len(batches) >= queue.max_enqueued_batches:
                return False
            if batch is not None:
                batch.closed = True
            timeout_at = item.arrived + queue.batch_timeout_micros * 1000
            batch = _Batch(lane, item.limit, timeout_at, timeout_at)
            batches.append(batch)
            changed = True
        batch.items[item] = None
        batch.rows += item.rows
        item.place = batch
        if item.limit < batch.limit:
            batch.limit = item.limit
        if item.leave_by is not None and item.leave_by < batch.ready_at:
            batch.ready_at = item.leave_by
            changed = True
        if not lane.ready and (changed or batch.rows >= batch.limit):
            self._file(lane, now)
        return True

    def remove(self, item: T, now: int) -> None:
        """Forget the rows of `item` that are still queued."""
        batch: _Batch[T] = item.place
        if batch.skip and item is next(iter(batch.items)):
            batch.rows += batch.skip
            batch.skip = 0
        self._detach(batch, item)
        self._file(batch.lane, now)

    def newest_low_priority(self) -> T | None:
        """The item to shed first."""
        for lane in reversed(self._lanes.values()):
            if lane.low:
                return next(reversed(lane.batches[-1].items))
        return None

    def drain(self, now: int) -> None:
        """From now on every batch is ready."""
        self._draining = True
        for lane in list(self._waiting.values()):
            self._file(lane, now)

    def take(self, now: int) -> Departure[T] | None:
        """The next batch that is ready and has a free slot, which it holds until `release`."""
        if self._waiting:
            for lane in self._timers.due(now):
                self._file(lane, now)
        chosen = self._next_runnable()
        if chosen is None:
            return None
        departure = self._depart(chosen, now)
        for slots in chosen.queue.slots:
            slots.busy += 1
        # The lane and its queue go to the back of their lines.
        ready = self._ready[chosen.low]
        ready[chosen.queue] = ready.pop(chosen.queue)
        self._set_ready(chosen, False)
        self._file(chosen, now)
        return departure

    def release(self, departure: Departure[T]) -> None:
        for slots in departure.queue.slots:
            slots.busy -= 1

    def _next_runnable(self) -> _Lane[T] | None:
        for ready in self._ready:
            for queue, lanes in ready.items():
                for lane in lanes if queue.can_run() else ():
                    # Low-priority rows wait for a part-filled urgent batch, in whose padding they may ride.
                    if not lane.low or (queue, lane.signature, False) not in self._lanes:
                        return lane
        return None

    def _reason(self, batch: _Batch[T], now: int) -> Reason | None:
        if batch.rows >= batch.limit:
            return Reason.FULL
        if batch.closed:
            return Reason.OVERFLOW
        if now >= batch.ready_at:
            return Reason.TIMEOUT if now >= batch.timeout_at else Reason.DEADLINE
        return Reason.DRAIN if self._draining else None

    def _file(self, lane: _Lane[T], now: int) -> None:
        """Put a lane where its first batch says it belongs: among the ready, among the waiting, or nowhere."""
        self._waiting.pop(lane.timer, None)
        ready = bool(lane.batches) and self._reason(lane.batches[0], now) is not None
        self._set_ready(lane, ready)
        if not lane.batches:
            del self._lanes[lane.queue, lane.signature, lane.low]
        elif not ready:
            lane.timer = next(self._timer_keys)
            self._waiting[lane.timer] = lane
            self._timers.add(lane.batches[0].ready_at, lane.timer)

    def _set_ready(self, lane: _Lane[T], ready: bool) -> None:
        by_queue = self._ready[lane.low]
        if ready and not lane.ready:
            by_queue.setdefault(lane.queue, {})[lane] = None
        elif lane.ready and not ready:
            del by_queue[lane.queue][lane]
            if not by_queue[lane.queue]:
                del by_queue[lane.queue]
        lane.ready = ready

    def _detach(self, batch: _Batch[T], item: T) -> None:
        del batch.items[item]
        batch.rows -= item.rows
        item.place = None
        if not batch.items:
            batch.lane.batches.remove(batch)

    def _depart(self, lane: _Lane[T], now: int) -> Departure[T]:
        batch, queue = lane.batches[0], lane.queue
        reason = self._reason(batch, now)
        assert reason is not None
        items = list(batch.items)
        sizes = [item.rows for item in items]
        sizes[0] -= batch.skip
        departure = Departure(queue, reason, items, sizes, batch.skip)
        if batch.rows > batch.limit:  # One large item, which leaves a batch at a time.
            sizes[0] = batch.limit
            batch.skip += batch.limit
            batch.rows -= batch.limit
            return departure
        count = len(items)
        if lane.low:
            count = max(
                bisect.bisect_right(list(itertools.accumulate(sizes)), self._low_priority_rows(items[0], now)), 1
            )
        if queue.batch_down and reason is Reason.TIMEOUT:
            count = _batch_down(queue.allowed_batch_sizes, sizes[:count])
        if count < len(items):
            self._keep_back(batch, departure, count)
            return departure
        lane.batches.popleft()
        for item in items:
            item.place = None
        if not lane.low and queue.allowed_batch_sizes:
            self._add_riders(departure, lane.signature, queue.padded(batch.rows) - batch.rows, now)
        return departure

    def _keep_back(self, batch: _Batch[T], departure: Departure[T], count: int) -> None:
        """Send only the first `count` items."""
        del departure.items[count:], departure.sizes[count:]
        batch.rows += batch.skip
        batch.skip = 0
        for item in departure.items:
            self._detach(batch, item)
        # Unlike in TensorFlow, the rest keep their own clocks, so none outwaits the timeout.
        batch.timeout_at = next(iter(batch.items)).arrived + departure.queue.batch_timeout_micros * 1000
        batch.ready_at = min([batch.timeout_at, *(item.leave_by for item in batch.items if item.leave_by is not None)])

    def _add_riders(self, departure: Departure[T], signature: Hashable, room: int, now: int) -> None:
        """Fill what would be padding with whole low-priority items, oldest first."""
        lane = self._lanes.get((departure.queue, signature, True))
        if lane is None:
            return
        padded = sum(departure.sizes) + room
        while lane.batches and not lane.batches[0].skip:
            item = next(iter(lane.batches[0].items))
            if item.rows > room or item.limit < padded:
                break
            room -= item.rows
            departure.items.append(item)
            departure.sizes.append(item.rows)
            self._detach(lane.batches[0], item)
        self._file(lane, now)
