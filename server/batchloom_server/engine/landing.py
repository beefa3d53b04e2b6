"""Turns what a batch gave into answers, checking outputs as they appear and putting split requests together."""

import asyncio
import functools
import operator
from collections.abc import Callable, Sequence

from batchloom_proto.errors import BatchloomError
from batchloom_server.engine import measuring
from batchloom_server.engine.execution import as_status
from batchloom_server.engine.ledger import Ledger
from batchloom_server.engine.requests import Answer, Ride, Run
from batchloom_server.engine.tasks import Piece, Task
from batchloom_server.ops.base import Member, Outcome, Outputs, Part
from batchloom_server.settings.schema import Settings

_MERGE_ON_LOOP_BYTES = 256 * 1024
_MERGE_ON_LOOP_PARTS = 64
_is_done = operator.attrgetter("done")


class Landing:
    def __init__(self, ledger: Ledger, settings: Settings, resume: Callable[[Callable[[], None]], None]) -> None:
        self._ledger = ledger
        self._settings = settings
        self._resume = resume

    def leave(self, task: Task) -> None:
        """A batch has let go of rows of this request."""
        task.running -= 1
        if task.done and not task.running:
            self._ledger.release(task)

    def whole(self, tasks: Sequence[Task], member: Member, outcome: Outcome, run: Run, start: int) -> None:
        first, ledger = tasks[0], self._ledger
        if isinstance(outcome, BatchloomError):
            for task in tasks:
                ledger.fail(task, outcome)
        else:
            rides = ((run, start, start + member.plan.rows),)
            answer = Answer(first.pack, first.position, len(tasks), None, outcome, member.ids, rides)
            if not any(map(_is_done, tasks)) and not self._refusal(first, answer):
                ledger.end(tasks, answer)
            else:
                for task, own in zip(tasks, answer.each()):
                    self._settle(task, self._refusal(task, own) or own)
        for task in tasks:
            self.leave(task)

    def _settle(self, task: Task, ending: Answer | BatchloomError) -> None:
        if isinstance(ending, BatchloomError):
            self._ledger.fail(task, ending)
        elif not task.done:
            self._ledger.end([task], ending)

    def _refusal(self, task: Task, answer: Answer) -> BatchloomError | None:
        if task.plan.op.traits.is_builtin:
            return None
        size = measuring.output_bytes(answer.outputs)
        return measuring.refuse_output(size, size, task.route, self._ledger.budget, self._settings)

    def part(self, piece: Piece, first: int, size: int, outcome: Outcome, ride: Ride) -> None:
        """Rows `first` to `first + size` of a piece are back."""
        task = piece.task
        if not hasattr(task, "parts"):
            task.parts, task.missing, task.collected_bytes = [], task.route.plan.rows, 0
        if isinstance(outcome, BatchloomError):
            self._ledger.fail(task, outcome)
        elif not task.done and (error := self._reserve(task, outcome, size, piece.rows - first - size)):
            self._ledger.fail(task, error)
        elif not task.done:
            rows = range(first, first + size) if piece.order is None else piece.order[first : first + size]
            task.parts.append((Part(rows, outcome), ride))
            task.missing -= size
            if not task.missing:
                return self._merge(task)
        self.leave(task)

    def _reserve(self, task: Task, outputs: Outputs, rows: int, rows_to_come: int) -> BatchloomError | None:
        """Make room for all that the request is now sure to come to, so that its first part can refuse it."""
        if task.plan.op.traits.is_builtin:
            return None
        budget = self._ledger.budget
        task.collected_bytes += measuring.output_bytes(outputs)
        size = task.collected_bytes
        if task.plan.op.traits.keeps_rows:
            size += rows_to_come * measuring.bytes_a_row([*outputs.values()], rows)
        if (growth := size - task.output_bytes) <= 0:
            return None
        if error := measuring.refuse_output(size, growth, task.route, budget, self._settings):
            return error
        task.output_bytes = size
        budget.held_bytes += growth
        return None

    def _merge(self, task: Task) -> None:
        """Its last batch still counts as holding it, until this is done."""
        parts = sorted([part for part, _ in task.parts], key=lambda part: int(part.rows[0]))
        rides: list[Ride] = []
        for _, (run, start, end) in sorted(task.parts, key=lambda each: (each[1][0].left_at, each[1][0].batch_id)):
            is_same_batch = rides and rides[-1][0] is run
            rides.append((run, rides.pop()[1] if is_same_batch else start, end))
        task.parts.clear()
        plan, inputs, first_row = task.route.plan, task.inputs, task.first_row

        def merged() -> Answer | BatchloomError:
            try:
                outputs = plan.op.merge(plan, inputs, first_row, parts)
            except Exception as failure:
                return as_status(failure, "merging")
            return Answer(task.pack, task.position, 1, None, outputs, (task.id,), rides)

        def settle(ending: Answer | BatchloomError) -> None:
            self._settle(task, ending)
            self.leave(task)

        if task.output_bytes <= _MERGE_ON_LOOP_BYTES and len(parts) <= _MERGE_ON_LOOP_PARTS:
            return settle(merged())
        merging = asyncio.get_running_loop().run_in_executor(None, merged)
        merging.add_done_callback(lambda done: self._resume(functools.partial(settle, done.result())))
