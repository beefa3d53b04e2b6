"""SegmentMax, one caller's piece at a time.

Every path takes the maximum of the same keys, and a key stands for one bit pattern. So the result cannot depend on
the path, on the order of the rows, or on how they are grouped.
"""

from typing import NamedTuple

from numba import types

from ..layout import OUTPUT_SLACK_BYTES, Encoding
from .machine import Pointer, advance, clear, compiled, element_bytes, inlined, lowest, prefetch, stack_space, view_as
from .ordering import bits_of_key, key_of
from .segment_ids import IDS_AT_ONCE, Ids, copy_as_int64, id_at, id_lanes, segment_end
from .simd import (
    Vector,
    first_lane,
    full,
    lane_count,
    lanes_by_size,
    load,
    load_within,
    maximum,
    minimum,
    store,
    where,
)

VECTOR_BYTES = OUTPUT_SLACK_BYTES
whole_lanes, half_lanes, quarter_lanes = (lanes_by_size(VECTOR_BYTES // parts) for parts in (1, 2, 4))
BAND_BYTES = 8192
FEWEST_BAND_ROWS = 4
CHUNK_ROWS = 128
LONG_SEGMENT = 64
_space_for_keys = stack_space((CHUNK_ROWS + 1) * VECTOR_BYTES)
_space_for_a_vector = stack_space(VECTOR_BYTES)
_space_for_int64s = stack_space((CHUNK_ROWS + IDS_AT_ONCE + 1) * 8)


class Batch(NamedTuple):
    bits: Pointer
    columns: int
    encoding: Encoding
    ids: Ids


class Chunk(NamedTuple):
    """Some narrow rows, made ready for the tightest loop."""

    keys: Pointer
    targets: Pointer  # for each row, where its segment lies in the output
    ceilings: Pointer  # for each row, the lowest key if it begins a segment, else the highest
    carried: Pointer  # the running maximum, from one chunk to the next


@compiled
def reduce_wide_piece(batch: Batch, start: int, end: int, first_id: int, output: Pointer) -> None:
    """For rows of more than a vector. Goes down a band of rows for each vector of columns, then to the next band."""
    bits, columns, encoding, ids = batch
    lanes, band_elements = whole_lanes(bits), BAND_BYTES // element_bytes(bits)
    band_rows = max(band_elements // columns, FEWEST_BAND_ROWS)
    # The hardware does not foresee this order of reading.
    ahead = band_rows * columns if columns <= band_elements else 8 * lane_count(lanes)
    written = 0
    while start < end:
        segment, stop = id_at(ids, start) - first_id, segment_end(ids, start, end)
        if segment > written:
            clear(advance(output, written * columns), (segment - written) * columns)
        target, band_start = advance(output, segment * columns), start
        while band_start < stop:
            band_end = min(band_start + band_rows, stop)
            column = 0
            while column < columns:
                # The last vector overlaps the one before it, and taking a maximum twice does no harm.
                column = min(column, columns - lane_count(lanes))
                best = full(lanes, lowest(bits))
                if band_start > start:
                    best = key_of(load(target, column, lanes), encoding)
                position = band_start * columns + column
                while position < band_end * columns:
                    best = maximum(best, key_of(load(bits, position, lanes), encoding))
                    prefetch(bits, position + ahead)
                    position += columns
                store(target, column, bits_of_key(best, encoding))
                column += lane_count(lanes)
            band_start = band_end
        start, written = stop, segment + 1


@inlined
def _reduce_long_segment(batch: Batch, start: int, end: int, spare: Pointer) -> Vector:
    """The highest keys of narrow rows, in a vector's first lanes. It reads as many rows at once as a vector holds."""
    bits, columns, encoding, ids = batch
    lanes = whole_lanes(bits)
    step = lane_count(lanes) // columns * columns
    several = full(lanes, lowest(bits))
    position, limit = start * columns, end * columns
    while position + lane_count(lanes) <= limit:
        several = maximum(several, key_of(load(bits, position, lanes), encoding))
        position += step
    while position < limit:
        keys = key_of(load_within(bits, position, ids.length * columns, lanes), encoding)
        several = where(lanes < limit - position, maximum(several, keys), several)
        position += step
    store(spare, 0, several)
    best, position = several, columns
    while position < step:
        best = maximum(best, load(spare, position, lanes))
        position += columns
    return best


@inlined
def _reduce_chunk(chunk: Chunk, rows: int, columns: int, zero_key: int, output: Pointer, lanes: Vector) -> None:
    """Each row stores the running maximum of its segment, so that nothing branches on where a segment ends.

    The store's spare lanes spill zeros over output rows that are either still to be written or meant to be zero.
    """
    keys, targets, ceilings, carried = chunk
    best = load(carried, 0, lanes)
    row = 0
    while row < rows:
        own = load(keys, row * columns, lanes)
        if element_bytes(keys) < 8:
            best = maximum(own, minimum(best, ceilings[row]))
        else:  # the same, for the many CPUs that have no 64-bit minimum or maximum
            best = where((best > own) & ~(ceilings[row] >> 63), best, own)
        if columns == 1:  # overlapping vector stores are slower
            output[targets[row]] = first_lane(best)
        else:
            store(output, targets[row], where(lanes < columns, best, zero_key))
        row += 1
    store(carried, 0, best)


@compiled
def _describe_rows(batch: Batch, start: int, rows: int, previous_id: int, first_id: int, chunk: Chunk) -> None:
    """Fills in what a chunk takes from the ids."""
    keys, targets, ceilings, _ = chunk
    lanes, ids = id_lanes(ceilings), ceilings  # each id is read before its place is overwritten
    ids[0] = previous_id
    copy_as_int64(batch.ids, start, rows, advance(ids, 1))
    row = 0
    while row < rows:
        own = load(ids, row + 1, lanes)
        store(ceilings, row, (own == load(ids, row, lanes)) ^ lowest(keys))
        store(targets, row, (own - first_id) * (batch.columns & 0xFF))  # a short factor multiplies faster
        row += IDS_AT_ONCE


@compiled
def reduce_narrow_piece(batch: Batch, start: int, end: int, first_id: int, output: Pointer) -> None:
    """For rows that fit a vector, where a mispredicted branch would cost more than a short segment does.

    The output holds keys until the last step.
    """
    bits, columns, encoding, ids = batch
    lanes = whole_lanes(bits)
    keys, carried = view_as(_space_for_keys(), bits), view_as(_space_for_a_vector(), bits)
    chunk = Chunk(keys, view_as(_space_for_int64s(), types.int64), view_as(_space_for_int64s(), types.int64), carried)
    store(carried, 0, lanes)
    output_size = (id_at(ids, end - 1) - first_id + 1) * columns
    zero_key = first_lane(key_of(full(lanes, 0), encoding))
    position = 0
    while position < output_size:
        store(output, position, full(lanes, zero_key))
        position += lane_count(lanes)

    previous_id = -1
    while start < end:
        rows = min(CHUNK_ROWS, end - start)
        stop = start + rows
        if start + LONG_SEGMENT < end and id_at(ids, start + LONG_SEGMENT) == id_at(ids, start):
            # A long segment is first reduced to one row, which then makes a chunk of its own.
            rows, stop = 1, segment_end(ids, start + LONG_SEGMENT, end)
            store(keys, 0, _reduce_long_segment(batch, start, stop, keys))
        else:
            position = 0
            while position < rows * columns:
                loaded = load_within(bits, start * columns + position, ids.length * columns, lanes)
                prefetch(bits, stop * columns + position)
                store(keys, position, key_of(loaded, encoding))
                position += lane_count(lanes)
        _describe_rows(batch, start, rows, previous_id, first_id, chunk)
        if columns <= lane_count(quarter_lanes(bits)):
            _reduce_chunk(chunk, rows, columns, zero_key, output, quarter_lanes(bits))
        elif columns <= lane_count(half_lanes(bits)):
            _reduce_chunk(chunk, rows, columns, zero_key, output, half_lanes(bits))
        else:
            _reduce_chunk(chunk, rows, columns, zero_key, output, lanes)
        start, previous_id = stop, id_at(ids, stop - 1)

    position = 0
    while position < output_size:
        store(output, position, bits_of_key(load(output, position, lanes), encoding))
        position += lane_count(lanes)
