"""One Stream RPC: packs the calls of each turn of the loop into messages, and matches replies to them.

A link makes one attempt at each call. It never reconnects: the client opens another.
"""

import asyncio
import contextlib
import itertools
import sys
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import grpc
from grpc import StatusCode

from batchloom_client import shared_memory
from batchloom_client.channel import NoRetry, from_rpc_error
from batchloom_client.forms import Form
from batchloom_client.pacing import RECHECK_SECONDS, Pacer
from batchloom_client.results import Shared, read_receipts
from batchloom_client.shared_memory import Block, Region
from batchloom_proto import errors, tensors
from batchloom_proto.deadlines import Deadlines
from batchloom_proto.errors import BatchloomError
from batchloom_proto.tensors import Array
from batchloom_proto.v1 import batchloom_pb2 as pb
from batchloom_proto.wire import SERVICE, SHARED_MEMORY_HEADER, field_header

_PATH = f"/{SERVICE}/Stream"
_MESSAGE_BYTES = 2**19  # A message of this size is still in the cache each time gRPC copies it.
_SHARED_BYTES = 2**21  # Likewise, for what a message refers to in shared memory.
_MIN_CALLS, _MAX_CALLS = 8, 256
# Any other way in which a stream can end is a broken connection, under one name or another.
_FINAL_CODES = (StatusCode.UNIMPLEMENTED, StatusCode.UNAUTHENTICATED, StatusCode.PERMISSION_DENIED)


class Call:
    __slots__ = ("arrays", "block", "deadline", "form", "future", "is_sent", "tag", "traceparent")

    def __init__(self, form: Form, arrays: Sequence[Array], deadline: int | None, traceparent: str) -> None:
        self.form = form
        self.arrays = arrays
        self.deadline = deadline
        self.traceparent = traceparent
        self.is_sent = False
        self.block: Block | None = None

    future: asyncio.Future[Any]
    tag: int


