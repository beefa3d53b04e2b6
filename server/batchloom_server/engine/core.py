"""Admits requests, hands ready batches to workers, and ends every request exactly once.

All state belongs to the event loop. A worker is given a sealed batch and hands back outcomes.
"""

import asyncio
import contextlib
import functools
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Sequence

from grpc import StatusCode

from batchloom_proto import errors
from batchloom_proto.deadlines import Deadlines
from batchloom_proto.errors import BatchloomError
from batchloom_server.batching.budget import Budget
from batchloom_server.batching.scheduler import Departure, Reason, Scheduler
from batchloom_server.engine.clock import Alarm, Clock
from batchloom_server.engine.costs import BatchCosts
from batchloom_server.engine.observer import Observer
from batchloom_server.engine.tasks import Pack, Ride, Run, Task
from batchloom_server.engine.workers import Workers, as_status, assemble, execute
from batchloom_server.ops.base import Outcome, Outputs

log = logging.getLogger(__name__)

INLINE_WORK = 256 * 1024
"""A batch of up to this much work takes about 50 µs, less than the hand-off to a worker, and runs on the loop."""
_WORK_PER_OUTPUT_BYTE = 16  # An input byte is one unit.
_BATCHES_PER_TURN = 8  # After this many, the loop gets to read and write again.

DRAINING = errors.unavailable("the server is shutting down", 20)


