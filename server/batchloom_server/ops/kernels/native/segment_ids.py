"""Reading segment ids. Their width is a run-time flag, so that it does not double the number of kernels."""

from typing import NamedTuple

from numba import types

from .machine import Pointer, compiled, inlined, trailing_zeros, view_as
from .simd import bits_of, lanes_by_count, load, load_within, store, widen

IDS_AT_ONCE = 32
id_lanes = lanes_by_count(IDS_AT_ONCE)


class Ids(NamedTuple):
    data: Pointer
    length: int
    are_int64: bool


@inlined
def id_at(ids: Ids, row: int) -> int:
    return int(view_as(ids.data, types.int64)[row] if ids.are_int64 else view_as(ids.data, types.int32)[row])


@inlined
def _segment_end(ids: Pointer, start: int, limit: int) -> int:
    segment, end = ids[start], start + 1
    if end < limit and ids[end] != segment:
        return end
    while end + IDS_AT_ONCE <= limit:
        later = bits_of(load(ids, end, id_lanes(ids)) > segment)
        if later:
            return int(end + trailing_zeros(later))
        end += IDS_AT_ONCE
    while end < limit and ids[end] == segment:
        end += 1
    return end


@inlined
def segment_end(ids: Ids, start: int, limit: int) -> int:
    """The first row after `start` that has another id, or `limit`."""
    if ids.are_int64:
        return _segment_end(view_as(ids.data, types.int64), start, limit)
    return _segment_end(view_as(ids.data, types.int32), start, limit)


@compiled
def copy_as_int64(ids: Ids, start: int, count: int, target: Pointer) -> None:
    """`target` needs room for IDS_AT_ONCE more."""
    int32s, int64s = view_as(ids.data, types.int32), view_as(ids.data, types.int64)
    for row in range(0, count, IDS_AT_ONCE):
        if ids.are_int64:
            store(target, row, load_within(int64s, start + row, ids.length, id_lanes(int64s)))
        else:
            store(target, row, widen(load_within(int32s, start + row, ids.length, id_lanes(int32s))))
