"""Every use of grpcio's private binding, on which its own servers are built. pyproject.toml bounds its version.

Each operation takes a `Done`, which comes back as the `tag` of exactly one event. Starting an operation on a call whose
`Core` has been closed aborts the process.
"""

import importlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

import grpc

from batchloom_proto.errors import BatchloomError
from batchloom_proto.wire import PUSHBACK_HEADER

_cygrpc: Any = importlib.import_module("grpc._cython.cygrpc")

Headers = tuple[tuple[str, str | bytes], ...]
Done = Callable[["Event"], None]


class Event(Protocol):
    tag: Done | None
    """None if nothing happened in time, or the queue has been closed."""
    success: bool
    call: Handle
    call_details: Any
    invocation_metadata: Headers
    batch_operations: Any


class Handle(Protocol):
    """gRPC's side of one call."""

    def start_server_batch(self, operations: tuple[object, ...], tag: Done) -> int: ...

    def cancel(self, code: int, details: bytes) -> int: ...

    def peer(self) -> bytes: ...


_Receive, _Send = _cygrpc.ReceiveMessageOperation, _cygrpc.SendMessageOperation
_Close, _Status = _cygrpc.ReceiveCloseOnServerOperation, _cygrpc.SendStatusFromServerOperation
# These keep no state that anybody reads, so all calls share them.
_HEADERS, _OK, _CLOSE = _cygrpc.SendInitialMetadataOperation(None, 0), _Status(None, 0, b"", 0), _Close(0)
_MORE_FOLLOWS = _cygrpc.WriteFlag.buffer_hint

_NEVER = 1e15  # gRPC gives a call without a deadline the last second that it can count.
_STATUS_BYTES = 6000  # Clients begin to refuse trailers at 8 KiB.
_UNESCAPED = bytes(set(range(32, 127)) - {ord("%")})


class Core:
    """A gRPC server and its completion queue."""

    def __init__(self, options: Mapping[str, int], paths: Iterable[str]) -> None:
        self._queue = _cygrpc.CompletionQueue()
        self._server = _cygrpc.Server(tuple(options.items()), False)
        self._server.register_completion_queue(self._queue)
        for path in paths:
            self._server.register_method(path)
        self.poll: Callable[[float | None], Event] = self._queue.poll
        """The next event, waiting until this `time.time()` or for ever. Any thread may call it."""

    def bind(self, address: str, credentials: grpc.ServerCredentials | None) -> int:
        """The port, or 0 on failure."""
        secret = credentials and vars(credentials)["_credentials"]
        return int(self._server.add_http2_port(address.encode(), secret))

    def start(self) -> None:
        self._server.start()

    def accept(self, path: str | None, done: Done) -> None:
        """Ask for one call to a path, or with None to any that is unknown."""
        if path is None:
            self._server.request_call(self._queue, self._queue, done)
        else:
            self._server.request_registered_call(self._queue, self._queue, path, done)

    def shut_down(self, done: Done) -> None:
        """Stop listening. It is done when every connection has closed."""
        self._server.shutdown(self._queue, done)

    def cancel_calls(self) -> None:
        self._server.cancel_all_calls()

    def close(self) -> None:
        """Call after `shut_down` is done. A poll that would wait for ever now returns once no event is to come."""
        self._server.destroy()
        self._queue.shutdown()


def deadline_of(arrival: Event) -> float | None:
    """On the scale of `time.time()`."""
    deadline: float = arrival.call_details.deadline
    return deadline if deadline < _NEVER else None


def read(call: Handle, done: Done) -> None:
    call.start_server_batch((_Receive(0),), done)


def message_of(event: Event) -> bytes | None:
    """What `read` got, or None if the client has finished or gone."""
    message: bytes | None = event.batch_operations[0].message()
    return message


def watch(call: Handle, done: Done) -> None:
    """Done when the call is over, however it ends. At most once for a call."""
    call.start_server_batch((_CLOSE,), done)


def write(call: Handle, message: bytes, is_first: bool, more_follows: bool, done: Done) -> None:
    """One at a time. With `more_follows`, gRPC may keep the message back to share a packet with the next."""
    send = _Send(message, _MORE_FOLLOWS if more_follows else 0)
    call.start_server_batch((_HEADERS, send) if is_first else (send,), done)


def answer(call: Handle, message: bytes, is_watched: bool, done: Done) -> None:
    """The whole of a unary call's reply. Done when it has left."""
    send = _Send(message, 0)
    call.start_server_batch((_HEADERS, send, _OK) if is_watched else (_HEADERS, send, _OK, _CLOSE), done)


def end(call: Handle, error: BatchloomError | None, is_first: bool, is_watched: bool, done: Done) -> None:
    """A status with nothing before it travels as trailers alone, so a client's retry policy still applies."""
    status = _OK
    if error is not None:
        trailers = None if error.pushback_ms is None else ((PUSHBACK_HEADER, str(error.pushback_ms)),)
        status = _Status(trailers, error.code.value[0], _fitted(error.message), 0)
    call.start_server_batch((_HEADERS,) * is_first + (status,) + (_CLOSE,) * (not is_watched), done)


def abort(call: Handle, error: BatchloomError) -> None:
    """End a call now, dropping whatever has not left."""
    call.cancel(error.code.value[0], _fitted(error.message))


def _fitted(message: str) -> bytes:
    """The message, cut to fit in the trailers, where each byte that is not plain ASCII takes three."""
    text = message[: _STATUS_BYTES + 1].encode(errors="backslashreplace")
    escaped_size = len(text) + 2 * len(text.translate(None, _UNESCAPED))
    if escaped_size <= _STATUS_BYTES:
        return text
    room = _STATUS_BYTES
    kept = bytes(byte for byte in text if (room := room - (1 if byte in _UNESCAPED else 3)) >= 0)
    return kept.decode(errors="ignore").encode() + b"..."
