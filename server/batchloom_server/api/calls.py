"""What a transport and a handler know of each other: bytes, headers, a timeout, and BatchloomError.

Everything here is called on the event loop, and nothing waits, so that a caller costs no task of its own.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from batchloom_proto.errors import BatchloomError


class Rpc(Protocol):
    timeout: int | None
    """Nanoseconds that were left of the caller's deadline when the handler was given the call."""

    def header(self, name: str) -> str | None: ...

    def peer(self) -> str:
        """Names the connection. Callers with different names take turns."""


class Call(Rpc, Protocol):
    """A unary call. The first `reply` or `fail` ends it. Later ones, and any after its caller has gone, do nothing."""

    message: bytes
    """The request. A handler replaces it with b"" once it has read it."""

    def reply(self, message: bytes) -> None:
        """The message counts against the server's byte budget until it has left."""

    def fail(self, error: BatchloomError) -> None: ...

    def watch(self, gone: Callable[[], None]) -> None:
        """Call `gone` if the caller cancels, expires or disconnects first. It has a cost, so is for calls that wait."""


class Stream(Rpc, Protocol):
    """A call with a stream on either side. It is not read while too much of what was sent has not left."""

    def send(self, message: bytes) -> None:
        """Queue a message. It counts against the server's byte budget until it has left."""

    def set_reading(self, is_reading: bool) -> None:
        """Pause or resume. Messages that were already read may still be handed over."""

    def finish(self, error: BatchloomError | None = None) -> None:
        """Stop reading, and end the call once what is queued has left. Later sends do nothing."""


class Session(Protocol):
    """A handler's side of one stream. A method that raises ends the stream with that error."""

    def receive(self, messages: list[bytes]) -> None:
        """The messages that one turn of the loop took, in order."""

    def half_closed(self) -> None:
        """The client will send no more."""

    def closed(self) -> None:
        """Called exactly once, however the stream ended, and never from within a method of the `Stream`."""


@dataclass(frozen=True, slots=True)
class Unary:
    handle: Callable[[Sequence[Call]], None]
    """Is given all the calls that one turn of the loop took. If it raises, those that have not ended get the error."""
    is_probe: bool = False
    """Health checks and the like are small, and are answered however full the server is."""


@dataclass(frozen=True, slots=True)
class Streaming:
    open: Callable[[Stream], Session]
    """May raise BatchloomError to refuse the stream."""


Methods = Mapping[str, Unary | Streaming]
"""By path, such as /batchloom.v1.Batchloom/TopK."""
