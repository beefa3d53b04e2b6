"""Runs batches, on a worker or on the loop, and runs those that fail again in parts to find who is to blame."""

import functools
import itertools
import logging
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from grpc import StatusCode

from batchloom_proto import errors
from batchloom_proto.errors import BatchloomError
from batchloom_server.batching.scheduler import Departure, Reason, Scheduler
from batchloom_server.engine.admission import TOO_LATE
from batchloom_server.engine.clock import Clock
from batchloom_server.engine.execution import Failure, Result, execute
from batchloom_server.engine.landing import Landing
from batchloom_server.engine.ledger import Ledger
from batchloom_server.engine.observer import Observer, Riders
from batchloom_server.engine.requests import Answer, Pack, Run
from batchloom_server.engine.routing import Route, Station
from batchloom_server.engine.tasks import Piece, Sized, Task, request_ids
from batchloom_server.engine.workers import Pool
from batchloom_server.ops.base import Member, Model, Outcome

log = logging.getLogger(__name__)

INLINE_WORK = 256 * 1024
"""Work for each request that takes less than the hand-off to a worker, and less than reading the request did."""
_MOST_INLINE = 16  # A batch runs on the loop if it is no more than that for each request, and this many times in all.
_WORK_PER_OUTPUT_BYTE = 16  # An input byte is one unit.
_NO_MODEL = Model()

Seat = tuple[Piece, int, int]
"""A piece, its first row in a batch, and how many rows it gives."""
_Filled = tuple[list[Member], Riders, int, Reason]
"""A batch that needs no tasks: its members, their requests, its size, and why it is no larger."""


@dataclass(slots=True, eq=False)
class _Flight:
    station: Station
    reason: Reason
    target_size: int
    seats: list[Seat]
    rows: int
    departure: Departure[Piece] | None = None
    """None for a batch that is being run again."""


