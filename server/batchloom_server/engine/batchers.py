"""The queues that Batch callers create by naming them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from batchloom_proto.errors import invalid, quoted, unavailable
from batchloom_proto.tensors import Array, memory_bytes
from batchloom_server.batching.scheduler import Slots
from batchloom_server.engine.clock import Alarm
from batchloom_server.engine.gateway import Gateway, as_rows
from batchloom_server.engine.routing import Destination
from batchloom_server.engine.tasks import Task
from batchloom_server.ops.base import Spec
from batchloom_server.ops.batch import BatchOp
from batchloom_server.settings.schema import Batching, SettingsError, inheriting
from batchloom_server.settings.sources import checked

IDLE_SECONDS = 60
_MAX_TENSORS = 1024

Scope = tuple[str, str]
"""(container, shared_name)"""


@dataclass(slots=True)
class _Batcher:
    batching: Batching
    share: Slots
    """Its `num_batch_threads`, as a limit on the server's workers. It starts no threads."""
    queues: dict[str, Destination] = field(default_factory=dict)
    calls: int = 0


class Batchers:
    """Holds at most `max_batchers` queues. A batcher goes when it has been idle a while, or when room is needed."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._settings = gateway.settings
        self.op = BatchOp()
        self._batchers: dict[Scope, _Batcher] = {}
        self._idle_since: dict[Scope, int] = {}  # Oldest first.
        self._alarm = Alarm(gateway.clock, self._drop_idle)
        self.queue_count = 0

    def grad_timeout_micros(self, scope: Scope) -> int:
        batcher = self._batchers.get(scope)
        return (batcher.batching if batcher else self._settings).grad_timeout_micros

    async def batch(
        self,
        scope: Scope,
        batching_queue: str,
        attributes: Mapping[str, Any],
        inputs: Mapping[str, Array],
        low_priority: bool,
        deadline: int | None,
        traceparent: str,
    ) -> Task:
        with self._gateway.screening(self.op.name):
            if len(inputs) > _MAX_TENSORS:
                raise invalid(f"in_tensors has {len(inputs)} tensors; the most is {_MAX_TENSORS}")
            plan = self.op.plan({name: Spec(x.dtype, x.shape) for name, x in inputs.items()}, None)
            batcher = self._find(scope, attributes)
            # The queue's name is a metric label, so it is not the caller's.
            destination = batcher.queues.get(batching_queue) or Destination.create(
                "", batcher.batching, self._gateway.shared_workers, batcher.share
            )
            route = destination.route(plan, self._settings, _row_bytes(inputs, plan.rows, batcher.batching))
            # Only a valid call fixes a batcher's settings.
            if batching_queue not in batcher.queues:
                self._make_room(scope)
                batcher.queues[batching_queue] = destination
                self.queue_count += 1
        self._batchers[scope] = batcher
        self._idle_since.pop(scope, None)
        batcher.calls += 1
        try:
            return await self._gateway.run(route, as_rows(route, inputs, 1), low_priority, deadline, traceparent)
        finally:
            batcher.calls -= 1
            if not batcher.calls:
                self._idle_since[scope] = self._gateway.clock.now()
                self._drop_idle()

    def _find(self, scope: Scope, attributes: Mapping[str, Any]) -> _Batcher:
        batcher = self._batchers.get(scope)
        if batcher is not None and all(getattr(batcher.batching, name) == given for name, given in attributes.items()):
            return batcher
        try:
            attributes = checked(Batching, attributes)
            if batcher is None:
                batching = inheriting(Batching, self._settings, attributes)
                threads = batching.num_batch_threads or self._settings.worker_count
                most = batching.row_limit or self.op.default_max_batch_size
                return _Batcher(replace(batching, max_batch_size=most, num_batch_threads=threads), Slots(threads))
        except SettingsError as error:
            raise invalid(str(error)) from None
        for name, given in attributes.items():
            if (fixed := getattr(batcher.batching, name)) != given:
                raise invalid(
                    f"{name}={quoted(given)} conflicts with {name}={quoted(fixed)}, "
                    f"which the first call to batcher {quoted(scope[1])} fixed"
                )
        return batcher

    def _make_room(self, keep: Scope) -> None:
        if self.queue_count < self._settings.max_batchers:
            return
        oldest = next((scope for scope in self._idle_since if scope != keep), None)
        if oldest is None:
            raise unavailable(f"all --max-batchers={self._settings.max_batchers} Batch queues are in use", 100)
        self._drop(oldest)

    def _drop_idle(self) -> None:
        now = self._gateway.clock.now()
        while self._idle_since:
            scope, since = next(iter(self._idle_since.items()))
            if now < since + IDLE_SECONDS * 10**9:
                self._alarm.set(since + IDLE_SECONDS * 10**9)
                return
            self._drop(scope)

    def _drop(self, scope: Scope) -> None:
        del self._idle_since[scope]
        self.queue_count -= len(self._batchers.pop(scope).queues)


def _row_bytes(inputs: Mapping[str, Array], rows: int, batching: Batching) -> int:
    """Rows of strings differ in size, so take the mean, or the first row where padding may copy it."""
    mean = -(-sum(map(memory_bytes, inputs.values())) // max(rows, 1))
    first = sum(memory_bytes(x[:1]) for x in inputs.values()) if batching.allowed_batch_sizes else 0
    return max(mean, first)
