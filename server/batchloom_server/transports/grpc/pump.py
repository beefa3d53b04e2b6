"""Runs a completion queue's events on the event loop, a turn's worth at a time.

The loop polls the queue itself for as long as it finds events. Only when it finds none does a thread wait in its
place, so a busy server makes no hand-offs and an idle one uses no CPU.
"""

import asyncio
import contextlib
import threading
from collections.abc import Callable

from batchloom_server.transports.grpc.binding import Core, Event

_TURN_COST = 1024
_BYTES_PER_COST = 4096


class Pump:
    def __init__(self, core: Core) -> None:
        self._poll = core.poll
        self._loop = asyncio.get_running_loop()
        self._may_wait = threading.Lock()
        self._left = 0
        self.after_turn: list[Callable[[], None]] = []
        """What to call, once, when this turn has taken its events."""
        self.is_behind = False
        """Whether the last turn left events in the queue."""
        self.ended: asyncio.Future[None] = self._loop.create_future()
        """Done once the core is closed and its last event has run."""
        threading.Thread(target=self._wait, name="batchloom-grpc", daemon=True).start()

    def charge(self, size: int) -> None:
        """Shorten this turn for a message that it has taken."""
        self._left -= size // _BYTES_PER_COST

    def _wait(self) -> None:
        with contextlib.suppress(RuntimeError):  # The loop was closed under a running server.
            while self._may_wait.acquire():
                first = [self._poll(None)]
                if first[0].tag is None:
                    self._loop.call_soon_threadsafe(self.ended.set_result, None)
                    return
                self._loop.call_soon_threadsafe(self._turn, first)

    def _turn(self, first: list[Event] | None = None) -> None:
        """`first` is emptied, so that the thread does not keep a message alive while it waits."""
        poll = self._poll
        event = first.pop() if first else poll(0)
        if event.tag is None:
            self._may_wait.release()
            return
        self._left = _TURN_COST
        try:
            while (done := event.tag) is not None:
                done(event)
                self._left -= 1
                if self._left <= 0:
                    break
                event = poll(0)
            self.is_behind = done is not None
            del event, done
            while self.after_turn:
                self.after_turn.pop(0)()
        finally:
            self._loop.call_soon(self._turn)
