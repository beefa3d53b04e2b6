"""The state of one Stream RPC: which message to send next, and whose calls a reply answers. It does no I/O.

A link makes one attempt at each call. It never reconnects: the connection opens another. Any thread may call it.
"""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from grpc import StatusCode

from batchloom_client.channel import NoRetry
from batchloom_client.outbox import MAX_CALLS, Call, Outbox
from batchloom_client.pacing import RECHECK_SECONDS, Pacer
from batchloom_client.results import Shared, read_receipts
from batchloom_client.shared_memory import Region
from batchloom_proto import errors, tensors
from batchloom_proto.errors import BatchloomError
from batchloom_proto.v1 import batchloom_pb2 as pb
from batchloom_proto.wire import SERVICE, SHARED_MEMORY_HEADER

PATH = f"/{SERVICE}/Stream"
# Any other way in which a stream can end is a broken connection, under one name or another.
_FINAL_CODES = (StatusCode.UNIMPLEMENTED, StatusCode.UNAUTHENTICATED, StatusCode.PERMISSION_DENIED)
# gRPC keeps a stream's last messages until the next. After a large one, a stream that falls idle sends an empty one.
_LARGE_BYTES, _IDLE_SECONDS = 2**22, 1.0


Settled = tuple[Any, Any]
"""A call's promise, and its result or error."""


