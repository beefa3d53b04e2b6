"""Decides when a unary call's request is read, and sheds the calls that cannot be served.

gRPC holds up to one receive window of an unread call. Once a read starts, it takes the whole message, and only then
tells its size. So both count for a guess, made from the last messages of the same connection and method. A new
connection has none, and may send thousands of calls' headers before any message. Its calls count only once the
process's memory shows that they are large.

A turn starts only as many reads as it can handle in a few milliseconds. A backlog therefore waits here, where it is
counted, connections take turns, and a call is refused while its caller can still try elsewhere.
"""

import time
from functools import partial

from grpc import StatusCode

from batchloom_proto import errors
from batchloom_proto.errors import BatchloomError
from batchloom_server.transports import memory
from batchloom_server.transports.grpc import binding
from batchloom_server.transports.grpc.binding import Event
from batchloom_server.transports.grpc.shared import Shared
from batchloom_server.transports.grpc.unary import Source, UnaryCall, UnaryMethod

SLOW_SECONDS = 1.0
"""A read that takes this long gives up its reservation, so that a slow sender holds nobody else back."""
GIVE_UP_SECONDS = 300.0
"""The longest that a call waits to be read, and the longest that its read takes."""
_TURN_SECONDS = 0.005
_FEWEST_READS, _MOST_READS, _READ_BYTES = 4, 64, 4 * 2**20  # For each source at once.
_FIRST_GUESS = 8 * 2**20
_SMALL_BYTES = 2**16  # Messages this small are read however full the server is. The engine may still refuse them.
_FORGET_SECONDS = 10.0
_WATCH_SECONDS = 0.01
_CALL_BYTES = 32 * 1024  # What gRPC holds for a call, besides its message.

_NO_MESSAGE = BatchloomError(StatusCode.UNIMPLEMENTED, "the method takes one request message, and the call had none")


