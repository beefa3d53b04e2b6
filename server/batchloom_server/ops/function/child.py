"""What a worker's process does: load one function, then run each batch that comes down the pipe."""

import contextlib
import os
import pickle
import sys
from multiprocessing.connection import Connection

from batchloom_server.ops.function.loading import Function, FunctionError


def _load(pipe: Connection) -> Function:
    sys.path[:], source = pipe.recv()
    try:
        return Function(pickle.loads(source), None)
    except (AttributeError, ImportError) as error:
        raise FunctionError(f"cannot be imported by a process of its own: {error}") from None


def serve(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    with contextlib.suppress(EOFError, ConnectionError), Connection(descriptor) as pipe:
        try:
            function = _load(pipe)
        except FunctionError as error:
            return pipe.send(error)
        pipe.send(function.description)
        while True:
            try:
                pipe.send(function(pipe.recv()))
            except FunctionError as error:
                pipe.send(error)
