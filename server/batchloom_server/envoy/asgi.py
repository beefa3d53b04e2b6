"""Serves a method table as an ASGI application, on pyvoy.

It relies on three habits of pyvoy 1.3 that ASGI does not promise:

- Once a request's body has ended, `receive` answers at once, so a caller's departure has to be asked about.
- `send` acts when it is called. What it returns has nothing to wait for unless more of the body is to come.
- A future of pyvoy's must not be cancelled, so no task that can be cancelled awaits one directly.
"""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Awaitable, Callable
from typing import Any

from grpc import StatusCode

from batchloom_proto import errors
from batchloom_proto.errors import BatchloomError, quoted
from batchloom_server.api.rpc import Methods, Streaming, Unary
from batchloom_server.envoy import framing
from batchloom_server.envoy.framing import PREFIX, Deframer, Headers, malformed
from batchloom_server.settings import Settings
from batchloom_server.workers import as_status

Event = dict[str, Any]
Receive = Callable[[], Awaitable[Event]]
Emit = Callable[[Event], Awaitable[None]]

_SWEEP_SECONDS = 0.02
_CALLS_PER_SWEEP = 128  # So that a long queue of waiting calls does not keep the loop busy.
_LONGEST_PAUSE_SECONDS = 0.5
_GATHER_BYTES = 64 * 1024
_LINGER_BYTES = 16 * 1024  # A larger reply may have to wait in Envoy for the client to read.

_CONTENT_TYPE = (b"content-type", b"application/grpc")
_ACCEPT_ENCODING = (b"grpc-accept-encoding", framing.ENCODINGS)
_START = {"type": "http.response.start", "status": 200, "headers": [_CONTENT_TYPE], "trailers": True}
_START_WITH_ENCODINGS = _START | {"headers": [_CONTENT_TYPE, _ACCEPT_ENCODING]}
_END_OF_BODY: Event = {"type": "http.response.body"}
_OK = [(b"grpc-status", b"0")]
_OK_TRAILERS = {"type": "http.response.trailers", "headers": _OK}


