"""The gRPC transport in this process, under handlers that do nothing else."""

import contextlib
import time

import grpc
from grpc_health.v1 import health_pb2

from batchloom_proto import errors
from batchloom_server.api.calls import Streaming, Unary
from batchloom_server.api.health import HealthApi
from batchloom_server.api.reflection import reflection_methods
from batchloom_server.batching.budget import Budget
from batchloom_server.settings.schema import Settings
from batchloom_server.telemetry.traffic import Traffic
from batchloom_server.transports.grpc import server
from batchloom_server.transports.listeners import TcpAddress
from tests.http2 import framed

MIB = 2**20
LOOPBACK = TcpAddress("127.0.0.1", 0)
OWN_CONNECTION = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_receive_message_length", -1)]


class Session:
    """Echoes each message, or for a number, sends that many bytes."""

    def __init__(self, stream):
        self.stream, self.turns, self.closes = stream, [], 0

    def receive(self, messages):
        self.turns.append(len(messages))
        for message in messages:
            if message == b"raise":
                raise errors.invalid("as asked")
            self.stream.send(bytes(int(message)) if message.isdigit() else message)

    def half_closed(self):
        self.stream.finish()

    def closed(self):
        self.closes += 1


class Served:
    def __init__(self, max_bytes=1024 * MIB, max_requests=16384, **settings):
        self.budget, self.traffic = Budget(max_bytes, max_requests), Traffic()
        self.turns, self.held, self.gone, self.sessions, self.skipped_seconds = [], [], [], [], 0
        self.health = HealthApi({"": lambda: True, "other": lambda: False})
        methods = {
            "/t/Echo": Unary(self._echo),
            "/t/Hold": Unary(self._hold),
            "/t/Fail": Unary(self._fail),
            "/t/Stream": Streaming(self._open),
            **self.health.methods(),
            **reflection_methods([health_pb2.DESCRIPTOR]),
        }
        self.transport = server.GrpcTransport(methods, Settings(**settings), self.budget, self.traffic, self._now)

    def _now(self):
        return time.monotonic() + self.skipped_seconds

    def _echo(self, calls):
        self.turns.append(len(calls))
        for call in calls:
            call.reply(bytes(int(call.message)) if call.message.isdigit() else call.message)

    def _hold(self, calls):
        self.held += calls
        for call in calls:
            call.watch(lambda call=call: self.gone.append(call))

    def _fail(self, calls):
        raise errors.invalid(calls[0].message.decode()) if calls[0].message else KeyError("secret")

    def _open(self, stream):
        if stream.header("refuse"):
            raise errors.unavailable("refused", 7)
        self.sessions.append(Session(stream))
        return self.sessions[-1]

    def call(self, name, message=b"", **options):
        return self.channel.unary_unary(f"/t/{name}")(message, **options)

    def stream(self, **options):
        return self.channel.stream_stream("/t/Stream")(**options)

    def stall_reads(self, client, count):
        return [client.call("/t/Echo", framed(b"ab", claimed_size=3), is_whole=False) for _ in range(count)]


@contextlib.asynccontextmanager
async def serving(address=LOOPBACK, **settings):
    served = Served(**settings)
    (bound,) = await served.transport.start([address])
    served.target = str(bound)
    try:
        async with grpc.aio.insecure_channel(served.target, OWN_CONNECTION) as served.channel:
            yield served
    finally:
        await served.transport.stop(0)
    traffic = served.traffic
    assert (served.budget.held_bytes, traffic.unsent_bytes, traffic.unread_calls, traffic.open_streams) == (0, 0, 0, 0)
    assert all(session.closes == 1 for session in served.sessions)
