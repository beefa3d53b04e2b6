"""Prometheus metrics. Labels come from the server's settings, never from a caller."""

import functools
from collections.abc import Callable, Mapping, Sequence

from grpc import StatusCode
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from batchloom_server.engine.core import Engine
from batchloom_server.engine.observer import Observer, Riders
from batchloom_server.engine.requests import Answer, Run

_ROW_BUCKETS = [2**power for power in range(17)]
_SECOND_BUCKETS = [round(step * 10.0**power, 5) for power in range(-5, 2) for step in (1, 2, 5)]
_MEETING_OPS = ("batch", "unbatch", "unbatch_grad")

Gauges = Mapping[str, tuple[str, Callable[[], float]]]
"""By name: what it means, and how to read it."""


class Metrics(Observer):
    """Counts by the batch and by the answer, so that the cost for each request is small."""

    def __init__(self, engine: Engine, gauges: Gauges) -> None:
        self._engine = engine
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"batchloom_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str, buckets: Sequence[float]) -> Histogram:
            return Histogram(f"batchloom_{name}", meaning, ("op", "queue"), buckets=buckets, registry=registry)

        # Looking labels up costs more than counting does.
        self._requests = functools.cache(
            counter("requests", "Requests that have ended.", "op", "queue", "status").labels
        )
        self._batches = functools.cache(
            counter("batches", "Batches run, by why they left.", "op", "queue", "reason").labels
        )
        histograms = (
            histogram("batch_rows", "Real rows in a batch.", _ROW_BUCKETS),
            histogram("batch_padded_rows", "Rows in a batch after padding.", _ROW_BUCKETS),
            histogram("batch_queue_seconds", "How long a batch's first request waited.", _SECOND_BUCKETS),
            histogram("batch_compute_seconds", "Time to assemble, run and split a batch.", _SECOND_BUCKETS),
        )
        self._histograms = functools.cache(lambda op, queue: [each.labels(op, queue) for each in histograms])
        self._target = histogram("batch_target_rows", "Rows that a self-sizing op aimed for.", _ROW_BUCKETS)
        self._length = counter("batch_length", "The lengths of all rows that have run.", "op", "queue")
        self._padded_length = counter("batch_padded_length", "The same, with their padding.", "op", "queue")

        meetings = engine.meetings
        own: Gauges = {
            "queued_requests": ("Requests admitted and not yet answered.", lambda: engine.request_count),
            "queued_rows": ("Rows that wait for a worker.", engine.scheduler.queued_rows),
            "queued_bytes": ("Bytes held against --max-queued-bytes.", lambda: engine.budget.held_bytes),
            "lanes": ("Lanes that have rows waiting.", engine.scheduler.lane_count),
            "busy_workers": (
                "Workers that are running a batch.",
                lambda: sum(p.slots.busy for p in engine.catalog.pools),
            ),
            "workers": ("Workers, busy or not.", lambda: sum(pool.count for pool in engine.catalog.pools)),
            "batchers": ("Queues that Batch callers have made.", lambda: meetings.batchers.queue_count),
            "rendezvous_bytes": ("Bytes held for Unbatch and UnbatchGrad.", lambda: meetings.rendezvous.held_bytes),
        }
        for name, (meaning, read) in {**own, **gauges}.items():
            Gauge(f"batchloom_{name}", meaning, registry=registry).set_function(read)

    def ran(self, run: Run, riders: Riders) -> None:
        op, queue = run.op, run.queue or "default"
        self._batches(op, queue, run.reason.name.lower()).inc()
        rows, padded_rows, queue_seconds, compute_seconds = self._histograms(op, queue)
        rows.observe(run.size)
        padded_rows.observe(run.padded_size)
        queue_seconds.observe((run.left_at - riders[0][0].arrived) / 1e9)
        compute_seconds.observe(run.compute / 1e9)
        if run.target_size:
            self._target.labels(op, queue).observe(run.target_size)
        if run.padded_length:
            self._length.labels(op, queue).inc(run.length)
            self._padded_length.labels(op, queue).inc(run.padded_length)

    def ended(self, answer: Answer, queue: str | None) -> None:
        code = answer.error.code if answer.error else StatusCode.OK
        if queue is None:
            self.ended_unqueued(answer.pack.ask.op, code, answer.count)
        else:
            self._requests(answer.pack.ask.op, queue or "default", code.name).inc(answer.count)

    def ended_unqueued(self, op: str, code: StatusCode, count: int) -> None:
        is_known = op in _MEETING_OPS or op in self._engine.catalog.ops
        self._requests(op if is_known else "unknown", "none", code.name).inc(count)
