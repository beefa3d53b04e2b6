"""Joins a batch and runs its op: all that happens on a worker. It reads its arguments and changes nothing."""

import logging
from collections.abc import Sequence
from traceback import format_exception
from typing import NamedTuple

from batchloom_proto.errors import BatchloomError, internal, unavailable
from batchloom_server.batching import assembly
from batchloom_server.ops.base import Batch, BatchFailed, Member, Model, Outcome

log = logging.getLogger(__name__)


class Result(NamedTuple):
    outcomes: Sequence[Outcome]
    length: int
    padded_length: int


class Failure(NamedTuple):
    cause: BatchFailed
    has_run: bool
    """Whether the op was given the batch."""


def _failed(error: BaseException, op: str) -> BatchFailed:
    """A fresh one, because a traceback holds the batch. That of a fault of ours goes only to the log."""
    if isinstance(error, BatchFailed):
        return BatchFailed(error.status, error.report, is_costly=error.is_costly, may_pass=error.may_pass)
    if isinstance(error, BatchloomError):
        return BatchFailed(error.copy(), "")
    return BatchFailed(internal(), f"{op} failed\n{''.join(format_exception(error)).rstrip()}")


def execute(members: Sequence[Member], padded_size: int, model: Model | None) -> Result | Failure:
    """Never raises."""
    op, has_run = members[0].plan.op, False
    if model is None:
        return Result([no_worker(op.name)] * len(members), 0, 0)
    try:
        bounds, spans = [0], []
        for _, inputs, start, rows, _, _ in members:
            bounds.append(bounds[-1] + rows)
            spans.append((inputs, start, start + rows))
        batch = Batch(assembly.join(spans, padded_size, copy=not op.traits.is_builtin), bounds, members)
        has_run = True
        outcomes = op.run(batch, model)
        if len(outcomes) != len(members):
            raise AssertionError(f"{len(outcomes)} outcomes for {len(members)} members")
        return Result(outcomes, *op.lengths(batch))
    except BaseException as error:
        return Failure(_failed(error, op.name), has_run)


def no_worker(op: str) -> BatchloomError:
    return unavailable(f"op {op} has no running process", 500)


def as_status(failure: BaseException, where: str) -> BatchloomError:
    """What the caller is told. The traceback of a fault of ours goes only to the log."""
    if isinstance(failure, BatchloomError):
        return failure.copy()
    log.error("%s failed", where, exc_info=failure)
    return internal()