class Link:
    def __init__(self, channel: grpc.aio.Channel, shared_memory_dir: bool | Path) -> None:
        self.is_open = True
        """Whether it takes new calls."""
        self._loop = asyncio.get_running_loop()
        self._shared_memory_dir = shared_memory_dir if sys.platform == "linux" else False
        self._region: Region | None = None
        self._welcome = pb.Welcome()
        self._tags = itertools.count(1)
        self._pending: dict[int, Call] = {}
        self._unsent: deque[Call] = deque()
        self._notes = pb.StreamRequest()  # Cancellations and the like, for the next message.
        self._has_notes = False
        self._pacer = Pacer(self._pending)
        self._idle: asyncio.Future[None] | None = None
        self._deadlines = Deadlines(self._pending)
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = 0
        self._end: BatchloomError = errors.cancelled("the client was closed")
        metadata = ((SHARED_MEMORY_HEADER, "1"),) if self._shared_memory_dir else ()
        self._rpc: grpc.aio.StreamStreamCall[bytes, bytes] = channel.stream_stream(_PATH)(metadata=metadata)
        self.task = self._loop.create_task(self._read())
        self.task.add_done_callback(self._ended)

    def start(self, call: Call) -> asyncio.Future[Any]:
        call.future = asyncio.Future(loop=self._loop)
        call.tag = tag = next(self._tags)
        self._pending[tag] = call
        self._unsent.append(call)
        if call.form is not self._pacer.refused_form:
            self._pacer.refused_form = None
        if call.deadline is not None:
            self._deadlines.add(call.deadline, tag)
            if self._timer is None or call.deadline < self._timer_due:
                self._set_timer(call.deadline)
        if self._idle is not None:
            self._wake()
        return call.future

    def cancel(self, call: Call) -> None:
        if self._forget(call.tag) and call.is_sent:
            self._notes.cancel.append(call.tag)
            self._has_notes = True
            self._wake()

    def _forget(self, tag: int) -> Call | None:
        call = self._pending.pop(tag, None)
        if call is not None:
            call.arrays = ()
            if call.block is not None and self._region is not None:
                self._region.free(call.block)
        return call

    def _fail(self, tags: Sequence[int], error: BatchloomError) -> None:
        for call in map(self._forget, tags):
            if call is not None and not call.future.done():
                may_have_run = call.is_sent and error.pushback_ms is None
                is_final = may_have_run and call.form.op in self._welcome.ops_with_side_effects
                call.future.set_exception(NoRetry(*error.args) if is_final else error.copy())

    def _wake(self) -> None:
        idle, self._idle = self._idle, None
        if idle is not None and not idle.done():
            idle.set_result(None)

    def _set_timer(self, due: int) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer_due = due
        # Loops round to milliseconds, and one that fired early would spin.
        self._timer = self._loop.call_later(max((due - time.monotonic_ns()) / 1e9, 0.001), self._expire)

    def _expire(self) -> None:
        self._timer = None
        for call in self._deadlines.due(time.monotonic_ns()):
            self._fail([call.tag], errors.expired())  # The server has the same deadline, so it need not be told.
        if (due := self._deadlines.earliest()) is not None:
            self._set_timer(due)

    async def _read(self) -> None:
        writer = None
        try:
            async for raw in self._rpc:
                response = pb.StreamResponse.FromString(raw)
                if writer is None:
                    self._accept(response.welcome)
                    writer = self._loop.create_task(self._write())
                for replies in response.replies:
                    self._receive(replies)
                if response.closing:
                    self.is_open = False
                if response.closing or self._unsent:
                    self._wake()
                del raw, response  # An idle link must not keep its last message.
            self._end = BatchloomError(StatusCode.UNAVAILABLE, "the server ended the stream")
        except asyncio.CancelledError:
            pass  # A cancelled task keeps its traceback, and with it the RPC.
        except grpc.aio.AioRpcError as error:
            end = from_rpc_error(error)
            is_final = end.code in _FINAL_CODES
            self._end = end if is_final else BatchloomError(StatusCode.UNAVAILABLE, end.message, end.pushback_ms)
        except Exception as error:
            self._end = BatchloomError(StatusCode.UNAVAILABLE, f"the server's reply could not be read: {error!r}")
        finally:
            self.is_open = False
            if writer is not None:
                writer.cancel()

    def _ended(self, task: asyncio.Task[None]) -> None:
        self.is_open = False
        self._rpc.cancel()
        del self._rpc  # gRPC keeps a connection open, even a closed channel's, for as long as this object lives.
        self._fail(list(self._pending), self._end)
        self._unsent.clear()
        if self._timer is not None:
            self._timer.cancel()
        if self._region is not None:
            self._region.close()

    def _accept(self, welcome: pb.Welcome) -> None:
        self._welcome = welcome
        if welcome.region and self._shared_memory_dir:
            path = Path(welcome.region)
            with contextlib.suppress(OSError):  # Then everything goes by the socket.
                self._region = Region(path if self._shared_memory_dir is True else self._shared_memory_dir / path.name)
            self._notes.region_opened = self._has_notes = True

    async def _write(self) -> None:
        try:
            while self._unsent or self._has_notes or self.is_open:
                if self._has_notes or (self._unsent and self._should_send()):
                    await self._rpc.write(self._next_message())
                    continue
                self._idle = self._loop.create_future()
                timer = self._loop.call_later(RECHECK_SECONDS, self._wake) if self._unsent else None
                await self._idle
                if timer is not None:
                    timer.cancel()
            await self._rpc.done_writing()
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
            pass  # The stream has ended, and the reader is told why.
        except Exception as error:
            self._end = BatchloomError(StatusCode.INTERNAL, f"a request could not be sent: {error!r}")
            self.task.cancel()

    @property
    def _in_flight(self) -> int:
        return len(self._pending) - len(self._unsent)

    def _should_send(self) -> bool:
        waiting = len(self._unsent)
        is_full = waiting >= _MAX_CALLS or waiting * self._unsent[0].form.nbytes >= _MESSAGE_BYTES
        return is_full or not self._pacer.should_wait(self._in_flight, time.monotonic_ns())

    def _next_message(self) -> bytes:
        pieces: list[bytes | Array] = []
        now = time.monotonic_ns()
        for (form, traceparent, is_shared), group in self._take_groups().items():
            calls = pb.Calls()
            calls.CopyFrom(form.template)
            calls.tags.extend([call.tag for call in group])
            calls.traceparent = traceparent
            if not pieces:
                self._pacer.sent(group[0].tag, now)
            timeouts = [0 if call.deadline is None else max((call.deadline - now) // 1000, 1) for call in group]
            if any(timeouts):
                calls.timeout_micros.extend(timeouts)
            if is_shared:
                start = 0
                for tensor, array in zip(form.tensors_in(calls), group[0].arrays):
                    tensor.shared_offsets.extend([call.block[0] + start for call in group if call.block])
                    start += array.nbytes
            size, entry = form.pieces(calls, [] if is_shared else [call.arrays for call in group])
            pieces += field_header(pb.StreamRequest.CALLS_FIELD_NUMBER, size), *entry
        if self._has_notes:
            pieces.append(self._notes.SerializeToString())
            self._notes, self._has_notes = pb.StreamRequest(), False
        return b"".join(pieces)

    def _take_groups(self) -> dict[tuple[Form, str, bool], list[Call]]:
        """The calls for one message, grouped by what they have in common."""
        groups: dict[tuple[Form, str, bool], list[Call]] = {}
        unsent, pending, region, limit = self._unsent, self._pending, self._region, self._welcome.max_message_bytes
        # With half of the calls in each of two messages, the server works on one while this side works on the other.
        room = min(max(len(pending) + 1 >> 1, _MIN_CALLS), _MAX_CALLS)
        byte_room = min(_MESSAGE_BYTES, limit)
        shared_room = min(_SHARED_BYTES, limit)
        while unsent and room:
            call = unsent.popleft()
            if call.tag not in pending:
                continue
            form = call.form
            nbytes = sum(map(tensors.memory_bytes, call.arrays)) if form.has_strings else form.nbytes
            if nbytes > limit:
                self._fail([call.tag], errors.too_large("the request", nbytes, limit, "--max-message-bytes"))
                continue
            can_share = nbytes >= shared_memory.MIN_BYTES and not form.has_strings
            if region is not None and can_share and (nbytes <= shared_room or not groups):
                call.block = region.write(call.arrays, nbytes)
            if call.block is not None:
                shared_room -= nbytes
            elif not groups or (nbytes <= byte_room and not (can_share and nbytes > shared_room)):
                byte_room -= nbytes
            else:
                unsent.appendleft(call)
                break
            call.is_sent = True
            room -= 1
            groups.setdefault((form, call.traceparent, call.block is not None), []).append(call)
        return groups

    def _receive(self, replies: pb.Replies) -> None:
        tags = replies.tags[:]
        first = next(filter(None, map(self._pending.get, tags)), None)
        if first is None:
            return
        if replies.HasField("error"):
            status = replies.error
            pushback = status.retry_pushback_ms if status.HasField("retry_pushback_ms") else None
            self._fail(tags, BatchloomError(errors.status_code(status.code), status.message, pushback))
            if pushback and len(self._unsent) < _MAX_CALLS and all(call.form is first.form for call in self._unsent):
                self._pacer.refused(first.form, pushback, self._in_flight, time.monotonic_ns())
            return
        fields = replies.outputs
        outputs = {name: tensors.decode_reply(fields[name], len(tags)) for name in fields}
        shared = Shared(replies.ids[:], replies.batch_index[:], read_receipts(replies.receipts))
        for tag, result in zip(tags, first.form.result.unpack(outputs, shared)):
            call = self._forget(tag)
            if call is not None and not call.future.done():
                call.future.set_result(result)
