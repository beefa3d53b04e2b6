"""The connection under `AsyncClient`: gRPC's asyncio API, on one event loop."""

import asyncio
import contextlib
import functools
import os
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from typing import Any

import grpc

from batchloom_client import forks
from batchloom_client.channel import Metadata, from_rpc_error, open_channel
from batchloom_client.connection import Connection, Options
from batchloom_client.link import PATH, Link
from batchloom_proto import errors
from batchloom_proto.deadlines import Deadlines
from batchloom_proto.errors import BatchloomError

_SETTLE_SECONDS = 0.01


class _Stream:
    """Carries a link's messages."""

    def __init__(self, channel: grpc.aio.Channel, new_link: Callable[[Callable[[], None]], Link]) -> None:
        self._loop = asyncio.get_running_loop()
        self._asleep: asyncio.Future[None] = self._loop.create_future()
        self.link = new_link(self._wake)
        self._rpc: grpc.aio.StreamStreamCall[bytes, bytes] = channel.stream_stream(PATH)(metadata=self.link.metadata)
        self._writer = self._loop.create_task(self._write())
        self.task = self._loop.create_task(self._read())
        self.task.add_done_callback(self._ended)

    def _wake(self) -> None:
        if not self._asleep.done():
            self._asleep.set_result(None)

    async def _write(self) -> None:
        # If the stream has ended, the reader is told why. A cancelled task would keep its traceback, and the RPC.
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError, asyncio.CancelledError):
            while True:
                step = self.link.next_message()
                if isinstance(step, bytes):
                    await self._rpc.write(step)
                elif self.link.has_sent_all:
                    return await self._rpc.done_writing()
                else:
                    self._asleep = self._loop.create_future()
                    timer = None if step is None else self._loop.call_later(step, self._wake)
                    await self._asleep
                    if timer is not None:
                        timer.cancel()

    async def _read(self) -> None:
        try:
            while isinstance(raw := await self._rpc.read(), bytes) and self.link.receive(raw):
                del raw  # An idle link must not keep its last message.
            self.link.lose(None)
        except grpc.aio.AioRpcError as error:
            self.link.lose(from_rpc_error(error))
        except asyncio.CancelledError:
            pass

    def _ended(self, task: asyncio.Task[None]) -> None:
        self.link.close()
        self._writer.cancel()
        self._rpc.cancel()
        del self._rpc  # gRPC keeps a connection open, even a closed channel's, for as long as this object lives.


class _Timeouts:
    """Settles futures that are late, with one timer for them all."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._futures: dict[int, asyncio.Future[Any]] = {}
        self._deadlines = Deadlines(self._futures)
        self._last_key = 0
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = 0

    async def wait(self, future: asyncio.Future[Any], deadline: int) -> Any:
        self._last_key = key = self._last_key + 1
        self._futures[key] = future
        self._deadlines.add(deadline, key)
        if self._timer is None or deadline < self._timer_due:
            self._set_timer(deadline)
        try:
            return await future
        finally:
            del self._futures[key]

    def _set_timer(self, due: int) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer_due = due
        # Loops round to milliseconds, and one that fired early would spin.
        self._timer = self._loop.call_later(max((due - time.monotonic_ns()) / 1e9, 0.001), self._expire)

    def _expire(self) -> None:
        self._timer = None
        _settle([(future, errors.expired()) for future in self._deadlines.due(time.monotonic_ns())])
        if (due := self._deadlines.earliest()) is not None:
            self._set_timer(due)


class LoopConnection(Connection):
    def __init__(self, options: Options, disown: Callable[[], object]) -> None:
        self._loop = asyncio.get_running_loop()
        super().__init__(options, disown, self._loop.create_future)
        self._channels: dict[bool, grpc.aio.Channel] = {}
        self._methods: dict[tuple[str, bool], grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]] = {}
        self._streams: set[asyncio.Task[None]] = set()
        self._timeouts = _Timeouts()
        # A loop that is shut down closes the asynchronous generators that have started on it, and so this too.
        self._lifetime = self._until_closed()
        with contextlib.suppress(StopIteration):
            self._lifetime.asend(None).send(None)

    async def _until_closed(self) -> AsyncGenerator[None]:
        try:
            yield
        finally:
            self._disown()
            await self.close()

    async def close(self) -> None:
        """If this is cancelled, the loop's shutdown runs it again."""
        self.is_closed = True
        self._methods.clear()
        for task in self._streams:
            task.cancel()
        if self._streams:
            await asyncio.wait(self._streams)
        for channel in list(self._channels.values()):
            await channel.close()
        if self._channels:
            # gRPC reports each cancelled operation to this loop a moment later, and logs an error if it has closed.
            await asyncio.sleep(_SETTLE_SECONDS)
        while self._channels:
            forks.channel_closed(self._channels.popitem()[1])
        forks.connections.discard(self)

    def close_soon(self) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(lambda: self._loop.create_task(self.close()))

    def close_at_exit(self) -> None:
        if not (self._loop.is_running() or self._loop.is_closed()):
            self._loop.run_until_complete(self.close())

    def before_fork(self) -> None:
        pass  # Closing takes turns of the loop.

    def _channel(self, by_shared_name: bool) -> grpc.aio.Channel:
        self._check_may_connect()
        if by_shared_name not in self._channels:
            # With an asyncio channel open, gRPC's fork handlers abort many children, even those that never use it.
            # gRPC reads this when the process first uses it.
            os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
            channel = open_channel(self._options.target, self._options.tls, by_shared_name=by_shared_name)
            self._channels[by_shared_name] = channel
            forks.open_channels.add(channel)
        return self._channels[by_shared_name]

    def _open_link(self) -> Link:
        stream = _Stream(self._channel(False), functools.partial(Link, self._options.shared_memory, _settle))
        self._streams.add(stream.task)
        stream.task.add_done_callback(self._streams.discard)
        return stream.link

    def _wait(self, promise: asyncio.Future[Any], deadline: int) -> Awaitable[Any]:
        return self._timeouts.wait(promise, deadline)

    async def _send(
        self, path: str, request: bytes, seconds: float | None, metadata: Metadata, by_shared_name: bool
    ) -> bytes | BatchloomError:
        key = path, by_shared_name
        if key not in self._methods:
            self._methods[key] = self._channel(by_shared_name).unary_unary(path)
        try:
            return await self._methods[key](request, timeout=seconds, metadata=metadata)
        except grpc.aio.AioRpcError as error:
            return from_rpc_error(error)
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if not self.is_closed or (task is not None and task.cancelling()):
                raise
            return errors.cancelled()


def _settle(values: Iterable[tuple[asyncio.Future[Any], Any]]) -> None:
    for future, value in values:
        if not future.done():
            future.set_result(value)
