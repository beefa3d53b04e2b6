"""The program of a worker process: load one function, then run each batch that comes down the pipe."""

import contextlib
import os
import signal
import sys
import threading
from multiprocessing.connection import Connection

from batchloom_server.ops.user_function import FunctionError, UserFunction


def _exit_with_server() -> None:
    """Standard input is a pipe that the server never writes to, so it ends when the server does."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def main(descriptor: int) -> None:
    # A signal sent to the whole group starts the server's drain, which still needs this process.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_server, daemon=True).start()
    pipe = Connection(descriptor)
    os.set_inheritable(descriptor, False)
    sys.path[:], source = pipe.recv()
    try:
        function = UserFunction(source)
    except FunctionError as error:
        pipe.send(error)
        return
    pipe.send(function.description)
    while True:
        inputs = pipe.recv()
        try:
            pipe.send(function(inputs))
        except FunctionError as error:
            pipe.send(error)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        main(int(sys.argv[1]))
