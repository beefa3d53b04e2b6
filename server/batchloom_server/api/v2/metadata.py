"""The RPCs of the Open Inference Protocol that describe the server and its models."""

import functools
import importlib.metadata
import time
from collections.abc import Callable

from batchloom_proto.compat import inference_pb2 as pb
from batchloom_proto.compat import v2
from batchloom_server.api import models
from batchloom_server.api.calls import Methods
from batchloom_server.api.v2.requests import PRIORITY_LEVELS
from batchloom_server.engine.core import Engine
from batchloom_server.ops.base import Port
from batchloom_server.telemetry.statistics import Statistics

_NAME = "batchloom"
_UNSUPPORTED = {
    **dict.fromkeys(
        ("RepositoryIndex", "RepositoryModelLoad", "RepositoryModelUnload"),
        "SIGHUP reloads its models, and ModelStatistics lists them",
    ),
    **{
        f"{memory}SharedMemory{verb}": "send raw contents, or use batchloom's own client with --shared-memory-dir"
        for memory in ("System", "Cuda")
        for verb in ("Status", "Register", "Unregister")
    },
    "TraceSetting": "start the server with --tracing",
    "LogSettings": "start the server with --log-level",
}


def _datatype(port: Port) -> str:
    return v2.datatype(port.dtype, port.name)


def _config_type(port: Port) -> pb.DataType.ValueType:
    return pb.DataType.Value("TYPE_" + _datatype(port).replace("BYTES", "STRING"))


class MetadataApi:
    def __init__(
        self, engine: Engine, statistics: Statistics, is_live: Callable[[], bool], is_ready: Callable[[], bool]
    ) -> None:
        self._engine = engine
        self._statistics = statistics
        self.is_live = is_live
        self.is_ready = is_ready

    def methods(self) -> Methods:
        handlers = {
            "ServerLive": models.answering(pb.ServerLiveRequest, lambda _: pb.ServerLiveResponse(live=self.is_live())),
            "ServerReady": models.answering(
                pb.ServerReadyRequest, lambda _: pb.ServerReadyResponse(ready=self.is_ready())
            ),
            "ModelReady": models.answering(pb.ModelReadyRequest, self._model_ready),
            "ServerMetadata": models.answering(pb.ServerMetadataRequest, self.server_metadata),
            "ModelMetadata": models.answering(pb.ModelMetadataRequest, self.model_metadata),
            "ModelConfig": models.answering(pb.ModelConfigRequest, self.model_config),
            "ModelStatistics": models.answering(pb.ModelStatisticsRequest, self.model_statistics),
        }
        served = {f"/{v2.SERVICE}/{name}": handler for name, handler in handlers.items()}
        return {**served, **models.refusing(v2.SERVICE, _UNSUPPORTED)}

    def _model_ready(self, request: pb.ModelReadyRequest) -> pb.ModelReadyResponse:
        # As in Triton, a model that does not exist is not ready, rather than an error.
        exists = request.name in self._engine.catalog.ops and request.version in models.VERSION_NAMES
        return pb.ModelReadyResponse(ready=exists and self.is_ready())

    def server_metadata(self, request: pb.ServerMetadataRequest) -> pb.ServerMetadataResponse:
        extensions = ("model_configuration", "parameters", "schedule_policy", "statistics")
        return pb.ServerMetadataResponse(name=_NAME, version=importlib.metadata.version(_NAME), extensions=extensions)

    def model_metadata(self, request: pb.ModelMetadataRequest) -> pb.ModelMetadataResponse:
        op = models.find_loaded(self._engine, request.name, request.version)
        response = pb.ModelMetadataResponse(name=op.name, versions=[str(models.VERSION)], platform=_NAME)
        for described, ports in ((response.inputs, op.description.inputs), (response.outputs, op.description.outputs)):
            for port in ports:
                described.add(name=port.name, datatype=_datatype(port), shape=port.shape)
        return response

    def model_config(self, request: pb.ModelConfigRequest) -> pb.ModelConfigResponse:
        op = models.find_loaded(self._engine, request.name, request.version)
        batching = self._engine.catalog.stations[op.name][""].batching
        # To Triton's tools a batch dimension means that row i in gives row i out, which SegmentMax does not do.
        keeps_rows = op.traits.keeps_rows
        config = pb.ModelConfig(
            name=op.name,
            platform=_NAME,
            backend=_NAME,
            max_batch_size=(batching.row_limit or op.traits.default_max_batch_size) if keeps_rows else 0,
            dynamic_batching=pb.ModelDynamicBatching(
                preferred_batch_size=batching.allowed_batch_sizes,
                max_queue_delay_microseconds=batching.batch_timeout_micros,
                priority_levels=PRIORITY_LEVELS,
                default_priority_level=1,
                default_queue_policy=pb.ModelQueuePolicy(allow_timeout_override=True),
            ),
        )
        for described, ports in ((config.input, op.description.inputs), (config.output, op.description.outputs)):
            for port in ports:
                dims = port.shape[1:] if keeps_rows else port.shape
                described.add(name=port.name, data_type=_config_type(port), dims=dims)
        return pb.ModelConfigResponse(config=config)

    def model_statistics(self, request: pb.ModelStatisticsRequest) -> pb.ModelStatisticsResponse:
        names = [request.name] if request.name else list(self._engine.catalog.ops)
        ops = [models.find(self._engine, name, request.version) for name in names]
        return pb.ModelStatisticsResponse(model_stats=[self._statistics_of(op.name) for op in ops])

    def _statistics_of(self, name: str) -> pb.ModelStatistics:
        own = self._statistics.of[name]
        of_successes = functools.partial(pb.StatisticDuration, count=own.succeeded.count)
        entry = pb.ModelStatistics(
            name=name,
            version=str(models.VERSION),
            inference_count=own.rows,
            execution_count=own.batches,
            # Joining and splitting a batch are timed with the op, so compute_infer has all three.
            inference_stats=pb.InferStatistics(
                success=of_successes(ns=own.succeeded.nanos),
                fail=pb.StatisticDuration(count=own.failed.count, ns=own.failed.nanos),
                queue=of_successes(ns=own.queue_nanos),
                compute_input=of_successes(),
                compute_infer=of_successes(ns=own.compute_nanos),
                compute_output=of_successes(),
            ),
        )
        if own.last_ended is not None:
            entry.last_inference = (time.time_ns() - (self._engine.clock.now() - own.last_ended)) // 10**6
        for size, total in sorted(own.by_batch_size.items()):
            entry.batch_stats.add(
                batch_size=size, compute_infer=pb.StatisticDuration(count=total.count, ns=total.nanos)
            )
        return entry
