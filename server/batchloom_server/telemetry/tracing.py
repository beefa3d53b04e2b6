"""OpenTelemetry spans: one for each request, and one for each batch, linked to its requests'."""

import time
from collections.abc import Sequence

from grpc import StatusCode
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from batchloom_server.engine.clock import Clock
from batchloom_server.engine.observer import Observer
from batchloom_server.engine.tasks import Run, Task


class Tracing(Observer):
    """Exports over OTLP/HTTP. The standard OTEL_* variables choose the endpoint and the sampler."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        resource = Resource.create({"service.name": "batchloom"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("batchloom")
        self._propagator = TraceContextTextMapPropagator()

    def close(self) -> None:
        self._provider.shutdown()

    def arrived(self, tasks: Sequence[Task]) -> None:
        pack = tasks[0].pack
        parent = self._propagator.extract({"traceparent": pack.traceparent})
        attributes: dict[str, str | int] = {"batchloom.queue": pack.route.queue.name, "batchloom.rows": tasks[0].rows}
        for task in tasks:
            task.span = self._tracer.start_span(task.plan.op.name, parent, trace.SpanKind.SERVER, attributes)

    def ran(self, run: Run, tasks: Sequence[Task]) -> None:
        contexts = [task.span.get_span_context() for task in tasks]
        links = [trace.Link(context) for context in contexts if context.trace_flags.sampled]
        if not links:
            return
        started = time.time_ns() - (self._clock.now() - run.left_at)
        attributes: dict[str, str | int] = {
            "batchloom.batch_id": run.batch_id,
            "batchloom.size": run.size,
            "batchloom.padded_size": run.padded_size,
            "batchloom.reason": run.reason.name.lower(),
        }
        # As a child of one sampled request, it is sampled whenever any member is.
        parent = trace.set_span_in_context(trace.NonRecordingSpan(links[0].context))
        name = f"{tasks[0].plan.op.name} batch"
        self._tracer.start_span(name, parent, attributes=attributes, links=links, start_time=started).end()

    def ended(self, tasks: Sequence[Task], code: StatusCode) -> None:
        for task in tasks:
            task.span.set_attribute("rpc.grpc.status_code", code.value[0])
            if code is not StatusCode.OK:
                task.span.set_status(trace.StatusCode.ERROR, code.name)
            task.span.end()
