"""The blocking client: an AsyncClient on a loop of its own, so that calls from many threads share its stream."""

import asyncio
import contextvars
import functools
import os
import threading
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

import uvloop
from grpc import StatusCode

from batchloom_client.async_client import AsyncClient
from batchloom_proto.errors import BatchloomError, cancelled

P = ParamSpec("P")
R = TypeVar("R")


class _Job(Generic[R]):
    """A coroutine that a thread waits for. A concurrent Future would cost a small call several times as much."""

    __slots__ = ("_coroutine", "_error", "_finished", "_result", "task")
    task: asyncio.Task[None]
    _result: R

    def __init__(self, coroutine: Coroutine[Any, Any, R]) -> None:
        self._coroutine = coroutine
        self._error: BaseException | None = None
        self._finished = threading.Lock()
        self._finished.acquire()

    def start(self) -> None:
        self.task = asyncio.create_task(self._run())

    def cancel(self) -> None:
        self.task.cancel()

    async def _run(self) -> None:
        try:
            self._result = await self._coroutine
        except BaseException as error:
            self._error = error
        self._finished.release()

    def wait(self) -> R:
        self._finished.acquire()
        if self._error is not None:
            raise self._error
        return self._result


class _LoopThread:
    def __init__(self, client: AsyncClient) -> None:
        self.client = client
        self._loop = uvloop.new_event_loop()
        self._process = os.getpid()
        self._admission = threading.Lock()
        self._closing = asyncio.Event()
        self._is_closed = False
        self._thread = threading.Thread(target=self._serve, name="batchloom-client", daemon=True)
        self._thread.start()

    def run(self, coroutine: Coroutine[Any, Any, R]) -> R:
        if self._process != os.getpid():
            coroutine.close()
            problem = "this Client was made before a fork, which its thread did not survive; make one in each process"
            raise BatchloomError(StatusCode.FAILED_PRECONDITION, problem)
        job = _Job(coroutine)
        with self._admission:
            if self._is_closed:
                coroutine.close()
                raise cancelled("the client is closed")
            self._loop.call_soon_threadsafe(job.start, context=contextvars.copy_context())
        try:
            return job.wait()
        except KeyboardInterrupt:
            self._loop.call_soon_threadsafe(job.cancel)
            raise

    def close(self) -> None:
        if self._process != os.getpid():
            return
        with self._admission:
            if not self._is_closed:
                self._is_closed = True
                self._loop.call_soon_threadsafe(self._closing.set)
        if threading.current_thread() is not self._thread:  # The garbage collector may run on any thread.
            self._thread.join()

    def _serve(self) -> None:
        async def until_closed() -> None:
            await self._closing.wait()
            await self.client.close()
            await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(until_closed())


def _blocking(
    method: Callable[Concatenate[AsyncClient, P], Coroutine[Any, Any, R]],
) -> Callable[Concatenate["Client", P], R]:
    @functools.wraps(method)
    def call(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._thread.run(method(self._thread.client, *args, **kwargs))

    return call


def _constructor(make: Callable[P, AsyncClient]) -> Callable[Concatenate["Client", P], None]:
    def __init__(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> None:
        self._thread = _LoopThread(make(*args, **kwargs))
        weakref.finalize(self, self._thread.close)

    return functools.wraps(AsyncClient.__init__)(__init__)


class Client:
    """AsyncClient's arguments and methods, blocking. Any number of threads may share one."""

    _thread: _LoopThread

    __init__ = _constructor(AsyncClient)
    top_k = _blocking(AsyncClient.top_k)
    segment_max = _blocking(AsyncClient.segment_max)
    call = _blocking(AsyncClient.call)
    batch = _blocking(AsyncClient.batch)
    unbatch = _blocking(AsyncClient.unbatch)
    unbatch_grad = _blocking(AsyncClient.unbatch_grad)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Calls still in flight end with CANCELLED."""
        self._thread.close()
