"""Process-wide tuning, for a process that does nothing but serve or generate load."""

import contextlib
import ctypes
import gc
import os
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def tune() -> None:
    """Call before gRPC starts its threads, which inherit the scheduling policy."""
    # Requests leave almost no cyclic garbage, and each collection walks every request in flight.
    gc.set_threshold(20_000, 10, 10)
    # gRPC lets go of the GIL about ten times a call. Beside a thread that computes in Python, each would cost 5 ms.
    sys.setswitchinterval(50e-6)
    if sys.platform != "linux":
        return
    # gRPC wakes several threads for each message. Under SCHED_BATCH they do not preempt the loop.
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # glibc would return each large tensor's pages to the kernel, and fault them in again for the next.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)
        mallopt(_M_ARENA_MAX, 2)
