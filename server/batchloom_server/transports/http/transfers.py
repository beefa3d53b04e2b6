"""Bodies on their way in and replies on their way out. Both count against the byte budget, for a limited time."""

import asyncio
import contextlib
import time
import zlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

from aiohttp import web
from aiohttp.http import HttpProcessingError
from grpc import StatusCode

from batchloom_proto import errors
from batchloom_proto.errors import BatchloomError, quoted
from batchloom_server.batching.budget import Budget
from batchloom_server.telemetry.traffic import Traffic
from batchloom_server.transports.http.statuses import HttpError

PIECE_BYTES = 2**18
"""The most that is written or decompressed at once."""
_SMALL_BYTES = 2**16  # A connection buffers this much whether or not it is read.
_NEARLY_FULL = 0.75
# A transfer may take so many seconds, and one more for each so many bytes that it holds.
_PATIENCE = (60.0, 2**20)
_PATIENCE_WHEN_FULL = (2.0, 2**25)
_PROMISE_SECONDS = 1.0  # How long room is kept for bytes that have not come, so that a slow sender blocks nobody.
_ROOM_SECONDS = 30.0
_POLL_SECONDS = 0.005
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


@dataclass(slots=True, eq=False)
class _Transfer:
    timeout: asyncio.Timeout
    started: float
    is_reply: bool
    expected_bytes: int = 0
    held_bytes: int = 0

    def end(self) -> None:
        if not self.timeout.expired():
            self.timeout.reschedule(0)


