"""What the long-lived streams of every protocol share: how they end."""

import asyncio

from batchloom_proto.errors import BatchloomError
from batchloom_server.api.calls import Stream
from batchloom_server.engine.core import DRAINING

_LINGER_SECONDS = 1.0


class RequestSession:
    """Ends its stream only when every request that it has taken is answered."""

    def __init__(self, stream: Stream, sessions: set[RequestSession]) -> None:
        self.stream = stream
        self._sessions = sessions
        self._is_ending = False
        self._error: BatchloomError | None = None
        sessions.add(self)

    def is_owing(self) -> bool:
        raise NotImplementedError

    def half_closed(self) -> None:
        self.end(None)

    def closed(self) -> None:
        self._sessions.discard(self)

    def ask_to_reopen(self) -> None:
        """What the stream was told when it opened no longer holds."""

    def leave(self) -> None:
        """The server is draining. Until the client has had a moment to stop, its calls are refused one by one."""
        self.ask_to_reopen()
        asyncio.get_running_loop().call_later(_LINGER_SECONDS, self.end, DRAINING)

    def end(self, error: BatchloomError | None) -> None:
        if not self._is_ending:
            self._is_ending, self._error = True, error
        self.settle()

    def settle(self) -> None:
        if self._is_ending and not self.is_owing():
            self.stream.finish(self._error)