class Engine:
    """Holds at most what `budget` allows. Past that, low-priority requests are shed and new ones refused."""

    def __init__(self, clock: Clock, budget: Budget, observers: Sequence[Observer] = ()) -> None:
        self._costs = BatchCosts()
        self.scheduler = Scheduler(self._costs.low_priority_rows)
        self.budget = budget
        self.observers = list(observers)
        self.inline_work = INLINE_WORK
        self.is_dead = False
        self.refusal: BatchloomError | None = None
        """Set once no more requests are admitted."""
        self._clock = clock
        self._loop = asyncio.get_running_loop()
        self._admitted: dict[int, Task] = {}
        self._deadlines = Deadlines(self._admitted)
        self._alarm = Alarm(clock, self._pump)
        self._batch_ids = itertools.count(1)
        self._running: dict[int, tuple[Workers, int]] = {}
        self._pump_is_due = False

    @property
    def request_count(self) -> int:
        return len(self._admitted)

    def is_stuck(self, after: int) -> bool:
        """Whether every worker of some pool has been on its batch for `after` nanoseconds."""
        now = self._clock.now()
        overdue = Counter(workers for workers, since in self._running.values() if now - since >= after)
        return any(count >= workers.count for workers, count in overdue.items())

    def submit(self, tasks: Sequence[Task]) -> None:
        """Admit or refuse each of one pack's tasks. Either way it is delivered, perhaps before this returns."""
        for observer in self.observers:
            observer.arrived(tasks)
        now = self._clock.now()
        no_room, refused = self.refusal, []
        for task in tasks:
            # Where one has found no room, the rest of its pack will find none. Under overload, that must be cheap.
            error = task.error or no_room or self._admit(task, now)
            if error is None:
                continue
            if error.pushback_ms is None:
                self.fail(task, error)
            else:
                no_room = task.error = error
                refused.append(task)
        if refused:
            self._end(refused, StatusCode.UNAVAILABLE)
        self.wake()

    def run_at_once(self, pack: Pack) -> Task | None:
        """Answer a whole pack now, as a batch of its own, if it is cheap and would leave a queue at once anyway.

        Nothing can expire or be cancelled in between, so its requests need no tasks of their own, which would cost
        several times what their kernel does. Returns one task with all their outputs, or None to have them submitted.
        """
        route, budget = pack.route, self.budget
        plan, queue, size = route.plan, route.queue, route.plan.rows * pack.count
        if not (plan.op.fixed_output_shapes and 0 < size <= route.limit):
            return None
        if queue.batch_timeout_micros or queue.batch_down or self._admitted or self.refusal or not queue.can_run():
            return None
        padded = queue.padded(size)
        work = padded * route.row_bytes + _WORK_PER_OUTPUT_BYTE * plan.output_bytes * pack.count
        if work > min(self.inline_work, budget.max_bytes - budget.held_bytes):
            return None
        task, began = Task(pack, 0, 0, None), self._clock.now()
        try:
            (outcome,) = plan.op.run(assemble(queue, (task,), (size,), 0))
            assert not isinstance(outcome, BatchloomError)
        except BaseException:
            return None  # The usual way finds out whose fault it is.
        reason = Reason.FULL if size == route.limit else Reason.TIMEOUT
        run = Run(next(self._batch_ids), size, padded, reason, began, self._clock.now() - began)
        self._costs.record(pack, run)
        task.outputs, task.rides, task.done = outcome, ((run, 0, size),), True
        members = [task] * pack.count
        for observer in self.observers:
            observer.ran(run, members)
            observer.ended(members, StatusCode.OK)
        return task

    def fail(self, task: Task, error: BatchloomError) -> None:
        """End a task now, wherever it is, unless it has ended. Rows that a worker holds count until it is done."""
        if task.done:
            return
        if task.place is not None:
            self.scheduler.remove(task, self._clock.now())
            self.wake()  # Low-priority rows may have been waiting for this batch.
        task.error = error
        self._end([task], error.code)

    def drain(self) -> None:
        """Refuse new requests, and send part-filled batches at once."""
        self.refusal = self.refusal or DRAINING
        self.scheduler.drain(self._clock.now())
        self.wake()

    def abandon(self, error: BatchloomError) -> None:
        """End everything that is still unanswered."""
        for task in list(self._admitted.values()):
            task.place = None if self.is_dead else task.place
            self.fail(task, error)

    def wake(self) -> None:
        """Look for ready batches once the loop has read whatever else has arrived."""
        if not self._pump_is_due:
            self._pump_is_due = True
            self._loop.call_soon(self._pump)

    def _admit(self, task: Task, now: int) -> BatchloomError | None:
        pack, budget, deadline = task.pack, self.budget, task.deadline
        route = pack.route
        if deadline is not None:
            if deadline <= now:
                return errors.expired()
            if route.queue.batch_timeout_micros:
                task.leave_by = self._costs.leave_by(route.signature, task.arrived, deadline)
        if not task.rows:
            self._settle(task, task.plan.op.answer_empty(task.plan))
            return None
        needed = task.output_bytes if pack.holders else task.output_bytes + pack.input_bytes
        if len(self._admitted) >= budget.max_requests or budget.held_bytes + needed > budget.max_bytes:
            refusal = self._make_room(needed, pack.low_priority)
            if refusal is not None:
                return refusal
        if not self.scheduler.add(task, route.queue, route.signature, pack.low_priority, now):
            # One message can fill a lane before idle workers have had a chance to take from it.
            if route.queue.can_run():
                self._pump()
            if not self.scheduler.add(task, route.queue, route.signature, pack.low_priority, now):
                limit = route.queue.max_enqueued_batches
                return errors.unavailable(f"the queue is full: it holds max_enqueued_batches={limit} batches")
        budget.held_bytes += task.output_bytes if pack.holders else task.output_bytes + pack.input_bytes
        pack.holders += 1
        self._admitted[task.id] = task
        if deadline is not None:
            self._deadlines.add(deadline, task.id)
        return None

    def _make_room(self, needed: int, low_priority: bool) -> BatchloomError | None:
        budget = self.budget
        while True:
            if len(self._admitted) >= budget.max_requests:
                full = f"the server holds --max-queued-requests={budget.max_requests} requests"
            elif budget.held_bytes + needed > budget.max_bytes:
                full = f"the server holds too much of --max-queued-bytes={budget.max_bytes}"
            else:
                return None
            victim = None if low_priority else self.scheduler.newest_low_priority()
            if victim is None:
                return errors.unavailable(full)
            self.fail(victim, errors.unavailable(f"shed for a high-priority request: {full}"))

    def _guarded(self, step: Callable[[], None]) -> None:
        """A fault in the engine's own bookkeeping leaves it in an unknown state, so it stops, visibly."""
        try:
            step()
        except Exception:
            log.exception("the engine failed and admits no more requests")
            self.is_dead = True
            self.refusal = errors.unavailable("the server has failed and needs a restart", 100)
            self.abandon(errors.internal())

    def _pump(self) -> None:
        self._pump_is_due = False
        if not self.is_dead:
            self._guarded(self._dispatch_ready)

    def _dispatch_ready(self) -> None:
        for _ in range(_BATCHES_PER_TURN):
            now = self._clock.now()
            for task in self._deadlines.due(now):
                self.fail(task, errors.expired())
            departure = self.scheduler.take(now)
            if departure is None:
                break
            for task in departure.items:
                task.running += 1
            self._dispatch(departure, now)
        else:
            self.wake()
        self._alarm.set(self.scheduler.next_wakeup())
        self._alarm.set(self._deadlines.earliest())

    def _dispatch(self, departure: Departure[Task], now: int) -> None:
        tasks, size = departure.items, sum(departure.sizes)
        route = tasks[0].pack.route
        padded = departure.queue.padded(size)
        batch_id = next(self._batch_ids)

        def run() -> Callable[[], None]:
            began = self._clock.now()
            outcomes = execute(departure.queue, tasks, departure.sizes, departure.skip)
            record = Run(batch_id, size, padded, departure.reason, now, self._clock.now() - began)
            return functools.partial(self._finish, departure, record, outcomes)

        def run_on_worker() -> None:
            finish = run()
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._finish_and_pump, finish)

        work = padded * route.row_bytes + _WORK_PER_OUTPUT_BYTE * sum([task.output_bytes for task in tasks])
        if work <= self.inline_work and route.plan.op.is_builtin:
            run()()
        else:
            self._running[batch_id] = (route.workers, now)
            route.workers.submit(run_on_worker)

    def _finish_and_pump(self, finish: Callable[[], None]) -> None:
        self._guarded(finish)
        self._pump()

    def _finish(self, departure: Departure[Task], run: Run, outcomes: Sequence[Outcome]) -> None:
        tasks = departure.items
        self._running.pop(run.batch_id, None)
        self._costs.record(tasks[0].pack, run)
        if tasks[0].plan.op.is_collective and self._rerun_without_leavers(departure):
            return
        self.scheduler.release(departure)
        for observer in self.observers:
            observer.ran(run, tasks)
        answered, end = [], 0
        for task, size, outcome in zip(tasks, departure.sizes, outcomes):
            start, end = end, end + size
            task.running -= 1
            if task.done:
                self._release(task)
            elif isinstance(outcome, BatchloomError):
                self.fail(task, outcome)
            elif size == task.rows:
                task.outputs, task.rides = outcome, ((run, start, end),)
                answered.append(task)
            else:
                self._collect_part(task, departure.skip, (run, start, end), outcome)
        if answered:
            self._end(answered, StatusCode.OK)

    def _rerun_without_leavers(self, departure: Departure[Task]) -> bool:
        """Nobody should be handed a batch that waits on a member who left while it was being joined."""
        staying = [task for task in departure.items if not task.done]
        if not 0 < len(staying) < len(departure.items):
            return False
        for task in departure.items:
            if task.done:
                task.running -= 1
                self._release(task)
        departure.items, departure.sizes = staying, [task.rows for task in staying]
        self._dispatch(departure, self._clock.now())
        return True

    def _collect_part(self, task: Task, first_row: int, ride: Ride, outputs: Outputs) -> None:
        if not hasattr(task, "parts"):
            task.parts = []
        task.parts.append((first_row, ride, outputs))
        if task.place is not None or task.running:
            return
        parts = sorted(task.parts, key=lambda part: part[0])
        task.parts.clear()
        task.rides = [ride for _, ride, _ in parts]
        task.running += 1

        def merged(merging: asyncio.Future[Outputs]) -> None:
            task.running -= 1
            failure = merging.exception()
            if task.done:
                self._release(task)
            else:
                self._settle(task, as_status(failure, "merging") if failure else merging.result())

        pieces = [(row, outputs) for row, _, outputs in parts]
        self._loop.run_in_executor(None, task.plan.op.merge, task, pieces).add_done_callback(merged)

    def _settle(self, task: Task, outcome: Outcome) -> None:
        if isinstance(outcome, BatchloomError):
            self.fail(task, outcome)
        else:
            task.outputs = outcome
            self._end([task], StatusCode.OK)

    def _end(self, tasks: Sequence[Task], code: StatusCode) -> None:
        for task in tasks:
            task.done = True
            if self._admitted.pop(task.id, None) is not None:
                self._release(task)
            task.pack.deliver(task)
        for observer in self.observers:
            observer.ended(tasks, code)

    def _release(self, task: Task) -> None:
        """Return an ended task's bytes, once no worker holds its rows."""
        if task.running:
            return
        pack = task.pack
        pack.holders -= 1
        self.budget.held_bytes -= task.output_bytes if pack.holders else task.output_bytes + pack.input_bytes
