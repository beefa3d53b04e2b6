"""What the HTTP transport and a handler know of each other. As in `calls`, a handler never waits."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from batchloom_proto.errors import BatchloomError
from batchloom_server.api.calls import Rpc

JSON = b"Content-Type: application/json\r\n"
TEXT = b"Content-Type: text/plain\r\n"

Body = bytes | bytearray
Reply = tuple[bytes, bytes, int]
"""The body, whole header lines and the status. The lines are sent as they are, so must hold nothing of a caller's."""


class Exchange(Rpc, Protocol):
    """A request. The first `reply` or `fail` ends it. Later ones, and any after its caller has gone, do nothing."""

    names: Mapping[str, str]
    """What the path has in place of each {name} of its route."""
    message: Body
    """The body, decompressed. It is emptied when the handler returns."""

    def reply(self, reply: Reply, /) -> None:
        """The body counts against the server's byte budget until it has left."""

    def fail(self, error: BatchloomError) -> None: ...

    def watch(self, gone: Callable[[], None]) -> None:
        """Call `gone` if the caller disconnects first, or already has."""


@dataclass(frozen=True, slots=True)
class Route:
    method: str
    """GET, which serves HEAD too and has no body, or POST."""
    path: str
    """Such as /v2/models/{model}[/versions/{version}]/infer. What is in square brackets may be left out."""
    handle: Callable[[Exchange], None]
    """If it raises, the caller gets the error."""
