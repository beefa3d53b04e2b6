"""A running server: the service on its listeners, from start-up to the end of the drain."""

import asyncio
import contextlib
import gc
import logging
import signal
from collections.abc import AsyncIterator
from dataclasses import dataclass

from batchloom_server.engine.clock import Clock, SystemClock
from batchloom_server.service import Service
from batchloom_server.settings.schema import Settings, SettingsError
from batchloom_server.telemetry.traffic import Traffic
from batchloom_server.transports import listeners
from batchloom_server.transports.grpc.server import GrpcTransport

log = logging.getLogger(__name__)

_FLUSH_SECONDS = 1.5  # The least time that replies get to reach their callers, after the last is ready.


@dataclass
class Listening:
    """Where a server listens, already checked, and with what."""

    addresses: list[listeners.Address]
    http: listeners.TcpAddress | None


@dataclass
class Server:
    service: Service
    addresses: list[str]
    http_address: str | None
    warm: asyncio.Task[None]
    """Ends when the server is ready, or with the error that keeps it from ever being so."""


def _observe(service: Service, http: listeners.TcpAddress | None, stack: contextlib.AsyncExitStack) -> str | None:
    """Start metrics and tracing where they are asked for. Their libraries are imported only then."""
    if service.settings.tracing:
        try:
            from batchloom_server.telemetry.tracing import Tracing
        except ImportError:
            raise SettingsError("--tracing needs the tracing extra: pip install '.[tracing]'") from None
        tracing = Tracing(service.gateway.clock)
        service.engine.observers.append(tracing)
        stack.callback(tracing.close)
    if http is None:
        return None
    from batchloom_server.api.probes import probe_routes
    from batchloom_server.telemetry.metrics import Metrics
    from batchloom_server.transports.http.server import HttpTransport

    metrics = Metrics(service)
    service.engine.observers.append(metrics)
    routes = probe_routes(metrics.registry, service.is_live, service.is_ready)
    # With a Traffic of its own, so that probes and scrapes are not counted as requests.
    server = HttpTransport(routes, http, service.settings, service.engine.budget, Traffic(), is_guarded=False)
    stack.push_async_callback(server.stop, _FLUSH_SECONDS)
    return str(server.address)


@contextlib.asynccontextmanager
async def running(
    settings: Settings, clock: Clock | None = None, listening: Listening | None = None
) -> AsyncIterator[Server]:
    """Listens on entry, before the ops are warm, and drains on exit. Without `listening`, it does so on grpcio."""
    listening = listening or Listening(*listeners.prepare(settings))
    async with contextlib.AsyncExitStack() as stack:
        service = Service(settings, clock or SystemClock())
        stack.callback(service.close)
        http_address = _observe(service, listening.http, stack)
        transport = GrpcTransport(service.methods, settings, service.engine.budget, service.traffic)
        bound = await transport.start(listening.addresses)
        warm = asyncio.create_task(service.warm_up())
        stack.callback(warm.cancel)
        try:
            yield Server(service, [str(address) for address in bound], http_address, warm)
        finally:
            loop = asyncio.get_running_loop()
            grace_ends = loop.time() + settings.drain_grace_seconds
            await service.drain(can_finish=not (warm.done() and (warm.cancelled() or warm.exception())))
            await transport.stop(max(grace_ends - loop.time(), _FLUSH_SECONDS))


async def serve(settings: Settings) -> None:
    """Serve on grpcio until SIGTERM or SIGINT."""
    signalled = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    await serve_until(signalled, settings)


async def serve_until(signalled: asyncio.Event, settings: Settings, listening: Listening | None = None) -> None:
    async with running(settings, listening=listening) as server:
        stop = asyncio.create_task(signalled.wait())
        await asyncio.wait([server.warm, stop], return_when=asyncio.FIRST_COMPLETED)
        if server.warm.done():
            server.warm.result()
            gc.freeze()  # Collections no longer walk the modules and compiled kernels.
            http = f"; http on {server.http_address}" if server.http_address else ""
            log.info("ready on %s%s", ", ".join(server.addresses), http)
        await stop
        log.info("draining")
        await server.service.announce_exit()
    log.info("stopped")
