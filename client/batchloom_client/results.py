"""What the clients return."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from batchloom_proto.tensors import Array, Ragged, decode_reply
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
    target_size: int = 0
    """The most rows that a self-sizing op chose to put in the batch. Otherwise 0."""
    length: int = 0
    """Where rows have lengths (a string's bytes, or a padded dimension), their sum over the batch. Otherwise 0."""
    padded_length: int = 0
    """What `length` comes to when every row is as long as the longest."""


def read_receipts(messages: Iterable[pb.Receipt]) -> tuple[Receipt, ...]:
    return tuple(
        [
            Receipt(
                m.batch_id,
                m.size,
                m.padded_size,
                m.queue_micros,
                m.compute_micros,
                _REASONS.get(m.reason, "other"),
                m.target_size,
                m.length,
                m.padded_length,
            )
            for m in messages
        ]
    )


class Shared(NamedTuple):
    """What the results that arrived together have in common. Most callers never look, so it is unpacked on demand."""

    ids: Sequence[int]
    batch_index: Sequence[int]
    receipts: tuple[Receipt, ...]


def only(tensor: pb.Tensor) -> Array:
    """One request's tensor, from a method that returns no rows of different lengths."""
    stacked = decode_reply(tensor, 1)
    assert not isinstance(stacked, Ragged)
    return stacked[0, ...]


def shared_of(response: pb.TopKResponse | pb.SegmentMaxResponse | pb.CallResponse | pb.BatchResponse) -> Shared:
    return Shared((response.id,), only(response.batch_index).ravel().tolist(), read_receipts(response.receipts))


class Result:
    __slots__ = ("_position", "_shared")
    _shared: Shared
    _position: int

    @classmethod
    def unpack(cls, outputs: Mapping[str, Any], shared: Shared) -> list[Self]:
        """One result for each id, from outputs that are stacked along a new first axis, or are one id's Ragged."""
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
    def unpack(cls, outputs: Mapping[str, Any], shared: Shared) -> list[Self]:
        # The range ends it: running off the end of an array would cost an IndexError and its message.
        return list(map(cls, range(len(shared.ids)), outputs["values"], outputs["indices"], itertools.repeat(shared)))


class SegmentMaxResult(Result):
    __slots__ = ("output",)

    def __init__(self, output: Array, shared: Shared, position: int) -> None:
        self.output = output
        self._shared = shared
        self._position = position

    @classmethod
    def unpack(cls, outputs: Mapping[str, Any], shared: Shared) -> list[Self]:
        return [cls(output, shared, position) for position, output in enumerate(outputs["output"])]


class CallResult(Result):
    __slots__ = ("outputs",)

    def __init__(self, outputs: dict[str, Any], shared: Shared, position: int) -> None:
        self.outputs = outputs
        """Arrays, and a list of arrays for an output whose rows differ in length."""
        self._shared = shared
        self._position = position

    @classmethod
    def unpack(cls, outputs: Mapping[str, Any], shared: Shared) -> list[Self]:
        stacked = [(name, [x.rows()] if isinstance(x, Ragged) else x) for name, x in outputs.items()]
        positions = range(len(shared.ids))
        return [cls({name: x[position] for name, x in stacked}, shared, position) for position in positions]


class BatchResult(Result):
    """A batch's last caller gets the padded tensors and every member's `batch_index` row. The others get no rows."""

    __slots__ = ("batched_tensors",)

    def __init__(self, batched_tensors: list[Array], shared: Shared) -> None:
        self.batched_tensors = batched_tensors
        self._shared = shared
        self._position = 0
