"""The program that pyvoy runs inside Envoy: the same server, from start-up to the end of the drain."""

import asyncio
import atexit
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Sequence
from typing import NoReturn

import click
import msgspec

from batchloom_proto.tuning import tune
from batchloom_server import app, listeners, logs
from batchloom_server.api.rpc import Methods
from batchloom_server.envoy.asgi import Emit, GrpcApplication, Receive
from batchloom_server.envoy.launch import HANDOVER_VARIABLE, SIGNALS, Handover
from batchloom_server.listeners import Address, UnixAddress
from batchloom_server.settings import Settings, SettingsError


def _take_over() -> Handover:
    """Undo what it took to start this interpreter, so that users' functions and their processes see none of it."""
    handover = msgspec.json.decode(os.environ.pop(HANDOVER_VARIABLE), type=Handover)
    sys.path[:] = handover.path
    for name, value in handover.environ.items():
        if value is None:
            del os.environ[name]
        else:
            os.environ[name] = value
    return handover


def _collect_signals(signalled: asyncio.Event, loop: asyncio.AbstractEventLoop) -> None:
    while True:
        if signal.sigwait(SIGNALS) != signal.SIGHUP:
            loop.call_soon_threadsafe(signalled.set)
        elif signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As nohup leaves it.
            os._exit(128 + signal.SIGHUP)


def _exit(status: int) -> NoReturn:
    """Envoy's own way out has no status to set, and waits for threads that may never end."""
    try:
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


def _is_listening(endpoint: Address) -> bool:
    family, target = (
        (socket.AF_UNIX, str(endpoint.path)) if isinstance(endpoint, UnixAddress) else endpoint.resolve()[0]
    )
    with socket.socket(family) as probe:
        return probe.connect_ex(target) == 0


class _Host:
    """Runs the server within ASGI's lifespan, as the transport that `app` starts and stops."""

    _tell_envoy: Emit

    def __init__(self, handover: Handover) -> None:
        self._handover = handover
        self._addresses = [listeners.parse_address(text) for text in handover.addresses]
        self.grpc = GrpcApplication(handover.settings, self._live)

    def _carrying(self, methods: Methods, settings: Settings) -> app.Transport:
        self.grpc.open(methods)
        return self

    async def start(self, addresses: Sequence[Address]) -> list[Address]:
        await self._tell_envoy({"type": "lifespan.startup.complete"})
        for endpoint in map(listeners.parse_address, self._handover.endpoints):
            while not _is_listening(endpoint):
                await asyncio.sleep(0.002)
        for descriptor in self._handover.reservations:
            os.close(descriptor)
        return list(addresses)

    async def stop(self, grace_seconds: float) -> None:
        await self.grpc.finish(grace_seconds)
        for address in self._addresses:
            if isinstance(address, UnixAddress):
                address.path.unlink(missing_ok=True)

    async def _live(self, receive: Receive, emit: Emit) -> None:
        self._tell_envoy = emit
        await receive()
        self._serving = asyncio.create_task(self._serve())
        # Envoy shuts down by itself only if it cannot start, and says why once it has been answered.
        await receive()
        self._serving.cancel()
        await emit({"type": "lifespan.shutdown.complete"})

    async def _serve(self) -> None:
        settings, signalled = self._handover.settings, asyncio.Event()
        arguments = (signalled, asyncio.get_running_loop())
        threading.Thread(target=_collect_signals, args=arguments, name="batchloom-signals", daemon=True).start()
        try:
            logs.configure_logging(settings)
            tune()
            await app.serve_until(
                signalled, settings, app.Listening(self._addresses, self._handover.http, self._carrying)
            )
        except SettingsError as error:
            click.ClickException(str(error)).show()
            _exit(1)
        except Exception:
            traceback.print_exc()
            _exit(1)
        _exit(0)


application = _Host(_take_over()).grpc.serve