class Transfers:
    def __init__(self, budget: Budget, traffic: Traffic, max_body_bytes: int) -> None:
        self.now = time.monotonic
        self._budget = budget
        self._traffic = traffic
        self._max_body_bytes = max_body_bytes
        self._moving: dict[_Transfer, None] = {}
        """Oldest first."""
        self._promised: set[_Transfer] = set()
        self._line = asyncio.Lock()
        self._is_closed = False

    def sweep(self) -> None:
        """End the transfers that are too slow: sooner, if what they hold is needed. Call a few times a second."""
        now, excess = self.now(), self._budget.held_bytes - self._budget.max_bytes * _NEARLY_FULL
        self._promised = {each for each in self._promised if now - each.started < _PROMISE_SECONDS}
        for transfer in self._moving:
            seconds, rate = _PATIENCE_WHEN_FULL if excess > 0 and transfer.held_bytes else _PATIENCE
            if now - transfer.started >= seconds + transfer.held_bytes / rate:
                excess -= transfer.held_bytes
                transfer.end()

    def close(self) -> None:
        """Refuse the bodies that have not arrived. Replies go on."""
        self._is_closed = True
        for transfer in self._moving:
            if not transfer.is_reply:
                transfer.end()

    def hold_reply(self, size: int) -> None:
        """A negative size lets go."""
        self._budget.held_bytes += size
        self._traffic.unsent_bytes += size

    async def send(self, request: web.BaseRequest, transport: asyncio.Transport, rest: memoryview, held: int) -> None:
        """Returns once the kernel has all of a reply, or the connection is closed."""
        try:
            async with self._timed(is_reply=True) as transfer:
                transfer.held_bytes = held
                await request.writer.drain()
                for start in range(0, len(rest), PIECE_BYTES):
                    if transport.is_closing():
                        return
                    transport.write(rest[start : start + PIECE_BYTES])
                    await request.writer.drain()
        except TimeoutError:
            self._traffic.unread_replies += 1
            transport.abort()

    async def receive(self, request: web.BaseRequest) -> bytearray:
        """A body, decompressed. It stops counting against the budget on return, so hand it on without waiting."""
        declared = request.content_length or 0
        self._check_size(declared)
        coding = request.headers.get("Content-Encoding", "").lower()
        if coding not in ("", "identity", "gzip", "deflate"):
            problem = f"Content-Encoding is {quoted(coding)}; use gzip, deflate or none"
            raise HttpError(415, StatusCode.INVALID_ARGUMENT, problem, b"Accept-Encoding: gzip, deflate\r\n")
        if declared > _SMALL_BYTES and not self._has_room(declared):
            await self._wait_for_room(declared)
        pieces = request.content.iter_any()
        try:
            async with self._timed(is_reply=False) as transfer:
                if declared > _SMALL_BYTES:
                    transfer.expected_bytes = declared
                    self._promised.add(transfer)
                if request.headers.get("Expect", "").lower() == "100-continue":
                    await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                return await self._gather(_inflated(pieces) if coding in ("gzip", "deflate") else pieces, transfer)
        except TimeoutError:
            self._check_open()
            raise HttpError(408, StatusCode.DEADLINE_EXCEEDED, "the body is arriving too slowly") from None
        except (zlib.error, HttpProcessingError, web.RequestPayloadError) as error:
            raise errors.invalid(f"the body cannot be read: {quoted(str(error))}") from None

    async def _gather(self, pieces: AsyncIterator[bytes], transfer: _Transfer) -> bytearray:
        budget, body = self._budget, bytearray()
        try:
            async for piece in pieces:
                self._check_size(len(body) + len(piece))
                body += piece
                transfer.held_bytes += len(piece)
                budget.held_bytes += len(piece)
                if budget.held_bytes > budget.max_bytes and len(body) > _SMALL_BYTES:
                    raise self._shed()
            return body
        except BaseException:
            body.clear()  # The traceback outlives the charge.
            raise
        finally:
            budget.held_bytes -= transfer.held_bytes

    @contextlib.asynccontextmanager
    async def _timed(self, is_reply: bool) -> AsyncIterator[_Transfer]:
        async with asyncio.timeout(None) as timeout:
            transfer = _Transfer(timeout, self.now(), is_reply)
            self._moving[transfer] = None
            try:
                yield transfer
            finally:
                del self._moving[transfer]
                self._promised.discard(transfer)

    def _check_size(self, size: int) -> None:
        if size > self._max_body_bytes:
            raise errors.too_large("the body", size, self._max_body_bytes, "--max-message-bytes")
        if size > max(self._budget.max_bytes, _SMALL_BYTES):
            raise errors.too_large("the body", size, self._budget.max_bytes, "--max-queued-bytes")

    def _check_open(self) -> None:
        if self._is_closed:
            raise errors.unavailable("the server is shutting down")

    def _has_room(self, size: int) -> bool:
        """Large bodies leave a quarter of the budget to answers and small requests, unless one needs more than half."""
        held, most = self._budget.held_bytes, self._budget.max_bytes
        promised = sum([max(each.expected_bytes - each.held_bytes, 0) for each in self._promised])
        return held + promised + size <= (most if size > most // 2 else most * _NEARLY_FULL)

    async def _wait_for_room(self, size: int) -> None:
        if self._traffic.unread_calls >= self._budget.max_requests:
            raise self._shed()
        give_up = self.now() + _ROOM_SECONDS
        self._traffic.unread_calls += 1
        try:
            async with self._line:
                while not self._has_room(size):
                    self._check_open()
                    if self.now() >= give_up:
                        raise self._shed()
                    await asyncio.sleep(_POLL_SECONDS)  # The budget does not say when it changes.
        finally:
            self._traffic.unread_calls -= 1

    def _shed(self) -> BatchloomError:
        self._traffic.shed_calls += 1
        problem = f"the server is overloaded: it has no room within its --max-queued-bytes of {self._budget.max_bytes}"
        return errors.unavailable(problem, self._budget.pushback_ms())


async def _inflated(pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """aiohttp can do this, but would go on inflating a body that has been refused."""
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
    async for piece in pieces:
        while inflated := inflater.decompress(piece, PIECE_BYTES):
            yield inflated
            piece = inflater.unconsumed_tail
            await asyncio.sleep(0)
        if inflater.unused_data:
            raise zlib.error("there is more after the compressed data")
    if not inflater.eof:
        raise zlib.error("the compressed data ends early")
