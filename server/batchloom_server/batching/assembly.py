"""Joins requests' rows into padded arrays."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from batchloom_proto.tensors import Array, DType, Shape


class RowReader(Protocol):
    """Rows that take no memory of ours until a batch needs them."""

    dtype: DType
    shape: Shape

    def read_into(self, out: Array, first_row: int) -> None: ...


Rows = Array | RowReader
Span = tuple[Sequence[Rows], int, int]
"""Rows `start` to `stop` of each of a request's inputs."""


def join(spans: Sequence[Span], padded_rows: int, *, copy: bool = False) -> list[Array]:
    """Each input's rows in order, aligned, and padded with copies of its first row.

    Without `copy`, it may return read-only views.
    """
    joined = []
    sources, first_start, first_stop = spans[0]
    may_view = first_stop - first_start == padded_rows and not copy
    for position, source in enumerate(sources):
        if may_view and isinstance(source, np.ndarray) and source.flags.aligned:
            joined.append(source[first_start:first_stop])
            continue
        out = np.empty((padded_rows, *source.shape[1:]), source.dtype)
        filled = 0
        for inputs, start, stop in spans:
            rows, end = inputs[position], filled + stop - start
            if isinstance(rows, np.ndarray):
                out[filled:end] = rows[start:stop]
            else:
                rows.read_into(out[filled:end], start)
            filled = end
        if filled < padded_rows:
            out[filled:] = out[:1]
        joined.append(out)
    return joined
