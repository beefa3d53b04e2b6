"""Time, in nanoseconds, with alarms finer than the event loop's timers, which tick in milliseconds."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable
from typing import Protocol


class Clock(Protocol):
    def now(self) -> int: ...

    def schedule(self, alarm: Alarm) -> None:
        """Call `alarm.ring` on the event loop, no earlier than `alarm.when`."""

    def close(self) -> None: ...


class Alarm:
    """Calls back once, at the earliest time that it was set for. The callback sets it again if there is more to do."""

    def __init__(self, clock: Clock, callback: Callable[[], None]) -> None:
        self._clock = clock
        self._callback = callback
        self.when: int | None = None

    def set(self, when: int | None) -> None:
        if when is not None and (self.when is None or when < self.when):
            self.when = when
            self._clock.schedule(self)

    def ring(self) -> None:
        self.when = None
        self._callback()


class SystemClock:
    """One thread sleeps until the next alarm and then wakes the loop."""

    now = staticmethod(time.monotonic_ns)

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._alarms: dict[Alarm, int] = {}
        self._changed = threading.Condition(threading.Lock())
        self._closed = False
        threading.Thread(target=self._run, name="batchloom-clock", daemon=True).start()

    def schedule(self, alarm: Alarm) -> None:
        assert alarm.when is not None
        with self._changed:
            self._alarms[alarm] = alarm.when
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def _run(self) -> None:
        # RuntimeError: the loop was closed under us.
        with self._changed, contextlib.suppress(RuntimeError):
            while not self._closed:
                if not self._alarms:
                    self._changed.wait()
                    continue
                alarm = min(self._alarms, key=self._alarms.__getitem__)
                remaining = self._alarms[alarm] - self.now()
                if remaining > 0:
                    self._changed.wait(min(remaining / 1e9, 3600))
                else:
                    del self._alarms[alarm]
                    self._loop.call_soon_threadsafe(alarm.ring)
