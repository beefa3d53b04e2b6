"""Prometheus metrics. Labels come from the server's settings, never from a caller."""

import functools
from collections.abc import Sequence

from grpc import StatusCode
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from batchloom_server.engine.observer import Observer
from batchloom_server.engine.tasks import Run, Task
from batchloom_server.service import Service

_ROW_BUCKETS = [2**power for power in range(17)]
_SECOND_BUCKETS = [round(step * 10.0**power, 5) for power in range(-5, 2) for step in (1, 2, 5)]


def _queue_label(task: Task) -> str:
    return task.pack.route.queue.name or "default"


class Metrics(Observer):
    """Counts by the batch, so that the cost for each request is small."""

    def __init__(self, service: Service) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(service.traffic)
        self._known_ops = {*service.gateway.ops, "batch", "unbatch", "unbatch_grad"}

        def counter(name: str, meaning: str, label: str) -> Counter:
            return Counter(f"batchloom_{name}", meaning, ("op", "queue", label), registry=registry)

        def histogram(name: str, meaning: str, buckets: Sequence[float]) -> Histogram:
            return Histogram(f"batchloom_{name}", meaning, ("op", "queue"), buckets=buckets, registry=registry)

        # Looking labels up costs more than counting does.
        self._requests = functools.cache(counter("requests", "Requests that have ended.", "status").labels)
        self._batches = functools.cache(counter("batches", "Batches run, by why they left.", "reason").labels)
        histograms = (
            histogram("batch_rows", "Real rows in a batch.", _ROW_BUCKETS),
            histogram("batch_padded_rows", "Rows in a batch after padding.", _ROW_BUCKETS),
            histogram("batch_queue_seconds", "How long a batch's first request waited.", _SECOND_BUCKETS),
            histogram("batch_compute_seconds", "Time to assemble, run and split a batch.", _SECOND_BUCKETS),
        )
        self._histograms = functools.cache(lambda op, queue: [each.labels(op, queue) for each in histograms])

        engine, pools = service.engine, set(service.pools.values())
        for name, meaning, read in (
            ("ready", "1 while the server is ready.", service.is_ready),
            ("queued_requests", "Requests admitted and not yet answered.", lambda: engine.request_count),
            ("queued_rows", "Rows that wait for a worker.", engine.scheduler.queued_rows),
            ("queued_bytes", "Bytes held against --max-queued-bytes.", lambda: engine.budget.held_bytes),
            ("lanes", "Signatures that have rows waiting.", engine.scheduler.lane_count),
            ("busy_workers", "Workers that are running a batch.", lambda: sum(pool.slots.busy for pool in pools)),
            ("workers", "Workers, busy or not.", lambda: sum(pool.count for pool in pools)),
            ("streams", "Open Stream RPCs.", lambda: service.streams.stream_count),
            ("batchers", "Queues that Batch callers have made.", lambda: service.batchers.queue_count),
            ("rendezvous_bytes", "Bytes held for Unbatch and UnbatchGrad.", lambda: service.rendezvous.held_bytes),
        ):
            Gauge(f"batchloom_{name}", meaning, registry=registry).set_function(read)

    def ran(self, run: Run, tasks: Sequence[Task]) -> None:
        op, queue = tasks[0].plan.op.name, _queue_label(tasks[0])
        self._batches(op, queue, run.reason.name.lower()).inc()
        rows, padded_rows, queue_seconds, compute_seconds = self._histograms(op, queue)
        rows.observe(run.size)
        padded_rows.observe(run.padded_size)
        queue_seconds.observe((run.left_at - tasks[0].arrived) / 1e9)
        compute_seconds.observe(run.compute / 1e9)

    def ended(self, tasks: Sequence[Task], code: StatusCode) -> None:
        self._requests(tasks[0].plan.op.name, _queue_label(tasks[0]), code.name).inc(len(tasks))

    def ended_unqueued(self, op: str, code: StatusCode, count: int) -> None:
        self._requests(op if op in self._known_ops else "unknown", "none", code.name).inc(count)
