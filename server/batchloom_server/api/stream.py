"""The Stream RPC: many tagged requests a message, answered in any order."""

import asyncio
import logging
import random
from collections.abc import AsyncIterator, Hashable, Iterator, Sequence

from batchloom_proto import errors, tensors
from batchloom_proto.errors import BatchloomError, invalid
from batchloom_proto.tensors import Shape
from batchloom_proto.v1 import batchloom_pb2 as pb
from batchloom_proto.wire import MAX_TAGS, SERVICE, SHARED_MEMORY_HEADER
from batchloom_server.api.messages import OpRequest, add_receipts, contents_of, is_low
from batchloom_server.api.outlet import Outlet
from batchloom_server.api.rpc import Methods, Rpc, Send, Streaming, parse
from batchloom_server.batching.assembly import Rows
from batchloom_server.gateway import Gateway, as_rows
from batchloom_server.shared_memory import Region, SharedRows
from batchloom_server.tasks import Pack, Task

log = logging.getLogger(__name__)

_MESSAGE_BYTES = 2**20  # Replies are not packed past this, well under the 4 MiB that clients take by default.
_REPLY_BYTES = 64  # Beside its outputs.
_CALLS_PER_TURN = 256  # After this many of one message, other streams get a turn.
_CLOSING = pb.StreamResponse(closing=True).SerializeToString()


class StreamApi:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._outlets: set[Outlet] = set()

    @property
    def stream_count(self) -> int:
        return len(self._outlets)

    def methods(self) -> Methods:
        return {f"/{SERVICE}/Stream": Streaming(self._stream)}

    def drain(self) -> None:
        for outlet in self._outlets:
            outlet.put(_CLOSING)
            outlet.leave()

    def _new_region(self) -> Region | None:
        settings = self._gateway.settings
        try:
            return (
                Region(settings.shared_memory_dir, int(settings.socket_mode, 8)) if settings.shared_memory_dir else None
            )
        except OSError as error:
            log.warning("a stream goes without shared memory: %s", error)
            return None

    async def _stream(self, requests: AsyncIterator[bytes], send: Send, rpc: Rpc) -> None:
        gateway = self._gateway
        if gateway.engine.refusal is not None:
            raise gateway.engine.refusal.copy()
        region = self._new_region() if rpc.header(SHARED_MEMORY_HEADER) else None
        session = _Session(gateway, send, region)
        welcome = pb.Welcome(
            max_message_bytes=gateway.settings.max_message_bytes,
            ops_with_side_effects=[name for name, op in gateway.ops.items() if op.has_side_effects],
            region=str(region.path) if region else "",
        )
        session.outlet.put(pb.StreamResponse(welcome=welcome).SerializeToString())
        aging = None
        if age := gateway.settings.max_connection_age_seconds:
            aging = asyncio.get_running_loop().call_later(age * random.uniform(0.9, 1.1), session.outlet.put, _CLOSING)
        self._outlets.add(session.outlet)
        try:
            await session.outlet.run(session.read(requests))
        finally:
            self._outlets.remove(session.outlet)
            session.close()
            if aging:
                aging.cancel()


