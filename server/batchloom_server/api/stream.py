"""The Stream RPC: many tagged requests a message, answered in any order."""

import asyncio
import logging
import math
import random
from collections.abc import AsyncIterator, Iterator, Sequence

from batchloom_proto import errors, tensors
from batchloom_proto.errors import BatchloomError, invalid
from batchloom_proto.tensors import Shape
from batchloom_proto.v1 import batchloom_pb2 as pb
from batchloom_proto.wire import MAX_TAGS, SERVICE, SHARED_MEMORY_HEADER
from batchloom_server.api import stream_replies
from batchloom_server.api.messages import OpRequest, contents_of, is_low
from batchloom_server.api.outlet import Outlet
from batchloom_server.api.rpc import Methods, Rpc, Send, Streaming, parse
from batchloom_server.batching.assembly import Rows
from batchloom_server.engine.gateway import Gateway, as_rows
from batchloom_server.engine.tasks import Pack, Task
from batchloom_server.transports.shared_memory import Region, SharedRows

log = logging.getLogger(__name__)

_CALLS_PER_TURN = 256  # After this many of one message, other streams get a turn.
_ENOUGH_FOR_A_BATCH = 8
_MAX_ENTRIES = 65536
_CLOSING = pb.StreamResponse(closing=True).SerializeToString()


class StreamApi:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._outlets: set[Outlet] = set()
        self.last_speaker = 0
        """The `id` of the session that got the latest message."""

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
        session = _Session(self, gateway, send, region)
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
    def __init__(self, api: StreamApi, gateway: Gateway, send: Send, region: Region | None) -> None:
        self._api = api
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
            await asyncio.sleep(0)  # Replies that are ready leave before the next read is set up.
            await self.outlet.has_room()

    async def _receive(self, message: pb.StreamRequest) -> None:
        arrived = self._gateway.clock.now()
        if message.region_opened and self._region:
            self._region.unlink()
        entries = message.calls
        if len(entries) > _MAX_ENTRIES:
            raise invalid(f"calls has {len(entries)} entries; the most in one message is {_MAX_ENTRIES}")
        is_alone, self._api.last_speaker = self._api.last_speaker == id(self), id(self)
        for number, calls in enumerate(entries[:], 1):
            tags, timeouts = calls.tags[:], calls.timeout_micros[:]
            pack = self._pack(calls, tags, timeouts, arrived)
            # A few calls wait a turn of the loop, to share a batch with other streams', unless nobody else is calling.
            is_whole_batch = len(entries) == 1 and (is_alone or len(tags) >= _ENOUGH_FOR_A_BATCH)
            if pack and not (is_whole_batch and self._answer_at_once(pack, tags, timeouts)):
                await self._submit(pack, tags, timeouts)
            if number % _CALLS_PER_TURN == 0:
                await asyncio.sleep(0)
                await self.outlet.has_room()
        for tag in message.cancel:
            if task := self._by_tag.get(tag):
                self._gateway.engine.fail(task, errors.cancelled())

    def _answer_at_once(self, pack: Pack, tags: Sequence[int], timeouts: Sequence[int]) -> bool:
        gateway, plan = self._gateway, pack.route.plan
        if gateway.settings.tracing or plan.output_bytes > gateway.settings.max_message_bytes:
            return False
        if timeouts and min(filter(None, timeouts), default=math.inf) * 1000 <= gateway.clock.now() - pack.arrived:
            return False
        whole = gateway.engine.run_at_once(pack)
        if whole is None:
            return False
        self.outlet.put(stream_replies.of_whole_pack(whole, tags))
        return True

    async def _submit(self, pack: Pack, tags: Sequence[int], timeouts: Sequence[int]) -> None:
        deadlines = [pack.arrived + micros * 1000 if micros else None for micros in timeouts] or [None] * len(tags)
        tasks = self._gateway.tasks(pack, tags, deadlines)
        self._by_tag.update(zip(tags, tasks))
        await self.outlet.submit(tasks)

    def _pack(self, calls: pb.Calls, tags: Sequence[int], timeouts: Sequence[int], arrived: int) -> Pack | None:
        """The requests of one entry of a message. If it is malformed, its tags are answered here."""
        if not 0 < len(tags) <= MAX_TAGS:
            # Without usable tags there is nobody to answer, so the stream itself ends.
            raise invalid(f"calls.tags has {len(tags)} entries; it needs from 1 to {MAX_TAGS}")
        op_name = ""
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
            self.outlet.put(stream_replies.of_error(error, tags))
            return None
        return Pack(route, inputs, len(tags), low_priority, arrived, self.outlet.deliver, calls.traceparent[:128])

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
        return stream_replies.of_tasks(tasks)