class Intake:
    def __init__(self, shared: Shared, window_bytes: int) -> None:
        self._shared = shared
        self._window_bytes = window_bytes
        self._waiting_bytes = 0
        """A guess at what gRPC holds for the calls that wait."""
        self._sources: dict[tuple[UnaryMethod, bytes], Source] = {}
        self._blocked: dict[Source, None] = {}
        """The sources that have calls waiting, in the order of their turns."""
        self._reading: dict[UnaryCall, float] = {}
        """Since when, oldest first."""
        self._share_bytes = max(shared.budget.max_bytes // 2, 2 * _READ_BYTES)
        """The most for all waiting calls, and for one source's unsent replies, so that there is room for the rest."""
        self._reserved_bytes = 0
        self._seconds_left = _TURN_SECONDS
        self._is_watching = False
        self._has_swollen = False
        """Whether memory has grown by too much while calls of unknown size have been waiting."""

    def begin_turn(self) -> bool:
        """Whether more calls could be read than this turn has time for."""
        self._seconds_left = _TURN_SECONDS
        if self._blocked:
            for source in list(self._blocked):
                self._resume(source)
                self._recount(source)
        return self._seconds_left <= 0

    def admit(self, method: UnaryMethod, arrival: Event) -> None:
        shared, connection = self._shared, arrival.call.peer()
        source = self._sources.get((method, connection))
        if source is None:
            guess = 0 if method.is_probe else min(_FIRST_GUESS, shared.budget.max_bytes // 64)
            source = self._sources[method, connection] = Source(connection, guess)
        call = UnaryCall(method, source, arrival)
        source.last_used = call.arrived
        if call.deadline is not None and call.deadline <= time.time():
            call.expire()
        elif not source.waiting and (self._seconds_left > 0 or method.is_probe) and self._has_room(source):
            self._read(source, call, call.arrived)
        elif source.guess > _SMALL_BYTES and shared.budget.held_bytes >= shared.budget.max_bytes:
            self._shed(call, f"it holds its --max-queued-bytes of {shared.budget.max_bytes}")
        elif len(source.waiting) >= _FEWEST_READS and shared.traffic.unread_calls >= shared.budget.max_requests:
            self._shed(call, f"{shared.traffic.unread_calls} calls are waiting to be read")
        else:
            source.waiting.append(call)
            shared.traffic.unread_calls += 1
            self._blocked[source] = None
            self._recount(source)
            if not source.has_sent and not self._is_watching and len(source.waiting) > _FEWEST_READS:
                self._watch(memory.resident_bytes())

    def sweep(self) -> None:
        """Call a few times a second."""
        now = self._shared.now()
        for call, since in self._reading.items():
            if now - since < SLOW_SECONDS:
                break
            self._release(call)
            if now - since >= GIVE_UP_SECONDS:
                call.abort(errors.expired(f"the request did not arrive within {GIVE_UP_SECONDS:g} seconds"))
        for source in self._blocked:
            while source.waiting and now - source.waiting[0].arrived >= GIVE_UP_SECONDS:
                self._shed(self._next(source), f"there was no room for {GIVE_UP_SECONDS:g} seconds")
        self.begin_turn()
        self._sources = {
            key: source
            for key, source in self._sources.items()
            if source.reads or source.waiting or source.unsent_bytes or now - source.last_used < _FORGET_SECONDS
        }

    def close(self) -> None:
        self._shared.traffic.unread_calls -= sum(len(source.waiting) for source in self._blocked)
        self._blocked.clear()
        self._sources.clear()

    def _recount(self, source: Source) -> None:
        """Count the source's waiting calls, and shed the newest if they have come to more than there is room for."""
        waiting, traffic = source.waiting, self._shared.traffic
        each = min(source.guess, self._window_bytes) if source.has_sent or self._has_swollen else 0
        room = source.waiting_bytes + max(self._share_bytes - self._waiting_bytes, 0)
        while len(waiting) * each > room and len(waiting) > _FEWEST_READS:
            traffic.unread_calls -= 1
            self._shed(waiting.pop(), f"{traffic.unread_calls} calls are waiting to be read")
        self._waiting_bytes += len(waiting) * each - source.waiting_bytes
        source.waiting_bytes = len(waiting) * each

    def _watch(self, resident_before: int) -> None:
        """Messages that arrive for calls that are not being read make no events, so this runs on a timer."""
        unknown = [source for source in self._blocked if not source.has_sent]
        self._is_watching = bool(unknown)
        allowed = self._share_bytes + _CALL_BYTES * self._shared.traffic.unread_calls
        self._has_swollen = bool(unknown) and (self._has_swollen or memory.resident_bytes() - resident_before > allowed)
        for source in unknown:
            self._recount(source)
        if unknown:
            self._shared.loop.call_later(_WATCH_SECONDS, self._watch, resident_before)

    def _has_room(self, source: Source) -> bool:
        if source.unsent_bytes > self._share_bytes:
            return False
        if source.guess <= _SMALL_BYTES:
            return source.reads < _MOST_READS
        if source.reads >= _FEWEST_READS and source.reads * source.guess >= _READ_BYTES:
            return False
        budget = self._shared.budget
        room = budget.max_bytes - budget.held_bytes
        # A message is copied as it is read, hence the half. A guess may be wrong, so any room lets one call find out.
        return self._reserved_bytes + source.guess <= room // 2 or (room > 0 and not self._reserved_bytes)

    def _resume(self, source: Source) -> None:
        # In a standing queue, every call would otherwise be served just too late.
        now = time.time()
        too_soon = now + 3 * (source.read_seconds + _TURN_SECONDS)
        while source.waiting:
            deadline = source.waiting[0].deadline
            if deadline is not None and deadline <= now:
                self._next(source).expire()
            elif deadline is not None and deadline <= too_soon and self._is_late(source.waiting[0], deadline - now):
                source.read_seconds *= 0.99  # Or one slow read could shed all that follow.
                self._shed(self._next(source), "the call could not be answered before its deadline")
            elif self._seconds_left > 0 and self._has_room(source):
                self._read(source, self._next(source), self._shared.now())
                self._blocked[source] = self._blocked.pop(source)  # To the back of the line.
            else:
                return
        del self._blocked[source]

    def _is_late(self, call: UnaryCall, seconds_left: float) -> bool:
        """A short timeout is no reason to refuse a call that has hardly waited."""
        return self._shared.now() - call.arrived > seconds_left / 4

    def _next(self, source: Source) -> UnaryCall:
        self._shared.traffic.unread_calls -= 1
        return source.waiting.popleft()

    def _read(self, source: Source, call: UnaryCall, now: float) -> None:
        call.reserved_bytes = reserved = source.guess if source.guess > _SMALL_BYTES else 0
        source.reads += 1
        self._reserved_bytes += reserved
        self._seconds_left -= call.method.seconds_per_call
        self._reading[call] = now
        binding.read(call.handle, partial(self._received, call))

    def _release(self, call: UnaryCall) -> None:
        if call.reserved_bytes is not None:
            call.source.reads -= 1
            self._reserved_bytes -= call.reserved_bytes
            call.reserved_bytes = None

    def _received(self, call: UnaryCall, event: Event) -> None:
        message, since, source = binding.message_of(event), self._reading.pop(call), call.source
        self._release(call)
        if message is None:
            if call.deadline is not None and call.deadline <= time.time():
                call.expire()
            call.fail(_NO_MESSAGE)  # Or the caller has gone, and hears nothing.
            return
        call.message, size = message, len(message)
        call.method.add(call)
        self._shared.pump.charge(size)
        if not call.method.is_probe:
            source.guess = max(size, source.guess // 4) if source.has_sent else size
            source.has_sent = True
            source.read_seconds = max(self._shared.now() - since, source.read_seconds * 0.9)

    def _shed(self, call: UnaryCall, reason: str) -> None:
        self._shared.traffic.shed_calls += 1
        call.fail(errors.unavailable(f"the server is overloaded: {reason}", self._shared.budget.pushback_ms()))