class _Session:
    def __init__(self, gateway: Gateway, send: Send, region: Region | None) -> None:
        self.outlet = Outlet(gateway.engine, send, self._encode)
        self._gateway = gateway
        self._region = region
        self._by_tag: dict[int, Task] = {}

    def close(self) -> None:
        if self._region:
            self._region.unlink()
        self._region = None
        self._by_tag.clear()

    async def read(self, requests: AsyncIterator[bytes]) -> None:
        async for raw in requests:
            await self._receive(parse(pb.StreamRequest, raw))
            del raw  # An idle stream must not keep its last message.
            await self.outlet.has_room()

    async def _receive(self, message: pb.StreamRequest) -> None:
        arrived = self._gateway.clock.now()
        if message.region_opened and self._region:
            self._region.unlink()
        for number, calls in enumerate(message.calls, 1):
            if tasks := self._tasks(calls, arrived):
                await self.outlet.submit(tasks)
            if number % _CALLS_PER_TURN == 0:
                await asyncio.sleep(0)
                await self.outlet.has_room()
        for tag in message.cancel:
            if task := self._by_tag.get(tag):
                self._gateway.engine.fail(task, errors.cancelled())

    def _tasks(self, calls: pb.Calls, arrived: int) -> list[Task]:
        """The tasks for one entry of a message. If it is malformed, its tags are answered here."""
        if len(calls.tags) > MAX_TAGS or not calls.tags:
            # Without usable tags there is nobody to answer, so the stream itself ends.
            raise invalid(f"calls.tags has {len(calls.tags)} entries; it needs from 1 to {MAX_TAGS}")
        tags, timeouts, op_name = calls.tags[:], calls.timeout_micros[:], ""
        try:
            kind = calls.WhichOneof("request")
            if kind is None:
                raise invalid("calls has no request; set top_k, segment_max or call")
            request: OpRequest = getattr(calls, kind)
            op_name, fields, k = contents_of(request)
            if timeouts and len(timeouts) != len(tags):
                raise invalid(f"timeout_micros has {len(timeouts)} entries for {len(tags)} tags; give one each or none")
            specs = tuple([(name, *tensors.layout(tensor, name)[:2]) for name, tensor in fields.items()])
            route = self._gateway.route(op_name, specs, k, request.batching_queue)
            inline = {
                name: tensors.decode_packed(tensor, name, len(tags))
                for name, tensor in fields.items()
                if not (self._region and tensor.shared_offsets)
            }

            def shared(name: str, shape: Shape) -> Rows:
                rows = self._shared_rows(name, fields[name], shape, len(tags))
                return rows.copy() if name in route.plan.op.inspected_inputs else rows

            inputs = as_rows(route, inline, len(tags), shared)
            low_priority = is_low(request.priority)
        except BatchloomError as error:
            self._gateway.count_unqueued(op_name, error.code, len(tags))
            response = pb.StreamResponse()
            _add_error(response, tags, error)
            self.outlet.put(response.SerializeToString())
            return []
        pack = Pack(route, inputs, len(tags), low_priority, arrived, self.outlet.deliver, calls.traceparent)
        deadlines = [arrived + micros * 1000 if micros else None for micros in timeouts] or [None] * len(tags)
        tasks = self._gateway.tasks(pack, tags, deadlines)
        self._by_tag.update(zip(tags, tasks))
        return tasks

    def _shared_rows(self, name: str, tensor: pb.Tensor, shape: Shape, count: int) -> SharedRows:
        assert self._region is not None
        dtype, _, size = tensors.layout(tensor, name)
        if dtype.hasobject or tensor.content or tensors.lists_used(tensor):
            raise invalid(f"{name} has shared_offsets, so it must hold numbers and have no other elements")
        if len(tensor.shared_offsets) != count:
            raise invalid(f"{name} has {len(tensor.shared_offsets)} shared_offsets for {count} tags; give one each")
        limit = self._gateway.settings.max_message_bytes
        if count * size * dtype.itemsize > limit:
            raise errors.too_large(name, count * size * dtype.itemsize, limit, "--max-message-bytes")
        return SharedRows(self._region, name, tensor.shared_offsets[:], dtype, shape)

    def _encode(self, tasks: Sequence[Task]) -> Iterator[bytes]:
        for task in tasks:
            self._by_tag.pop(task.tag, None)
        response, size = pb.StreamResponse(), 0
        for group in _alike(tasks):
            error = group[0].error
            each = _REPLY_BYTES + (
                len(error.message) if error else sum(map(tensors.memory_bytes, group[0].outputs.values()))
            )
            step = max(1, _MESSAGE_BYTES // each)
            for start in range(0, len(group), step):
                part = group[start : start + step]
                if size and size + each * len(part) > _MESSAGE_BYTES:
                    yield response.SerializeToString()
                    response, size = pb.StreamResponse(), 0
                size += each * len(part)
                if error:
                    _add_error(response, [task.tag for task in part], error)
                else:
                    _add_answers(response, part)
        yield response.SerializeToString()


def _alike(tasks: Sequence[Task]) -> list[list[Task]]:
    """Tasks in groups that can share a Replies: the same error, or the same receipts and output shapes."""
    groups: dict[Hashable, list[Task]] = {}
    for task in tasks:
        key: Hashable
        if task.error is not None:
            key = task.error.args
        elif len(task.rides) != 1:
            key = task
        elif task.plan.op.fixed_output_shapes:
            key = (task.pack, task.rides[0][0].batch_id)
        else:
            layouts = [(name, output.dtype, output.shape) for name, output in task.outputs.items()]
            key = (task.pack, task.rides[0][0].batch_id, *layouts)
        if key in groups:
            groups[key].append(task)
        else:
            groups[key] = [task]
    return list(groups.values())


def _add_error(response: pb.StreamResponse, tags: Sequence[int], error: BatchloomError) -> None:
    status = pb.Error(code=error.code.value[0], message=error.message, retry_pushback_ms=error.pushback_ms)
    response.replies.add(tags=tags, error=status)


def _add_answers(response: pb.StreamResponse, tasks: Sequence[Task]) -> None:
    first = tasks[0]
    replies = response.replies.add(
        tags=[task.tag for task in tasks],
        ids=[task.id for task in tasks],
        batch_index=[number for task in tasks for _, start, end in task.rides for number in (task.id, start, end)],
    )
    for name, output in first.outputs.items():
        tensor = replies.outputs[name]
        tensors.encode_layout(tensor, output.dtype, output.shape)
        tensors.encode_elements(tensor, [task.outputs[name] for task in tasks])
    add_receipts(replies, first.rides, first.arrived)
