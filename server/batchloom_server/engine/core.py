"""The engine's one way in, and its turn: gather what has arrived, start the batches that are ready, deliver answers.

All its state belongs to the event loop. A worker is given a sealed batch and hands back outcomes.
"""

import asyncio
import logging
from collections.abc import Callable

from batchloom_proto import errors
from batchloom_proto.errors import BatchloomError
from batchloom_server.batching.budget import Budget
from batchloom_server.batching.scheduler import Scheduler
from batchloom_server.engine import measuring
from batchloom_server.engine.admission import Admission
from batchloom_server.engine.catalog import Catalog
from batchloom_server.engine.clock import Alarm, Clock
from batchloom_server.engine.dispatch import Dispatcher
from batchloom_server.engine.execution import as_status, no_worker
from batchloom_server.engine.gathering import Gathering
from batchloom_server.engine.landing import Landing
from batchloom_server.engine.ledger import Ledger
from batchloom_server.engine.meetings import Meetings
from batchloom_server.engine.observer import Observer
from batchloom_server.engine.requests import Answer, Pack
from batchloom_server.engine.routing import Route
from batchloom_server.engine.tasks import Piece, request_ids
from batchloom_server.engine.workers import Pool
from batchloom_server.settings.schema import Settings

log = logging.getLogger(__name__)

_BATCHES_PER_TURN = 64  # After this many, the loop gets to read and write again.
_CANCELLED_BY_DEADLINE = 2_000_000  # gRPC cancels a call when its deadline passes, a moment before ours may.

DRAINING = errors.unavailable("the server is shutting down", 20)


