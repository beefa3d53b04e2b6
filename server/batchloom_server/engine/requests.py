"""What goes into the engine and what comes out of it: packs of requests, and their answers."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from batchloom_proto.errors import BatchloomError
from batchloom_proto.tensors import Array, DType, Ragged, Shape
from batchloom_server.batching.scheduler import Reason
from batchloom_server.ops.base import Input, Outputs, Parameters
from batchloom_server.ops.batch.batchers import BatcherChoice


class Ask(NamedTuple):
    """Everything about a request but its elements."""

    op: str
    specs: tuple[tuple[str, DType, Shape], ...]
    """Each input's name, dtype and shape."""
    k: int | None = None
    outputs: tuple[str, ...] = ()
    """Outputs that the caller named. The answer may hold more."""
    batching_queue: str = ""
    low_priority: bool = False
    parameters: Parameters = ()
    """Scalars that become inputs only where the op's function has a parameter of that name."""
    batcher: BatcherChoice | None = None
    """For the Batch op, which has no other way in."""


def specs_of(inputs: Mapping[str, Input]) -> tuple[tuple[str, DType, Shape], ...]:
    return tuple([(name, x.dtype, x.shape) for name, x in inputs.items()])


class Caller(Protocol):
    def peer(self) -> Hashable:
        """Callers that differ in this take turns."""

    def header(self, name: str) -> str | None:
        """For the trace context."""


Deliver = Callable[[list["Answer"]], None]


@dataclass(slots=True, eq=False)
class Pack:
    """One or more requests that arrived together and differ only in their elements."""

    ask: Ask
    inputs: Mapping[str, Input]
    """C-contiguous, each with the elements of all the requests, one request after another. The engine takes them."""
    callers: Sequence[Caller]
    """One for each request."""
    timeouts: Sequence[int | None]
    """Nanoseconds left, for each request, or empty if none has a deadline."""
    deliver: Deliver
    """Is given, on the loop, answers that cover each request exactly once. Equal ones share their calls."""
    context: Any = None
    """The submitter's own."""

    # The rest is the engine's.
    arrived: int = 0
    tasks: Sequence[Any] = ()
    held_bytes: int = 0
    holders: int = 0
    spans: Sequence[Any] = ()


class Receipt(NamedTuple):
    """What happened to a request in one batch. `batchloom.proto` explains the fields."""

    batch_id: int
    size: int
    padded_size: int
    queue_micros: int
    compute_micros: int
    reason: Reason
    target_size: int
    length: int
    padded_length: int


class Run(NamedTuple):
    """A batch that has run. Times are in nanoseconds."""

    op: str
    queue: str
    batch_id: int
    size: int
    padded_size: int
    reason: Reason
    left_at: int
    compute: int
    target_size: int
    length: int
    padded_length: int

    def receipt(self, arrived: int) -> Receipt:
        _, _, batch_id, size, padded_size, reason, left_at, compute, target_size, length, padded_length = self
        waited = (left_at - arrived) // 1000
        return Receipt(batch_id, size, padded_size, waited, compute // 1000, reason, target_size, length, padded_length)


Ride = tuple[Run, int, int]
"""A request's start and end row in one batch."""


@dataclass(slots=True, eq=False)
class Answer:
    """How `count` neighbouring requests of a pack ended: with one error, or with outputs of equal shapes."""

    pack: Pack
    first: int
    count: int
    error: BatchloomError | None
    outputs: Outputs
    """Each holds the requests' outputs one after another along dimension 0."""
    ids: Sequence[int] = ()
    rides: Sequence[Ride] = ()
    """The first request's. Several requests have one ride each, and their rows follow each other in it."""

    def receipts(self) -> list[Receipt]:
        """The same for each of the requests."""
        return [run.receipt(self.pack.arrived) for run, _, _ in self.rides]

    def batch_index(self) -> list[int]:
        """(id, start, end) for each receipt, flat, one request after another."""
        if len(self.rides) != 1:
            return [number for _, start, end in self.rides for number in (self.ids[0], start, end)]
        _, start, end = self.rides[0]
        if self.count == 1:
            return [self.ids[0], start, end]
        bounds = range(start, end + self.count * (end - start), end - start)
        index = [*self.ids] * 3
        index[0::3], index[1::3], index[2::3] = self.ids, bounds[:-1], bounds[1:]
        return index

    def shape_of(self, output: Array | Ragged) -> Shape:
        """The shape of one request's share of an output."""
        shape = output.shape
        return shape if self.count == 1 else (shape[0] // self.count, *shape[1:])

    def part(self, start: int, stop: int) -> Answer:
        """The answer to some of these requests."""
        if stop - start == self.count:
            return self
        outputs: Outputs = {}
        for name, output in self.outputs.items():
            assert not isinstance(output, Ragged)
            each = len(output) // self.count
            outputs[name] = output[start * each : stop * each]
        rides = [(run, low + start * (high - low), high + start * (high - low)) for run, low, high in self.rides]
        return Answer(self.pack, self.first + start, stop - start, self.error, outputs, self.ids[start:stop], rides)

    def each(self) -> Iterator[Answer]:
        return (self.part(position, position + 1) for position in range(self.count))
