"""Running totals for each op, in the terms of Triton's ModelStatistics."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from grpc import StatusCode

from batchloom_server.engine.clock import Clock
from batchloom_server.engine.observer import Observer
from batchloom_server.engine.tasks import Run, Task

_MAX_BATCH_SIZES = 1024
_arrived = operator.attrgetter("arrived")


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
    """Always on, so it takes no step in Python for each request of a batch."""

    def __init__(self, op_names: Iterable[str], clock: Clock) -> None:
        self.of = {name: OpStatistics() for name in op_names}
        self._clock = clock

    def ran(self, run: Run, tasks: Sequence[Task]) -> None:
        if (own := self.of.get(tasks[0].plan.op.name)) is None:
            return
        own.rows += run.size
        own.batches += 1
        total = own.by_batch_size.get(run.size)
        if total is None:
            if len(own.by_batch_size) >= _MAX_BATCH_SIZES:
                return
            total = own.by_batch_size[run.size] = Total()
        total.count += 1
        total.nanos += run.compute

    def ended(self, tasks: Sequence[Task], code: StatusCode) -> None:
        first = tasks[0]
        if (own := self.of.get(first.plan.op.name)) is None:
            return
        count, arrivals = len(tasks), sum(map(_arrived, tasks))
        own.last_ended = now = self._clock.now()
        total = own.succeeded if code is StatusCode.OK else own.failed
        total.count += count
        total.nanos += now * count - arrivals
        if total is own.succeeded and first.rides:
            # Requests that succeed together rode in the same batches.
            own.queue_nanos += first.rides[0][0].left_at * count - arrivals
            for run, _, _ in first.rides:
                own.compute_nanos += run.compute * count

    def ended_unqueued(self, op: str, code: StatusCode, count: int) -> None:
        if op in self.of:
            self.of[op].failed.count += count
