"""Decides when a unary call's request is read, and sheds the calls that cannot be served.

An unread call holds at most one receive window. Once a read starts, gRPC takes the whole message, and only then tells
its size. So each read reserves a guess, made from the last messages of the same connection and method.
"""

import time
from collections import deque
from functools import partial

from grpc import StatusCode

from batchloom_proto import errors
from batchloom_proto.errors import BatchloomError
from batchloom_server.transports.grpc import binding
from batchloom_server.transports.grpc.binding import Event
from batchloom_server.transports.grpc.shared import Shared
from batchloom_server.transports.grpc.unary import UnaryCall, UnaryMethod

SLOW_SECONDS = 1.0
"""A read that takes this long gives up its reservation, so that a slow sender holds nobody else back."""
GIVE_UP_SECONDS = 300.0
_SOURCE_READS = 64
_SOURCE_BYTES = 32 * 2**20
_FIRST_GUESS = 8 * 2**20
_SMALL_BYTES = 2**16  # gRPC holds this much of a call whether or not it is read.
_FORGET_SECONDS = 60.0

_NO_MESSAGE = BatchloomError(StatusCode.UNIMPLEMENTED, "the method takes one request message, and the call had none")


class _Source:
    """One connection's calls to one method."""

    __slots__ = ("guess", "last_used", "reads", "waiting")

    def __init__(self, guess: int) -> None:
        self.guess = guess
        self.reads = 0
        self.last_used = 0.0
        self.waiting: deque[UnaryCall] = deque()


class Intake:
    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._sources: dict[tuple[UnaryMethod, bytes], _Source] = {}
        self._blocked: dict[_Source, None] = {}
        """The sources that have calls waiting, in the order of their turns."""
        self._reading: dict[UnaryCall, tuple[_Source, int, float]] = {}
        """With the bytes that each has reserved, and since when."""
        self._slow: dict[UnaryCall, float] = {}
        self._reserved_bytes = 0

    @property
    def is_idle(self) -> bool:
        return not (self._reading or self._slow or self._blocked)

    def admit(self, method: UnaryMethod, arrival: Event) -> None:
        shared, call = self._shared, UnaryCall(method, arrival)
        if call.deadline is not None and call.deadline <= time.time():
            return call.expire()
        source = self._sources.get((method, call.connection))
        if source is None:
            guess = 0 if method.is_probe else min(_FIRST_GUESS, shared.budget.max_bytes // 64)
            source = self._sources[method, call.connection] = _Source(guess)
        source.last_used = call.arrived
        if not source.waiting and self._has_room(source):
            self._read(source, call, call.arrived)
        elif shared.budget.held_bytes >= shared.budget.max_bytes and not method.is_probe:
            self._shed(call, f"the server holds its --max-queued-bytes of {shared.budget.max_bytes}")
        elif shared.traffic.unread_calls >= shared.budget.max_requests and source.reads == 0:
            self._shed(call, f"{shared.traffic.unread_calls} calls are waiting to be read")
        elif len(source.waiting) >= max(shared.budget.max_requests, _SOURCE_READS):
            self._shed(call, f"{len(source.waiting)} calls of this connection are waiting to be read")
        else:
            source.waiting.append(call)
            shared.traffic.unread_calls += 1
            self._blocked[source] = None

    def sweep(self) -> None:
        """Call a few times a second, unless `is_idle`."""
        now = self._shared.now()
        for call, (source, reserved, since) in list(self._reading.items()):
            if now - since < SLOW_SECONDS:
                break
            del self._reading[call]
            source.reads -= 1
            self._reserved_bytes -= reserved
            self._slow[call] = since
        for call, since in self._slow.items():
            if now - since >= GIVE_UP_SECONDS:
                call.abort(errors.expired(f"the request did not arrive within {GIVE_UP_SECONDS:g} seconds"))
        for source in self._blocked:
            while source.waiting and now - source.waiting[0].arrived >= GIVE_UP_SECONDS:
                self._shared.traffic.unread_calls -= 1
                self._shed(source.waiting.popleft(), f"there was no room for {GIVE_UP_SECONDS:g} seconds")
        self._resume_all()
        self._sources = {
            key: source
            for key, source in self._sources.items()
            if source.reads or source.waiting or now - source.last_used < _FORGET_SECONDS
        }

    def close(self) -> None:
        self._shared.traffic.unread_calls -= sum(len(source.waiting) for source in self._blocked)
        self._blocked.clear()
        self._sources.clear()

    def _has_room(self, source: _Source) -> bool:
        if source.guess <= _SMALL_BYTES:
            return source.reads < _SOURCE_READS
        if source.reads >= _SOURCE_READS or source.reads * source.guess >= _SOURCE_BYTES:
            return False
        budget = self._shared.budget
        room = budget.max_bytes - budget.held_bytes
        # A guess may be wrong, so any room at all lets one call at a time find out.
        return self._reserved_bytes + source.guess <= room // 2 or (room > 0 and not self._reserved_bytes)

    def _read(self, source: _Source, call: UnaryCall, now: float) -> None:
        reserved = source.guess if source.guess > _SMALL_BYTES else 0
        source.reads += 1
        self._reserved_bytes += reserved
        self._reading[call] = (source, reserved, now)
        binding.read(call.handle, partial(self._received, call))

    def _received(self, call: UnaryCall, event: Event) -> None:
        message = binding.message_of(event)
        if message is not None:
            call.message = message
            call.method.add(call)
            self._shared.pump.charge(len(message))
        elif call.deadline is not None and call.deadline <= time.time():
            call.expire()
        else:
            call.fail(_NO_MESSAGE)  # Or the caller has gone, and hears nothing.
        reading = self._reading.pop(call, None)
        if reading is None:
            del self._slow[call]
            return
        source, reserved, _ = reading
        source.reads -= 1
        self._reserved_bytes -= reserved
        if message is not None and not call.method.is_probe:
            source.guess = max(len(message), source.guess // 4)
        if reserved and self._blocked:
            self._resume_all()
        elif source in self._blocked:
            self._resume(source)

    def _resume_all(self) -> None:
        for source in list(self._blocked):
            self._resume(source)

    def _resume(self, source: _Source) -> None:
        shared, waiting = self._shared, source.waiting
        while waiting and self._has_room(source):
            call = waiting.popleft()
            shared.traffic.unread_calls -= 1
            self._blocked[source] = self._blocked.pop(source)  # To the back of the line.
            if call.deadline is not None and call.deadline <= time.time():
                call.expire()
            else:
                self._read(source, call, shared.now())
        if not waiting:
            del self._blocked[source]

    def _shed(self, call: UnaryCall, reason: str) -> None:
        self._shared.traffic.shed_calls += 1
        call.fail(errors.unavailable(f"the server is overloaded: {reason}", self._shared.budget.pushback_ms()))