class _Call:
    """One RPC. Most are small and quick, and never touch the attributes that have defaults here."""

    deadline: float | None = None
    task: asyncio.Task[Any] | None = None
    """The handler, while it may be cancelled."""
    is_gone = False
    was_swept = False
    _has_begun_reply = False
    _body_has_ended = False
    _deframer: Deframer | None = None
    _asking: asyncio.Future[Event] | None = None
    _arrival: asyncio.Future[None] | None = None
    _sending: asyncio.Future[None] | None = None
    _unsent: list[bytes]
    _unconfirmed_bytes = 0

    def __init__(self, headers: dict[bytes, bytes], receive: Receive, emit: Emit, settings: Settings) -> None:
        self._headers = headers
        self._receive = receive
        self._emit = emit
        self._settings = settings

    def seconds_left(self) -> float | None:
        return None if self.deadline is None else max(0.0, self.deadline - time.monotonic())

    def header(self, name: str) -> str | None:
        value = self._headers.get(name.encode())
        return None if value is None else value.decode("latin-1")

    def __aiter__(self) -> "_Call":
        return self

    async def __anext__(self) -> bytes:
        deframer = self._deframer = self._deframer or Deframer(self._settings)
        while (taken := deframer.take()) is None:
            if self._body_has_ended:
                if deframer.is_empty:
                    raise StopAsyncIteration
                raise malformed("the request ended in the middle of a message")
            self._arrival = asyncio.get_running_loop().create_future()
            self._ask()
            await self._arrival
        message, is_compressed = taken
        if not is_compressed:
            return message
        encoding = self._headers.get(b"grpc-encoding", b"identity")
        return await asyncio.to_thread(framing.inflate, message, encoding, self._settings)

    def take_in(self, event: Event) -> None:
        if event["type"] == "http.disconnect":
            self._leave()
            return
        if self.task is None:
            return
        self._deframer = self._deframer or Deframer(self._settings)
        self._deframer.feed(event["body"])
        self._body_has_ended = not event["more_body"]
        if self._arrival is not None and not self._arrival.done():
            self._arrival.set_result(None)

    async def write(self, message: bytes) -> None:
        """Waits while Envoy holds a window's worth that the client has not read."""
        if not self._has_begun_reply:
            self._has_begun_reply, self._unsent = True, []
            self._emit(_START_WITH_ENCODINGS)
        self._unsent += PREFIX.pack(0, len(message)), message
        self._unconfirmed_bytes += PREFIX.size + len(message)
        if self._sending is None:
            self._send_unsent()
        # Small messages gather meanwhile, since each send is a round trip to Envoy's thread.
        while self._sending is not None and self._unconfirmed_bytes > _GATHER_BYTES:
            await asyncio.wait([self._sending])

    def end(self, error: BatchloomError | None) -> None:
        status = framing.status_headers(error) if error else _OK
        if self._has_begun_reply:
            self._emit(_END_OF_BODY | {"body": self._take_unsent()})
            self._emit(_OK_TRAILERS | {"headers": status})
        else:
            # With the status in the only frame, a client's retry policy still applies.
            _send_only_headers(self._emit, 200, [_CONTENT_TYPE, _ACCEPT_ENCODING, *status])

    def check(self, now: float) -> None:
        """Cancel the handler if its deadline has passed or, a moment from now, if its caller has gone."""
        if self.deadline is not None and self.deadline <= now and self.task is not None:
            self._cancel()
        elif self._deframer is None or self._deframer.is_empty or self._body_has_ended or self.task is None:
            self._ask()
        elif self._asking is None and self._sending is None and self._has_begun_reply:
            # The handler is not reading, and asking for more would undo the back-pressure.
            self._send_unsent()

    def _ask(self) -> None:
        if self._asking is None:
            self._asking = asyncio.ensure_future(self._receive())
            self._asking.add_done_callback(self._answered)

    def _answered(self, asking: asyncio.Future[Event]) -> None:
        self._asking = None
        self.take_in(asking.result())

    def _send_unsent(self) -> None:
        event = {"type": "http.response.body", "body": self._take_unsent(), "more_body": True}
        self._sending = asyncio.ensure_future(self._emit(event))
        self._sending.add_done_callback(self._sent)

    def _take_unsent(self) -> bytes:
        body = b"".join(self._unsent)
        self._unsent.clear()
        return body

    def _sent(self, sending: asyncio.Future[None]) -> None:
        self._sending = None
        self._unconfirmed_bytes = sum(map(len, self._unsent))
        if sending.exception():
            self._leave()
        elif self._unsent:
            self._send_unsent()

    def _leave(self) -> None:
        self.is_gone = True
        self._cancel()

    def _cancel(self) -> None:
        if self.task is not None:
            self.task.cancel()
            self.task = None


def _send_only_headers(emit: Emit, status: int, headers: Headers) -> None:
    emit({"type": "http.response.start", "status": status, "headers": headers})
    emit(_END_OF_BODY)


