"""Inputs that are repeated or padded only as a batch is joined, and the lengths that they are grouped by."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from batchloom_proto.tensors import Array, DType, Ragged, Shape
from batchloom_server.batching.assembly import Rows

_LEAST_STEP = 8
_CLASSES_A_DOUBLING = 5  # Lengths in one class differ by at most 15%.


def padded_lengths(lengths: Array) -> Array:
    """Multiples of 8 up to 64, and then four steps to each doubling. A power of two is never exceeded."""
    exponents = np.frexp(np.maximum(lengths, 1) - 1)[1].astype(np.int64)
    steps = np.maximum((1 << exponents) >> 3, _LEAST_STEP)
    padded: Array = np.maximum(-(-lengths // steps), 1) * steps
    return padded


def length_classes(lengths: Array) -> Array:
    classes: Array = (np.log2(np.maximum(lengths, 2 * _LEAST_STEP)) * _CLASSES_A_DOUBLING).astype(np.int64)
    return classes


def string_bytes(strings: Array, parts: int) -> Array:
    """The bytes in each of `parts` equal runs of an array of strings."""
    each: Array = np.fromiter(map(len, strings.flat), np.int64, strings.size).reshape(parts, -1).sum(1)
    return each


def groups(keys: Sequence[Array]) -> list[Array]:
    """The row numbers of each set of rows whose keys are all equal."""
    order = np.lexsort(keys)
    changes = np.any([key[order[1:]] != key[order[:-1]] for key in keys], axis=0)
    return np.split(order, np.flatnonzero(changes) + 1)


class Repeated:
    """One value for each request, repeated for each of its rows."""

    def __init__(self, values: Array, rows_each: int) -> None:
        self.dtype = values.dtype
        self.shape: Shape = (len(values) * rows_each,)
        self.values = values
        self.rows_each = rows_each

    def read_into(self, out: Array, first_row: int) -> None:
        out[:] = self.values[np.arange(first_row, first_row + len(out)) // self.rows_each]


@dataclass(slots=True)
class Padded:
    """Rows that are filled up along dimension 1. Row i is `lengths[i]` entries of `values`, from `starts[i]`."""

    dtype: DType
    shape: Shape
    values: Array
    fill: Any
    starts: Array | None = None
    lengths: Array | None = None
    """Both are None if the rows are equally long. `values` is then shaped as rows."""

    @classmethod
    def of(cls, given: Array | Ragged, shape: Shape, fill: Any) -> Padded:
        if isinstance(given, Ragged):
            return cls(given.dtype, shape, given.values, fill, given.lengths.cumsum() - given.lengths, given.lengths)
        return cls(given.dtype, shape, given, fill)

    def read_into(self, out: Array, first_row: int) -> None:
        rows = slice(first_row, first_row + len(out))
        out.fill(self.fill)
        if self.starts is None or self.lengths is None:
            out[:, : self.values.shape[1]] = self.values[rows]
            return
        for row, start, length in zip(out, self.starts[rows].tolist(), self.lengths[rows].tolist()):
            row[:length] = self.values[start : start + length]


def picked(rows: Rows, order: Array, row_shape: Shape) -> Rows:
    """Some rows of one request."""
    if isinstance(rows, Repeated):
        return Repeated(rows.values[order[:1] // rows.rows_each], len(order))
    if isinstance(rows, Padded):
        shape = (len(order), *row_shape)
        if rows.starts is None or rows.lengths is None:
            return replace(rows, shape=shape, values=rows.values[order])
        return replace(rows, shape=shape, starts=rows.starts[order], lengths=rows.lengths[order])
    assert isinstance(rows, np.ndarray)
    return rows[order]
