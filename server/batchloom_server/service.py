"""The whole server but for its transport: the engine, the method table, health, warm-up and drain."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future

from grpc import StatusCode
from grpc_health.v1 import health_pb2

from batchloom_proto.compat import inference_pb2, tensorflow_serving_pb2
from batchloom_proto.errors import BatchloomError
from batchloom_proto.v1 import batchloom_pb2
from batchloom_proto.wire import SERVICE
from batchloom_server.api.calls import Methods
from batchloom_server.api.health import HealthApi
from batchloom_server.api.native import NativeApi
from batchloom_server.api.reflection import reflection_methods
from batchloom_server.api.rpc import as_calls
from batchloom_server.api.stream import StreamApi
from batchloom_server.api.tf_serving import TfServingApi
from batchloom_server.api.v2.infer import InferApi
from batchloom_server.api.v2.metadata import MetadataApi
from batchloom_server.batching.budget import Budget
from batchloom_server.batching.rendezvous import Rendezvous
from batchloom_server.engine.batchers import Batchers
from batchloom_server.engine.clock import Clock
from batchloom_server.engine.core import Engine
from batchloom_server.engine.gateway import Gateway
from batchloom_server.settings.schema import Settings
from batchloom_server.settings.sources import read_batching_parameters
from batchloom_server.telemetry.statistics import Statistics
from batchloom_server.telemetry.traffic import Traffic

log = logging.getLogger(__name__)

_REFLECTED = (batchloom_pb2, inference_pb2, tensorflow_serving_pb2, health_pb2)


async def _in_daemon_thread(work: Callable[[], None]) -> None:
    """Unlike asyncio.to_thread, lets the process exit in the middle of a compilation or a model's download."""
    outcome: Future[None] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            work()
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="batchloom-warm-up", daemon=True).start()
    await asyncio.wrap_future(outcome)


def _warn_of_unapplied(settings: Settings) -> None:
    """Here and not while the settings are read, since they say how to log."""
    if path := settings.batching_parameters_file:
        for field, instead in read_batching_parameters(path)[1].items():
            log.warning("%s: %s is not applied: %s", path, field, instead)


class Service:
    def __init__(self, settings: Settings, clock: Clock) -> None:
        self.settings = settings
        _warn_of_unapplied(settings)
        self.engine = Engine(clock, Budget(settings.max_queued_bytes, settings.max_queued_requests))
        self.gateway = Gateway(settings, self.engine, clock)
        self.batchers = Batchers(self.gateway)
        self.rendezvous = Rendezvous(clock, self.engine.budget, settings.max_message_bytes)
        self.streams = StreamApi(self.gateway)
        self._inference = InferApi(self.gateway)
        statistics = Statistics(self.gateway.ops, clock)
        self.engine.observers.append(statistics)
        self.pools = {name: queues[""].workers for name, queues in self.gateway.destinations.items()}
        """The workers of each op."""
        self._is_warm = False
        self._is_leaving = False
        self.traffic = Traffic()
        names = ["", "readiness", SERVICE, "inference.GRPCInferenceService"]
        names += ["tensorflow.serving.PredictionService", "tensorflow.serving.ModelService"]
        checks = dict.fromkeys(names, self.is_ready) | {"liveness": self.is_live}
        self._health = HealthApi(checks)
        handlers = {
            **NativeApi(self.gateway, self.batchers, self.rendezvous).methods(),
            **self.streams.methods(),
            **self._inference.methods(),
            **MetadataApi(self.gateway, statistics, self.is_live, self.is_ready).methods(),
            **TfServingApi(self.gateway, self.is_ready, lambda: self._is_leaving).methods(),
        }
        self.methods: Methods = {
            **as_calls(handlers),
            **self._health.methods(),
            **reflection_methods(module.DESCRIPTOR for module in _REFLECTED),
        }

    def is_live(self) -> bool:
        """False only if a restart is the cure. Overload, warm-up and drain do not count."""
        return not self.engine.is_dead

    def is_ready(self) -> bool:
        return (
            self._is_warm
            and not self._is_leaving
            and not self.engine.is_dead
            and not self.engine.is_stuck(int(self.settings.stuck_after_seconds * 1e9))
            and all(op.is_ready() for op in self.gateway.ops.values())
        )

    async def warm_up(self) -> None:
        """Compile and load. Until an op is warm, its requests are admitted and wait."""
        for workers in dict.fromkeys(self.pools.values()):
            for name, op in self.gateway.ops.items():
                if self.pools[name] is workers:
                    await _in_daemon_thread(op.warm_up)
            workers.open()
            self.engine.wake()
        self._is_warm = True

    async def announce_exit(self) -> None:
        """Turn readiness false, and keep serving while load balancers notice."""
        self._is_leaving = True
        await asyncio.sleep(self.settings.drain_delay_seconds)

    async def drain(self, can_finish: bool = True) -> None:
        """Refuse new requests, and answer the admitted ones within the grace period, unless warm-up has failed."""
        self._is_leaving = True
        self.engine.drain()
        self.streams.drain()
        self._inference.drain()
        self._health.drain()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.settings.drain_grace_seconds if can_finish else 0):
                await self._finish_admitted()
        if self.engine.request_count:
            log.warning("the grace period ended with %d requests unanswered", self.engine.request_count)
        # No pushback: these were admitted and may have run.
        late = BatchloomError(StatusCode.UNAVAILABLE, "the server shut down before the request was answered")
        self.engine.abandon(late)
        self.rendezvous.abandon(late)

    async def _finish_admitted(self) -> None:
        while self.engine.request_count:
            await asyncio.sleep(0.005)
        # Unbatch and UnbatchGrad stay open, so that the batches just handed out can still find their way back.
        while self.rendezvous.is_awaited:
            await asyncio.sleep(0.005)

    def close(self) -> None:
        for workers in set(self.pools.values()):
            workers.close()
        for op in self.gateway.ops.values():
            op.close()
        self.gateway.clock.close()
