"""Decides which requests leave together, and when.

It knows sizes and times only, and is told `now`, in nanoseconds. Queues take turns at the workers, and callers take
turns within a queue. A batch is made up only when a worker is free for it, so it keeps filling until then. No step
looks at more of a backlog than a few batches' worth.
"""

import bisect
import itertools
from collections.abc import Hashable, Sequence

from batchloom_proto.deadlines import Deadlines
from batchloom_server.batching import lateness, sizing
from batchloom_server.batching.lanes import Backlog, Lane, Line, Places
from batchloom_server.batching.queues import Departure, Item, Queue, Reason, Refusal, Slots

__all__ = ["Departure", "Item", "Queue", "Reason", "Refusal", "Scheduler", "Slots"]

_LANES_SEARCHED = 32
_URGENT_MEMORY = 10**9
_SHORTEST_LOW_BATCH = 500_000


def _batch_down(allowed: tuple[int, ...], sizes: list[int]) -> int:
    """How many items make the next smaller allowed size, or all of them if that cut would fall inside one."""
    ends = list(itertools.accumulate(sizes))
    smaller = bisect.bisect_right(allowed, ends[-1]) - 1
    return ends.index(allowed[smaller]) + 1 if smaller >= 0 and allowed[smaller] in ends else len(sizes)


def _low_priority_rows[T: Item](lane: Lane[T], limit: int, now: int) -> int:
    """A batch cannot be interrupted. So while urgent requests are about, a low-priority batch that takes the last
    free worker is kept as short as theirs are, which bounds how long the next of them waits."""
    queue, row_cost = lane.backlog.queue, lane.costs.row_cost
    workers = queue.slots[0]
    if workers.last_urgent is None or workers.busy + 1 < workers.capacity or not row_cost or queue.in_order:
        return limit
    ended, cost = workers.last_urgent
    if now - ended > _URGENT_MEMORY:
        return limit
    return min(queue.padded(min(max(int(max(cost, _SHORTEST_LOW_BATCH) / row_cost), 1), limit)), limit)


