"""Streaming calls. gRPC allows each one read and one write at a time, and a turn goes through many of both."""

import time
from collections import deque

from batchloom_proto.errors import BatchloomError
from batchloom_server.api.calls import Session, Streaming
from batchloom_server.engine.execution import as_status
from batchloom_server.transports.grpc import binding
from batchloom_server.transports.grpc.binding import Event
from batchloom_server.transports.grpc.shared import Shared, find_header

MAX_UNSENT_BYTES = 32 * 2**20
"""A stream is not read while its unsent replies hold this much."""
_MESSAGE_BYTES = 64  # What a queued message takes beside its content.


class StreamCall:
    def __init__(self, path: str, method: Streaming, shared: Shared, arrival: Event) -> None:
        self._path = path
        self._shared = shared
        self._handle = arrival.call
        self._headers = arrival.invocation_metadata
        self._peer = self._handle.peer().decode()
        deadline = binding.deadline_of(arrival)
        self.timeout = None if deadline is None else max(0, int((deadline - time.time()) * 1e9))

        self._received: list[bytes] = []
        self._wants_messages = True
        self._is_read_pending = self._is_half_closed = False

        self._unsent: deque[bytes] = deque()
        self.unsent_bytes = 0
        self._writing_bytes = 0
        self._has_written = False
        self._is_ending = self._has_ended = False
        self._error: BatchloomError | None = None

        self._session: Session | None = None
        shared.traffic.open_streams += 1
        binding.watch(self._handle, self._closed)
        try:
            self._session = method.open(self)
        except Exception as failure:
            self.finish(as_status(failure, path))
        self._read()

    def header(self, name: str) -> str | None:
        return find_header(self._headers, name)

    def peer(self) -> str:
        return self._peer

    def send(self, message: bytes) -> None:
        if self._is_ending:
            return
        self._hold(len(message) + _MESSAGE_BYTES)
        self._unsent.append(message)
        if not self._writing_bytes:
            self._write()

    def set_reading(self, is_reading: bool) -> None:
        self._wants_messages = is_reading
        self._read()

    def finish(self, error: BatchloomError | None = None) -> None:
        if not self._is_ending:
            self._is_ending, self._error = True, error
            if not self._writing_bytes:
                self._write()

    def abort(self, error: BatchloomError) -> None:
        binding.abort(self._handle, error)

    def _hold(self, size: int) -> None:
        self.unsent_bytes += size
        self._shared.budget.held_bytes += size
        self._shared.traffic.unsent_bytes += size

    def _read(self) -> None:
        if self._is_read_pending or self._is_half_closed or self._is_ending or not self._wants_messages:
            return
        shared = self._shared
        # With nothing unsent it is read however full the server is, so that its cancellations get through.
        is_behind = self.unsent_bytes and (
            self.unsent_bytes >= MAX_UNSENT_BYTES or shared.budget.held_bytes >= shared.budget.max_bytes
        )
        if not (is_behind or shared.is_closed):
            self._is_read_pending = True
            binding.read(self._handle, self._was_read)

    def _was_read(self, event: Event) -> None:
        self._is_read_pending = False
        if not self._received:
            self._shared.pump.soon(self._hand_over)
        message = binding.message_of(event)
        if message is None:
            self._is_half_closed = True
        else:
            self._received.append(message)
            self._shared.pump.charge(len(message))
            self._read()

    def _hand_over(self) -> None:
        messages, self._received = self._received, []
        if self._session is None or self._is_ending:
            return
        try:
            if messages:
                self._session.receive(messages)
            if self._is_half_closed and not self._is_ending:
                self._session.half_closed()
        except Exception as failure:
            self.finish(as_status(failure, self._path))

    def _write(self) -> None:
        shared = self._shared
        if self._has_ended or shared.is_closed:
            return
        if self._unsent:
            message = self._unsent.popleft()
            self._hold(len(message))  # gRPC copies it, and keeps the original too.
            self._writing_bytes = 2 * len(message) + _MESSAGE_BYTES
            shared.writing[self] = shared.now()
            binding.write(self._handle, message, not self._has_written, bool(self._unsent), self._was_written)
            self._has_written = True
        elif self._is_ending:
            self._has_ended = True
            binding.end(self._handle, self._error, not self._has_written, True, lambda _: None)

    def _was_written(self, event: Event) -> None:
        self._hold(-self._writing_bytes)
        self._writing_bytes = 0
        self._shared.writing.pop(self, None)
        if event.success:
            self._write()
            self._read()
        else:
            self._drop_unsent()

    def _drop_unsent(self) -> None:
        self._is_ending = self._has_ended = True
        self._unsent.clear()
        self._hold(self._writing_bytes - self.unsent_bytes)

    def _closed(self, event: Event) -> None:
        self._drop_unsent()
        self._shared.traffic.open_streams -= 1
        session, self._session = self._session, None
        if session is not None:
            session.closed()
