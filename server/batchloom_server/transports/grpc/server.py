"""Serves a method table over gRPC, from binding the addresses to the last reply of the drain."""

import asyncio
import os
import time
from collections.abc import Callable, Sequence
from functools import partial

import grpc

from batchloom_proto.errors import BatchloomError
from batchloom_proto.wire import KEEPALIVE_MS
from batchloom_server.api.calls import Methods, Unary
from batchloom_server.batching.budget import Budget
from batchloom_server.settings.schema import Settings, SettingsError
from batchloom_server.telemetry.traffic import Traffic
from batchloom_server.transports.certificates import Certificates
from batchloom_server.transports.grpc import binding
from batchloom_server.transports.grpc.binding import Core, Event
from batchloom_server.transports.grpc.corks import Corks
from batchloom_server.transports.grpc.intake import Intake
from batchloom_server.transports.grpc.pump import Pump
from batchloom_server.transports.grpc.shared import Shared
from batchloom_server.transports.grpc.streams import StreamCall
from batchloom_server.transports.grpc.unary import Outbox, UnaryMethod
from batchloom_server.transports.listeners import Address, TcpAddress, UnixAddress
from batchloom_server.transports.memory import Trimmer

_ACCEPTS = 64  # For each method, the calls that gRPC can make ready while the loop is busy.
_MOST_ACCEPTS = 1024
_MOST_PENDING = 16384  # Calls to a method that the loop has not picked up. gRPC holds tens of kilobytes for each.
_SWEEP_SECONDS = 0.25
_UNKNOWN_METHOD = BatchloomError(grpc.StatusCode.UNIMPLEMENTED, "the server has no such method")


def _options(settings: Settings) -> dict[str, int]:
    options = {
        # Otherwise a second server silently shares the port.
        "grpc.so_reuseport": 0,
        "grpc.enable_channelz": 0,
        "grpc.max_receive_message_length": settings.max_wire_bytes,
        # gRPC turns calls away with no pushback, by default from 1,000 on, which is an ordinary burst.
        "grpc.server.max_pending_requests": _MOST_PENDING,
        "grpc.server.max_pending_requests_hard_limit": _MOST_PENDING,
        "grpc.keepalive_time_ms": 3 * KEEPALIVE_MS,
        "grpc.keepalive_permit_without_calls": 1,
        "grpc.http2.max_ping_strikes": 0,  # A client may ping as often as it likes.
        # Probing would widen an unread call's window without limit. It also raises the frame size, so we must.
        "grpc.http2.bdp_probe": 0,
        "grpc.http2.lookahead_bytes": settings.receive_window_bytes,
        "grpc.http2.max_frame_size": 2**22,
    }
    if settings.max_connection_age_seconds:
        options["grpc.max_connection_age_ms"] = max(1, int(settings.max_connection_age_seconds * 1000))
    return options


def _credentials(certificates: Certificates) -> grpc.ServerCredentials:
    given = certificates.current()

    def configuration() -> grpc.ServerCertificateConfiguration:
        return grpc.ssl_server_certificate_configuration([(given.key, given.chain)], given.client_roots)

    def if_changed() -> grpc.ServerCertificateConfiguration | None:
        """gRPC calls this before each handshake, on its own threads."""
        nonlocal given
        previous, given = given, certificates.current()
        return None if given is previous else configuration()

    wants_client = given.client_roots is not None
    return grpc.dynamic_ssl_server_credentials(configuration(), if_changed, wants_client)  # type: ignore[arg-type]


class GrpcTransport:
    def __init__(
        self,
        methods: Methods,
        settings: Settings,
        budget: Budget,
        traffic: Traffic,
        now: Callable[[], float] = time.monotonic,
    ) -> None:
        """Make it on the loop that will run it."""
        self._methods = methods
        self._settings = settings
        self._core = Core(_options(settings), methods)
        # Bytes that are not replies belong to requests, whose workers have a better use for the core than polling.
        pump = Pump(self._core, has_other_work=lambda: budget.held_bytes > traffic.unsent_bytes)
        self._shared = Shared(pump, budget, traffic, now)
        self._intake = Intake(self._shared, settings.receive_window_bytes)
        pump.begin_turn = self._intake.begin_turn
        self._trimmer = Trimmer()
        self._is_accepting = True

    async def start(self, addresses: Sequence[Address]) -> list[Address]:
        """Returns the addresses, with any port 0 filled in."""
        self._sweeper = self._shared.loop.call_later(_SWEEP_SECONDS, self._sweep)
        try:
            bound = [self._bind(address) for address in addresses]
        except SettingsError:
            self._core.start()  # Only a server that has started can let go of its ports.
            await self.stop(0)
            raise
        self._core.start()
        self._accept(None, lambda arrival: binding.end(arrival.call, _UNKNOWN_METHOD, True, False, lambda _: None))
        outbox = Outbox(self._shared, Corks({each.port for each in bound if isinstance(each, TcpAddress)}))
        for path, method in self._methods.items():
            if isinstance(method, Unary):
                self._accept(path, partial(self._intake.admit, UnaryMethod(path, method, self._shared, outbox)))
            else:
                self._accept(path, partial(StreamCall, path, method, self._shared))
        return bound

    async def stop(self, grace_seconds: float) -> None:
        """Take no new calls, and cancel those that outlast the grace period. gRPC removes its socket files."""
        self._is_accepting = False
        self._core.shut_down(self._close)
        try:
            await asyncio.wait([self._shared.pump.ended], timeout=grace_seconds)
        finally:
            self._core.cancel_calls()
        await asyncio.shield(self._shared.pump.ended)

    def _close(self, event: Event) -> None:
        self._shared.is_closed = True
        self._sweeper.cancel()
        self._intake.close()
        self._core.close()

    def _accept(self, path: str | None, take: Callable[[Event], object]) -> None:
        core, shared, pump = self._core, self._shared, self._shared.pump
        accepts = _ACCEPTS

        def arrived(event: Event) -> None:
            nonlocal accepts
            if self._is_accepting:
                core.accept(path, arrived)
                # Calls are then taken faster than they are read, so they wait where they can be seen and shed.
                if pump.is_behind and accepts < _MOST_ACCEPTS:
                    accepts += 1
                    core.accept(path, arrived)
            if event.success and not shared.is_closed:
                take(event)

        for _ in range(_ACCEPTS):
            core.accept(path, arrived)

    def _sweep(self) -> None:
        self._sweeper = self._shared.loop.call_later(_SWEEP_SECONDS, self._sweep)
        self._intake.sweep()
        self._shared.give_up_on_unread()
        self._trimmer.check()

    def _bind(self, address: Address) -> Address:
        if isinstance(address, UnixAddress):
            # A chmod afterwards would leave a moment in which anyone could connect.
            previous = os.umask(0o777 & ~int(self._settings.socket_mode, 8))
            try:
                port = self._core.bind(str(address), None)
            finally:
                os.umask(previous)
        else:
            credentials = _credentials(Certificates(self._settings)) if self._settings.tls_cert else None
            port = self._core.bind(str(address), credentials)
        if not port:
            raise SettingsError(f"cannot listen on {address}: gRPC could not bind it")
        return address if isinstance(address, UnixAddress) else TcpAddress(address.host, port)
