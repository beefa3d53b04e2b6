"""Reading a row for TopK, and finding its single best element."""

from typing import NamedTuple

from ..layout import Encoding
from .machine import Pointer, inlined, lowest, trailing_zeros
from .ordering import may_tie, score_of, settle
from .simd import (
    Vector,
    bits_of,
    fold_maximum,
    full,
    lane_count,
    lanes_by_count,
    lanes_by_size,
    largest_lane,
    load,
    load_within,
    maximum,
    smallest_lane,
    where,
)

SPAN = 32  # elements that are filtered at once
SHORT_ROW = 8
STRIDE_BYTES = 128  # what a search for the best element reads at once
span_lanes, short_lanes, stride_lanes = lanes_by_count(SPAN), lanes_by_count(SHORT_ROW), lanes_by_size(STRIDE_BYTES)
_MOST_STRIDES = 127  # as many as an 8-bit lane can number
_STRETCH_STRIDES = 32


class Row(NamedTuple):
    bits: Pointer
    length: int
    readable: int  # elements from the row's start to the end of the batch
    encoding: Encoding


@inlined
def ranks_at(row: Row, start: int, lanes: Vector) -> Vector:
    """A vector of ranks. Lanes past the end of the row hold anything."""
    return settle(score_of(load_within(row.bits, start, row.readable, lanes), row.encoding), row.encoding)


@inlined
def highest_score(row: Row, start: int, end: int, lanes: Vector) -> int:
    best = full(lanes, lowest(row.bits))
    while start + lane_count(lanes) <= end:
        best = maximum(best, score_of(load(row.bits, start, lanes), row.encoding))
        start += lane_count(lanes)
    if start < end:
        scores = score_of(load_within(row.bits, start, row.readable, lanes), row.encoding)
        best = where(lanes < end - start, maximum(best, scores), best)
    return int(largest_lane(best))


@inlined
def _best_stretch(row: Row) -> tuple[int, int]:
    """The start and end of the first part of a long row that has the highest score."""
    lanes = stride_lanes(row.bits)
    stretch = _STRETCH_STRIDES * lane_count(lanes)
    highest, highest_start = lowest(row.bits), 0
    start = 0
    while start < row.length:
        score = highest_score(row, start, min(start + stretch, row.length), lanes)
        if score > highest:
            highest, highest_start = score, start
        start += stretch
    return highest_start, min(highest_start + stretch, row.length)


@inlined
def _locate_highest_score(row: Row) -> tuple[int, int]:
    """The highest score and the start of the first stride that has it.

    Each lane remembers the number of the stride that last raised its maximum, so no branch depends on the data.
    """
    lanes = stride_lanes(row.bits)
    stride = lane_count(lanes)
    first, end = 0, row.length
    if row.length > _MOST_STRIDES * stride:
        first, end = _best_stretch(row)
    last_start = row.length - stride  # the last stride overlaps the one before it
    best = full(fold_maximum(lanes), lowest(row.bits))
    number = best_number = full(best, 0)
    start = first
    while start < end:
        scores = fold_maximum(score_of(load(row.bits, min(start, last_start), lanes), row.encoding))
        best_number = maximum(best_number, number & (scores > best))
        best, number = maximum(best, scores), number + 1
        start += stride
    score = largest_lane(best)
    return score, min(first + stride * smallest_lane(where(best == score, best_number, _MOST_STRIDES)), last_start)


@inlined
def best_index(row: Row) -> int:
    """TopK for k = 1."""
    if row.length <= SHORT_ROW:
        lanes = short_lanes(row.bits)
        ranks = where(lanes < row.length, ranks_at(row, 0, lanes), lowest(row.bits))
        return int(trailing_zeros(bits_of(ranks == largest_lane(ranks))))
    if row.length < lane_count(stride_lanes(row.bits)):
        score, start = highest_score(row, 0, row.length, span_lanes(row.bits)), 0
    else:
        score, start = _locate_highest_score(row)
        if may_tie(score, row.encoding):
            start = 0
    span = span_lanes(row.bits)
    rank = settle(full(span, score), row.encoding)
    while True:
        found = bits_of(ranks_at(row, start, span) == rank)
        if found:
            return int(start + trailing_zeros(found))
        start += SPAN
