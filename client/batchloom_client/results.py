"""What the clients return."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from batchloom_proto.tensors import Array
from batchloom_proto.v1 import batchloom_pb2 as pb

_REASONS = {number: name.lower() for name, number in pb.Receipt.Reason.items()}


class Receipt(NamedTuple):
    """What happened to a request in one batch."""

    batch_id: int
    size: int
    padded_size: int
    queue_micros: int
    compute_micros: int
    reason: str
    """Why the batch left its queue: "full", "overflow", "timeout", "deadline" or "drain"."""


def read_receipts(messages: Iterable[pb.Receipt]) -> tuple[Receipt, ...]:
    return tuple(
        [
            Receipt(
                m.batch_id, m.size, m.padded_size, m.queue_micros, m.compute_micros, _REASONS.get(m.reason, "other")
            )
            for m in messages
        ]
    )


class Shared(NamedTuple):
    """What the results that arrived together have in common. Most callers never look, so it is unpacked on demand."""

    ids: Sequence[int]
    batch_index: Sequence[int]
    receipts: tuple[Receipt, ...]


class Result:
    __slots__ = ("_position", "_shared")
    _shared: Shared
    _position: int

    @classmethod
    def unpack(cls, outputs: Mapping[str, Array], shared: Shared) -> list[Self]:
        """One result for each id, from outputs that are stacked along a new first axis."""
        raise NotImplementedError

    @property
    def id(self) -> int:
        return self._shared.ids[self._position]

    @property
    def batch_index(self) -> Array:
        """int64 [n, 3] of (id, start, end): this request's rows in each batch that it rode in."""
        each = len(self._shared.batch_index) // len(self._shared.ids)
        start = self._position * each
        return np.array(self._shared.batch_index[start : start + each], np.int64).reshape(-1, 3)

    @property
    def receipts(self) -> tuple[Receipt, ...]:
        """One for each batch that the request rode in."""
        return self._shared.receipts

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in (*self.__slots__, "id", "receipts"))
        return f"{type(self).__name__}({fields})"


class TopKResult(Result):
    __slots__ = ("indices", "values")

    def __init__(self, position: int, values: Array, indices: Array, shared: Shared) -> None:
        self.values = values
        self.indices = indices
        self._shared = shared
        self._position = position

    @classmethod
    def unpack(cls, outputs: Mapping[str, Array], shared: Shared) -> list[Self]:
        # The range ends it: running off the end of an array would cost an IndexError and its message.
        return list(map(cls, range(len(shared.ids)), outputs["values"], outputs["indices"], itertools.repeat(shared)))


class SegmentMaxResult(Result):
    __slots__ = ("output",)

    def __init__(self, output: Array, shared: Shared, position: int) -> None:
        self.output = output
        self._shared = shared
        self._position = position

    @classmethod
    def unpack(cls, outputs: Mapping[str, Array], shared: Shared) -> list[Self]:
        return [cls(output, shared, position) for position, output in enumerate(outputs["output"])]


class CallResult(Result):
    __slots__ = ("outputs",)

    def __init__(self, outputs: dict[str, Array], shared: Shared, position: int) -> None:
        self.outputs = outputs
        self._shared = shared
        self._position = position

    @classmethod
    def unpack(cls, outputs: Mapping[str, Array], shared: Shared) -> list[Self]:
        return [cls(dict(zip(outputs, own)), shared, position) for position, own in enumerate(zip(*outputs.values()))]


class BatchResult(Result):
    """A batch's last caller gets the padded tensors and every member's `batch_index` row. The others get no rows."""

    __slots__ = ("batched_tensors",)

    def __init__(self, batched_tensors: list[Array], shared: Shared) -> None:
        self.batched_tensors = batched_tensors
        self._shared = shared
        self._position = 0
