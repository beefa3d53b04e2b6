"""A stable sort of candidates, best first: a radix sort from the top digit down to ranges small enough to count."""

from typing import NamedTuple

from numba import types

from .candidates import Candidates, range_between
from .machine import Pointer, advance, bit_length, clear, compiled, copy, count_ones, inlined, lowest, shift_unsigned
from .rows import SPAN, Row, ranks_at, short_lanes, span_lanes
from .simd import bits_of, full, load, store

MOST_TO_COUNT = 2 * SPAN
MOST_DIGIT_BITS = 11


class SortSpace(NamedTuple):
    spare: Candidates  # as long as the candidates, and no shorter than MOST_TO_COUNT + SPAN
    bucket_ends: Pointer  # one for each value of a digit
    pending: Pointer  # a stack of (start, end), for disjoint ranges longer than MOST_TO_COUNT


@inlined
def sort_short_row(row: Row, spare: Pointer, output: Pointer) -> None:
    """Sorts a row of up to SHORT_ROW elements within one vector."""
    ranks, in_row = ranks_at(row, 0, short_lanes(row.bits)), (1 << row.length) - 1
    store(spare, 0, ranks)
    for index in range(row.length):
        earlier = (1 << index) - 1
        output[count_ones(bits_of(ranks > spare[index]) & in_row | bits_of(ranks == spare[index]) & earlier)] = index


@compiled
def sort_by_counting(candidates: Candidates, start: int, end: int, spare: Candidates, output: Pointer) -> None:
    """Places each candidate after those that beat it. Quadratic, but in vectors and with no branch to mispredict."""
    ranks, count = advance(candidates.ranks, start), end - start
    lanes = span_lanes(ranks)
    beaten_by, ties_placed = spare
    first = 0
    while first < count:
        span, better = load(ranks, first, lanes), full(lanes, 0)
        other = 0
        while other < count:
            better = better - (span < ranks[other])
            other += 1
        store(beaten_by, first, better)
        store(ties_placed, first, full(span_lanes(ties_placed), 0))
        first += SPAN
    position = 0
    while position < count:
        place = beaten_by[position]
        output[start + place + ties_placed[place]] = candidates.indices[start + position]
        ties_placed[place] += 1
        position += 1


@compiled
def distribute(candidates: Candidates, start: int, end: int, low: int, high: int, space: SortSpace) -> int:
    """Sorts a range by the top digit of each rank's distance from `high`, and returns the number of buckets."""
    ranks, indices, count = advance(candidates.ranks, start), advance(candidates.indices, start), end - start
    spare, cursors, _ = space
    shift = max(bit_length(high - low) - min(bit_length(count) - 2, MOST_DIGIT_BITS), 0)
    buckets = shift_unsigned(high - low, shift) + 1
    clear(cursors, buckets)
    for position in range(count):
        cursors[shift_unsigned(high - ranks[position], shift)] += 1
    filled = 0
    for bucket in range(buckets):
        cursors[bucket], filled = filled, filled + cursors[bucket]
    for position in range(count):
        rank = ranks[position]
        bucket = shift_unsigned(high - rank, shift)
        place = cursors[bucket]
        cursors[bucket] = place + 1
        spare.ranks[place], spare.indices[place] = rank, indices[position]
    copy(ranks, spare.ranks, count)
    copy(indices, spare.indices, count)
    return int(buckets)


@inlined
def _sort_if_monotonic(candidates: Candidates, count: int, output: Pointer) -> bool:
    """Handles ranks that never rise or never fall, and says whether these were such."""
    ranks, indices = candidates
    lanes = span_lanes(ranks)
    store(ranks, count, full(lanes, ranks[count - 1]))
    rises = falls = start = 0
    while start + 1 < count:
        own, following = load(ranks, start, lanes), load(ranks, start + 1, lanes)
        rises, falls = rises | bits_of(following > own), falls | bits_of(following < own)
        if rises and falls:
            return False
        start += SPAN
    if not rises:
        copy(output, indices, count)
        return True
    end = count
    while end:  # from the last run of equal ranks to the first
        start = end - 1
        while start and ranks[start - 1] == ranks[start]:
            start -= 1
        for position in range(start, end):
            output[count - end + position - start] = indices[position]
        end = start
    return True


@compiled
def sort_by_digits(candidates: Candidates, count: int, k: int, space: SortSpace, output: Pointer) -> None:
    """Writes the candidates' indices to `output`, best first. Only the first k are sure to be there."""
    if _sort_if_monotonic(candidates, count, output):
        return
    spare, bucket_ends, pending = space
    pending[0], pending[1] = 0, count
    depth = 2
    while depth:
        depth -= 2
        start, end = types.int64(pending[depth]), types.int64(pending[depth + 1])
        ranks = advance(candidates.ranks, start)
        low, high = range_between(ranks, end - start, lowest(ranks), ~lowest(ranks))
        buckets = distribute(candidates, start, end, low, high, space) if low < high else 1
        if buckets - 1 == high - low:  # each rank has a bucket to itself
            copy(advance(output, start), advance(candidates.indices, start), end - start)
            continue
        bucket, first = 0, start
        while first < min(end, k):
            # Small neighbours are sorted together, to fill the vectors.
            bucket += 1
            while bucket < buckets and start + bucket_ends[bucket] - first <= SPAN:
                bucket += 1
            last = start + bucket_ends[bucket - 1]
            if last - first <= MOST_TO_COUNT:
                sort_by_counting(candidates, first, last, spare, output)
            else:
                pending[depth], pending[depth + 1] = first, last
                depth += 2
            first = last