class Scheduler[T: Item]:
    def __init__(self) -> None:
        # By priority (high, low) and then by queue. Each dict is in turn order.
        self._backlogs: tuple[dict[Queue, Backlog[T]], ...] = ({}, {})
        self._waiting: dict[int, Lane[T]] = {}
        self._timers = Deadlines(self._waiting)
        self._timer_keys = itertools.count(1)
        self._paused_until: int | None = None
        self._draining = False
        self._hopeless: list[T] = []
        self._held: dict[Hashable, int] = {}  # How many items each caller has queued.
        self._heaviest: Hashable = None
        self._recount_in = 0

    def lane_count(self) -> int:
        return sum(len(backlog.lanes) for backlogs in self._backlogs for backlog in backlogs.values())

    def queued_rows(self) -> int:
        return sum(backlog.rows for backlogs in self._backlogs for backlog in backlogs.values())

    def expected_wait(self, queue: Queue) -> int:
        """About how long the queue's backlog will take to clear."""
        return int(self._rows_in(queue) * queue.row_cost / queue.workers())

    def next_wakeup(self) -> int | None:
        """When a batch next becomes ready with nothing else happening."""
        timer, pause = self._timers.earliest(), self._paused_until
        return timer if pause is None else pause if timer is None else min(timer, pause)

    def strain(self, pieces: Sequence[T], queue: Queue, signature: Hashable, low: bool, now: int) -> float:
        """That of a request, for its queue's gate, or 0 if it is no concern of the gate's."""
        backlog = self._backlogs[low].get(queue)
        # With nobody to lose by it, even a request that seems hopeless is run, which tests the estimate.
        return 0.0 if backlog is None else lateness.strain(pieces, backlog, signature, now)

    def add(self, item: T, queue: Queue, signature: Hashable, low: bool, now: int) -> Refusal | None:
        backlog = self._backlogs[low].get(queue)
        lane = None if backlog is None else backlog.lanes.get(signature)
        costs = queue.costs(signature, item.length) if lane is None else lane.costs
        rows, deadline = item.rows, item.deadline
        if (
            deadline is not None
            and deadline - now < rows * costs.peak
            and lateness.is_hopeless(item, rows, queue, costs, now)
        ):
            return Refusal.TOO_LATE
        if backlog is None:
            backlog = self._backlogs[low][queue] = Backlog(queue, low)
        if lane is None:
            places = None if queue.max_enqueued_batches is None else Places(queue.max_enqueued_batches)
            lane = backlog.lanes[signature] = Lane(backlog, signature, costs, item.limit, places)
            lane.ready_at = lane.timeout_at = item.arrived + queue.batch_timeout_micros * 1000
        if lane.places is not None and not lane.places.claim(rows, item.limit):
            return Refusal.FULL

        caller = None if queue.in_order else item.caller
        item.place = line = lane.lines.get(caller) or lane.open_line(caller)
        line[item] = 0
        line.rows += rows
        lane.rows += rows
        backlog.rows += rows
        backlog.newest = item.arrived, deadline
        self._held[caller] = self._held.get(caller, 0) + 1
        if queue.returns.awaited:
            queue.returns.arrived(rows, signature, now)
        if lane not in backlog.ready:
            ready_at = lane.ready_at
            if queue.batch_timeout_micros:
                self._allow_for(item, lane)
            if not lane.timer or lane.ready_at != ready_at or lane.rows >= lane.limit:
                self._file(lane, now)
        return None

    def remove(self, item: T, now: int) -> None:
        """Forget the rows of `item` that are still queued."""
        line: Line[T] = item.place
        lane = line.lane
        self._detach(lane, [item], [item.rows - line[item]])
        if 0 < lane.rows < lane.limit and now < lane.ready_at and lane in lane.backlog.ready:
            self._restart_clock(lane)  # It was full, so nobody's deadline has counted until now.
        self._file(lane, now)

    def victim(self, caller: Hashable, low: bool) -> T | None:
        """The item to shed so that `caller` can have its room in a full server."""
        if not low:
            for backlog in self._backlogs[True].values():
                return backlog.newest_of(next(reversed(backlog.turns)))
        held = self._held
        self._recount_in -= 1
        if self._recount_in < 0:  # Seldom enough that a refusal costs the same however many callers there are.
            self._recount_in = len(held) // 8
            self._heaviest = max(held, key=held.__getitem__, default=None)
        if held.get(self._heaviest, 0) > 2 * (held.get(caller, 0) + 1):
            holding = [
                backlog
                for backlog in self._backlogs[low].values()
                if self._heaviest in backlog.turns and not backlog.queue.in_order
            ]
            if holding:
                return max(holding, key=lambda backlog: backlog.rows).newest_of(self._heaviest)
        return None

    def drain(self, now: int) -> None:
        """From now on every batch is ready."""
        self._draining = True
        for lane in list(self._waiting.values()):
            self._file(lane, now)

    def take(self, now: int) -> Departure[T] | None:
        """The next batch that is ready and has a free slot, which it holds until `release`."""
        if self._waiting:
            for due in self._timers.due(now):
                self._file(due, now)
        self._paused_until = None
        while (lane := self._next_runnable(now)) is not None:
            batch = self._choose(lane, now)
            chosen = len(batch.items)
            late = lateness.shape(batch, lane.backlog, now)
            if not late:
                if len(batch.items) < chosen:
                    batch.reason = Reason.DEADLINE
                self._send(batch, lane, now)
                return batch
            self._hopeless += late
            for item in late:
                self.remove(item, now)
        return None

    def pop_hopeless(self) -> list[T]:
        """The items that `take` has dropped because they could no longer finish in time."""
        hopeless, self._hopeless = self._hopeless, []
        return hopeless

    def release(self, departure: Departure[T], compute: int | None, now: int) -> None:
        """Free a batch's slots, and learn from what it cost, which is None if it failed."""
        queue, rows = departure.queue, departure.rows
        for slots in queue.slots:
            slots.busy -= 1
        queue.running_rows -= rows
        if compute is None:
            return
        departure.costs.record(rows, departure.longest, departure.total_length, compute, now - departure.left_at, now)
        queue.row_cost = departure.costs.row_cost
        if not departure.low:
            queue.slots[0].last_urgent = now, compute
        if queue.self_sizing:
            queue.returns.answered(rows, self._rows_in(queue) + queue.running_rows, compute, now)

    def _rows_in(self, queue: Queue) -> int:
        return sum([backlogs[queue].rows for backlogs in self._backlogs if queue in backlogs])

    def _next_runnable(self, now: int) -> Lane[T] | None:
        for backlogs in self._backlogs:
            for queue, backlog in backlogs.items():
                lane = self._next_lane(backlog) if backlog.ready and queue.can_run() else None
                if lane is None:
                    continue
                if not queue.returns.awaited or self._draining or not sizing.is_worth_a_pause(lane, now):
                    return lane
                self._paused_until = min(queue.returns.until, self._paused_until or queue.returns.until)
        return None

    def _next_lane(self, backlog: Backlog[T]) -> Lane[T] | None:
        """A ready lane of the caller whose turn it is, with that caller put first in it."""
        # Low-priority rows wait for a part-filled urgent batch, in whose padding they may ride.
        urgent = self._backlogs[False].get(backlog.queue) if backlog.low else None
        barred = urgent.lanes if urgent else ()
        if len(backlog.lanes) > 1:
            for caller, lines in itertools.islice(backlog.turns.items(), _LANES_SEARCHED):
                lanes = itertools.islice(lines, _LANES_SEARCHED)
                runnable = [lane for lane in lanes if lane in backlog.ready and lane.signature not in barred]
                if not runnable:
                    continue
                lane = runnable[0]
                if backlog.queue.self_sizing and len(runnable) > 1:
                    lane = lateness.most_pressing([lines[lane] for lane in runnable])
                lane.lines.move_to_end(caller, last=False)
                return lane
        for lane in backlog.ready:
            if lane.signature not in barred:
                return lane
        return None

    def _choose(self, lane: Lane[T], now: int) -> Departure[T]:
        queue = lane.backlog.queue
        if queue.self_sizing:
            lateness.lead_with_short_rows(lane, now)
        limit = lane.first().limit
        most = _low_priority_rows(lane, limit, now) if lane.backlog.low else limit
        batch = sizing.choose(lane, most) if queue.self_sizing else lane.fill(most)
        if most < limit and lane.rows < limit:
            batch.reason = Reason.TIMEOUT
        if batch.reason is Reason.TIMEOUT and queue.batch_timeout_micros and now < lane.timeout_at:
            batch.reason = Reason.DEADLINE if now >= lane.ready_at else Reason.DRAIN if self._draining else Reason.FULL
        if queue.batch_down and batch.reason is Reason.TIMEOUT:
            batch.keep(list(range(_batch_down(queue.allowed_batch_sizes, batch.sizes))))
        return batch

    def _send(self, batch: Departure[T], lane: Lane[T], now: int) -> None:
        backlog, queue, served = lane.backlog, batch.queue, batch.items[0].place
        self._detach(lane, batch.items, batch.sizes)
        if backlog.rows:  # The caller, its lane and the queue go to the back of their lines.
            backlog.pass_turn(served)
            if lateness.keeps_its_turn(batch, len(backlog.turns), now):
                backlog.turns.move_to_end(served.caller, last=False)
                lane.lines.move_to_end(served.caller, last=False)
            backlogs = self._backlogs[backlog.low]
            backlogs[queue] = backlogs.pop(queue)
        if lane.rows and queue.batch_timeout_micros:
            self._restart_clock(lane)
        self._file(lane, now)
        if queue.allowed_batch_sizes and not batch.low and queue in self._backlogs[True]:
            self._add_riders(batch, now)
        batch.left_at, batch.rows = now, sum(batch.sizes)
        batch.longest, batch.total_length = batch.lengths()
        queue.running_rows += batch.rows
        if batch.costs.owed:
            batch.costs.pay_for_trial()
        for slots in queue.slots:
            slots.busy += 1

    def _add_riders(self, batch: Departure[T], now: int) -> None:
        """Fill what would be padding with whole low-priority items, oldest first."""
        lane = self._backlogs[True][batch.queue].lanes.get(batch.signature)
        if lane is None:
            return
        padded = batch.queue.padded(sum(batch.sizes))
        room = padded - sum(batch.sizes)
        for item in lane.in_turn(room):
            if item.rows > room or item.limit < padded or item.place[item]:
                break
            room -= item.rows
            batch.items.append(item)
            batch.starts.append(0)
            batch.sizes.append(item.rows)
            self._detach(lane, [item], [item.rows])
        self._file(lane, now)

    def _detach(self, lane: Lane[T], items: list[T], sizes: list[int]) -> None:
        """Take the next `sizes[i]` rows of `items[i]` out of their lane."""
        held, lines = self._held, lane.lines
        for item, size in zip(items, sizes):
            line: Line[T] = item.place
            line.rows -= size
            if size != item.rows and line[item] + size != item.rows:
                line[item] += size
            else:
                del line[item]
                item.place = None
                held[line.caller] -= 1
                if not line:
                    lane.close_line(line)
                    if not held[line.caller]:
                        del held[line.caller]
                    continue
            lines.move_to_end(line.caller)
        lane.shrink(sum(sizes))

    def _allow_for(self, item: T, lane: Lane[T]) -> None:
        if item.limit < lane.limit:
            lane.limit = item.limit
        if item.deadline is not None:
            lane.ready_at = min(lane.ready_at, lateness.leave_by(lane.costs, item.arrived, item.deadline))

    def _restart_clock(self, lane: Lane[T]) -> None:
        """Unlike in TensorFlow, the items that a batch leaves behind keep their own clocks."""
        lane.limit = lane.first().limit
        items = lane.in_turn(lane.limit)
        lane.timeout_at = min([item.arrived for item in items]) + lane.backlog.queue.batch_timeout_micros * 1000
        lane.ready_at = lane.timeout_at
        for item in items:
            self._allow_for(item, lane)

    def _file(self, lane: Lane[T], now: int) -> None:
        """Put a lane where it belongs: among the ready, among the waiting, or nowhere."""
        backlog = lane.backlog
        if lane.timer:
            del self._waiting[lane.timer]
            lane.timer = 0
        if lane.rows and (lane.rows >= lane.limit or now >= lane.ready_at or self._draining):
            backlog.ready[lane] = None
            return
        backlog.ready.pop(lane, None)
        if lane.rows:
            lane.timer = next(self._timer_keys)
            self._waiting[lane.timer] = lane
            self._timers.add(lane.ready_at, lane.timer)
        else:
            del backlog.lanes[lane.signature]
            if not backlog.lanes:
                del self._backlogs[backlog.low][backlog.queue]