class GrpcApplication:
    """`lifespan` runs ASGI's protocol of that name, and calls `open` before it lets requests in."""

    _methods: Methods
    _loop: asyncio.AbstractEventLoop

    def __init__(self, settings: Settings, lifespan: Callable[[Receive, Emit], Awaitable[None]]) -> None:
        self._settings = settings
        self._limit = settings.max_wire_bytes
        self._lifespan = lifespan
        self._calls: dict[_Call, None] = {}
        """Those being handled, in the order of their next check."""
        self._unwritten: set[_Call] = set()
        """Those that have ended, but whose replies may still be in Envoy."""
        self._is_sweeping = False

    def open(self, methods: Methods) -> None:
        self._methods = methods
        self._loop = asyncio.get_running_loop()

    async def serve(self, scope: Event, receive: Receive, emit: Emit) -> None:
        if scope["type"] == "lifespan":
            await self._lifespan(receive, emit)
            return
        headers = dict(scope["headers"])
        if scope["method"] != "POST" or not headers.get(b"content-type", b"").startswith(b"application/grpc"):
            _send_only_headers(emit, 415 if scope["method"] == "POST" else 405, [])
            return
        call = _Call(headers, receive, emit, self._settings)
        method, error, lingers = self._methods.get(scope["path"]), None, False
        try:
            if method is None:
                raise BatchloomError(StatusCode.UNIMPLEMENTED, f"there is no method {quoted(scope['path'])}")
            if headers.get(b"te") != b"trailers":
                raise malformed("the header te: trailers is missing")
            if b"grpc-timeout" in headers:
                call.deadline = time.monotonic() + framing.timeout_seconds(headers[b"grpc-timeout"])
            if type(method) is Unary:
                event = await receive()
                body = event.get("body", b"")
                self._watch(call)
                size = len(body) - PREFIX.size
                if 0 <= size <= self._limit and PREFIX.unpack_from(body) == (0, size):
                    handling = method.handle(body[PREFIX.size :], call)  # It came whole, as most do.
                else:
                    call.take_in(event)
                    handling = self._read_and_handle(method, call)
                del event, body
                reply = await handling
                lingers = len(reply) > _LINGER_BYTES
                emit(_START_WITH_ENCODINGS if b"grpc-encoding" in headers else _START)
                emit({"type": "http.response.body", "body": PREFIX.pack(0, len(reply)) + reply})
                emit(_OK_TRAILERS)
                return
            assert isinstance(method, Streaming)
            lingers = True
            self._watch(call)
            await method.handle(call, call.write, call)
        except asyncio.CancelledError:
            error = errors.expired()  # Otherwise the caller has gone, and is told nothing.
        except Exception as failure:
            error = as_status(failure, scope["path"])
        finally:
            call.task = None
            self._calls.pop(call, None)
            if lingers:
                self._unwritten.add(call)
                self._loop.call_later(_SWEEP_SECONDS, self._follow, call, _SWEEP_SECONDS)
        call.end(error)

    async def finish(self, grace_seconds: float) -> None:
        """Wait, for at most the grace period, until every call has ended and Envoy has written its reply."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(grace_seconds):
                while self._calls or self._unwritten:
                    await asyncio.sleep(_SWEEP_SECONDS)
        await asyncio.sleep(_SWEEP_SECONDS)  # For small replies, which are not followed into Envoy.

    async def _read_and_handle(self, method: Unary, call: _Call) -> bytes:
        request = await anext(call, None)
        if request is None:
            raise BatchloomError(StatusCode.UNIMPLEMENTED, "the method takes one message, and the request had none")
        return await method.handle(request, call)

    def _watch(self, call: _Call) -> None:
        call.task = asyncio.current_task(self._loop)
        self._calls[call] = None
        if not self._is_sweeping:
            self._is_sweeping = True
            self._loop.call_later(_SWEEP_SECONDS, self._sweep)

    def _follow(self, call: _Call, pause: float) -> None:
        if call.is_gone:
            self._unwritten.remove(call)
        else:
            call.check(time.monotonic())
            self._loop.call_later(pause, self._follow, call, min(2 * pause, _LONGEST_PAUSE_SECONDS))

    def _sweep(self) -> None:
        """Check on calls in turn. One that ends before its second sweep costs no timer and no question to Envoy."""
        now = time.monotonic()
        for call in list(itertools.islice(self._calls, _CALLS_PER_SWEEP)):
            del self._calls[call]
            self._calls[call] = None
            if call.was_swept:
                call.check(now)
            call.was_swept = True
        self._is_sweeping = bool(self._calls)
        if self._is_sweeping:
            self._loop.call_later(_SWEEP_SECONDS, self._sweep)
