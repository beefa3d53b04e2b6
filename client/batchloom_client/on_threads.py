"""The connection under `Client`: gRPC's blocking API, with callers that block their own thread or greenlet."""

import _thread
import contextlib
import functools
import queue
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

import grpc
from grpc import StatusCode

from batchloom_client import forks
from batchloom_client.channel import Metadata, from_rpc_error, open_blocking_channel
from batchloom_client.connection import Connection, Options
from batchloom_client.link import PATH, Link
from batchloom_proto import errors
from batchloom_proto.errors import BatchloomError


class _Latch:
    """A concurrent Future would cost a small call several times as much."""

    __slots__ = ("lock", "value")
    value: Any

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.lock.acquire()

    def __await__(self) -> Generator[Any, None, Any]:
        self.lock.acquire()
        yield from ()
        return self.value


class _Stream:
    """Carries a link's messages. gRPC runs `_requests` on one of its threads, and `Link.receive` on another."""

    def __init__(self, channel: grpc.Channel, new_link: Callable[[Callable[[], None]], Link]) -> None:
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.link = link = new_link(functools.partial(self._bell.put, None))
        # As the deserializer, it handles each reply on the thread that got it, without waking another first.
        method: grpc.StreamStreamMultiCallable[bytes, Any] = channel.stream_stream(PATH, None, link.receive)
        self._rpc = method(self._requests(), metadata=link.metadata)
        self._reader = threading.Thread(target=self._read, name="batchloom-client", daemon=True)
        self._reader.start()

    def close(self) -> None:
        self.link.close()
        self._rpc.cancel()
        self._reader.join()

    def _requests(self) -> Iterator[bytes]:
        while True:
            step = self.link.next_message()
            if isinstance(step, bytes):
                yield step
            elif self.link.has_sent_all:
                return
            else:
                with contextlib.suppress(queue.Empty):
                    self._bell.get(True, step)

    def _read(self) -> None:
        try:
            while next(self._rpc, False):
                pass
            self._rpc.cancel()
            self.link.lose(None)
        except grpc.RpcError as error:
            self.link.lose(from_rpc_error(error.with_traceback(None)))


class ThreadConnection(Connection):
    """Its coroutines never suspend, so they run to their end without a loop."""

    def __init__(self, options: Options, disown: Callable[[], object]) -> None:
        super().__init__(options, disown, _Latch)
        self._channels: dict[bool, grpc.Channel] = {}
        self._streams: list[_Stream] = []  # With those that are still answering their last calls.
        self._unary_calls: set[_Latch] = set()

    async def close(self) -> None:
        self.close_at_exit()

    def close_soon(self) -> None:
        _thread.start_new_thread(self.close_at_exit, ())  # `threading` would take locks that this thread may hold.

    def close_at_exit(self) -> None:
        with self._lock:
            self.is_closed = True
            self._disconnect()
        forks.connections.discard(self)

    def before_fork(self) -> None:
        with self._lock:
            if not self._unary_calls and all(stream.link.retire_if_idle() for stream in self._streams):
                self._disconnect()

    def _disconnect(self) -> None:
        while self._streams:
            self._streams.pop().close()
        while self._channels:
            channel = self._channels.popitem()[1]
            channel.close()
            forks.channel_closed(channel)
            _add_gevent_threads(-1)

    def _channel(self, by_shared_name: bool) -> grpc.Channel:
        if by_shared_name not in self._channels:
            self._check_may_connect()
            _add_gevent_threads(1)
            channel = open_blocking_channel(self._options.target, self._options.tls, by_shared_name=by_shared_name)
            self._channels[by_shared_name] = channel
            forks.open_channels.add(channel)
        return self._channels[by_shared_name]

    def _open_link(self) -> Link:
        stream = _Stream(self._channel(False), functools.partial(Link, self._options.shared_memory, _settle))
        self._streams = [*(each for each in self._streams if not each.link.has_ended), stream]
        return stream.link

    async def _wait(self, promise: _Latch, deadline: int) -> Any:
        seconds = min(max(deadline - time.monotonic_ns(), 0) / 1e9, threading.TIMEOUT_MAX)
        return promise.value if promise.lock.acquire(True, seconds) else errors.expired()

    async def _send(
        self, path: str, request: bytes, seconds: float | None, metadata: Metadata, by_shared_name: bool
    ) -> bytes | BatchloomError:
        latch = _Latch()
        with self._lock:
            method: grpc.UnaryUnaryMultiCallable[bytes, bytes] = self._channel(by_shared_name).unary_unary(path)
            # A future can be cancelled, and under gevent any number of them share one of the hub's threads.
            rpc = method.future(request, seconds, metadata)
            self._unary_calls.add(latch)
        try:
            rpc.add_done_callback(lambda _: latch.lock.release())
            latch.lock.acquire()
        except BaseException:
            rpc.cancel()
            raise
        finally:
            self._unary_calls.discard(latch)
        return rpc.result() if rpc.code() is StatusCode.OK else from_rpc_error(rpc)


def _settle(values: Iterable[tuple[_Latch, Any]]) -> None:
    for latch, value in values:
        latch.value = value
        latch.lock.release()


def _add_gevent_threads(count: int) -> None:
    """Under gevent each channel waits on a thread of the hub's pool, which has only ten, and also resolves names."""
    monkey = sys.modules.get("gevent.monkey")
    if monkey and monkey.is_module_patched("threading"):
        _init_gevent()
        pool = sys.modules["gevent"].get_hub().threadpool
        pool.maxsize = max(pool.maxsize + count, 1)


@functools.cache
def _init_gevent() -> None:
    from grpc.experimental import gevent

    gevent.init_gevent()
