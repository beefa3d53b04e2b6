"""The way into the engine for every protocol: finds the op and queue, validates, and makes tasks."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from grpc import StatusCode

from batchloom_proto import errors
from batchloom_proto.errors import BatchloomError, invalid, quoted, too_large
from batchloom_proto.tensors import Array, DType, Shape, memory_bytes
from batchloom_server.batching.assembly import Rows
from batchloom_server.batching.scheduler import Slots
from batchloom_server.engine.clock import Clock
from batchloom_server.engine.core import Engine
from batchloom_server.engine.routing import Destination
from batchloom_server.engine.tasks import Pack, Route, Task
from batchloom_server.engine.workers import Workers
from batchloom_server.ops.base import Op, Spec
from batchloom_server.ops.function import FunctionOp
from batchloom_server.ops.segment_max import SegmentMax
from batchloom_server.ops.top_k import TopK
from batchloom_server.settings.schema import Settings

NamedSpecs = tuple[tuple[str, DType, Shape], ...]


class Gateway:
    def __init__(self, settings: Settings, engine: Engine, clock: Clock) -> None:
        self.settings = settings
        self.engine = engine
        self.clock = clock
        self._loop = asyncio.get_running_loop()
        self.shared_workers = Workers("worker", settings.worker_count)
        queues = {"": Destination.create("", settings, self.shared_workers)}
        for name, batching in settings.queues.items():
            share = Slots(batching.num_batch_threads or settings.worker_count)
            queues[name] = Destination.create(name, batching, self.shared_workers, share)
        self.ops: dict[str, Op] = {op.name: op for op in (TopK(), SegmentMax())}
        self.destinations = dict.fromkeys(self.ops, queues)
        """By op, then by `batching_queue`."""
        for name, own in settings.ops.items():
            # Workers of its own, so that a slow function holds up no other op.
            workers = Workers(name, own.num_batch_threads or 1)
            self.ops[name] = FunctionOp(name, own, workers.count, settings.max_message_bytes)
            self.destinations[name] = {"": Destination.create("", own, workers)}
        self.route = functools.lru_cache(4096)(self._route)

    def op(self, name: str) -> Op:
        if name not in self.ops:
            raise BatchloomError(StatusCode.NOT_FOUND, f"there is no op {quoted(name)}; the ops are {list(self.ops)}")
        return self.ops[name]

    def _route(self, op_name: str, specs: NamedSpecs, k: int | None, batching_queue: str) -> Route:
        op = self.op(op_name)
        queues = self.destinations[op_name]
        if batching_queue not in queues:
            named = quoted([name for name in queues if name])
            raise invalid(f"batching_queue {quoted(batching_queue)} is not configured for {op_name}; it has {named}")
        if k is not None and not op.takes_k:
            raise invalid(f"k={k} is given, but {op_name} does not end in TopK")
        plan = op.plan({name: Spec(dtype, shape) for name, dtype, shape in specs}, k)
        route = queues[batching_queue].route(plan, self.settings, plan.row_bytes)
        route.omits_strings = any(dtype.hasobject for _, dtype, _ in specs)
        sizes_are_known = op.fixed_output_shapes and not route.omits_strings
        route.fits_alone = sizes_are_known and plan.output_bytes <= self._room_for_output(route.input_bytes)
        return route

    def _room_for_output(self, input_bytes: int) -> int:
        return min(self.settings.max_message_bytes, self.settings.max_queued_bytes - input_bytes)

    def tasks(self, pack: Pack, tags: Sequence[int], deadlines: Sequence[int | None]) -> list[Task]:
        """The pack's requests, ready for `engine.submit`. One that must be refused has its `error` set."""
        plan, settings = pack.route.plan, self.settings
        tasks = list(map(Task, [pack] * pack.count, range(pack.count), tags, deadlines))
        input_bytes = pack.route.input_bytes * pack.count
        if pack.route.omits_strings:
            input_bytes += sum(memory_bytes(x) - x.nbytes for x in pack.inputs if isinstance(x, np.ndarray))
        pack.input_bytes = input_bytes
        most = self._room_for_output(input_bytes)
        for task, size in zip(tasks, plan.op.output_sizes(plan, pack.inputs, pack.count)):
            if isinstance(size, BatchloomError):
                task.error = size
            elif size <= most:
                task.output_bytes = size
            elif size > settings.max_message_bytes:
                task.error = too_large("the output", size, settings.max_message_bytes, "--max-message-bytes")
            else:
                needed = input_bytes + size
                task.error = too_large("the request", needed, settings.max_queued_bytes, "--max-queued-bytes")
        return tasks

    async def call(
        self,
        op_name: str,
        inputs: Mapping[str, Array],
        *,
        k: int | None = None,
        batching_queue: str = "",
        low_priority: bool = False,
        deadline: int | None = None,
        traceparent: str = "",
    ) -> Task:
        """Run one request with C-contiguous inputs. Raises BatchloomError, and is counted whatever happens."""
        try:
            route = self.route(
                op_name, tuple([(name, x.dtype, x.shape) for name, x in inputs.items()]), k, batching_queue
            )
        except BatchloomError as error:
            self.count_unqueued(op_name, error.code)
            raise
        return await self.run(route, as_rows(route, inputs, 1), low_priority, deadline, traceparent)

    async def run(
        self, route: Route, rows: Sequence[Rows], low_priority: bool, deadline: int | None, traceparent: str
    ) -> Task:
        """Like `call`, on a route already found. Cancelling it takes the request out of the queue."""
        ended: asyncio.Future[None] = self._loop.create_future()

        def deliver(_: Task) -> None:
            if not ended.done():
                ended.set_result(None)

        pack = Pack(route, rows, 1, low_priority, self.clock.now(), deliver, traceparent)
        if route.fits_alone:
            task = Task(pack, 0, 0, deadline)
            pack.input_bytes, task.output_bytes = route.input_bytes, route.plan.output_bytes
        else:
            (task,) = self.tasks(pack, (0,), (deadline,))
        self.engine.submit((task,))
        try:
            await ended
        except asyncio.CancelledError:
            # gRPC cancels the handler when the deadline passes, too.
            is_late = deadline is not None and deadline - self.clock.now() < 2_000_000
            self.engine.fail(task, errors.expired() if is_late else errors.cancelled())
            raise
        if task.error is not None:
            raise task.error.copy()
        return task

    def count_unqueued(self, op_name: str, code: StatusCode, count: int = 1) -> None:
        for observer in self.engine.observers:
            observer.ended_unqueued(op_name, code, count)

    @contextlib.contextmanager
    def screening(self, op_name: str) -> Iterator[None]:
        """Counts a request that an adapter refuses before it gets to `call`."""
        try:
            yield
        except BatchloomError as error:
            self.count_unqueued(op_name, error.code)
            raise


def as_rows(
    route: Route, inputs: Mapping[str, Array], count: int, elsewhere: Callable[[str, Shape], Rows] | None = None
) -> list[Rows]:
    """The inputs of `count` requests, in the op's order and shaped as rows. `elsewhere` gives any not in `inputs`."""
    rows: list[Rows] = []
    for name, (dtype, row_shape) in route.plan.row_specs.items():
        shape = (count * route.plan.rows, *row_shape)
        if not route.plan.rows:
            rows.append(np.empty(shape, dtype))
        elif elsewhere is None or name in inputs:
            rows.append(inputs[name].reshape(shape))
        else:
            rows.append(elsewhere(name, shape))
    return rows
