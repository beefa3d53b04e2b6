"""Puts each request of a pack in its queue, or refuses it."""

from collections.abc import Callable, Hashable

from batchloom_proto import errors
from batchloom_proto.errors import BatchloomError
from batchloom_server.batching.scheduler import Refusal, Scheduler
from batchloom_server.engine import measuring, routing
from batchloom_server.engine.clock import Clock
from batchloom_server.engine.ledger import Ledger
from batchloom_server.engine.requests import Answer
from batchloom_server.engine.tasks import Cutting, Piece, Sized, Task
from batchloom_server.settings.schema import Settings

TOO_LATE = errors.expired("the request could not have been answered before its deadline")
_EXPIRED = errors.expired()


class Admission:
    """Holds at most what the budget allows. Past that, requests are shed or refused, with pushback."""

    def __init__(
        self,
        clock: Clock,
        ledger: Ledger,
        scheduler: Scheduler[Piece],
        settings: Settings,
        dispatch: Callable[[], None],
    ) -> None:
        """`dispatch` hands ready batches to free workers."""
        self._clock = clock
        self._ledger = ledger
        self._scheduler = scheduler
        self._settings = settings
        self._dispatch = dispatch

    def admit(self, sized: Sized) -> None:
        pack, route, _, input_bytes, output_bytes, _ = sized
        ledger, timeouts, now = self._ledger, pack.timeouts, self._clock.now()
        tasks: list[Task | None] = [None] * len(input_bytes)
        pack.tasks, pack.holders = tasks, 1  # Held by this call too, since its first requests may end during it.
        refusals: list[Answer] = []
        full: dict[Hashable, BatchloomError] = {}
        for position, size in enumerate(output_bytes):
            timeout = timeouts[position] if timeouts else None
            deadline = None if timeout is None else pack.arrived + timeout
            if isinstance(size, BatchloomError):
                error: BatchloomError | None = size
            elif deadline is not None and deadline <= now:
                error = _EXPIRED
            # Where one has found no room, its caller's others will find none. Under overload, that must be cheap.
            elif not (full and (error := full.get(pack.callers[position].peer()))):
                task = Task(sized, position, deadline)
                error = self._enqueue(task, input_bytes[position], now)
                if error is None:
                    ledger.admit(task, input_bytes[position])
                    tasks[position] = task
                    continue
                if error.pushback_ms is not None:
                    full[task.caller] = error
            if refusals and (last := refusals[-1]).error is error and last.first + last.count == position:
                last.count += 1
            else:
                refusals.append(Answer(pack, position, 1, error, {}))

        for answer in refusals:
            ledger.post(answer, route.station.queue.name)
            # Their rows stay in memory beside those of the admitted ones.
            stranded = sum(input_bytes[answer.first : answer.first + answer.count])
            pack.held_bytes += stranded
            ledger.budget.held_bytes += stranded
        ledger.let_go(pack)

    def _enqueue(self, task: Task, input_bytes: int, now: int) -> BatchloomError | None:
        ledger, scheduler = self._ledger, self._scheduler
        queue, low = task.route.station.queue, task.pack.ask.low_priority
        needed = min(input_bytes + task.output_bytes + task.copy_bytes, ledger.budget.max_bytes)
        while full := measuring.lack_of_room(ledger.budget, len(ledger.tasks), needed):
            victim = scheduler.victim(task.caller, low)
            # One that has begun to run may not be told to try again.
            if victim is None or (victim.plan.op.traits.has_side_effects and victim.task.has_begun):
                return errors.unavailable(full, ledger.pushback_ms())
            why = "a high-priority request" if victim.task.pack.ask.low_priority and not low else "another caller"
            ledger.fail(victim.task, errors.unavailable(f"shed for {why}: {full}", ledger.pushback_ms()))
        if task.plan.has_lengths:
            try:
                self._cut(task)
            except BatchloomError as error:
                return error.copy()
        pieces = task.pieces or (task,)
        if task.deadline is not None and task.rows > 1:
            task.strain = scheduler.strain(pieces, queue, pieces[0].plan.signature, low, now)
            if task.strain and not queue.gate(task, low).admits(task.caller, task.strain, now):
                ledger.unqueue(task)
                return TOO_LATE
        for piece in pieces:
            refusal = scheduler.add(piece, queue, piece.plan.signature, low, now)
            if refusal is Refusal.FULL and not task.pieces and queue.can_run():
                self._dispatch()  # One message can fill a lane before idle workers have had a chance to take from it.
                refusal = scheduler.add(piece, queue, piece.plan.signature, low, now)
            if refusal is not None:
                ledger.unqueue(task)
                if refusal is Refusal.TOO_LATE:
                    return TOO_LATE
                full = f"the queue is full: it holds max_enqueued_batches={queue.max_enqueued_batches} batches"
                return errors.unavailable(full, ledger.pushback_ms(queue))
        return None

    def _cut(self, task: Task) -> None:
        """Give a request its length, or cut it into pieces that each have one."""
        route, plan = task.route, task.plan
        queue = route.station.queue
        # Pieces of one lane would each take one of its places, and could never all fit.
        sort = queue.self_sizing and queue.max_enqueued_batches is None
        shares = plan.op.shares(plan, task.inputs, task.position, queue.can_split, sort)
        limits = [
            route.limit
            if share.plan is plan
            else routing.row_limit(share.plan, route.station, self._settings, share.plan.row_bytes)
            for share in shares
        ]
        if len(shares) == 1:
            task.hold(shares[0], limits[0])
        else:
            task.pieces = [Cutting(task, share, limit) for share, limit in zip(shares, limits)]
