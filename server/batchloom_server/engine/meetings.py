"""Gives Batch's batchers, and the meeting place of Unbatch and UnbatchGrad, their workers and their clock."""

from collections.abc import Callable

from grpc import StatusCode

from batchloom_proto import errors
from batchloom_proto.errors import BatchloomError, invalid
from batchloom_proto.tensors import memory_bytes
from batchloom_server.engine.clock import Alarm, Clock
from batchloom_server.engine.ledger import Ledger
from batchloom_server.engine.requests import Pack
from batchloom_server.engine.routing import Route, Station, route
from batchloom_server.engine.workers import Pool
from batchloom_server.ops.base import Spec, dense
from batchloom_server.ops.batch.batchers import BatcherChoice, Batchers
from batchloom_server.ops.batch.op import BatchOp
from batchloom_server.ops.batch.rendezvous import Done, Rendezvous, Slice, Waiter
from batchloom_server.settings.schema import Settings

_MAX_TENSORS = 1024


class Meetings:
    """It outlasts reloads, since callers and not the settings make its queues."""

    def __init__(self, settings: Settings, clock: Clock, ledger: Ledger, changed: Callable[[Pool], None]) -> None:
        self._settings = settings
        self._clock = clock
        self._ledger = ledger
        self.pool = Pool(BatchOp(), settings.worker_count, changed)
        # A queue's name is a metric label, so it is not the caller's.
        self.batchers = Batchers(settings, lambda batching, share: Station.create("", batching, self.pool, share))
        self.rendezvous = Rendezvous(ledger.budget, settings.max_message_bytes)
        self._alarm = Alarm(clock, self._expire)

    def route(self, pack: Pack, choice: BatcherChoice) -> Route:
        specs = pack.ask.specs
        if len(specs) > _MAX_TENSORS:
            raise invalid(f"in_tensors has {len(specs)} tensors; the most is {_MAX_TENSORS}")
        plan = self.pool.op.plan({name: Spec(dtype, shape) for name, dtype, shape in specs}, None, (), ())
        has_strings = any(dtype.hasobject for _, dtype, _ in specs)

        def route_through(station: Station) -> Route:
            row_bytes = None
            if has_strings and plan.rows:
                # Rows of strings differ in size, so take the mean, or the first row where padding may copy it.
                inputs = [
                    dense(x).reshape(len(pack.callers) * plan.rows, -1)
                    for x in pack.inputs.values()
                    if 0 not in x.shape
                ]
                mean = -(-sum(map(memory_bytes, inputs)) // (len(pack.callers) * plan.rows))
                first = sum(memory_bytes(x[:1]) for x in inputs) if station.queue.allowed_batch_sizes else 0
                row_bytes = max(mean, first)
            return route(plan, station, self._settings, has_strings, row_bytes)

        found = self.batchers.enter(choice, pack.ask.batching_queue, pack.arrived, route_through)
        self._alarm.set(self.batchers.next_expiry())
        return found

    def meet(
        self, op: str, enter: Callable[[Rendezvous, int, Done], Waiter | None], done: Done
    ) -> Callable[[], None] | None:
        """Call `enter` with the rendezvous and the time, and count how it ends. If it waits, returns its cancel."""

        def counted(result: Slice | BatchloomError) -> None:
            self._ledger.count(op, result.code if isinstance(result, BatchloomError) else StatusCode.OK)
            done(result)

        try:
            waiter = enter(self.rendezvous, self._clock.now(), counted)
        except BatchloomError as error:
            counted(error.copy())
            return None
        self._alarm.set(self.rendezvous.next_expiry())
        return None if waiter is None else lambda: self.rendezvous.end(waiter, errors.cancelled())

    def _expire(self) -> None:
        for timed in (self.batchers, self.rendezvous):
            timed.expire(self._clock.now())
            self._alarm.set(timed.next_expiry())
