"""A request on its way through the engine, and the records that travel with it."""

import itertools
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from batchloom_proto.errors import BatchloomError
from batchloom_server.batching.assembly import Rows
from batchloom_server.batching.scheduler import Queue, Reason
from batchloom_server.engine.workers import Workers
from batchloom_server.ops.base import Outputs, Plan


@dataclass(slots=True, eq=False)
class Route:
    """Where requests with one plan wait and run."""

    plan: Plan
    signature: Hashable
    queue: Queue
    workers: Workers
    limit: int
    """The most rows of a batch that they ride in."""
    row_bytes: int
    input_bytes: int
    omits_strings: bool = False
    """Whether the inputs have strings, whose lengths those two sizes leave out."""
    fits_alone: bool = False
    """Whether the plan gives every size, and a request in a pack of its own is within the limits."""


@dataclass(slots=True, eq=False)
class Pack:
    """`count` requests that arrived together on one route, with their rows one after another in `inputs`.

    They share that memory, so it counts against the budget until the last of them ends.
    """

    route: Route
    inputs: Sequence[Rows]
    count: int
    low_priority: bool
    arrived: int
    deliver: Callable[["Task"], None]
    """Called on the loop, exactly once for each request, when it ends."""
    traceparent: str = ""
    input_bytes: int = 0
    holders: int = 0


class Run(NamedTuple):
    """A batch that has run. Times are in nanoseconds."""

    batch_id: int
    size: int
    padded_size: int
    reason: Reason
    left_at: int
    compute: int


Ride = tuple[Run, int, int]
"""A request's start and end row in one batch."""


def _draw_ids() -> list[int]:
    # Whoever knows an id can claim its slice from Unbatch, so ids must not be guessable.
    ids: list[int] = (np.frombuffer(os.urandom(8 * 1024), np.uint64) >> np.uint64(1)).tolist()
    return ids


request_ids: Iterator[int] = itertools.chain.from_iterable(iter(_draw_ids, None))


class Task:
    """One request. Once `done`, it has either `outputs` and `rides`, or `error`. Only the loop changes it."""

    __slots__ = (
        "arrived",
        "deadline",
        "done",
        "error",
        "first_row",
        "id",
        "inputs",
        "leave_by",
        "limit",
        "output_bytes",
        "outputs",
        "pack",
        "parts",
        "place",
        "plan",
        "rides",
        "rows",
        "running",
        "span",
        "tag",
    )
    outputs: Outputs
    parts: list[tuple[int, Ride, Outputs]]
    """The finished parts of a request that was split, each with its first row."""
    span: Any

    def __init__(self, pack: Pack, position: int, tag: int, deadline: int | None) -> None:
        route = pack.route
        self.pack = pack
        self.plan = route.plan
        self.inputs = pack.inputs
        self.rows = rows = route.plan.rows
        self.first_row = position * rows
        self.limit = route.limit
        self.arrived = pack.arrived
        self.id = next(request_ids)
        self.tag = tag
        self.deadline = deadline
        self.leave_by: int | None = None
        self.output_bytes = 0
        self.place: Any = None
        self.running = 0
        self.done = False
        self.error: BatchloomError | None = None
        self.rides: Sequence[Ride] = ()
