"""Worker threads, and what one does with a batch."""

import itertools
import logging
import queue
import threading
from collections.abc import Callable, Sequence

from batchloom_proto.errors import BatchloomError, internal
from batchloom_server.batching import assembly
from batchloom_server.batching.scheduler import Queue, Slots
from batchloom_server.ops.base import Batch, Member, Outcome

log = logging.getLogger(__name__)


class Workers:
    """Threads for `count` batches at a time. They take none until `open`.

    They are daemons, unlike an executor's, so that a function that never returns cannot block the exit.
    """

    def __init__(self, name: str, count: int) -> None:
        self.name = name
        self.count = count
        self.slots = Slots(capacity=0)
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()

    def open(self) -> None:
        for number in range(self.count):
            threading.Thread(target=self._work, name=f"batchloom-{self.name}-{number}", daemon=True).start()
        self.slots.capacity = self.count

    def submit(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)

    def close(self) -> None:
        for _ in range(self.slots.capacity):
            self._jobs.put(None)

    def _work(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # An idle worker must not keep its last batch alive.


def assemble(source: Queue, members: Sequence[Member], sizes: Sequence[int], skip: int) -> Batch:
    bounds = list(itertools.accumulate(sizes, initial=0))
    spans = [(member.inputs, member.first_row, member.first_row + size) for member, size in zip(members, sizes)]
    inputs, start, stop = spans[0]
    spans[0] = (inputs, start + skip, stop + skip)
    joined = assembly.join(spans, source.padded(bounds[-1]), copy=not members[0].plan.op.is_builtin)
    return Batch(joined, bounds, members, skip)


def execute(source: Queue, members: Sequence[Member], sizes: Sequence[int], skip: int) -> Sequence[Outcome]:
    """Assemble a batch and run its op. Never raises: a failure is narrowed down to the members that cause it."""
    op = members[0].plan.op
    try:
        batch = assemble(source, members, sizes, skip)
    except BaseException as error:
        failure, can_retry = error, True
    else:
        try:
            outcomes = op.run(batch)
            if len(outcomes) != len(members):
                raise AssertionError(f"{len(outcomes)} outcomes for {len(members)} requests")
            return outcomes
        except BaseException as error:
            failure, can_retry = error, not op.has_side_effects
        del batch
    if len(members) == 1 or not can_retry:
        return [as_status(failure, op.name)] * len(members)
    del failure  # Its traceback holds the batch.
    half = len(members) // 2
    return [*execute(source, members[:half], sizes[:half], skip), *execute(source, members[half:], sizes[half:], 0)]


def as_status(failure: BaseException, where: str) -> BatchloomError:
    """What the caller is told. The traceback of a fault of ours goes only to the log."""
    if isinstance(failure, BatchloomError):
        return failure.copy()
    log.error("%s failed", where, exc_info=failure)
    return internal()
