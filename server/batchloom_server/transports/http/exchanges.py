"""One request, from its headers until its reply has left."""

import asyncio
import re
from collections.abc import Callable, Mapping
from http import HTTPStatus

from aiohttp import web
from multidict import istr

from batchloom_proto import errors
from batchloom_proto.errors import BatchloomError, quoted
from batchloom_server.api.routes import Body, Reply
from batchloom_server.engine.execution import as_status
from batchloom_server.transports.http.browsers import refuse_pages
from batchloom_server.transports.http.routing import Router
from batchloom_server.transports.http.statuses import error_reply
from batchloom_server.transports.http.transfers import PIECE_BYTES, Transfers

_ENCODING, _TIMEOUT = istr("Content-Encoding"), istr("grpc-timeout")
_NANOSECONDS = {"H": 3600 * 10**9, "M": 60 * 10**9, "S": 10**9, "m": 10**6, "u": 1000, "n": 1}
_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus}
_SENT, _ABANDONED = (b"", b"", 200), (b"", b"", 499)


class _Written(web.StreamResponse):
    """Tells aiohttp that the reply has been written. Its own Response would add a third to a small request's cost."""

    def __init__(self, stays_open: bool) -> None:
        super().__init__()
        self._stays_open = stays_open

    @property
    def keep_alive(self) -> bool:
        return self._stays_open

    async def prepare(self, request: web.BaseRequest) -> None: ...

    async def write_eof(self, data: bytes = b"") -> None: ...


_WRITTEN = (_Written(False), _Written(True))


class Connection(web.RequestHandler):
    __slots__ = ("is_retiring",)
    is_retiring: bool
    """Whether the next reply is its last."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.is_retiring = False
        assert self.transport
        self.transport.set_write_buffer_limits(1, 0)  # Writing pauses as soon as the kernel leaves any of it with us.

    def handle_error(
        self, request: web.BaseRequest, status: int = 500, exc: BaseException | None = None, message: str | None = None
    ) -> web.StreamResponse:
        """For what is not HTTP. aiohttp would answer in plain text, and log a traceback."""
        if status == HTTPStatus.BAD_REQUEST:
            error = errors.invalid(f"the request is not valid HTTP/1.1: {quoted(message)}")
        else:
            error = as_status(exc, "an HTTP request") if isinstance(exc, Exception) else errors.internal()
        response = web.Response(status=status, body=error_reply(error)[0], content_type="application/json")
        response.force_close()
        return response

    def log_exception(self, *args: object, **options: object) -> None:
        """What is left for aiohttp to report is the client's doing, such as a broken body that was being discarded."""


class _Exchange:
    __slots__ = ("_request", "_transfers", "ended", "gone", "message", "names", "outcome", "timeout")
    names: Mapping[str, str]

    def __init__(self, request: web.BaseRequest, transfers: Transfers) -> None:
        self._request = request
        self._transfers = transfers
        self.message: Body = b""
        self.timeout: int | None = None
        self.outcome: Reply | None = None
        self.ended: asyncio.Future[None] | None = None
        self.gone: Callable[[], None] | None = None

    def header(self, name: str) -> str | None:
        return self._request.headers.get(name)

    def peer(self) -> str:
        """The host, since a client needs a connection for each request that it has in flight."""
        address = self._request.protocol.peername
        return str(address and address[0])

    def reply(self, reply: Reply) -> None:
        if self.outcome is None:
            self.outcome, self.gone = reply, None
            self._transfers.hold_reply(len(reply[0]))
            if self.ended and not self.ended.done():
                self.ended.set_result(None)

    def fail(self, error: BatchloomError) -> None:
        self.reply(error_reply(error))

    def watch(self, gone: Callable[[], None]) -> None:
        if self.outcome is None:
            self.gone = gone
        elif self.outcome is _ABANDONED:
            gone()

    def close(self) -> None:
        outcome, gone, self.gone = self.outcome, self.gone, None
        self.outcome = _ABANDONED if outcome is None else _SENT
        if outcome is not None:
            self._transfers.hold_reply(-len(outcome[0]))
        elif gone:
            gone()


def _time_left(given: str, elapsed_seconds: float) -> int:
    if not re.fullmatch("[0-9]{1,8}[HMSmun]", given):
        raise errors.invalid(f"grpc-timeout is {quoted(given)}; it must be up to 8 digits and a unit, as in 250m or 5S")
    return int(given[:-1]) * _NANOSECONDS[given[-1]] - int(elapsed_seconds * 1e9)


class Exchanges:
    def __init__(self, router: Router, transfers: Transfers, own_name: str | None) -> None:
        self._router = router
        self._transfers = transfers
        self._own_name = own_name
        self._loop = asyncio.get_running_loop()

    async def serve(self, request: web.BaseRequest) -> web.StreamResponse:
        """aiohttp cancels this when the connection is lost."""
        transfers, headers, method, content = self._transfers, request.headers, request.method, request.content
        exchange, arrived, latencies = _Exchange(request, transfers), transfers.now(), None
        try:
            try:
                refuse_pages(headers, self._own_name)
                route, exchange.names, latencies = self._router.find(method, request.raw_path)
                if method == "POST":
                    is_here = content.is_eof() and _ENCODING not in headers
                    exchange.message = content.read_nowait() if is_here else await transfers.receive(request)
                if _TIMEOUT in headers:
                    exchange.timeout = _time_left(headers[_TIMEOUT], transfers.now() - arrived)
                route.handle(exchange)
            except BatchloomError as error:
                exchange.fail(error)
            except ConnectionError:
                raise asyncio.CancelledError from None
            except Exception as failure:
                exchange.fail(as_status(failure, "an HTTP request"))
            exchange.message = b""
            if exchange.outcome is None:
                exchange.ended = self._loop.create_future()
                await exchange.ended
            assert exchange.outcome is not None
            message, lines, status = exchange.outcome

            connection = request.protocol
            assert isinstance(connection, Connection)
            transport = connection.transport
            if transport is None or transport.is_closing():
                return _WRITTEN[False]
            stays_open = request.keep_alive and content.is_eof() and not connection.is_retiring
            sent = b"" if method == "HEAD" else message
            transport.write(
                b"%b%bConnection: %b\r\nContent-Length: %d\r\n\r\n%b"
                % (
                    _STATUS_LINES[status],
                    lines,
                    b"keep-alive" if stays_open else b"close",
                    len(message),
                    sent[:PIECE_BYTES],
                )
            )
            if connection.writing_paused or len(sent) > PIECE_BYTES:
                await transfers.send(request, transport, memoryview(sent)[PIECE_BYTES:], len(message))
            return _WRITTEN[stays_open]
        finally:
            exchange.close()
            if latencies:
                latencies.add(transfers.now() - arrived)
