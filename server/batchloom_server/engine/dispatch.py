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
from batchloom_server.engine.observer import Observer
from batchloom_server.engine.requests import Answer, Run
from batchloom_server.engine.routing import Station
from batchloom_server.engine.tasks import Piece, Sized, request_ids
from batchloom_server.engine.workers import Pool
from batchloom_server.ops.base import Member, Model

log = logging.getLogger(__name__)

INLINE_WORK = 256 * 1024
"""Work for each request that takes less than the hand-off to a worker, and less than reading the request did."""
_MOST_INLINE = 16  # A batch runs on the loop if it is no more than that for each request, and this many times in all.
_WORK_PER_OUTPUT_BYTE = 16  # An input byte is one unit.
_NO_MODEL = Model()

Seat = tuple[Piece, int, int]
"""A piece, its first row in a batch, and how many rows it gives."""


@dataclass(slots=True, eq=False)
class _Flight:
    station: Station
    reason: Reason
    target_size: int
    seats: list[Seat]
    departure: Departure[Piece] | None = None
    """None for a batch that is being run again."""


def work_of(input_bytes: int, output_bytes: int) -> int:
    return input_bytes + _WORK_PER_OUTPUT_BYTE * output_bytes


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

    def is_light(self, work: int, requests: int) -> bool:
        return work <= self.inline_work * min(requests, _MOST_INLINE)

    def step(self) -> bool:
        """Start one batch, if any can be."""
        now = self._clock.now()
        for task in self._ledger.deadlines.due(now):
            self._ledger.fail(task, errors.expired())
        if self._retries and self._retry(now, is_its_turn=True):
            return True
        departure = self._scheduler.take(now)
        for piece in self._scheduler.pop_hopeless():
            self._ledger.fail(piece.task, TOO_LATE)
        if departure is None:
            return bool(self._retries) and self._retry(now, is_its_turn=False)
        for piece in departure.items:
            piece.task.running += 1
        station = departure.items[0].task.route.station
        self._has_retried.discard(station.pool)
        seats = list(zip(departure.items, departure.starts, departure.sizes))
        if seats[0][0].plan.has_lengths:  # A request's pieces sit together, so that it has one receipt for the batch.
            turns = {task: turn for turn, task in enumerate(dict.fromkeys(piece.task for piece in departure.items))}
            seats.sort(key=lambda seat: turns[seat[0].task])
        self._launch(_Flight(station, departure.reason, departure.target_size, seats, departure), now)
        return True

    def run_at_once(self, packs: Sequence[Sized]) -> bool:
        """Answer packs of one signature now, as one batch. It is for light work that would leave a queue at once.

        Nothing can expire or be cancelled in between, so their requests need no tasks, which would cost several times
        what their kernel does. If it fails, the usual way finds out whose fault that is.
        """
        members: list[Member] = []
        riders, size = [], 0
        for pack, route, inputs, _, output_bytes in packs:
            plan, position = route.plan, 0
            for _, alike in itertools.groupby(output_bytes):
                count = len(list(alike))
                ids = list(itertools.islice(request_ids, count))
                members.append(Member(plan, inputs, position * plan.rows, count * plan.rows, ids))
                riders.append((pack, position, count))
                position += count
            size += position * plan.rows
        queue, began = route.station.queue, self._clock.now()
        padded = queue.padded(size)
        result = execute(members, padded, _NO_MODEL)
        if isinstance(result, Failure):
            return False
        reason, compute = Reason.FULL if size == route.limit else Reason.TIMEOUT, self._clock.now() - began
        run = Run(plan.op.name, queue.name, next(self._batch_ids), size, padded, reason, began, compute, 0, 0, 0)
        for observer in self._observers:
            observer.ran(run, riders)
        start = 0
        for (pack, position, count), member, outputs in zip(riders, members, result.outcomes):
            assert not isinstance(outputs, BatchloomError)
            ride = (run, start, start + member.plan.rows)
            self._ledger.post(Answer(pack, position, count, None, outputs, member.ids, (ride,)), queue.name)
            start += member.rows
        return True

    def _retry(self, now: int, is_its_turn: bool) -> bool:
        for pool, flights in self._retries.items():
            if (is_its_turn and pool in self._has_retried) or not flights[0].station.queue.can_run():
                continue
            flight = flights.popleft()
            if not flights:
                del self._retries[pool]
            self._has_retried.add(pool)
            for slots in flight.station.queue.slots:
                slots.busy += 1
            self._launch(flight, now)
            return True
        return False

    def _launch(self, flight: _Flight, now: int) -> None:
        """The flight holds its slots."""
        self._drop_leavers(flight)
        if not flight.seats:
            return self._free(flight, None)
        groups = _grouped(flight.seats)
        members = list(map(_as_member, groups))
        plan, padded = members[0].plan, flight.station.queue.padded(sum([member.rows for member in members]))

        def job(model: Model | None) -> Callable[[], None]:
            began = self._clock.now()
            result = execute(members, padded, model)
            return functools.partial(self._land, flight, groups, members, result, now, self._clock.now() - began)

        if plan.op.traits.is_builtin:
            output_bytes = sum([group[0][0].task.output_bytes * len(group) for group in groups])
            if self.is_light(work_of(padded * plan.row_bytes, output_bytes), len(flight.seats)):
                return job(_NO_MODEL)()
        flight.station.pool.run(lambda model: functools.partial(self._resume, job(model)), now)

    def _drop_leavers(self, flight: _Flight) -> None:
        leavers = [seat for seat in flight.seats if seat[0].task.done]
        if leavers:
            flight.seats = [seat for seat in flight.seats if not seat[0].task.done]
            for piece, _, _ in leavers:
                self._landing.leave(piece.task)

    def _free(self, flight: _Flight, compute: int | None) -> None:
        if flight.departure is not None:
            self._scheduler.release(flight.departure, compute, self._clock.now())
        else:
            for slots in flight.station.queue.slots:
                slots.busy -= 1

    def _land(
        self,
        flight: _Flight,
        groups: Sequence[Sequence[Seat]],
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
        size = sum([member.rows for member in members])
        outcomes, *lengths = result
        numbers = (next(self._batch_ids), size, queue.padded(size))
        run = Run(op.name, queue.name, *numbers, flight.reason, left_at, compute, flight.target_size, *lengths)
        riders = [(group[0][0].task.pack, group[0][0].task.position, len(group)) for group in groups]
        for observer in self._observers:
            observer.ran(run, riders)
        start = 0
        for group, member, outcome in zip(groups, members, outcomes):
            if member.is_whole:
                self._landing.whole([piece.task for piece, _, _ in group], member, outcome, run, start)
            else:
                self._landing.part(*group[0], outcome, (run, start, start + member.rows))
            start += member.rows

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
        flights = [_Flight(flight.station, flight.reason, flight.target_size, seats) for seats in parts]
        self._retries.setdefault(flight.station.pool, deque()).extend(flights)

    def forget(self, pool: Pool) -> None:
        """Drop the retries of a pool that is closing, or all of whose requests have ended."""
        self._has_retried.discard(pool)
        for flight in self._retries.pop(pool, ()):
            self._drop_leavers(flight)


def _as_member(group: Sequence[Seat]) -> Member:
    piece, start, size = group[0]
    ids = [each.task.id for each, _, _ in group]
    return Member(piece.plan, piece.inputs, piece.first_row + start, size * len(group), ids, continues=start > 0)


def _grouped(seats: Sequence[Seat]) -> list[list[Seat]]:
    """Runs of whole requests that follow each other in one pack and whose outputs are equally large."""
    groups: list[list[Seat]] = []
    inputs: object = None
    next_row = output_bytes = 0
    for seat in seats:
        piece, _, size = seat
        is_whole = size == piece.plan.rows
        if (
            is_whole
            and piece.inputs is inputs
            and piece.first_row == next_row
            and piece.task.output_bytes == output_bytes
        ):
            groups[-1].append(seat)
        else:
            groups.append([seat])
            inputs = piece.inputs if is_whole and piece.plan.runs_together else None
            output_bytes = piece.task.output_bytes
        next_row = piece.first_row + size
    return groups
