"""The whole server but for its transports: the engine, the method table, health, reload and drain."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from grpc import StatusCode
from grpc_health.v1 import health_pb2

from batchloom_proto.compat import inference_pb2, tensorflow_serving_pb2, v2
from batchloom_proto.errors import BatchloomError
from batchloom_proto.v1 import batchloom_pb2
from batchloom_proto.wire import SERVICE
from batchloom_server.api.calls import Methods
from batchloom_server.api.health import HealthApi
from batchloom_server.api.native.batch import batch_methods
from batchloom_server.api.native.stream import stream_methods
from batchloom_server.api.native.unary import op_methods
from batchloom_server.api.reflection import reflection_methods
from batchloom_server.api.routes import Route
from batchloom_server.api.streams import RequestSession
from batchloom_server.api.tf_serving.metadata import MODELS, ServingMetadataApi
from batchloom_server.api.tf_serving.predict import PREDICTION, predict_methods
from batchloom_server.api.v2.infer import infer_methods
from batchloom_server.api.v2.metadata import MetadataApi
from batchloom_server.engine.clock import Clock
from batchloom_server.engine.core import Engine
from batchloom_server.settings.schema import Settings, SettingsError, needs_restart, reloaded
from batchloom_server.settings.sources import read_batching_parameters
from batchloom_server.telemetry.statistics import Statistics
from batchloom_server.telemetry.traffic import Traffic

log = logging.getLogger(__name__)

_REFLECTED = (batchloom_pb2, inference_pb2, tensorflow_serving_pb2, health_pb2)
_HOPELESS = 3  # Workers that have been stuck this many times --stuck-after-seconds are given up on.
_POLL_SECONDS = 0.005


def _warn_of_unapplied(settings: Settings) -> None:
    """Here and not while the settings are read, since they say how to log."""
    if path := settings.batching_parameters_file:
        for field, instead in read_batching_parameters(path)[1].items():
            log.warning("%s: %s is not applied: %s", path, field, instead)


class Service:
    def __init__(self, settings: Settings, clock: Clock) -> None:
        self.settings = settings
        _warn_of_unapplied(settings)
        self.engine = engine = Engine(settings, clock)
        self.traffic = Traffic()
        self.statistics = Statistics(engine)
        engine.observers.append(self.statistics)
        self.streams: set[RequestSession] = set()
        """Of the Stream RPC."""
        self._infer_streams: set[RequestSession] = set()
        self._is_warm = False
        self.is_leaving = False
        self.last_reload_ok = True
        names = ("", "readiness", SERVICE, v2.SERVICE, PREDICTION, MODELS)
        self._health = HealthApi(dict.fromkeys(names, self.is_ready) | {"liveness": self.is_live})
        self._metadata = MetadataApi(engine, self.statistics, self.is_live, self.is_ready)
        self._serving_metadata = ServingMetadataApi(engine, self.is_ready, lambda: self.is_leaving)
        self.methods: Methods = {
            **op_methods(engine),
            **batch_methods(engine),
            **stream_methods(engine, self.streams),
            **infer_methods(engine, self._infer_streams),
            **self._metadata.methods(),
            **predict_methods(engine),
            **self._serving_metadata.methods(),
            **self._health.methods(),
            **reflection_methods(module.DESCRIPTOR for module in _REFLECTED),
        }

    def rest_routes(self) -> list[Route]:
        from batchloom_server.api.tf_serving.rest import serving_routes
        from batchloom_server.api.v2.rest import v2_routes

        return [*v2_routes(self.engine, self._metadata), *serving_routes(self.engine, self._serving_metadata)]

    def _stuck_seconds(self) -> dict[str, float]:
        now = self.engine.clock.now()
        return {pool.op.name: pool.stuck_for(now) / 1e9 for pool in self.engine.pools}

    def is_live(self) -> bool:
        """False only if a restart is the cure. Overload, warm-up and drain do not count."""
        ops, most = self.engine.catalog.settings.ops, _HOPELESS * self.settings.stuck_after_seconds
        # An op with a time limit replaces its own workers.
        stuck = [
            seconds
            for name, seconds in self._stuck_seconds().items()
            if not (name in ops and ops[name].time_limit_seconds)
        ]
        return not self.engine.is_dead and max(stuck) < most

    def is_ready(self) -> bool:
        return (
            self._is_warm
            and not self.is_leaving
            and not self.engine.is_dead
            and all(pool.is_loaded for pool in self.engine.pools)
            and max(self._stuck_seconds().values()) < self.settings.stuck_after_seconds
        )

    async def warm_up(self) -> None:
        await self.engine.start()
        self._is_warm = True

    async def reload(self, read_settings: Callable[[], Settings]) -> bool:
        """Returns when new requests go to the new ops, or with False if that failed and nothing has changed."""
        log.info("reloading")
        before = self._ops_with_side_effects()
        try:
            settings = read_settings()
            _warn_of_unapplied(settings)
            unapplied = needs_restart(self.settings, settings)
            await self.engine.reload(reloaded(self.settings, settings))
        except Exception as error:
            log.error("the reload failed and changed nothing: %s", error, exc_info=not isinstance(error, SettingsError))
            self.last_reload_ok = False
            return False
        if self._ops_with_side_effects() != before:
            for session in self.streams:
                session.ask_to_reopen()
        if unapplied:
            log.warning("these settings have changed, but take effect only on a restart: %s", ", ".join(unapplied))
        log.info("reloaded")
        self.last_reload_ok = True
        return True

    def _ops_with_side_effects(self) -> set[str]:
        return {name for name, op in self.engine.catalog.ops.items() if op.traits.has_side_effects}

    async def announce_exit(self) -> None:
        """Turn readiness false, and keep serving while load balancers notice."""
        self.is_leaving = True
        await asyncio.sleep(self.settings.drain_delay_seconds)

    async def drain(self, can_finish: bool = True) -> None:
        """Refuse new requests, and answer the admitted ones within the grace period, unless warm-up has failed."""
        self.is_leaving = True
        self.engine.drain()
        for session in (*self.streams, *self._infer_streams):
            session.leave()
        self._health.drain()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.settings.drain_grace_seconds if can_finish else 0):
                # Unbatch and UnbatchGrad stay open, so that the batches just handed out can still find their way back.
                while self.engine.request_count or self.engine.meetings.rendezvous.is_awaited:
                    await asyncio.sleep(_POLL_SECONDS)
        if self.engine.request_count:
            log.warning("the grace period ended with %d requests unanswered", self.engine.request_count)
        # No pushback: these were admitted and may have run.
        self.engine.abandon(
            BatchloomError(StatusCode.UNAVAILABLE, "the server shut down before the request was answered")
        )

    def close(self) -> None:
        self.engine.close()
        self.engine.clock.close()
