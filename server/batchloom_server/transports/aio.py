"""Serves a method table on grpc.aio."""

import os
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import grpc

from batchloom_proto.wire import KEEPALIVE_MS, PUSHBACK_HEADER
from batchloom_server.api.rpc import Methods, Streaming, Unary
from batchloom_server.engine.workers import as_status
from batchloom_server.settings.schema import Settings, SettingsError
from batchloom_server.transports.listeners import Address, TcpAddress, UnixAddress

_Context = grpc.aio.ServicerContext[bytes, bytes]


class _Rpc:
    __slots__ = ("_context",)

    def __init__(self, context: _Context) -> None:
        self._context = context

    def seconds_left(self) -> float | None:
        return self._context.time_remaining()

    def header(self, name: str) -> str | None:
        return next((str(value) for key, value in self._context.invocation_metadata() or () if key == name), None)


async def _abort(context: _Context, failure: Exception, path: str) -> NoReturn:
    # No headers have been sent for a unary call, so a client's retry policy still applies.
    error = as_status(failure, path)
    trailers = () if error.pushback_ms is None else ((PUSHBACK_HEADER, str(error.pushback_ms)),)
    # The traceback holds the request, and gRPC keeps what `abort` raises in a reference cycle.
    failure.__traceback__ = failure.__context__ = None
    await context.abort(error.code, error.message, trailers)


def _unary(path: str, method: Unary) -> "grpc.RpcMethodHandler[bytes, bytes]":
    async def handle(request: bytes, context: _Context) -> bytes:
        try:
            return await method.handle(request, _Rpc(context))
        except Exception as failure:
            del request
            await _abort(context, failure, path)

    return grpc.unary_unary_rpc_method_handler(handle)


def _streaming(path: str, method: Streaming) -> "grpc.RpcMethodHandler[bytes, bytes]":
    async def handle(requests: AsyncIterator[bytes], context: _Context) -> None:
        try:
            await method.handle(aiter(requests), context.write, _Rpc(context))
        except (grpc.aio.InternalError, grpc.aio.UsageError):
            pass  # A write failed because the client has gone.
        except Exception as failure:
            await _abort(context, failure, path)

    return grpc.stream_stream_rpc_method_handler(handle)


class _Table(grpc.GenericRpcHandler):
    def __init__(self, methods: Methods) -> None:
        self._handlers = {
            path: _unary(path, method) if isinstance(method, Unary) else _streaming(path, method)
            for path, method in methods.items()
        }

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any] | None":
        return self._handlers.get(handler_call_details.method)


def _options(settings: Settings) -> list[tuple[str, int]]:
    options = {
        # Otherwise a second server silently shares the port.
        "grpc.so_reuseport": 0,
        "grpc.max_receive_message_length": settings.max_wire_bytes,
        # gRPC cancels calls that the loop has not picked up, from 1,000 on. Overload is ours to answer, with pushback.
        "grpc.server.max_pending_requests": 100_000,
        "grpc.server.max_pending_requests_hard_limit": 100_000,
        "grpc.keepalive_time_ms": 3 * KEEPALIVE_MS,
        "grpc.keepalive_permit_without_calls": 1,
        "grpc.http2.min_ping_interval_without_data_ms": KEEPALIVE_MS // 4,
    }
    if settings.receive_window_bytes:
        # Probing would widen the window to megabytes. It also raises the frame size, which we must then do.
        options["grpc.http2.bdp_probe"] = 0
        options["grpc.http2.lookahead_bytes"] = settings.receive_window_bytes
        options["grpc.http2.max_frame_size"] = 2**22
    if settings.max_connection_age_seconds:
        options["grpc.max_connection_age_ms"] = max(1, int(settings.max_connection_age_seconds * 1000))
    return list(options.items())


def _credentials(settings: Settings) -> grpc.ServerCredentials | None:
    if not (settings.tls_key and settings.tls_cert):
        return None
    roots = Path(settings.tls_client_ca).read_bytes() if settings.tls_client_ca else None
    identity = (Path(settings.tls_key).read_bytes(), Path(settings.tls_cert).read_bytes())
    return grpc.ssl_server_credentials([identity], roots, require_client_auth=roots is not None)


class GrpcTransport:
    def __init__(self, methods: Methods, settings: Settings) -> None:
        self._settings = settings
        self._server = grpc.aio.server(handlers=[_Table(methods)], options=_options(settings))

    async def start(self, addresses: Sequence[Address]) -> list[Address]:
        """Returns the addresses, with any port 0 filled in."""
        bound = [self._bind(address) for address in addresses]
        await self._server.start()
        return bound

    async def stop(self, grace_seconds: float) -> None:
        """Take no new calls, and cancel those that outlast the grace period. gRPC removes its socket files."""
        await self._server.stop(grace_seconds)

    def _bind(self, address: Address) -> Address:
        try:
            if isinstance(address, UnixAddress):
                # A chmod afterwards would leave a moment in which anyone could connect.
                previous = os.umask(0o777 & ~int(self._settings.socket_mode, 8))
                try:
                    self._server.add_insecure_port(str(address))
                finally:
                    os.umask(previous)
                return address
            if credentials := _credentials(self._settings):
                return TcpAddress(address.host, self._server.add_secure_port(str(address), credentials))
            return TcpAddress(address.host, self._server.add_insecure_port(str(address)))
        except RuntimeError:
            raise SettingsError(f"cannot listen on {address}: gRPC could not bind it") from None
