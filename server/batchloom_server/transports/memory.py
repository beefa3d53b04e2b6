"""The process's own memory."""

import ctypes
import time

import psutil

_PERIOD_SECONDS = 2.0
_CALM_CORES = 0.25  # A busy process would only have to fault the same pages in again.
_REPEAT_SECONDS = 10.0


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


class Trimmer:
    """Gives freed memory back to the system after a burst. glibc would keep most of it for good."""

    def __init__(self) -> None:
        self._trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
        self._checked, self._cpu_seconds = time.monotonic(), time.process_time()
        self._was_busy = False
        self._trimmed = self._checked

    def check(self) -> None:
        """Call often. Trims when the process turns calm, and now and then while it stays so."""
        now = time.monotonic()
        if self._trim is None or now - self._checked < _PERIOD_SECONDS:
            return
        is_busy = time.process_time() - self._cpu_seconds > _CALM_CORES * (now - self._checked)
        if not is_busy and (self._was_busy or now - self._trimmed >= _REPEAT_SECONDS):
            self._trim(0)
            self._trimmed = now
        self._was_busy, self._checked, self._cpu_seconds = is_busy, time.monotonic(), time.process_time()
