"""Keeps account of admitted requests and their bytes, and sees that each request ends exactly once."""

import logging
import random
from collections.abc import Sequence

from grpc import StatusCode

from batchloom_proto.deadlines import Deadlines
from batchloom_proto.errors import BatchloomError
from batchloom_server.batching.budget import Budget
from batchloom_server.batching.scheduler import Queue, Scheduler
from batchloom_server.engine.clock import Clock
from batchloom_server.engine.observer import Observer
from batchloom_server.engine.requests import Answer, Deliver, Pack
from batchloom_server.engine.tasks import Piece, Task

log = logging.getLogger(__name__)

_PUSHBACK_MS = (10, 5000)


class Ledger:
    def __init__(
        self, clock: Clock, budget: Budget, scheduler: Scheduler[Piece], observers: Sequence[Observer]
    ) -> None:
        self.budget = budget
        self.tasks: dict[int, Task] = {}
        """Admitted and not yet ended, oldest first."""
        self.deadlines = Deadlines(self.tasks)
        self._clock = clock
        self._scheduler = scheduler
        self._observers = observers
        self._outbox: dict[Deliver, list[Answer]] = {}

    def pushback_ms(self, queue: Queue | None = None) -> int:
        """About how long until there is room, spread so that refused callers do not all come back together."""
        oldest = next(iter(self.tasks.values()), None)
        wait = self._scheduler.expected_wait(queue) if queue else 0
        if oldest is not None and (queue is None or not wait or oldest.route.station.queue is queue):
            # With no costs to go by, or a worker that hangs, the wait so far is the best guess at what is left.
            waited = self._clock.now() - oldest.arrived
            wait = max(wait, self._scheduler.expected_wait(oldest.route.station.queue), waited)
        least, most = _PUSHBACK_MS
        return round(min(max(wait / 10**6, least), most) * random.uniform(1, 1.5))

    def admit(self, task: Task, input_bytes: int) -> None:
        pack, station = task.pack, task.route.station
        self.budget.held_bytes += input_bytes + task.output_bytes + task.copy_bytes
        pack.held_bytes += input_bytes
        pack.holders += 1
        station.waiting += 1
        station.pool.waiting += 1
        self.tasks[task.id] = task
        if task.deadline is not None:
            self.deadlines.add(task.deadline, task.id)

    def fail(self, task: Task, error: BatchloomError) -> None:
        """End a request now, wherever it is, unless it has ended. Rows that a worker holds count until it is done."""
        if task.done:
            return
        if error.pushback_ms is not None and task.plan.op.traits.has_side_effects and task.has_begun:
            error = BatchloomError(error.code, error.message)  # Pushback would say that a retry is safe.
        if task.strain and task.has_begun and error.code is StatusCode.DEADLINE_EXCEEDED:
            gate = task.route.station.queue.gate(task, task.pack.ask.low_priority)
            gate.lost(task.caller, task.strain, self._clock.now())
        self.unqueue(task)
        self.end([task], Answer(task.pack, task.position, 1, error, {}))

    def unqueue(self, task: Task) -> None:
        for piece in task.pieces or (task,):
            if piece.place is not None:
                self._scheduler.remove(piece, self._clock.now())
        task.pieces = ()

    def end(self, tasks: Sequence[Task], answer: Answer) -> None:
        """`tasks` are neighbours in a pack, and none of their rows is queued."""
        station = tasks[0].route.station
        station.waiting -= len(tasks)
        station.pool.waiting -= len(tasks)
        station.last_ended = self._clock.now()
        for task in tasks:
            task.done, task.pieces = True, ()
            del self.tasks[task.id]
            if not task.running:
                self.release(task)
        self.post(answer, station.queue.name)

    def release(self, task: Task) -> None:
        """Return the bytes of an ended request that no batch holds."""
        self.budget.held_bytes -= task.output_bytes + task.copy_bytes
        task.inputs = ()
        if hasattr(task, "parts"):
            task.parts.clear()
        self.let_go(task.pack)

    def let_go(self, pack: Pack) -> None:
        """A pack's inputs are one block of memory, which goes with its last holder."""
        pack.holders -= 1
        if not pack.holders:
            self.budget.held_bytes -= pack.held_bytes
            pack.held_bytes, pack.tasks = 0, ()

    def post(self, answer: Answer, queue: str | None) -> None:
        for observer in self._observers:
            observer.ended(answer, queue)
        self._outbox.setdefault(answer.pack.deliver, []).append(answer)

    def count(self, op: str, code: StatusCode, count: int = 1) -> None:
        for observer in self._observers:
            observer.ended_unqueued(op, code, count)

    def flush(self) -> None:
        """Deliver answers. It is a step of its own, so that no protocol runs while the engine's state is changing."""
        while self._outbox:
            deliver = next(iter(self._outbox))
            try:
                deliver(self._outbox.pop(deliver))
            except Exception:
                log.exception("answers could not be delivered")
