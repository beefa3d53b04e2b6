"""Joins requests' rows into padded arrays, and cuts results apart again. Needs no event loop."""

import itertools
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from batchloom_proto.tensors import Array, DType, Shape


class RowReader(Protocol):
    """Rows that lie outside this process's memory until a batch needs them."""

    dtype: DType
    shape: Shape

    def read_into(self, out: Array, first_row: int) -> None: ...


Rows = Array | RowReader
Span = tuple[Sequence[Rows], int, int]
"""Rows `start` to `stop` of each of a request's inputs."""


def coalesce(spans: Sequence[Span]) -> list[Span]:
    """Merge spans that continue each other, as requests that arrived in one message usually do."""
    merged = []
    inputs, start, stop = spans[0]
    for next_inputs, next_start, next_stop in itertools.islice(spans, 1, None):
        if next_inputs is not inputs or next_start != stop:
            merged.append((inputs, start, stop))
            inputs, start = next_inputs, next_start
        stop = next_stop
    merged.append((inputs, start, stop))
    return merged


def join(spans: Sequence[Span], padded_rows: int, *, copy: bool = False) -> list[Array]:
    """Each input's rows in order, aligned, and padded with copies of its first row.

    Without `copy`, it may return read-only views.
    """
    spans = coalesce(spans)
    joined = []
    for position, source in enumerate(spans[0][0]):
        _, start, stop = spans[0]
        if stop - start == padded_rows and not copy and isinstance(source, np.ndarray) and source.flags.aligned:
            joined.append(source[start:stop])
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


def split(joined: Array, bounds: Sequence[int]) -> list[Array]:
    """Views of the rows between each bound and the next."""
    return [joined[start:stop] for start, stop in itertools.pairwise(bounds)]


def batch_index(ids: Sequence[int], bounds: Sequence[int]) -> Array:
    """TensorFlow's int64 [requests, 3] of (id, start, end). No row describes padding."""
    return np.array(list(zip(ids, bounds, bounds[1:])), np.int64).reshape(-1, 3)
