"""Serves routes over HTTP, from binding the address to the last reply of the drain."""

import asyncio
import contextlib
import errno
import logging
import socket
from collections.abc import Sequence

from aiohttp import web

from batchloom_server.api.routes import Route
from batchloom_server.batching.budget import Budget
from batchloom_server.settings.schema import Settings, SettingsError
from batchloom_server.telemetry.traffic import Traffic
from batchloom_server.transports.certificates import Certificates
from batchloom_server.transports.http.exchanges import Connection, Exchanges
from batchloom_server.transports.http.routing import Router
from batchloom_server.transports.http.transfers import Transfers
from batchloom_server.transports.listeners import TcpAddress

log = logging.getLogger(__name__)

_IDLE_SECONDS = 75.0  # Until a request's headers are complete. It outlasts the 60 after which many proxies hang up.
_HANDSHAKE_SECONDS = 10.0
_SPARE_CONNECTIONS = 1024  # Beyond one for each request that may be admitted, so that the others can be refused.
_SWEEP_SECONDS = 0.25


def _bind(address: TcpAddress) -> list[socket.socket]:
    """A name such as localhost may resolve to several addresses, and to a family that this host has switched off."""
    listeners: list[socket.socket] = []
    port, problem = address.port, ""
    for family, (host, _, *scope) in dict.fromkeys(address.resolve()):
        try:
            listener = socket.create_server(
                (host, port, *scope), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=host == "::"
            )
        except OSError as error:
            problem = str(error.strerror)
            if error.errno != errno.EADDRINUSE:
                continue
            while listeners:
                listeners.pop().close()
            break
        listener.setblocking(False)
        listeners.append(listener)
        port = listener.getsockname()[1]
    if not listeners:
        raise SettingsError(f"cannot listen on {address}: {problem}")
    return listeners


class HttpTransport:
    """Listens from the moment that it is made."""

    def __init__(
        self,
        routes: Sequence[Route],
        address: TcpAddress,
        settings: Settings,
        budget: Budget,
        traffic: Traffic,
        *,
        is_guarded: bool = True,
    ) -> None:
        """Unless `is_guarded`, it has no TLS and takes any Host, as probes and scrapers need."""
        self._settings = settings
        self._certificates = Certificates(settings) if is_guarded and settings.tls_cert else None
        self._loop = asyncio.get_running_loop()
        self.transfers = Transfers(budget, traffic, settings.max_wire_bytes)
        # A certificate binds the server to its names, and --allow-plaintext says that others' traffic is expected.
        is_local = is_guarded and not (settings.tls_cert or settings.allow_plaintext)
        exchanges = Exchanges(Router(routes, traffic), self.transfers, address.host if is_local else None)
        self._server = web.Server(exchanges.serve, handler_cancellation=True)
        self._opened: dict[Connection, float] = {}
        self._opening: set[asyncio.Task[None]] = set()
        self._listeners = _bind(address)
        self.address = TcpAddress(address.host, self._listeners[0].getsockname()[1])
        self._accepting = [asyncio.create_task(self._accept(listener)) for listener in self._listeners]
        self._sweeper = self._loop.call_later(_SWEEP_SECONDS, self._sweep)

    async def stop(self, grace_seconds: float) -> None:
        """Take no new requests, and cut off the replies that outlast the grace period."""
        starting = [*self._accepting, *self._opening]
        for task in starting:
            task.cancel()
        await asyncio.wait(starting)
        for listener in self._listeners:
            listener.close()
        self.transfers.close()
        transports = []
        for connection in self._server.connections:
            assert isinstance(connection, Connection)
            connection.is_retiring = True
            transports.append(connection.transport)
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(grace_seconds):
                    self._server.pre_shutdown()
                    await self._server.shutdown()
        finally:
            self._sweeper.cancel()
            for transport in filter(None, transports):
                transport.abort()

    async def _accept(self, listener: socket.socket) -> None:
        """Not `create_server`, which would keep one TLS context for good, and accept without limit."""
        most = self._settings.max_queued_requests + _SPARE_CONNECTIONS
        while True:
            while len(self._opened) + len(self._opening) >= most:
                await asyncio.sleep(_SWEEP_SECONDS)
            try:
                accepted, _ = await self._loop.sock_accept(listener)
            except OSError as error:  # Such as too many open files.
                log.warning("cannot accept a connection on %s: %s", self.address, error.strerror)
                await asyncio.sleep(1)
                continue
            task = asyncio.create_task(self._open(accepted))
            self._opening.add(task)
            task.add_done_callback(self._opening.discard)

    async def _open(self, accepted: socket.socket) -> None:
        connection = Connection(
            self._server,
            loop=self._loop,
            keepalive_timeout=_IDLE_SECONDS,
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,
        )
        context = self._certificates.current().context if self._certificates else None
        with contextlib.suppress(OSError):  # A failed handshake is the client's to report.
            await self._loop.connect_accepted_socket(
                lambda: connection, accepted, ssl=context, ssl_handshake_timeout=_HANDSHAKE_SECONDS if context else None
            )
            self._opened[connection] = self.transfers.now()

    def _sweep(self) -> None:
        self._sweeper = self._loop.call_later(_SWEEP_SECONDS, self._sweep)
        self.transfers.sweep()
        self._opened = {connection: since for connection, since in self._opened.items() if connection.connected}
        if age := self._settings.max_connection_age_seconds:
            now = self.transfers.now()
            for connection, since in self._opened.items():
                connection.is_retiring |= now - since >= age