class Engine:
    def __init__(self, settings: Settings, clock: Clock) -> None:
        self.settings = settings
        """As at the start. What a reload can change is in `catalog.settings`."""
        self.clock = clock
        self.observers: list[Observer] = []
        self.scheduler: Scheduler[Piece] = Scheduler()
        self.budget = Budget(settings.max_queued_bytes, settings.max_queued_requests)
        self._ledger = ledger = Ledger(clock, self.budget, self.scheduler, self.observers)
        self.budget.pushback_ms = ledger.pushback_ms
        landing = Landing(ledger, settings, self._resume)
        self.dispatcher = Dispatcher(clock, ledger, self.scheduler, landing, self.observers, self._resume)
        admission = Admission(clock, ledger, self.scheduler, settings, self._dispatch)
        self._gathering = Gathering(ledger, self.dispatcher, admission)
        self.catalog = Catalog(settings, self._pool_changed)
        self.generation = 0
        """How many reloads have succeeded."""
        self.meetings = Meetings(settings, clock, ledger, self._pool_changed)
        self.is_dead = False
        self.refusal: BatchloomError | None = None
        """Set once no more requests are admitted."""
        self._retired: list[Pool] = []
        self._loop = asyncio.get_running_loop()
        self._alarm = Alarm(clock, self._turn)
        self._is_turn_due = False

    @property
    def request_count(self) -> int:
        return len(self._ledger.tasks)

    @property
    def pools(self) -> list[Pool]:
        return [*self.catalog.pools, self.meetings.pool]

    @property
    def is_retiring(self) -> bool:
        """Whether ops that a reload has replaced still have requests to answer."""
        return bool(self._retired)

    def submit(self, pack: Pack) -> None:
        """The one way in. Never raises, and delivers nothing before it returns.

        Light packs wait for the end of the loop's turn, so that all of them that it brought run together.
        """
        pack.arrived = self.clock.now()
        for observer in self.observers:
            observer.arrived(pack)
        self._wake()
        route = None
        try:
            if self.refusal:
                raise self.refusal.copy()
            ask = pack.ask
            route = self.meetings.route(pack, ask.batcher) if ask.batcher else self.catalog.route(ask)
            if not route.plan.rows:
                return self._answer_empty(pack, route)
            sized = measuring.measure(pack, route, self.settings)
        except Exception as failure:
            answer = Answer(pack, 0, len(pack.callers), as_status(failure, "reading a request"), {})
            return self._ledger.post(answer, route.station.queue.name if route else None)
        finally:
            pack.inputs = {}
        try:
            self._gathering.take(sized)
        except Exception:
            self._die()

    def cancel(self, pack: Pack, position: int) -> None:
        """Its caller has gone. A request that has ended, or will in this turn, is left alone."""
        if pack.tasks and (task := pack.tasks[position]):
            is_late = task.deadline is not None and task.deadline - self.clock.now() < _CANCELLED_BY_DEADLINE
            self._ledger.fail(task, errors.expired() if is_late else errors.cancelled())
            self._wake()

    def count_refusal(self, op_name: str, error: BatchloomError, count: int = 1) -> None:
        """For requests that could not be read, and so came in no pack."""
        self._ledger.count(op_name, error.code, count)

    async def start(self) -> None:
        """Load the ops. Until one has loaded, its requests are admitted and wait."""
        await self.meetings.pool.start()
        await self.catalog.start()

    async def reload(self, settings: Settings) -> None:
        """Load other ops and queues beside the present ones, and then send new requests to them.

        Requests that were already admitted are answered by the ops that admitted them. A failure changes nothing.
        """
        restore = self.catalog.modules.withdraw()
        new = Catalog(settings, self._pool_changed)
        try:
            await new.start()
        except BaseException:
            for pool in new.pools:
                self._loop.run_in_executor(None, pool.close)
            new.modules.withdraw()
            restore()
            raise
        self._retired += self.catalog.pools
        self.catalog, self.meetings.batchers.settings = new, settings
        self.generation += 1
        self._wake()

    def drain(self) -> None:
        """Refuse new requests, and send part-filled batches at once."""
        self.refusal = self.refusal or DRAINING
        self.scheduler.drain(self.clock.now())
        self._turn()

    def abandon(self, error: BatchloomError) -> None:
        """End everything that is still unanswered."""
        for task in list(self._ledger.tasks.values()):
            if self.is_dead:
                task.place, task.pieces = None, ()
            self._ledger.fail(task, error)
        self.meetings.rendezvous.abandon(error)
        self._ledger.flush()

    def close(self) -> None:
        for pool in (*self._retired, *self.pools):
            pool.close()
        self.catalog.modules.withdraw()

    def _answer_empty(self, pack: Pack, route: Route) -> None:
        outcome = route.plan.op.answer_empty(route.plan)
        if isinstance(outcome, BatchloomError):
            raise outcome
        for position in range(len(pack.callers)):
            answer = Answer(pack, position, 1, None, outcome, (next(request_ids),))
            self._ledger.post(answer, route.station.queue.name)

    def _fail_all(self, pool: Pool, error: BatchloomError) -> None:
        for task in [task for task in self._ledger.tasks.values() if task.route.station.pool is pool]:
            self._ledger.fail(task, error)
        self.dispatcher.forget(pool)

    def _pool_changed(self, pool: Pool) -> None:
        if pool.is_broken:
            self._fail_all(pool, no_worker(pool.op.name))
        self._wake()

    def _wake(self) -> None:
        """Take a turn once the loop has read whatever else has arrived."""
        if not self._is_turn_due:
            self._is_turn_due = True
            self._loop.call_soon(self._turn)

    def _resume(self, step: Callable[[], None]) -> None:
        self._guarded(step)
        self._turn()

    def _turn(self) -> None:
        self._is_turn_due = False
        if self._gathering.lots:
            self._guarded(self._gathering.run)
        if self._ledger.tasks or self._retired or self.dispatcher.is_retrying:
            self._guarded(self._dispatch)
        self._ledger.flush()

    def _dispatch(self) -> None:
        for _ in range(_BATCHES_PER_TURN):
            if not self.dispatcher.step():
                break
        else:
            self._wake()
        self._alarm.set(self.scheduler.next_wakeup())
        self._alarm.set(self._ledger.deadlines.earliest())
        if self._retired and not self._gathering.lots:
            self._close_retired()

    def _close_retired(self) -> None:
        """Close the ops that a reload replaced, once they have answered everything or are stuck."""
        now, patience = self.clock.now(), int(self.settings.stuck_after_seconds * 1e9)
        for pool in list(self._retired):
            stuck_for = pool.stuck_for(now)
            if (pool.waiting or pool.slots.busy) and stuck_for < patience:
                self._alarm.set(now + patience - stuck_for)
                continue
            self._retired.remove(pool)
            self._fail_all(pool, errors.unavailable(f"op {pool.op.name} was stuck, and a reload has replaced it"))
            self._loop.run_in_executor(None, pool.close)  # Ending a large process takes a while.

    def _guarded(self, step: Callable[[], None]) -> None:
        try:
            if not self.is_dead:
                step()
        except Exception:
            self._die()

    def _die(self) -> None:
        """A fault in the engine's own bookkeeping leaves it in an unknown state, so it stops, visibly."""
        log.exception("the engine failed and admits no more requests")
        self.is_dead = True
        self.refusal = errors.unavailable("the server has failed and needs a restart", 100)
        self.abandon(errors.internal())
