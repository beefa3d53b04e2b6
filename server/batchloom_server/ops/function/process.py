"""Runs a user's function in a process of its own, on behalf of one worker.

Each is a fresh interpreter, since a fork of a process that has started gRPC can hang. `keeper` stands between it and
the server, and sees to it that nothing that it started outlives either.
"""

import contextlib
import logging
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

from batchloom_proto.tensors import Array
from batchloom_server.ops.base import Model
from batchloom_server.ops.function.loading import FunctionError, Source

log = logging.getLogger(__name__)

_START_SECONDS = 1800.0  # A model may have to be downloaded.


class ProcessLost(FunctionError):
    """The process was ended during a call."""


class ProcessDied(ProcessLost):
    """It ended by itself or from outside, whether or not the call was to blame."""


class RemoteFunction(Model):
    def __init__(self, op: str, time_limit: float | None, on_death: Callable[[], None]) -> None:
        self._op = op
        self._time_limit = time_limit
        self._is_wanted = True
        self._ended = threading.Event()
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            command = [sys.executable, "-P", "-m", f"{__package__}.keeper", str(theirs.fileno())]
            self._keeper = subprocess.Popen(
                command, bufsize=0, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()], start_new_session=True
            )
        threading.Thread(target=self._watch, args=(on_death,), name=f"batchloom-{op}-watcher", daemon=True).start()

    def load(self, source: Source) -> None:
        try:
            greeting = pickle.dumps(source)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise FunctionError(f"cannot be sent to a process: {error}") from None
        self.description = self._ask((sys.path, greeting), _START_SECONDS)

    def __call__(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        outputs: dict[str, Array] = self._ask(inputs, self._time_limit)
        return outputs

    def is_alive(self) -> bool:
        return not self._ended.is_set()

    def kill(self) -> None:
        """Returns when the process and all its descendants have ended. Any thread may call it."""
        self._is_wanted = False
        assert self._keeper.stdin is not None
        with contextlib.suppress(OSError, ValueError):
            self._keeper.stdin.write(b"!")
        self._ended.wait()

    def close(self) -> None:
        self.kill()
        self._pipe.close()

    def _ask(self, message: object, time_limit: float | None) -> Any:
        try:
            self._pipe.send(message)
            if time_limit is not None and not self._pipe.poll(time_limit):
                self.kill()
                raise ProcessLost(f"ran past its time limit of {time_limit:g} s, so its process was replaced")
            reply = self._pipe.recv()
        except EOFError, OSError:
            self._ended.wait()
            raise ProcessDied(f"lost its process, which ended with status {self._keeper.returncode}") from None
        if isinstance(reply, FunctionError):
            raise reply
        return reply

    def _watch(self, on_death: Callable[[], None]) -> None:
        status = self._keeper.wait()
        with contextlib.suppress(OSError):  # In case the keeper itself was killed.
            os.killpg(self._keeper.pid, signal.SIGKILL)
        assert self._keeper.stdin is not None
        self._keeper.stdin.close()
        if self._is_wanted and self.description:
            log.warning("op %s lost a process, which ended with status %d; starting another", self._op, status)
        self._ended.set()
        on_death()


class Processes:
    """All of one op's, so that they can be ended even in the middle of a batch or a download."""

    def __init__(self, op: str, source: Source, time_limit: float | None) -> None:
        self._op = op
        self._source = source
        self._time_limit = time_limit
        self._lock = threading.Lock()
        self._started: list[RemoteFunction] = []
        self._is_closed = False

    def start(self, on_death: Callable[[], None]) -> RemoteFunction:
        with self._lock:
            if self._is_closed:
                raise FunctionError("was stopped")
            function = RemoteFunction(self._op, self._time_limit, on_death)
            self._started = [*filter(RemoteFunction.is_alive, self._started), function]
        try:
            function.load(self._source)
        except BaseException:
            function.close()
            raise
        return function

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        for function in self._started:
            function.kill()
