"""The ops, queues and workers that one reading of the settings describes. A reload makes a new catalog."""

import asyncio
import logging
from collections.abc import Callable

from grpc import StatusCode

from batchloom_proto.errors import BatchloomError, invalid, quoted
from batchloom_proto.tensors import is_ragged
from batchloom_server.batching.scheduler import Slots
from batchloom_server.engine.requests import Ask
from batchloom_server.engine.routing import Route, Station, route
from batchloom_server.engine.workers import Pool
from batchloom_server.ops.base import Op, Spec, check_names
from batchloom_server.ops.function.imports import ModuleScope
from batchloom_server.ops.function.op import FunctionOp
from batchloom_server.ops.segment_max import SegmentMax
from batchloom_server.ops.top_k import TopK
from batchloom_server.settings.schema import OpSettings, Settings

log = logging.getLogger(__name__)

_MAX_ROUTES = 16384
_MAX_REMEMBERED_TEXT = 1024


class Catalog:
    def __init__(self, settings: Settings, changed: Callable[[Pool], None]) -> None:
        self.settings = settings
        self.modules = ModuleScope()
        self.ops: dict[str, Op] = {op.name: op for op in (TopK(), SegmentMax())}
        shared = Pool(self.ops["top_k"], settings.worker_count, changed)
        queues = {"": Station.create("", settings, shared)}
        for name, batching in settings.queues.items():
            queues[name] = Station.create(name, batching, shared, Slots(batching.num_batch_threads or shared.count))
        self.stations = dict.fromkeys(self.ops, queues)
        """By op, then by `batching_queue`."""
        self.pools = [shared]
        for name, own in settings.ops.items():
            self.ops[name] = op = FunctionOp(name, own, settings, self._needs_process(name, own))
            # Workers of its own, so that a slow function holds up no other op.
            self.pools.append(Pool(op, own.num_batch_threads or 1, changed))
            self.stations[name] = {"": Station.create("", own, self.pools[-1])}
        self._routes: dict[Ask, Route] = {}

    def _needs_process(self, name: str, own: OpSettings) -> bool:
        if own.workers == "process":
            return True
        if not isinstance(own.function, str) or self.modules.claim(own.function, own.directory):
            return False
        log.info("op %s runs in a process, since modules in %s have the names of others", name, own.directory)
        return True

    async def start(self) -> None:
        """Load all the ops side by side."""
        starts = [asyncio.create_task(pool.start()) for pool in self.pools]
        try:
            await asyncio.gather(*starts)
        finally:
            for start in starts:
                start.cancel()

    def op(self, name: str) -> Op:
        if name not in self.ops:
            raise BatchloomError(StatusCode.NOT_FOUND, f"there is no op {quoted(name)}; the ops are {list(self.ops)}")
        return self.ops[name]

    def route(self, ask: Ask) -> Route:
        found = self._routes.get(ask)
        if found is None:
            found = self._route(ask)
            if len(self._routes) >= _MAX_ROUTES:
                self._routes.clear()
            # A function says what it takes only once it has loaded.
            if found.plan.op.is_loaded and len(repr(ask.parameters)) <= _MAX_REMEMBERED_TEXT:
                self._routes[ask] = found
        return found

    def _route(self, ask: Ask) -> Route:
        op, stations = self.op(ask.op), self.stations[ask.op]
        if ask.batching_queue not in stations:
            named = quoted([name for name in stations if name])
            raise invalid(
                f"batching_queue {quoted(ask.batching_queue)} is not configured for {op.name}; it has {named}"
            )
        if ask.k is not None and not op.traits.takes_k:
            raise invalid(f"k={ask.k} is given, but {op.name} does not end in TopK")
        check_names(ask.outputs, "output")
        plan = op.plan(
            {name: Spec(dtype, shape) for name, dtype, shape in ask.specs}, ask.k, ask.outputs, ask.parameters
        )
        is_uneven = any(dtype.hasobject or is_ragged(shape) for _, dtype, shape in ask.specs)
        return route(plan, stations[ask.batching_queue], self.settings, is_uneven)
