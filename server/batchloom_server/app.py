"""A running server: the service on its listeners, from start-up through reloads to the end of the drain."""

import asyncio
import contextlib
import gc
import logging
import signal
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from batchloom_server.engine.clock import Clock, SystemClock
from batchloom_server.service import Service
from batchloom_server.settings.schema import Settings, SettingsError
from batchloom_server.telemetry.traffic import Traffic
from batchloom_server.transports import listeners
from batchloom_server.transports.grpc.server import GrpcTransport

log = logging.getLogger(__name__)

_FLUSH_SECONDS = 1.5  # The least time that replies get to reach their callers, after the last is ready.
_RETIRING_POLL_SECONDS = 0.1


@dataclass
class Server:
    service: Service
    addresses: list[str]
    http_address: str | None
    rest_address: str | None
    warm: asyncio.Task[None]
    """Ends when the server is ready, or with the error that keeps it from ever being so."""


def _observe(service: Service, http: listeners.TcpAddress | None, stack: contextlib.AsyncExitStack) -> str | None:
    """Start metrics and tracing where they are asked for. Their libraries are imported only then."""
    if service.settings.tracing:
        try:
            from batchloom_server.telemetry.tracing import Tracing
        except ImportError:
            raise SettingsError("--tracing needs the tracing extra: pip install '.[tracing]'") from None
        tracing = Tracing(service.engine.clock)
        service.engine.observers.append(tracing)
        stack.callback(tracing.close)
    if http is None:
        return None
    from batchloom_server.api.probes import probe_routes
    from batchloom_server.telemetry.metrics import Metrics
    from batchloom_server.transports.http.server import HttpTransport

    gauges = {
        "ready": ("1 while the server is ready.", service.is_ready),
        "streams": ("Open Stream RPCs.", lambda: len(service.streams)),
        "generation": ("Reloads that have succeeded.", lambda: service.engine.generation),
        "last_reload_ok": ("0 from a reload that failed until one succeeds.", lambda: service.last_reload_ok),
    }
    metrics = Metrics(service.engine, gauges)
    metrics.registry.register(service.traffic)
    service.engine.observers.append(metrics)
    routes = probe_routes(metrics.registry, service.is_live, service.is_ready)
    # With a Traffic of its own, so that probes and scrapes are not counted as requests.
    server = HttpTransport(routes, http, service.settings, service.engine.budget, Traffic(), is_guarded=False)
    stack.push_async_callback(server.stop, _FLUSH_SECONDS)
    return str(server.address)


@contextlib.asynccontextmanager
async def running(settings: Settings, clock: Clock | None = None) -> AsyncIterator[Server]:
    """Listens on entry, before the ops are warm, and drains on exit."""
    addresses, http = listeners.prepare(settings)
    rest_address = listeners.rest_address(settings)
    async with contextlib.AsyncExitStack() as stack:
        service = Service(settings, clock or SystemClock())
        stack.callback(service.close)
        http_address = _observe(service, http, stack)
        rest = None
        if rest_address:
            from batchloom_server.transports.http.server import HttpTransport

            rest = HttpTransport(service.rest_routes(), rest_address, settings, service.engine.budget, service.traffic)
            stack.push_async_callback(rest.stop, 0)  # In case gRPC cannot start.
        transport = GrpcTransport(service.methods, settings, service.engine.budget, service.traffic)
        bound = await transport.start(addresses)
        warm = asyncio.create_task(service.warm_up())
        stack.callback(warm.cancel)
        try:
            yield Server(
                service, [str(address) for address in bound], http_address, str(rest.address) if rest else None, warm
            )
        finally:
            loop = asyncio.get_running_loop()
            grace_ends = loop.time() + settings.drain_grace_seconds
            await service.drain(can_finish=not (warm.done() and (warm.cancelled() or warm.exception())))
            seconds = max(grace_ends - loop.time(), _FLUSH_SECONDS)
            await asyncio.gather(*[each.stop(seconds) for each in (transport, rest) if each])


async def _reload_when_asked(asked: asyncio.Event, service: Service, read_settings: Callable[[], Settings]) -> None:
    """One at a time. Signals that come during a reload make one more."""
    while await asked.wait():
        asked.clear()
        if await service.reload(read_settings):
            while service.engine.is_retiring and not asked.is_set():
                await asyncio.sleep(_RETIRING_POLL_SECONDS)
        await asyncio.sleep(_RETIRING_POLL_SECONDS)  # The workers that were closed let go of their models.
        gc.unfreeze()
        gc.collect()
        gc.freeze()


async def serve(settings: Settings, read_settings: Callable[[], Settings]) -> None:
    """Serve until SIGTERM or SIGINT. SIGHUP reloads from `read_settings`."""
    loop, leave, reload = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()
    for number, event in ((signal.SIGTERM, leave), (signal.SIGINT, leave), (signal.SIGHUP, reload)):
        loop.add_signal_handler(number, event.set)
    async with running(settings) as server:
        stop = asyncio.create_task(leave.wait())
        await asyncio.wait([server.warm, stop], return_when=asyncio.FIRST_COMPLETED)
        if server.warm.done():
            server.warm.result()
            gc.freeze()  # Collections no longer walk the modules and compiled kernels.
            http = f"; http on {server.http_address}" if server.http_address else ""
            rest = f"; rest on {server.rest_address}" if server.rest_address else ""
            log.info("ready on %s%s%s", ", ".join(server.addresses), http, rest)
            reloading = asyncio.create_task(_reload_when_asked(reload, server.service, read_settings))
            await stop
            reloading.cancel()
        log.info("draining")
        await server.service.announce_exit()
    log.info("stopped")
