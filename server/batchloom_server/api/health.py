"""grpc.health.v1.Health."""

import asyncio
from collections.abc import Callable, Mapping, Sequence

from google.protobuf.message import DecodeError
from grpc import StatusCode
from grpc_health.v1 import health_pb2
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from batchloom_proto.errors import BatchloomError, invalid, quoted
from batchloom_proto.wire import field_header
from batchloom_server.api.calls import Call, Methods, Stream, Streaming, Unary

_SERVICE = health_pb2.DESCRIPTOR.services_by_name["Health"].full_name
_WATCH_SECONDS = 0.2  # Being stuck is a matter of time passing, so no event would announce it.


def _service_named(raw: bytes) -> str:
    try:
        return HealthCheckRequest.FromString(raw).service
    except DecodeError:
        raise invalid(f"the request's {len(raw)} bytes are not a valid grpc.health.v1.HealthCheckRequest") from None


def _field(number: int, content: bytes) -> bytes:
    return field_header(number, len(content)) + content


class HealthApi:
    def __init__(self, checks: Mapping[str, Callable[[], bool]]) -> None:
        self._checks = checks
        self.watches: set[_Watch] = set()
        self.is_ending = False

    def methods(self) -> Methods:
        return {
            f"/{_SERVICE}/Check": Unary(self._check, is_probe=True),
            f"/{_SERVICE}/List": Unary(self._list, is_probe=True),
            f"/{_SERVICE}/Watch": Streaming(lambda stream: _Watch(self, stream)),
        }

    def drain(self) -> None:
        """End every Watch, after its last word."""
        self.is_ending = True
        for watch in self.watches:
            watch.report()

    def status(self, service: str) -> HealthCheckResponse:
        if service not in self._checks:
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        return HealthCheckResponse(status="SERVING" if self._checks[service]() else "NOT_SERVING")

    def _check(self, calls: Sequence[Call]) -> None:
        for call in calls:
            try:
                service = _service_named(call.message)
                if service not in self._checks:
                    problem = f"service {quoted(service)} is not one of {list(self._checks)}"
                    raise BatchloomError(StatusCode.NOT_FOUND, problem)
                call.reply(self.status(service).SerializeToString())
            except BatchloomError as error:
                call.fail(error)

    def _list(self, calls: Sequence[Call]) -> None:
        # A HealthListResponse is a map from names to statuses. grpcio-health-checking 1.76 has no class for it.
        reply = b"".join(
            _field(1, _field(1, service.encode()) + _field(2, self.status(service).SerializeToString()))
            for service in self._checks
        )
        for call in calls:
            call.reply(reply)


class _Watch:
    def __init__(self, api: HealthApi, stream: Stream) -> None:
        self._api = api
        self._stream = stream
        self._service = ""
        self._sent: HealthCheckResponse | None = None
        self._timer: asyncio.TimerHandle | None = None

    def receive(self, messages: list[bytes]) -> None:
        if self._sent is None:
            self._service = _service_named(messages[0])
            self._api.watches.add(self)
            self.report()

    def half_closed(self) -> None:
        self.receive([b""])

    def closed(self) -> None:
        self._api.watches.discard(self)
        if self._timer:
            self._timer.cancel()

    def report(self) -> None:
        if self._timer:
            self._timer.cancel()
        if (status := self._api.status(self._service)) != self._sent:
            self._sent = status
            self._stream.send(status.SerializeToString())
        if self._api.is_ending:
            self._stream.finish()
        else:
            self._timer = asyncio.get_running_loop().call_later(_WATCH_SECONDS, self.report)
