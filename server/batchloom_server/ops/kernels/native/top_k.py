"""TopK, one row at a time.

For a small k, one pass takes the maximum of each block of the row. A threshold that k of those maxima reach is one
that k elements reach, so only the few blocks that pass it are read again. For a large k every element is a
candidate. Either way the candidates are thinned out to about k and then sorted.
"""

from typing import NamedTuple

from numba import types

from .candidates import Candidates, find_threshold, most_survivors, passing, thin_out
from .machine import (
    Pointer,
    advance,
    compiled,
    element_bytes,
    free,
    inlined,
    is_null,
    malloc,
    trailing_zeros,
    view_as,
)
from .ordering import settle
from .rows import SHORT_ROW, SPAN, Row, best_index, highest_score, ranks_at, span_lanes
from .simd import (
    load,
    store,
)
from .sorting import MOST_DIGIT_BITS, MOST_TO_COUNT, SortSpace, sort_by_counting, sort_by_digits, sort_short_row

LONGEST_BLOCK = 1024
WHOLE_SPAN = (1 << SPAN) - 1


class Scratch(NamedTuple):
    candidates: Candidates
    block_maxima: Pointer
    sorted_indices: Pointer
    sort_space: SortSpace


@compiled
def block_length(columns: int, k: int) -> int:
    """Balances the cost of ranking columns / block maxima against that of reading k blocks again."""
    block = SPAN
    while block < LONGEST_BLOCK and block * block * k < 4 * columns:
        block *= 2
    return block


@compiled
def gather_from_best_blocks(row: Row, k: int, scratch: Scratch) -> int:
    """Collects the bits and indices of the elements that pass a threshold set by the block maxima, and counts them."""
    maxima, (found_bits, found_indices) = scratch.block_maxima, scratch.candidates
    lanes = span_lanes(maxima)
    block = block_length(row.length, k)
    blocks = 0
    while blocks * block < row.length:
        maxima[blocks] = highest_score(row, blocks * block, min((blocks + 1) * block, row.length), lanes)
        blocks += 1
    for first_block in range(0, blocks, SPAN):
        store(maxima, first_block, settle(load(maxima, first_block, lanes), row.encoding))
    threshold = find_threshold(maxima, blocks, k)
    count = 0
    for first_block in range(0, blocks, SPAN):
        passed_blocks = passing(load(maxima, first_block, lanes), blocks - first_block, threshold, count < k)
        while passed_blocks:
            number = first_block + trailing_zeros(passed_blocks)
            passed_blocks &= passed_blocks - 1
            if count >= k and maxima[number] == threshold:
                continue
            for start in range(number * block, min((number + 1) * block, row.length), SPAN):
                passed = passing(ranks_at(row, start, lanes), row.length - start, threshold, count < k)
                if passed == WHOLE_SPAN:
                    store(found_bits, count, load(row.bits, start, lanes))
                    store(found_indices, count, span_lanes(found_indices) + start)
                    count, passed = count + SPAN, 0
                while passed:
                    index = start + trailing_zeros(passed)
                    found_bits[count], found_indices[count] = row.bits[index], index
                    count += 1
                    passed &= passed - 1
    return count


@inlined
def sort_best(row: Row, k: int, scratch: Scratch) -> None:
    """Leaves the indices of the best k elements, best first, in scratch.sorted_indices."""
    candidates = scratch.candidates
    if 2 * row.length >= 3 * SPAN * k:
        count = gather_from_best_blocks(row, k, scratch)
        row = Row(candidates.ranks, count, count + SPAN, row.encoding)
    else:
        count = row.length
        for start in range(0, count, SPAN):
            store(candidates.indices, start, span_lanes(candidates.indices) + start)
    for start in range(0, count, SPAN):
        store(candidates.ranks, start, ranks_at(row, start, span_lanes(row.bits)))
    if count > max(SPAN, k + (k >> 1)):
        count = thin_out(candidates, count, k)
    if count <= MOST_TO_COUNT:
        sort_by_counting(candidates, 0, count, scratch.sort_space.spare, scratch.sorted_indices)
    else:
        sort_by_digits(candidates, count, k, scratch.sort_space, scratch.sorted_indices)


@compiled
def top_k(batch: Row, rows: int, ks: Pointer, values: Pointer, indices: Pointer) -> int:
    """Fills values and indices for `rows` rows like `batch`, one after another. Returns 1 if memory ran out."""
    bits, columns, readable, encoding = batch
    largest_k = 0
    for number in range(rows):
        largest_k = max(largest_k, ks[number])
    gathered = (columns if largest_k > 1 else 0) + SPAN
    survivors = min(gathered, most_survivors(largest_k)) + MOST_TO_COUNT + SPAN
    blocks, pending = gathered // SPAN + 2 * SPAN, survivors // SPAN
    index_count = gathered + 2 * survivors + (1 << MOST_DIGIT_BITS) + pending
    rank_count = gathered + survivors + blocks
    memory = malloc(4 * index_count + element_bytes(bits) * rank_count)
    if is_null(memory):
        return 1
    found_indices = view_as(memory, types.int32)
    sorted_indices = advance(found_indices, gathered)
    spare_indices = advance(sorted_indices, survivors)
    bucket_ends = advance(spare_indices, survivors)
    found_ranks = view_as(advance(found_indices, index_count), bits)
    spare = Candidates(advance(found_ranks, gathered), spare_indices)
    sort_space = SortSpace(spare, bucket_ends, advance(bucket_ends, 1 << MOST_DIGIT_BITS))
    scratch = Scratch(
        Candidates(found_ranks, found_indices), advance(spare.ranks, survivors), sorted_indices, sort_space
    )

    written = 0
    for number in range(rows):
        row, k = Row(advance(bits, number * columns), columns, readable - number * columns, encoding), ks[number]
        if k == 1:
            index = best_index(row)
            values[written], indices[written] = row.bits[index], index
        elif k:
            if columns <= SHORT_ROW:
                sort_short_row(row, found_ranks, sorted_indices)
            else:
                sort_best(row, k, scratch)
            for place in range(k):
                index = sorted_indices[place]
                values[written + place], indices[written + place] = row.bits[index], index
        written += k
    free(memory)
    return 0
