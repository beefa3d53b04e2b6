"""SegmentMax, one caller's piece at a time.

Every path takes the maximum of the same keys, and a key stands for one bit pattern. So the result cannot depend on
the path, on the order of the rows, or on how they are grouped.
"""

from typing import NamedTuple

from numba import types

from ..layout import OUTPUT_SLACK_BYTES, Encoding
from .machine import Pointer, advance, clear, compiled, element_bytes, inlined, lowest, prefetch, stack_space, view_as
from .ordering import bits_of_key, key_of
from .segment_ids import IDS_AT_ONCE, Ids, describe_rows, id_at, segment_end
from .simd import Vector, full, lane_count, lanes_by_size, load, load_within, maximum, store, where

VECTOR_BYTES = OUTPUT_SLACK_BYTES
whole_lanes, half_lanes, quarter_lanes = (lanes_by_size(VECTOR_BYTES // parts) for parts in (1, 2, 4))
BAND_BYTES = 8192
FEWEST_BAND_ROWS = 4
CHUNK_ROWS = 128
_space_for_keys = stack_space((CHUNK_ROWS + 1) * VECTOR_BYTES)
_space_for_row_facts = stack_space((CHUNK_ROWS + IDS_AT_ONCE + 1) * 8)


class Batch(NamedTuple):
    bits: Pointer
    columns: int
    encoding: Encoding
    ids: Ids


class Chunk(NamedTuple):
    """Some narrow rows, made ready for the tightest loop."""

    keys: Pointer
    targets: Pointer  # for each row, where its segment lies in the output
    continues: Pointer  # for each row, -1 if the row before has the same id, else 0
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
def _reduce_chunk(chunk: Chunk, rows: int, columns: int, encoding: Encoding, output: Pointer, lanes: Vector) -> None:
    """Each row stores the running maximum of its segment, so that nothing branches on where a segment ends.

    The store's spare lanes spill zeros over output rows that are either still to be written or meant to be zero.
    """
    keys, targets, continues, carried = chunk
    best = load(carried, 0, lanes)
    row = 0
    while row < rows:
        best = maximum(load(keys, row * columns, lanes), where(full(lanes, continues[row]), best, lowest(keys)))
        store(output, targets[row], bits_of_key(best, encoding) & (lanes < columns))
        row += 1
    store(carried, 0, best)


@compiled
def reduce_narrow_piece(batch: Batch, start: int, end: int, first_id: int, output: Pointer) -> None:
    """For rows that fit a vector, where a mispredicted branch would cost more than a short segment does."""
    bits, columns, encoding, ids = batch
    lanes = whole_lanes(bits)
    keys = view_as(_space_for_keys(), bits)
    targets, continues = view_as(_space_for_row_facts(), types.int64), view_as(_space_for_row_facts(), types.int64)
    chunk = Chunk(keys, targets, continues, view_as(_space_for_keys(), bits))
    store(chunk.carried, 0, lanes)
    clear(output, (id_at(ids, end - 1) - first_id + 1) * columns)
    previous_id = -1
    while start < end:
        rows = min(CHUNK_ROWS, end - start)
        stop = start + rows
        if stop < end and id_at(ids, stop) == id_at(ids, start):
            # A long segment is first reduced to one row, which then makes a chunk of its own.
            rows, stop = 1, segment_end(ids, stop, end)
            store(keys, 0, _reduce_long_segment(batch, start, stop, keys))
        else:
            position = 0
            while position < rows * columns:
                loaded = load_within(bits, start * columns + position, ids.length * columns, lanes)
                store(keys, position, key_of(loaded, encoding))
                position += lane_count(lanes)
        describe_rows(ids, start, rows, previous_id, first_id, columns, targets, continues)
        if columns <= lane_count(quarter_lanes(bits)):
            _reduce_chunk(chunk, rows, columns, encoding, output, quarter_lanes(bits))
        elif columns <= lane_count(half_lanes(bits)):
            _reduce_chunk(chunk, rows, columns, encoding, output, half_lanes(bits))
        else:
            _reduce_chunk(chunk, rows, columns, encoding, output, lanes)
        start, previous_id = stop, id_at(ids, stop - 1)
