"""grpc.health.v1.Health."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping

from grpc import StatusCode
from grpc_health.v1.health_pb2 import DESCRIPTOR, HealthCheckRequest, HealthCheckResponse

from batchloom_proto.errors import BatchloomError, quoted
from batchloom_server.api.rpc import Methods, Rpc, Send, Streaming, Unary, parse

_SERVICE = DESCRIPTOR.services_by_name["Health"].full_name
_WATCH_SECONDS = 0.2  # Being stuck is a matter of time passing, so no event would announce it.


class HealthApi:
    def __init__(self, checks: Mapping[str, Callable[[], bool]]) -> None:
        self._checks = checks
        self._is_ending = False

    def methods(self) -> Methods:
        return {f"/{_SERVICE}/Check": Unary(self._check), f"/{_SERVICE}/Watch": Streaming(self._watch)}

    def drain(self) -> None:
        """End every Watch, after its last word."""
        self._is_ending = True

    def _status(self, service: str) -> HealthCheckResponse:
        if service not in self._checks:
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        return HealthCheckResponse(status="SERVING" if self._checks[service]() else "NOT_SERVING")

    async def _check(self, raw: bytes, rpc: Rpc) -> bytes:
        service = parse(HealthCheckRequest, raw).service
        if service not in self._checks:
            raise BatchloomError(StatusCode.NOT_FOUND, f"service {quoted(service)} is not one of {list(self._checks)}")
        return self._status(service).SerializeToString()

    async def _watch(self, requests: AsyncIterator[bytes], send: Send, rpc: Rpc) -> None:
        service = parse(HealthCheckRequest, await anext(requests, b"")).service
        sent = None
        while True:
            is_last = self._is_ending
            if (status := self._status(service)) != sent:
                await send(status.SerializeToString())
                sent = status
            if is_last:
                return
            await asyncio.sleep(_WATCH_SECONDS)
