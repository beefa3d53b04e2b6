"""OpenTelemetry spans: one for each request, and one for each batch, linked to its requests'."""

import time

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from batchloom_server.engine.clock import Clock
from batchloom_server.engine.observer import Observer, Riders
from batchloom_server.engine.requests import Answer, Pack, Run
from batchloom_server.telemetry.span_export import close_provider, open_provider


class Tracing(Observer):
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._provider = open_provider()
        self._tracer = self._provider.get_tracer("batchloom")
        self._propagator = TraceContextTextMapPropagator()

    def close(self) -> None:
        close_provider(self._provider)

    def arrived(self, pack: Pack) -> None:
        ask = pack.ask
        attributes = {"batchloom.queue": ask.batching_queue[:100]}
        spans = []
        for caller in pack.callers:
            headers = {name: value for name in ("traceparent", "tracestate") if (value := caller.header(name))}
            parent = self._propagator.extract(headers)
            spans.append(self._tracer.start_span(ask.op[:100], parent, trace.SpanKind.SERVER, attributes))
        pack.spans = spans

    def ran(self, run: Run, riders: Riders) -> None:
        spans = [span for pack, first, count in riders for span in pack.spans[first : first + count]]
        contexts = [span.get_span_context() for span in spans]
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
        self._tracer.start_span(f"{run.op} batch", parent, attributes=attributes, links=links, start_time=started).end()

    def ended(self, answer: Answer, queue: str | None) -> None:
        error = answer.error
        for span in answer.pack.spans[answer.first : answer.first + answer.count]:
            span.set_attribute("rpc.grpc.status_code", error.code.value[0] if error else 0)
            if error:
                span.set_status(trace.StatusCode.ERROR, error.code.name)
            else:
                span.set_attribute("batchloom.rows", sum(end - start for _, start, end in answer.rides))
            span.end()
