"""The program that a process worker starts as. It forks the worker, and ends its whole family when either side goes.

The worker cannot be trusted with this: it may be killed, or hold the GIL for ever. Standard input is a pipe from the
server, which asks for the end by writing to it or by dying.
"""

import contextlib
import ctypes
import os
import select
import signal
import sys
import threading
from pathlib import Path

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_SERVERS_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _restore_signals() -> None:
    for number in _SERVERS_SIGNALS:
        signal.signal(number, signal.SIG_DFL)


def _children() -> list[int]:
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(stat.parent.name))
    return found


def _kill_when_asked(worker: int, server: int) -> None:
    # A process that another op forked from the server can hold the pipe open after the server has gone.
    while not select.select([sys.stdin], [], [], 1)[0] and os.getppid() == server:
        pass
    with contextlib.suppress(ProcessLookupError):
        os.kill(worker, signal.SIGKILL)


def _be_the_worker(descriptor: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
    os.register_at_fork(after_in_child=_restore_signals)
    from batchloom_server.ops.function.child import serve

    serve(descriptor)


def main(descriptor: int) -> None:
    # A supervisor may signal all the server's processes to start its drain, which still needs these.
    for number in _SERVERS_SIGNALS:
        signal.signal(number, lambda *_: None)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # Orphans become our children, even if they have left the session.
    server, worker = os.getppid(), os.fork()
    if not worker:
        return _be_the_worker(descriptor)
    os.close(descriptor)
    threading.Thread(target=_kill_when_asked, args=(worker, server), daemon=True).start()
    while (ended := os.wait())[0] != worker:
        pass
    while children := _children():
        for child in children:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    status = os.waitstatus_to_exitcode(ended[1])
    os._exit(status if status >= 0 else 128 - status)


if __name__ == "__main__":
    main(int(sys.argv[1]))
