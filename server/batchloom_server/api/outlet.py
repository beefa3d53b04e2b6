"""The sending side of a long-lived stream, for any protocol: bounded for a client that stops reading."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any

from grpc import StatusCode

from batchloom_proto import errors
from batchloom_proto.errors import BatchloomError
from batchloom_server.api.rpc import Send
from batchloom_server.engine.core import DRAINING, Engine
from batchloom_server.engine.tasks import Task

WINDOW_BYTES = 32 * 2**20
"""A stream is not read while its unanswered calls and unsent replies come to this much."""
STALL_SECONDS = 60.0
_CALL_BYTES = 512  # What a call counts for, beside its outputs.
_LINGER_SECONDS = 1.0


class Outlet:
    """Submits a stream's tasks within its window, and writes their replies as they end.

    `encode` turns ended tasks into messages. It is called promptly even while a write is blocked, since a task's
    outputs are views that keep a whole batch's alive.
    """

    def __init__(self, engine: Engine, send: Send, encode: Callable[[Sequence[Task]], Iterable[bytes]]) -> None:
        self._engine = engine
        self._send = send
        self._encode = encode
        self._loop = asyncio.get_running_loop()
        self._open: set[Task] = set()
        self._ended: list[Task] = []
        self._unsent: deque[bytes] = deque()
        self._held_bytes = 0
        self._idle: asyncio.Future[None] | None = None
        self._room = asyncio.Event()
        self._is_leaving = False
        self._writing_since: float | None = None

    def deliver(self, task: Task) -> None:
        """The `deliver` of this stream's packs."""
        if not self._ended and not self._wake():
            self._loop.call_soon(self._encode_ended)
        self._ended.append(task)

    def put(self, message: bytes) -> None:
        """Send something that belongs to no task."""
        self._unsent.append(message)
        self._held_bytes += len(message) + _CALL_BYTES
        self._wake()

    async def has_room(self) -> None:
        while self._held_bytes >= WINDOW_BYTES:
            self._room.clear()
            await self._room.wait()

    async def submit(self, tasks: Sequence[Task]) -> None:
        """Hand one pack's tasks to the engine, waiting for the client to read if it has fallen behind."""
        needed = _weight(tasks)
        if self._held_bytes + needed > WINDOW_BYTES:
            if len(tasks) > 1:
                for task in tasks:
                    await self.submit((task,))
                return
            await self.has_room()
        self._held_bytes += needed
        self._open.update(tasks)
        self._engine.submit(tasks)

    def leave(self) -> None:
        """End the stream once all is answered. Until the client has had a moment to stop, its calls are refused."""

        def stop_reading() -> None:
            self._is_leaving = True
            self._wake()

        self._loop.call_later(_LINGER_SECONDS, stop_reading)

    async def run(self, read: Coroutine[Any, Any, None]) -> None:
        """Write replies until `read` has ended and everything that it submitted is answered."""
        reader = asyncio.create_task(read)
        reader.add_done_callback(lambda _: self._wake())
        stall = asyncio.timeout(None)
        watchdog = asyncio.create_task(self._watch_for_stall(stall))
        try:
            async with stall:
                await self._write_until_done(reader)
        except TimeoutError:
            problem = f"the client did not read its replies for {STALL_SECONDS:g} seconds"
            raise BatchloomError(StatusCode.UNAVAILABLE, problem) from None
        finally:
            watchdog.cancel()
            reader.cancel()
            if reader.done():
                with contextlib.suppress(asyncio.CancelledError):
                    reader.exception()  # Seen, so that asyncio does not log it.
            self._encode = lambda _: ()
            gone = errors.cancelled("the stream ended")
            for task in list(self._open):
                self._engine.fail(task, gone)
            self._unsent.clear()

    async def _write_until_done(self, reader: asyncio.Task[None]) -> None:
        while True:
            self._encode_ended()
            if self._unsent:
                self._writing_since = self._loop.time()
                size = len(self._unsent[0])
                await self._send(self._unsent.popleft())
                self._writing_since = None
                self._held_bytes -= size + _CALL_BYTES
                self._room.set()
            elif reader.done() and not self._open:
                return reader.result()
            elif self._is_leaving and not self._open:
                raise DRAINING.copy()
            else:
                self._idle = self._loop.create_future()
                await self._idle

    async def _watch_for_stall(self, stall: asyncio.Timeout) -> None:
        """A timer for each write would cost a small call more than its kernel does."""
        while self._writing_since is None or self._loop.time() - self._writing_since < STALL_SECONDS:
            await asyncio.sleep(STALL_SECONDS / 4)
        stall.reschedule(0)

    def _wake(self) -> bool:
        """Whether the writer was idle."""
        if self._idle is None or self._idle.done():
            return False
        self._idle.set_result(None)
        return True

    def _encode_ended(self) -> None:
        if self._ended:
            ended, self._ended = self._ended, []
            self._open.difference_update(ended)
            self._held_bytes -= _weight(ended)
            for message in self._encode(ended):
                self.put(message)


def _weight(tasks: Sequence[Task]) -> int:
    return sum([task.output_bytes for task in tasks]) + len(tasks) * _CALL_BYTES