class Dispatcher:
    def __init__(
        self,
        clock: Clock,
        ledger: Ledger,
        scheduler: Scheduler[Piece],
        landing: Landing,
        observers: Sequence[Observer],
        resume: Callable[[Callable[[], None]], None],
    ) -> None:
        """`resume` takes the step that a worker has handed back, and then looks for more to do."""
        self.inline_work = INLINE_WORK
        self._clock = clock
        self._ledger = ledger
        self._scheduler = scheduler
        self._landing = landing
        self._observers = observers
        self._resume = resume
        self._batch_ids = itertools.count(1)
        self._retries: dict[Pool, deque[_Flight]] = {}
        self._has_retried: set[Pool] = set()
        """Pools whose last batch was a retry. Retries and fresh batches take turns."""

    @property
    def is_retrying(self) -> bool:
        return bool(self._retries)

    def is_light(self, input_bytes: int, output_bytes: int, requests: int) -> bool:
        work = input_bytes + _WORK_PER_OUTPUT_BYTE * output_bytes
        return work <= self.inline_work or work <= self.inline_work * min(requests, _MOST_INLINE)

    def step(self) -> bool:
        """Start one batch, if any can be."""
        now = self._clock.now()
        if (due := self._ledger.deadlines.earliest()) is not None and due <= now:
            for task in self._ledger.deadlines.due(now):
                self._ledger.fail(task, errors.expired())
        if self._retries and self._retry(now, is_its_turn=True):
            return True
        departure = self._scheduler.take(now)
        hopeless = self._scheduler.pop_hopeless()
        for piece in departure.items if departure else ():
            piece.task.running += 1
        for piece in hopeless:
            self._ledger.fail(piece.task, TOO_LATE)
        if departure is None:
            return bool(self._retries) and self._retry(now, is_its_turn=False)
        station = departure.items[0].task.route.station
        self._has_retried.discard(station.pool)
        seats = _seated(departure)
        self._launch(_Flight(station, departure.reason, departure.target_size, seats, departure.rows, departure), now)
        return True

    def run_at_once(self, lots: Sequence[Sequence[Sized]]) -> list[Sized]:
        """Answer each lot, which is some packs of one lane, now. It is for light work that would leave a queue at once.

        Nothing can expire or be cancelled in between, so their requests need no tasks, which would cost several times
        what their kernel does. It returns the packs of any lot that failed, for the usual way to find out who is to
        blame. Each step is taken for all the lots before the next, which keeps its code in the processor's cache.
        """
        filled = [_filled(packs, packs[0].route.limit) for packs in lots]
        ran = [self._run_here(packs[0].route, batches) for packs, batches in zip(lots, filled)]
        for run, members, riders, outcomes in itertools.chain.from_iterable(ran):
            for observer in self._observers:
                observer.ran(run, riders)
            start = 0
            for (pack, position, count), member, outputs in zip(riders, members, outcomes):
                assert not isinstance(outputs, BatchloomError)
                ride = (run, start, start + member.plan.rows)
                self._ledger.post(Answer(pack, position, count, None, outputs, member.ids, (ride,)), run.queue)
                start += member.rows
        return [sized for packs, runs in zip(lots, ran) if not runs for sized in packs]

    def _run_here(
        self, route: Route, batches: Sequence[_Filled]
    ) -> list[tuple[Run, list[Member], Riders, Sequence[Outcome]]]:
        """Empty if any of the batches failed."""
        op, queue, ran = route.plan.op.name, route.station.queue, []
        for members, riders, size, reason in batches:
            began, padded = self._clock.now(), queue.padded(size)
            result = execute(members, padded, _NO_MODEL)
            if isinstance(result, Failure):
                return []
            compute = self._clock.now() - began
            run = Run(op, queue.name, next(self._batch_ids), size, padded, reason, began, compute, 0, 0, 0)
            ran.append((run, members, riders, result.outcomes))
        return ran

    def _retry(self, now: int, is_its_turn: bool) -> bool:
        for pool, flights in self._retries.items():
            if (is_its_turn and pool in self._has_retried) or not flights[0].station.queue.can_run():
                continue
            flight = flights.popleft()
            if not flights:
                del self._retries[pool]
            self._drop_leavers(flight)
            if not flight.seats:
                return True
            self._has_retried.add(pool)
            for slots in flight.station.queue.slots:
                slots.busy += 1
            self._launch(flight, now)
            return True
        return False

    def _launch(self, flight: _Flight, now: int) -> None:
        """The flight holds its slots."""
        members, groups, output_bytes = _members(flight.seats)
        plan, padded = members[0].plan, flight.station.queue.padded(flight.rows)
        if plan.op.traits.is_builtin and self.is_light(padded * plan.row_bytes, output_bytes, len(flight.seats)):
            result = execute(members, padded, _NO_MODEL)
            return self._land(flight, groups, members, result, now, self._clock.now() - now)

        def job(model: Model | None) -> Callable[[], None]:
            began = self._clock.now()
            result = execute(members, padded, model)
            land = functools.partial(self._land, flight, groups, members, result, now, self._clock.now() - began)
            return functools.partial(self._resume, land)

        flight.station.pool.run(job, now)

    def _drop_leavers(self, flight: _Flight) -> None:
        for piece, _, size in flight.seats:
            if piece.task.done:
                self._landing.leave(piece.task)
                flight.rows -= size
        flight.seats = [seat for seat in flight.seats if not seat[0].task.done]

    def _free(self, flight: _Flight, compute: int | None) -> None:
        if flight.departure is not None:
            self._scheduler.release(flight.departure, compute, self._clock.now())
        else:
            for slots in flight.station.queue.slots:
                slots.busy -= 1

    def _land(
        self,
        flight: _Flight,
        groups: Sequence[Sequence[Task]],
        members: Sequence[Member],
        result: Result | Failure,
        left_at: int,
        compute: int,
    ) -> None:
        self._free(flight, None if isinstance(result, Failure) else compute)
        op, queue = members[0].plan.op, flight.station.queue
        if isinstance(result, Failure):
            return self._narrow_down(flight, result)
        # Nobody should be handed a batch that waits on a member who left while it was being joined.
        if op.traits.is_collective and any(piece.task.done for piece, _, _ in flight.seats):
            return self._run_again(flight, [flight.seats])
        outcomes, length, padded_length = result
        run = Run(
            op.name,
            queue.name,
            next(self._batch_ids),
            flight.rows,
            queue.padded(flight.rows),
            flight.reason,
            left_at,
            compute,
            flight.target_size,
            length,
            padded_length,
        )
        riders = [(tasks[0].pack, tasks[0].position, len(tasks)) for tasks in groups]
        for observer in self._observers:
            observer.ran(run, riders)
        start = seat = 0
        for tasks, member, outcome in zip(groups, members, outcomes):
            if member.is_whole:
                self._landing.whole(tasks, member, outcome, run, start)
            else:
                self._landing.part(*flight.seats[seat], outcome, (run, start, start + member.rows))
            start += member.rows
            seat += len(tasks)

    def _narrow_down(self, flight: _Flight, failure: Failure) -> None:
        seats, cause = flight.seats, failure.cause
        op = seats[0][0].plan.op
        may_run_again = not (failure.has_run and op.traits.has_side_effects)
        is_alone = all(piece.task is seats[0][0].task for piece, _, _ in seats)
        if may_run_again and not is_alone:
            half = len(seats) // 2
            return self._run_again(
                flight, [[seat] for seat in seats] if cause.is_costly else [seats[:half], seats[half:]]
            )
        if may_run_again and cause.may_pass and flight.departure is not None:
            return self._run_again(flight, [seats])
        if cause.report:
            log.error("%s", cause.report)
        # An exception's message may quote a neighbour's data.
        shared = BatchloomError(StatusCode.INTERNAL, f"op {op.name} failed on the batch that this request was in")
        for piece, _, _ in seats:
            self._ledger.fail(piece.task, cause.status if is_alone else shared)
            self._landing.leave(piece.task)

    def _run_again(self, flight: _Flight, parts: Sequence[list[Seat]]) -> None:
        flights = [
            _Flight(flight.station, flight.reason, flight.target_size, seats, sum(size for _, _, size in seats))
            for seats in parts
        ]
        self._retries.setdefault(flight.station.pool, deque()).extend(flights)

    def forget(self, pool: Pool) -> None:
        """Drop the retries of a pool that is closing, or all of whose requests have ended."""
        self._has_retried.discard(pool)
        for flight in self._retries.pop(pool, ()):
            self._drop_leavers(flight)


