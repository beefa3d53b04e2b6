"""The elements of a row that may be among its best k, and how to thin them out in linear time.

Candidates are kept in the order of their indices, which is what sends ties to the lower index. Their buffers have
room for a span past the last one, so they are read and written in whole spans.
"""

from typing import NamedTuple

from .machine import Pointer, compiled, count_ones, inlined, lowest, shift_unsigned, trailing_zeros
from .rows import SPAN, span_lanes
from .simd import (
    Vector,
    bits_of,
    full,
    largest_lane,
    load,
    maximum,
    minimum,
    smallest_lane,
    store,
    where,
)


class Candidates(NamedTuple):
    ranks: Pointer
    indices: Pointer


@inlined
def surplus(k: int) -> int:
    """How many candidates too many are cheaper to sort than to weed out."""
    return (k >> 3) + 2


@inlined
def most_survivors(k: int) -> int:
    """A bound on what passes a threshold: the ranks above it, and those at it until a span brings the count to k."""
    return 2 * k + surplus(k) + SPAN


@inlined
def passing(ranks: Vector, remaining: int, threshold: int, ties_wanted: bool) -> int:
    """One bit for each of the first `remaining` lanes that passes the threshold.

    Once k candidates are in hand, a later one that only equals the threshold would lose to them all.
    """
    passed = bits_of(ranks >= threshold) if ties_wanted else bits_of(ranks > threshold)
    return int(passed & ((1 << min(remaining, SPAN)) - 1))


@compiled
def range_between(ranks: Pointer, count: int, low: int, high: int) -> tuple[int, int]:
    """The smallest and the largest of the ranks that lie from low to high."""
    lanes = span_lanes(ranks)
    least, most = full(lanes, high), full(lanes, low)
    start = 0
    while start < count:
        span = load(ranks, start, lanes)
        if count - start < SPAN:
            span = where(lanes < count - start, span, ranks[0])
        least = minimum(least, where(span < low, high, span))
        most = maximum(most, where(span > high, low, span))
        start += SPAN
    return smallest_lane(least), largest_lane(most)


@compiled
def find_threshold(ranks: Pointer, count: int, k: int) -> int:
    """A rank that at least k ranks reach and at most k + surplus(k) exceed.

    It bisects the range of values, so it takes at most one counting pass for each bit of a rank.
    """
    lanes = span_lanes(ranks)
    store(ranks, count, full(lanes, lowest(ranks)))
    low, high = range_between(ranks, count, lowest(ranks), ~lowest(ranks))
    reaching_low, above_high = count, 0
    probe = low  # settles at once a row that is nearly all its lowest value, as masked scores are
    while low < high and reaching_low > k + surplus(k):
        above = 0
        start = 0
        while start < count:
            above += count_ones(bits_of(load(ranks, start, lanes) > probe))
            start += SPAN
        stalled = (above == reaching_low) | (above == above_high)
        if above >= k:
            low, reaching_low = probe + 1, above
        else:
            high, above_high = probe, above
        if stalled:  # the values are sparse here, so skip the empty part of the range
            low, high = range_between(ranks, count, low, high)
        probe = low + shift_unsigned(high - low, 1)
    return low


@compiled
def thin_out(candidates: Candidates, count: int, k: int) -> int:
    """Drops candidates that cannot be among the best k, and returns how many are left."""
    ranks, indices = candidates
    threshold = find_threshold(ranks, count, k)
    kept = 0
    start = 0
    while start < count:
        passed = passing(load(ranks, start, span_lanes(ranks)), count - start, threshold, kept < k)
        while passed:
            position = start + trailing_zeros(passed)
            ranks[kept], indices[kept] = ranks[position], indices[position]
            kept += 1
            passed &= passed - 1
        start += SPAN
    return kept
