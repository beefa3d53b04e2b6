"""Running totals for each op, in the terms of Triton's ModelStatistics."""

from collections import defaultdict
from dataclasses import dataclass, field

from grpc import StatusCode

from batchloom_server.engine.core import Engine
from batchloom_server.engine.observer import Observer, Riders
from batchloom_server.engine.requests import Answer, Run

_MAX_BATCH_SIZES = 1024


@dataclass(slots=True)
class Total:
    count: int = 0
    nanos: int = 0


@dataclass(slots=True)
class OpStatistics:
    last_ended: int | None = None
    rows: int = 0
    batches: int = 0
    succeeded: Total = field(default_factory=Total)
    failed: Total = field(default_factory=Total)
    queue_nanos: int = 0
    """Summed over the requests that succeeded, as `compute_nanos` is."""
    compute_nanos: int = 0
    by_batch_size: dict[int, Total] = field(default_factory=dict)
    """Compute time for each size of batch, up to a limit on how many sizes."""


class Statistics(Observer):
    """Always on, so it takes no step for each request of an answer."""

    def __init__(self, engine: Engine) -> None:
        self.of: defaultdict[str, OpStatistics] = defaultdict(OpStatistics)
        self._engine = engine

    def ran(self, run: Run, riders: Riders) -> None:
        own = self.of[run.op]
        own.rows += run.size
        own.batches += 1
        total = own.by_batch_size.get(run.size)
        if total is None:
            if len(own.by_batch_size) >= _MAX_BATCH_SIZES:
                return
            total = own.by_batch_size[run.size] = Total()
        total.count += 1
        total.nanos += run.compute

    def ended(self, answer: Answer, queue: str | None) -> None:
        pack, count = answer.pack, answer.count
        if queue is None and pack.ask.op not in self._engine.catalog.ops:
            return
        own = self.of[pack.ask.op]
        own.last_ended = now = self._engine.clock.now()
        total = own.succeeded if answer.error is None else own.failed
        total.count += count
        total.nanos += (now - pack.arrived) * count
        if answer.rides:
            own.queue_nanos += (answer.rides[0][0].left_at - pack.arrived) * count
            for run, _, _ in answer.rides:
                own.compute_nanos += run.compute * count

    def ended_unqueued(self, op: str, code: StatusCode, count: int) -> None:
        if op in self._engine.catalog.ops:
            self.of[op].failed.count += count