def _filled(packs: Sequence[Sized], limit: int) -> list[_Filled]:
    """The batches that requests of at most `limit` rows make, in order."""
    batches: list[_Filled] = []
    members: list[Member] = []
    riders: list[tuple[Pack, int, int]] = []
    size = 0
    for pack, route, inputs, _, output_bytes, _ in packs:
        plan, position = route.plan, 0
        for left in _run_lengths(output_bytes):
            while left:
                if size + plan.rows > limit:
                    batches.append((members, riders, size, Reason.FULL if size == limit else Reason.OVERFLOW))
                    members, riders, size = [], [], 0
                count = min(left, (limit - size) // plan.rows)
                ids = [*itertools.islice(request_ids, count)]
                members.append(Member(plan, inputs, position * plan.rows, count * plan.rows, ids))
                riders.append((pack, position, count))
                position, left, size = position + count, left - count, size + count * plan.rows
    batches.append((members, riders, size, Reason.FULL if size == limit else Reason.TIMEOUT))
    return batches


def _run_lengths(sizes: Sequence[int]) -> Sequence[int]:
    if sizes.count(sizes[0]) == len(sizes):
        return (len(sizes),)
    return [len(list(equal)) for _, equal in itertools.groupby(sizes)]


def _seated(departure: Departure[Piece]) -> list[Seat]:
    """Callers were taken in turn, but sit as they arrived: neighbours in a pack can then be handled as one, and a
    request that has several pieces gets one receipt for the batch."""
    seats = list(zip(departure.items, departure.starts, departure.sizes))
    if len(seats) > 1:
        packs: dict[Pack, int] = {}
        seats.sort(key=lambda seat: (packs.setdefault((task := seat[0].task).pack, len(packs)), task.position))
    return seats


def _members(seats: Sequence[Seat]) -> tuple[list[Member], list[list[Task]], int]:
    """A batch's members, the requests of each, and the bytes that their outputs are known to come to.

    Whole requests are one member if they follow each other in a pack and their outputs are equally large.
    """
    members, groups, output_bytes = [], [], 0
    position = 0
    while position < len(seats):
        piece, start, size = seats[position]
        first, plan, inputs = piece.task, piece.plan, piece.inputs
        tasks, ids, rows = [first], [first.id], size
        position += 1
        while size == plan.rows and plan.runs_together and position < len(seats):
            other, _, given = seats[position]
            if other.inputs is not inputs or given != size or other.first_row != piece.first_row + rows:
                break
            task = other.task
            if task.output_bytes != first.output_bytes:
                break
            tasks.append(task)
            ids.append(task.id)
            rows += size
            position += 1
        members.append(Member(plan, inputs, piece.first_row + start, rows, ids, start > 0))
        groups.append(tasks)
        output_bytes += first.output_bytes * len(tasks)
    return members, groups, output_bytes
