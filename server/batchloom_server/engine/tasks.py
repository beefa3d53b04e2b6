"""An admitted request, as the engine keeps it. Only the event loop changes one."""

import itertools
import os
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchloom_proto.tensors import Array
from batchloom_server.batching.assembly import Rows
from batchloom_server.engine.requests import Pack, Ride
from batchloom_server.engine.routing import Route
from batchloom_server.ops.base import Part, Plan, Share


def _draw_ids() -> list[int]:
    # Whoever knows an id can claim its slice from Unbatch, so ids must not be guessable. JavaScript's numbers hold
    # 53 bits, and with the top one set every id has the same length on the wire.
    ids: list[int] = (np.frombuffer(os.urandom(8 * 1024), np.uint64) >> np.uint64(12) | np.uint64(2**52)).tolist()
    return ids


request_ids: Iterator[int] = itertools.chain.from_iterable(iter(_draw_ids, None))


class Sized(NamedTuple):
    """A pack that has been checked and measured."""

    pack: Pack
    route: Route
    inputs: Sequence[Rows]
    input_bytes: Sequence[int]
    output_bytes: Sequence[Any]
    """For each request: what is known of its outputs' size before it runs, or the error that refuses it."""
    is_sound: bool
    """Whether there is no such error."""


class Piece:
    """Rows of one request that wait in one lane: the scheduler's item."""

    __slots__ = (
        "arrived",
        "caller",
        "deadline",
        "first_row",
        "inputs",
        "length",
        "limit",
        "order",
        "place",
        "plan",
        "rows",
    )

    arrived: int
    caller: Hashable
    deadline: int | None
    first_row: int
    inputs: Sequence[Rows]
    is_whole = True
    length: int
    limit: int
    order: Array | None
    """The rows' numbers in the request, unless they are all of it."""
    place: Any
    plan: Plan
    rows: int

    @property
    def task(self) -> Task:
        raise NotImplementedError

    def hold(self, share: Share, limit: int) -> None:
        self.plan, self.inputs, self.first_row, self.rows, length, self.order = share
        self.length, self.limit = max(length, 1), limit


class Task(Piece):
    """One request. It waits as its own piece, unless its rows differ so much in length that it has several."""

    __slots__ = (
        "collected_bytes",
        "copy_bytes",
        "done",
        "id",
        "missing",
        "output_bytes",
        "pack",
        "parts",
        "pieces",
        "position",
        "route",
        "running",
        "strain",
    )

    parts: list[tuple[Part, Ride]]
    missing: int
    collected_bytes: int
    """These are set once a part of a split request is back: all such parts, how many rows are not, and their size."""

    def __init__(self, sized: Sized, position: int, deadline: int | None) -> None:
        pack, route, self.inputs, _, output_bytes, _ = sized
        self.pack = pack
        self.route = route
        self.position = position
        self.plan = plan = route.plan
        self.rows = plan.rows
        self.first_row = position * plan.rows
        self.limit = route.limit
        self.arrived = pack.arrived
        self.deadline = deadline
        self.caller = pack.callers[position].peer()
        self.id = next(request_ids)
        self.output_bytes: int = output_bytes[position]
        self.copy_bytes = self.output_bytes
        """A reply is held twice on its way out. Without room for that, answers would overfill the server."""
        self.pieces: Sequence[Piece] = ()
        self.order = self.place = None
        self.length = 0
        self.running = 0
        """How many batches hold rows of it."""
        self.done = False
        self.strain = 0.0
        """With which it passed its queue's gate, if it had to."""

    @property
    def task(self) -> Task:
        return self

    @property
    def has_begun(self) -> bool:
        return bool(self.running) or hasattr(self, "parts")


class Cutting(Piece):
    """One of several pieces."""

    __slots__ = ("_task",)

    is_whole = False

    def __init__(self, task: Task, share: Share, limit: int) -> None:
        self._task = task
        self.arrived, self.caller, self.deadline, self.place = task.arrived, task.caller, task.deadline, None
        self.hold(share, limit)

    @property
    def task(self) -> Task:
        return self._task
