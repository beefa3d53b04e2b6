"""Runs a completion queue's events on the event loop, a turn's worth at a time.

The loop polls the queue itself for as long as it finds events. Only when they stop coming does a thread wait in its
place, so a busy server makes no hand-offs and an idle one uses no CPU.
"""

import asyncio
import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable

from batchloom_server.transports.grpc.binding import Core, Event

_SPIN_SECONDS = 0.001
# Calls that come at random make so long a run of short gaps only when they keep the core busy anyway.
_LIVELY_GAPS = 16
_TURN_COST = 1024
_BYTES_PER_COST = 1024  # A turn takes about 1 MiB, which is then still in the core's cache for its handler.


class Pump:
    def __init__(self, core: Core, has_other_work: Callable[[], bool]) -> None:
        self._has_other_work = has_other_work
        self._poll = core.poll
        self._loop = asyncio.get_running_loop()
        self._may_wait = threading.Lock()
        self._left = 0
        self._empty_since = 0.0
        self._short_gaps = 0
        self._is_in_turn = False
        self._afterwards: deque[Callable[[], None]] = deque()
        self.is_behind = False
        """Whether the last turn left events in the queue."""
        self.begin_turn: Callable[[], bool] = lambda: False
        """Returns whether it needs another turn even if there are no events."""
        self.ended: asyncio.Future[None] = self._loop.create_future()
        """Done once the core is closed and its last event has run."""
        threading.Thread(target=self._wait, name="batchloom-grpc", daemon=True).start()

    def soon(self, callback: Callable[[], None]) -> None:
        """Call it when this turn has taken its events, or outside a turn, when the loop is next free."""
        if self._is_in_turn:
            self._afterwards.append(callback)
        else:
            self._loop.call_soon(callback)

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
        poll, wants_another = self._poll, self.begin_turn()
        event = first.pop() if first else poll(0)
        if event.tag is None and not wants_another:
            return self._rest()
        if self._empty_since:
            is_short = time.monotonic() - self._empty_since < _SPIN_SECONDS
            self._short_gaps = self._short_gaps + 1 if is_short else 0
            self._empty_since = 0.0
        self._left, self._is_in_turn = _TURN_COST, True
        try:
            while (done := event.tag) is not None:
                done(event)
                self._left -= 1
                if self._left <= 0:
                    break
                event = poll(0)
            self.is_behind = done is not None
            del event, done
            while self._afterwards:
                self._afterwards.popleft()()
        finally:
            self._is_in_turn = False
            while self._afterwards:  # Something raised, which must not strand the other calls.
                self._loop.call_soon(self._afterwards.popleft())
            self._loop.call_soon(self._turn)

    def _rest(self) -> None:
        """A hand-off costs more than a small call, so if events have kept coming quickly, look again for a moment."""
        now, self.is_behind = time.monotonic(), False
        self._empty_since = self._empty_since or now
        is_lively = self._short_gaps >= _LIVELY_GAPS
        if is_lively and now - self._empty_since < _SPIN_SECONDS and not self._has_other_work():
            os.sched_yield()  # gRPC's own threads may need this core to produce the event.
            self._loop.call_soon(self._turn)
        else:
            self._may_wait.release()
