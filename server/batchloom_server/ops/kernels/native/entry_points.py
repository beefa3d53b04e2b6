"""The functions that Python calls. Each takes ndarray objects, unpacks them, and returns an integer."""

from collections.abc import Callable
from typing import Any

from numba import types

from ..layout import ELEMENT_BYTES, Encoding
from .machine import Pointer, advance, data_of, element_bytes, inlined, pread, shape_of, view_as
from .rows import Row
from .segment_ids import Ids, id_at
from .segment_max import VECTOR_BYTES, Batch, reduce_narrow_piece, reduce_wide_piece
from .top_k import top_k

_INT64_MAX = 2**63 - 1


@inlined
def _int64s(array: Pointer) -> Pointer:
    return view_as(data_of(array), types.int64)


@inlined
def _encoding(array: Pointer) -> Encoding:
    fields = _int64s(array)
    return Encoding(fields[0], fields[1], fields[2])


@inlined
def _ids(array: Pointer, id_bytes: int) -> Ids:
    return Ids(data_of(array), shape_of(array)[0], id_bytes == 8)


def count_top_k(rows: Pointer, ks: Pointer) -> int:
    """The sum of ks, or -1 if one is out of range."""
    total = 0
    for row in range(shape_of(rows)[0]):
        k = _int64s(ks)[row]
        if not 0 <= k <= shape_of(rows)[1]:
            return -1
        total += k
    return total


def count_segments(
    id_bytes: int, id_array: Pointer, bounds: Pointer, first_ids: Pointer, output_bounds: Pointer
) -> int:
    """Fills output_bounds and returns the last of them, or -1 if a piece makes no sense."""
    ids, total = _ids(id_array, id_bytes), 0
    _int64s(output_bounds)[0] = 0
    for piece in range(shape_of(first_ids)[0]):
        start, end, first_id = _int64s(bounds)[piece], _int64s(bounds)[piece + 1], _int64s(first_ids)[piece]
        if not (0 <= start < end <= ids.length and 0 <= first_id <= id_at(ids, start) <= id_at(ids, end - 1)):
            return -1
        if id_at(ids, end - 1) - first_id >= _INT64_MAX - total:
            return -1
        total += id_at(ids, end - 1) - first_id + 1
        _int64s(output_bounds)[piece + 1] = total
    return total


def read_parts(descriptor: int, offsets: Pointer, part_bytes: int, out: Pointer) -> int:
    """Returns how many parts were read before the first that could not be read whole."""
    for part in range(shape_of(offsets)[0]):
        if pread(descriptor, advance(data_of(out), part * part_bytes), part_bytes, _int64s(offsets)[part]) < part_bytes:
            return part
    return int(shape_of(offsets)[0])


def _top_k_for(element: Any) -> Callable[..., int]:
    def entry(rows: Pointer, encoding: Pointer, ks: Pointer, values: Pointer, indices: Pointer) -> int:
        count, columns = shape_of(rows)[0], shape_of(rows)[1]
        first = Row(view_as(data_of(rows), element), columns, count * columns, _encoding(encoding))
        return top_k(
            first, count, _int64s(ks), view_as(data_of(values), element), view_as(data_of(indices), types.int32)
        )

    return entry


def _segment_max_for(element: Any) -> Callable[..., int]:
    def entry(
        id_bytes: int,
        data: Pointer,
        encoding: Pointer,
        ids: Pointer,
        bounds: Pointer,
        first_ids: Pointer,
        output: Pointer,
        output_bounds: Pointer,
    ) -> int:
        batch = Batch(view_as(data_of(data), element), shape_of(data)[1], _encoding(encoding), _ids(ids, id_bytes))
        for piece in range(shape_of(first_ids)[0]):
            target = advance(view_as(data_of(output), element), _int64s(output_bounds)[piece] * batch.columns)
            start, end, first_id = _int64s(bounds)[piece], _int64s(bounds)[piece + 1], _int64s(first_ids)[piece]
            if batch.columns * element_bytes(target) <= VECTOR_BYTES:
                reduce_narrow_piece(batch, start, end, first_id, target)
            else:
                reduce_wide_piece(batch, start, end, first_id, target)
        return 0

    return entry


ENTRY_POINTS: dict[str, Callable[..., int]] = {
    "count_top_k": count_top_k,
    "count_segments": count_segments,
    "read_parts": read_parts,
    **{f"top_k_{size}": _top_k_for(types.Integer.from_bitwidth(8 * size)) for size in ELEMENT_BYTES},
    **{f"segment_max_{size}": _segment_max_for(types.Integer.from_bitwidth(8 * size)) for size in ELEMENT_BYTES},
}
