"""A server inside somebody else's process, such as a test or a notebook.

It has a thread and an event loop of its own, so the host may block or run a loop as it likes. It leaves the host's
signals, scheduling policy, allocator, garbage collector and logging alone.
"""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, Self

import uvloop

from batchloom_server.app import Server, running
from batchloom_server.settings.schema import Settings
from batchloom_server.settings.sources import load_settings


class EmbeddedServer:
    """Ready inside a `with` or `async with` block, and drained at its end."""

    target: str
    """Its gRPC address."""
    http_address: str | None
    rest_address: str | None

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._ready: Future[Server] = Future()
        self._leave: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, name="batchloom", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        try:
            server = self._ready.result()
        except BaseException:
            self.__exit__()
            raise
        self.target, self.http_address, self.rest_address = (
            server.addresses[0],
            server.http_address,
            server.rest_address,
        )
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._leave.cancel()
        self._thread.join()

    async def __aenter__(self) -> Self:
        try:
            return await asyncio.to_thread(self.__enter__)
        except asyncio.CancelledError:
            self._leave.cancel()
            raise

    async def __aexit__(self, *exc_info: object) -> None:
        await asyncio.to_thread(self.__exit__)

    def _run(self) -> None:
        try:
            uvloop.run(self._serve())
        except BaseException as error:
            if self._ready.done():
                raise
            self._ready.set_exception(error)

    async def _serve(self) -> None:
        leave = asyncio.wrap_future(self._leave)
        async with running(self._settings) as server:
            await asyncio.wait([server.warm, leave], return_when=asyncio.FIRST_COMPLETED)
            if not server.warm.done():
                raise RuntimeError("the server was stopped before it was ready")
            server.warm.result()
            self._ready.set_result(server)
            with contextlib.suppress(asyncio.CancelledError):
                await leave


def embedded(ops: Mapping[str, Callable[..., Any] | str | Mapping[str, Any]] = {}, **settings: Any) -> EmbeddedServer:
    """A server in this process, on a free port of loopback unless `listen` says otherwise.

    An op is a function, a class, "module:attribute", or a dict of an op's settings with one of those as `function`.
    The other settings are those of the config file. `BATCHLOOM_*` variables are not read.
    """
    return EmbeddedServer(load_settings({"listen": "127.0.0.1:0", "ops": ops} | settings))
