"""Unary calls, from the read of the request until the reply has left."""

import time
from collections import Counter, deque
from collections.abc import Callable

from batchloom_proto import errors
from batchloom_proto.errors import BatchloomError
from batchloom_server.api.calls import Unary
from batchloom_server.engine.execution import as_status
from batchloom_server.transports.grpc import binding
from batchloom_server.transports.grpc.binding import Event
from batchloom_server.transports.grpc.corks import Corks
from batchloom_server.transports.grpc.shared import Shared, find_header

_EXPIRED = errors.expired("the deadline passed before the request was read")
_WORTH_A_CORK = 3
_CALL_BYTES = 2**14  # About what gRPC holds for a call, beside its messages.
_OWN_SECONDS = 15e-6  # About what this package and gRPC spend on a call.


class Source:
    """One connection's calls to one method. gRPC gives all of a Unix socket's connections the same name."""

    __slots__ = (
        "connection",
        "guess",
        "has_sent",
        "last_used",
        "read_seconds",
        "reads",
        "unsent_bytes",
        "waiting",
        "waiting_bytes",
    )

    def __init__(self, connection: bytes, guess: int) -> None:
        self.connection = connection
        self.guess = guess
        """At the size of its next message."""
        self.has_sent = False
        self.reads = self.unsent_bytes = self.waiting_bytes = 0
        self.last_used = self.read_seconds = 0.0
        self.waiting: deque[UnaryCall] = deque()


class Outbox:
    """Sends the replies and errors that a turn makes, together."""

    def __init__(self, shared: Shared, corks: Corks) -> None:
        self._shared = shared
        self._corks = corks
        self._replies: list[tuple[UnaryCall, bytes | BatchloomError]] = []

    def add(self, call: UnaryCall, outcome: bytes | BatchloomError) -> None:
        if not self._replies:
            self._shared.pump.soon(self._send)
        self._replies.append((call, outcome))

    def _send(self) -> None:
        replies, self._replies = self._replies, []
        shared = self._shared
        if shared.is_closed:
            for call, _ in replies:
                call.left()
            return
        now, writing = shared.now(), shared.writing
        try:
            if len(replies) >= _WORTH_A_CORK:
                counts = Counter([call.source.connection for call, _ in replies])
                self._corks.cork([peer for peer, count in counts.items() if count >= _WORTH_A_CORK])
            for call, outcome in replies:
                if isinstance(outcome, bytes):
                    writing[call] = now
                    binding.answer(call.handle, outcome, call.is_watched, call.left)
                else:
                    binding.end(call.handle, outcome, True, call.is_watched, call.left)
        finally:
            self._corks.uncork()


class UnaryMethod:
    """Collects the calls that a turn reads, and hands them over together."""

    def __init__(self, path: str, method: Unary, shared: Shared, outbox: Outbox) -> None:
        self.outbox = outbox
        self.path = path
        self.shared = shared
        self.is_probe = method.is_probe
        self.latencies = shared.traffic.latencies(path)
        self.seconds_per_call = _OWN_SECONDS
        """What a call has lately cost the loop."""
        self._handle = method.handle
        self._ready: list[UnaryCall] = []

    def add(self, call: UnaryCall) -> None:
        if not self._ready:
            self.shared.pump.soon(self._hand_over)
        self._ready.append(call)

    def _hand_over(self) -> None:
        calls, self._ready = self._ready, []
        now, has_expired = time.time(), False
        for call in calls:
            if call.deadline is not None:
                call.timeout = int((call.deadline - now) * 1e9)
                if call.timeout <= 0:
                    call.expire()
                    has_expired = True
        if has_expired and not (calls := [call for call in calls if not call.has_ended]):
            return
        try:
            self._handle(calls)
        except Exception as failure:
            error = as_status(failure, self.path)
            for call in calls:
                call.fail(error)
        # The cost of a lone call says little about that of many, so it moves the estimate less.
        count, spent = len(calls), max(0.0, time.time() - now)
        self.seconds_per_call = (16 * self.seconds_per_call + count * _OWN_SECONDS + spent) / (16 + count)


class UnaryCall:
    __slots__ = (
        "_gone",
        "_headers",
        "arrived",
        "deadline",
        "handle",
        "has_ended",
        "is_watched",
        "message",
        "method",
        "reserved_bytes",
        "source",
        "timeout",
        "unsent_bytes",
    )

    def __init__(self, method: UnaryMethod, source: Source, arrival: Event) -> None:
        self.method = method
        self.handle = arrival.call
        self.source = source
        self.reserved_bytes: int | None = None
        self.arrived = method.shared.now()
        self.deadline = binding.deadline_of(arrival)
        self.timeout: int | None = None
        self.message = b""
        self.has_ended = self.is_watched = False
        self.unsent_bytes = 0
        self._headers = arrival.invocation_metadata
        self._gone: Callable[[], None] | None = None

    def header(self, name: str) -> str | None:
        return find_header(self._headers, name)

    def peer(self) -> str:
        return self.source.connection.decode()

    def reply(self, message: bytes) -> None:
        shared = self.method.shared
        if self.has_ended or shared.is_closed:
            return
        self.has_ended, self._gone = True, None
        self.unsent_bytes = size = 2 * len(message)  # gRPC copies it, and keeps the original too.
        shared.budget.held_bytes += size
        shared.traffic.unsent_bytes += size
        self.source.unsent_bytes += size + _CALL_BYTES
        self.method.outbox.add(self, message)

    def fail(self, error: BatchloomError) -> None:
        if self.has_ended or self.method.shared.is_closed:
            return
        self.has_ended, self._gone, self.message = True, None, b""
        self.source.unsent_bytes += _CALL_BYTES
        self.method.outbox.add(self, error)

    def watch(self, gone: Callable[[], None]) -> None:
        if self.has_ended or self.method.shared.is_closed:
            return
        self._gone = gone
        if not self.is_watched:
            self.is_watched = True
            binding.watch(self.handle, self._closed)

    def expire(self) -> None:
        """End a call that no handler has seen. Nobody waits for it, so it is spared the cost of an orderly reply."""
        shared = self.method.shared
        shared.traffic.expired_calls += 1
        self.has_ended, self.message = True, b""
        self.method.latencies.add(shared.now() - self.arrived)
        if not shared.is_closed:
            self.abort(_EXPIRED)

    def abort(self, error: BatchloomError) -> None:
        binding.abort(self.handle, error)

    def _closed(self, event: Event) -> None:
        if gone := self._gone:
            self.has_ended, self._gone = True, None
            self.method.latencies.add(self.method.shared.now() - self.arrived)
            gone()

    def left(self, event: Event | None = None) -> None:
        method = self.method
        shared = method.shared
        shared.budget.held_bytes -= self.unsent_bytes
        shared.traffic.unsent_bytes -= self.unsent_bytes
        self.source.unsent_bytes -= self.unsent_bytes + _CALL_BYTES
        shared.writing.pop(self, None)
        method.latencies.add(shared.now() - self.arrived)
