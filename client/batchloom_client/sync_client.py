"""The blocking client: AsyncClient's methods, run to their end on the caller's own thread."""

import functools
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, Self

from batchloom_client.async_client import AsyncClient
from batchloom_client.connection import Connections, Options
from batchloom_client.on_threads import ThreadConnection


class _NeverSuspending(AsyncClient):
    @staticmethod
    def _connect(options: Options) -> Connections:
        return Connections(options, lambda: None, ThreadConnection)


def _blocking[**P, R](
    method: Callable[Concatenate[AsyncClient, P], Coroutine[Any, Any, R]],
) -> Callable[Concatenate[Client, P], R]:
    @functools.wraps(method)
    def call(self: Client, /, *args: P.args, **kwargs: P.kwargs) -> R:
        try:
            method(self._client, *args, **kwargs).send(None)
        except StopIteration as finished:
            result: R = finished.value
            return result
        raise AssertionError("a blocking call was suspended")

    return call


def _constructor[**P](make: Callable[P, AsyncClient]) -> Callable[Concatenate[Client, P], None]:
    def __init__(self: Client, /, *args: P.args, **kwargs: P.kwargs) -> None:
        self._client = make(*args, **kwargs)

    return functools.wraps(AsyncClient.__init__)(__init__)


class Client:
    """AsyncClient's arguments and methods, blocking. Any number of threads or greenlets may share one."""

    _client: AsyncClient

    __init__ = _constructor(_NeverSuspending)
    top_k = _blocking(AsyncClient.top_k)
    segment_max = _blocking(AsyncClient.segment_max)
    call = _blocking(AsyncClient.call)
    batch = _blocking(AsyncClient.batch)
    unbatch = _blocking(AsyncClient.unbatch)
    unbatch_grad = _blocking(AsyncClient.unbatch_grad)
    close = _blocking(AsyncClient.close)

    @property
    def uses_shared_memory(self) -> bool:
        return self._client.uses_shared_memory

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
