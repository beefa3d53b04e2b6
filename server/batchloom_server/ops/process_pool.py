"""Runs a user's function in processes that are replaced when they die or overrun.

Each is a fresh interpreter, since a fork of a process that has started gRPC can hang.
"""

import logging
import multiprocessing
import subprocess
import sys
import threading
from collections.abc import Mapping
from typing import Any

from batchloom_proto.tensors import Array
from batchloom_server.ops.base import Outputs
from batchloom_server.ops.user_function import Description, FunctionError, Source

log = logging.getLogger(__name__)

_START_SECONDS = 1800.0  # A model may have to be downloaded.
_RESTART_PAUSE_SECONDS = 1.0


class ProcessDied(FunctionError):
    """The process ended during a call, whether or not the call was to blame."""


class NoProcess(Exception):
    """No process is running, and the last attempt to start one failed."""


class _Process:
    def __init__(self) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            command = [sys.executable, "-m", "batchloom_server.ops.worker_process", str(theirs.fileno())]
            self.child = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()])

    def ask(self, message: object, time_limit: float | None) -> Any:
        try:
            self._pipe.send(message)
            if not self._pipe.poll(time_limit):
                self.kill()
                raise FunctionError(f"ran past its time limit of {time_limit:g} s, so its process was replaced")
            reply = self._pipe.recv()
        except (EOFError, OSError):
            self.kill()
            raise ProcessDied(f"lost its process, which ended with status {self.child.returncode}") from None
        if isinstance(reply, FunctionError):
            raise reply
        return reply

    def kill(self) -> None:
        self.child.kill()
        self.child.wait()
        assert self.child.stdin is not None
        self.child.stdin.close()


class ProcessPool:
    """Keeps `count` processes loaded. A thread watches each, so one that dies while idle is replaced as well."""

    def __init__(self, name: str, source: Source, time_limit: float | None) -> None:
        self._name = name
        self._greeting = (sys.path, source)
        self._time_limit = time_limit
        self._changed = threading.Condition()
        self._started: set[_Process] = set()
        self._loaded: set[_Process] = set()
        self._idle: list[_Process] = []
        self._start_failure: FunctionError | None = None
        self._description = Description()
        self._closed = threading.Event()

    def start(self, count: int) -> Description:
        """Returns when all have loaded, or raises why one could not."""
        for _ in range(count):
            threading.Thread(target=self._keep_one_running, name=f"batchloom-{self._name}-keeper", daemon=True).start()
        with self._changed:
            self._changed.wait_for(lambda: len(self._loaded) == count or self._start_failure)
            if self._start_failure:
                raise self._start_failure
        return self._description

    def is_ready(self) -> bool:
        return bool(self._loaded)

    def __call__(self, inputs: Mapping[str, Array]) -> Outputs:
        with self._changed:
            self._changed.wait_for(lambda: self._idle or (self._start_failure and not self._loaded))
            if not self._idle:
                raise NoProcess
            process = self._idle.pop()
        try:
            outputs: Outputs = process.ask(inputs, self._time_limit)
            return outputs
        finally:
            with self._changed:
                if process.child.returncode is None:
                    self._idle.append(process)
                    self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed.set()
            for process in self._started:
                process.kill()

    def _keep_one_running(self) -> None:
        while not self._closed.is_set():
            try:
                self._run_one()
            except (FunctionError, OSError) as error:
                with self._changed:
                    self._start_failure = error if isinstance(error, FunctionError) else FunctionError.of(error)
                    self._changed.notify_all()
                if not self._closed.wait(_RESTART_PAUSE_SECONDS):
                    log.error("op %s cannot start a process: it %s", self._name, self._start_failure.summary)

    def _run_one(self) -> None:
        with self._changed:
            if self._closed.is_set():
                return
            process = _Process()
            self._started.add(process)
        try:
            self._description = process.ask(self._greeting, _START_SECONDS)
            with self._changed:
                self._start_failure = None
                self._loaded.add(process)
                self._idle.append(process)
                self._changed.notify_all()
            status = process.child.wait()
            if not self._closed.is_set():
                log.warning("op %s lost a process, which ended with status %d; starting another", self._name, status)
        finally:
            with self._changed:
                self._started.discard(process)
                self._loaded.discard(process)
                self._idle = [other for other in self._idle if other is not process]
            process.kill()