class Link:
    """`settle` is given each call once, unless it was abandoned. `wake` asks for `next_message` to be called again."""

    def __init__(
        self, shared_memory_dir: bool | Path, settle: Callable[[Iterable[Settled]], None], wake: Callable[[], None]
    ) -> None:
        self._shared_memory_dir = shared_memory_dir if sys.platform == "linux" else False
        self._settle = settle
        self._wake = wake
        self.metadata = ((SHARED_MEMORY_HEADER, "1"),) if self._shared_memory_dir else ()
        self.is_open = True
        """Whether it takes new calls."""
        self.has_sent_all = False
        self.has_ended = False
        self._lock = threading.Lock()
        self._welcome: pb.Welcome | None = None
        self._last_tag = 0
        self._pending: dict[int, Call] = {}
        self._outbox = Outbox(self._pending, self._fail)
        self._pacer = Pacer(self._pending)
        self._is_writer_asleep = False
        self._large_message_at: int | None = None

    @property
    def uses_shared_memory(self) -> bool:
        return self._outbox.region is not None

    def start(self, call: Call) -> bool:
        """False if the link no longer takes calls."""
        with self._lock:
            if not self.is_open:
                return False
            call.tag = self._last_tag = self._last_tag + 1
            self._pending[call.tag] = call
            self._outbox.calls.append(call)
            if call.form is not self._pacer.refused_form:
                self._pacer.refused_form = None
            if self._is_writer_asleep:
                self._wake_writer()
        return True

    def abandon(self, call: Call, *, cancel: bool) -> None:
        """The caller has stopped waiting. Its inputs are not read after this."""
        with self._lock:
            call.arrays = ()
            if self._pending.pop(call.tag, None) and call.is_sent and cancel:
                self._outbox.note().cancel.append(call.tag)
                self._wake_writer()

    def retire_if_idle(self) -> bool:
        with self._lock:
            if not self._pending:
                self.is_open = False
                self._wake_writer()
            return not self._pending

    def close(self) -> None:
        self._end(errors.cancelled("the client was closed"))

    def lose(self, status: BatchloomError | None) -> None:
        """The stream has ended, with this status or with OK."""
        if status is None:
            self._end(BatchloomError(StatusCode.UNAVAILABLE, "the server ended the stream"))
        elif status.code in _FINAL_CODES:
            self._end(status)
        else:
            self._end(BatchloomError(StatusCode.UNAVAILABLE, status.message, status.pushback_ms))

    def _wake_writer(self) -> None:
        if self._is_writer_asleep:
            self._is_writer_asleep = False
            self._wake()

    def _end(self, error: BatchloomError) -> None:
        with self._lock:
            self.is_open, self.has_ended = False, True
            self._fail(list(self._pending), error)
            self._outbox.calls.clear()
            self._outbox.notes = None
            if self._outbox.region is not None:
                self._outbox.region.close()
                self._outbox.region = None
            self._wake_writer()

    def _fail(self, tags: Sequence[int], error: BatchloomError) -> None:
        failed = []
        for tag in tags:
            if call := self._pending.pop(tag, None):
                call.arrays = ()
                may_have_run = call.is_sent and error.pushback_ms is None
                is_final = may_have_run and self._welcome and call.form.op in self._welcome.ops_with_side_effects
                failed.append((call.promise, NoRetry(*error.args) if is_final else error))
        self._settle(failed)

    @property
    def _in_flight(self) -> int:
        return len(self._pending) - len(self._outbox.calls)

    def next_message(self) -> bytes | float | None:
        """A message to send, or the seconds after which to ask again even if not woken. See also `has_sent_all`."""
        try:
            with self._lock:
                step = self._next_step(time.monotonic_ns())
                self._is_writer_asleep = not isinstance(step, bytes)
                return step
        except Exception as error:
            self._end(BatchloomError(StatusCode.INTERNAL, f"a request could not be sent: {error!r}"))
            return 0.0

    def _next_step(self, now: int) -> bytes | float | None:
        outbox = self._outbox
        if outbox.notes is None:
            if not outbox.calls:
                return self._idle_step(now)
            if self._welcome is None:
                return None
            if self._pacer.should_wait(self._in_flight, now) and not outbox.fills_a_message():
                return RECHECK_SECONDS
        message, tag = outbox.take_message(now)
        if tag:
            self._pacer.sent(tag, now)
        if len(message) > _LARGE_BYTES:
            self._large_message_at = now
        return message

    def _idle_step(self, now: int) -> bytes | float | None:
        self.has_sent_all = not self.is_open
        if self._large_message_at is None or self.has_sent_all:
            return None
        if now - self._large_message_at < _IDLE_SECONDS * 1e9:
            return _IDLE_SECONDS
        self._large_message_at = None
        return b""

    def receive(self, raw: bytes) -> bool:
        """Whether to read on."""
        answered: list[Settled] = []
        try:
            response = pb.StreamResponse.FromString(raw)
            with self._lock:
                if self._welcome is None and not self.has_ended:
                    self._accept(response.welcome)
                for replies in response.replies[:]:
                    self._match(replies, answered)
                if response.closing:
                    self.is_open = False
                if len(raw) > _LARGE_BYTES:
                    self._large_message_at = time.monotonic_ns()
                if self._outbox.calls or not self.is_open or self._large_message_at:
                    self._wake_writer()
        except Exception as error:
            self._end(BatchloomError(StatusCode.UNAVAILABLE, f"the server's reply could not be read: {error!r}"))
        self._settle(answered)
        return not self.has_ended

    def _accept(self, welcome: pb.Welcome) -> None:
        self._welcome = welcome
        self._outbox.max_message_bytes = welcome.max_message_bytes
        if welcome.region and (directory := self._shared_memory_dir):
            path = Path(welcome.region)
            with contextlib.suppress(OSError):  # Then everything goes by the socket.
                self._outbox.region = Region(path if directory is True else directory / path.name)
            self._outbox.note().region_opened = True
            self._wake_writer()

    def _match(self, replies: pb.Replies, answered: list[Settled]) -> None:
        tags, pending, unsent = replies.tags[:], self._pending, self._outbox.calls
        if self._outbox.region is not None:
            # Only now, even for a call that was abandoned long ago: until it replies, the server may read the block.
            self._outbox.region.free(tags)
        first = next(filter(None, map(pending.get, tags)), None)
        if first is None:
            return
        if replies.HasField("error"):
            status = replies.error
            pushback = status.retry_pushback_ms if status.HasField("retry_pushback_ms") else None
            self._fail(tags, BatchloomError(errors.status_code(status.code), status.message, pushback))
            if pushback and len(unsent) < MAX_CALLS and all(call.form is first.form for call in unsent):
                self._pacer.refused(first.form, pushback, self._in_flight, time.monotonic_ns())
            return
        fields = replies.outputs
        outputs = {name: tensors.decode_reply(fields[name], len(tags)) for name in fields}
        shared = Shared(replies.ids[:], replies.batch_index[:], read_receipts(replies.receipts[:]))
        for tag, result in zip(tags, first.form.kind.result.unpack(outputs, shared), strict=True):
            if call := pending.pop(tag, None):
                answered.append((call.promise, result))
