"""Worker threads. Each loads a model of its own, runs batches on it, and reports back to the event loop."""

import asyncio
import contextlib
import logging
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from batchloom_server.batching.scheduler import Slots
from batchloom_server.ops.base import Description, Model, Op
from batchloom_server.settings.schema import SettingsError

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0

Job = Callable[[Model | None], Callable[[], None]]
"""Runs on a worker, with None if that has no model, and returns what is then to be done on the loop. Never raises."""


@dataclass(slots=True, eq=False)
class _Worker:
    number: int
    inbox: queue.SimpleQueue[Job | None] = field(default_factory=queue.SimpleQueue)
    """None only wakes it."""
    is_loaded: bool = False
    busy_since: int | None = None


class Pool:
    """`count` workers for one op. Only the loop changes its state.

    The threads are daemons, unlike an executor's, so that a function that never returns cannot block the exit.
    """

    def __init__(self, op: Op, count: int, changed: Callable[[Pool], None]) -> None:
        """`changed` is called when a worker has become free, has loaded, or has failed to."""
        self.op = op
        self.count = count
        self.slots = Slots(capacity=0)
        self.waiting = 0
        """Requests admitted for it and not yet answered."""
        self.is_broken = False
        """No worker has a model, and the last attempt to load one failed."""
        self._changed = changed
        self._loop = asyncio.get_running_loop()
        self._workers = [_Worker(number) for number in range(count)]
        self._idle: list[_Worker] = []
        self._closed = threading.Event()
        self._started: asyncio.Future[None] = self._loop.create_future()

    async def start(self) -> None:
        """Returns when every worker has loaded, or raises why one could not. Each takes batches as soon as it can."""
        for worker in self._workers:
            name = f"batchloom-{self.op.name}-{worker.number}"
            threading.Thread(target=self._work, args=(worker,), name=name, daemon=True).start()
        await self._started

    def close(self) -> None:
        self._closed.set()
        for worker in self._workers:
            worker.inbox.put(None)
        self.op.close()

    @property
    def is_loaded(self) -> bool:
        return any(worker.is_loaded for worker in self._workers)

    def stuck_for(self, now: int) -> int:
        """For how long every worker has been on its present batch."""
        return min([0 if worker.busy_since is None else now - worker.busy_since for worker in self._workers])

    def run(self, job: Job, now: int) -> None:
        """The caller holds one of `slots`, so a worker is free."""
        worker = self._idle.pop()
        worker.busy_since = now
        worker.inbox.put(job)

    def _update(self, worker: _Worker, is_loaded: bool) -> None:
        worker.is_loaded = is_loaded
        self._idle = [each for each in self._workers if each.is_loaded and each.busy_since is None]
        self.slots.capacity = sum([each.is_loaded or each.busy_since is not None for each in self._workers])

    def _loaded(self, worker: _Worker, description: Description | None) -> None:
        if description is not None and not self.op.is_loaded:
            self.op.describe(description)
        self._update(worker, True)
        self.is_broken = False
        if not self._started.done() and all(each.is_loaded for each in self._workers):
            self._started.set_result(None)
        self._changed(self)

    def _failed(self, error: Exception) -> None:
        if not self._started.done():
            self._started.set_exception(error)
        elif not (self._closed.is_set() or self._started.cancelled() or self._started.exception()):
            log.error("%s", error, exc_info=None if isinstance(error, SettingsError) else error)
            self.is_broken = not self.is_loaded
            self._changed(self)

    def _finished(self, worker: _Worker, is_alive: bool, finish: Callable[[], None]) -> None:
        worker.busy_since = None
        if is_alive:
            self._idle.append(worker)
        else:
            self._update(worker, False)
        finish()

    def _post(self, callback: Callable[..., None], *arguments: Any) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(callback, *arguments)

    def _work(self, worker: _Worker) -> None:
        while not self._closed.is_set():
            try:
                model = self.op.load(worker.number, lambda: worker.inbox.put(None))
            except Exception as error:
                self._post(self._failed, error)
                while not worker.inbox.empty():
                    if job := worker.inbox.get():
                        self._post(self._finished, worker, False, job(None))
                self._closed.wait(_RETRY_SECONDS)
                continue
            self._post(self._loaded, worker, model.description)
            try:
                self._serve(worker, model)
            finally:
                self._post(self._update, worker, False)
                model.close()
            del model

    def _serve(self, worker: _Worker, model: Model) -> None:
        while model.is_alive() and not self._closed.is_set():
            job = worker.inbox.get()
            if job and model.is_alive():
                finish = job(model)
                self._post(self._finished, worker, model.is_alive(), finish)
                del finish
            elif job:
                worker.inbox.put(job)  # It came as the model died, and waits for the next.
            del job  # An idle worker must not keep its last batch alive.
