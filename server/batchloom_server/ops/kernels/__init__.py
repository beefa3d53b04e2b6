"""TopK and SegmentMax over a whole batch.

Arrays are C-contiguous and native-endian, and may be read-only. Every function may be called from several threads
at once. This module checks arguments and allocates results; the work is done by the machine code of `native`.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .layout import OUTPUT_SLACK_BYTES, encoding_of
from .loader import is_loaded, library

__all__ = ["is_loaded", "read_parts", "segment_max", "top_k", "warm_up"]

Array = NDArray[Any]

_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)
_ID_DTYPES = (_INT32, _INT64)
_MAX_COLUMNS = 2**31 - 1


def top_k(rows: Array, ks: Array) -> tuple[Array, Array]:
    """The ks[i] largest values of each row and their int32 indices, both flat, row after row.

    Values descend and keep their exact bits. Every NaN ranks above infinity, and ties go to the lower index.
    """
    encoding = _check_matrix(rows)
    row_count, columns = rows.shape
    _check_vector("ks", ks, row_count, (_INT64,))
    if columns > _MAX_COLUMNS:
        raise ValueError(f"rows has {columns} columns, and an int32 index can address {_MAX_COLUMNS}")
    code = library()
    total = code.count_top_k(rows, ks)
    if total < 0:
        raise ValueError(f"ks must lie between 0 and the row width, {columns}")
    values, indices = np.empty(total, rows.dtype), np.empty(total, _INT32)
    if total and code.top_k[rows.itemsize](rows, encoding, ks, values, indices):
        raise MemoryError(f"no scratch memory for TopK over rows of {columns} columns")
    return values, indices


def segment_max(data: Array, ids: Array, bounds: Array, first_ids: Array) -> tuple[Array, Array]:
    """The segment maxima of a batch of pieces, and the bounds of each piece's rows in that output.

    Piece j is rows bounds[j]:bounds[j + 1], and its output holds segments first_ids[j] to its last id; a segment with
    no rows is 0. The caller must have checked that each piece's ids are sorted: they address memory.

    The maximum is taken in a total order of bit patterns, with NaNs on top and +0 above -0. So reducing partial
    results again gives the very bits that one reduction would.
    """
    encoding = _check_matrix(data)
    row_count, columns = data.shape
    _check_vector("ids", ids, row_count, _ID_DTYPES)
    _check_vector("first_ids", first_ids, len(first_ids), (_INT64,))
    _check_vector("bounds", bounds, len(first_ids) + 1, (_INT64,))
    code = library()
    output_bounds = np.empty(len(bounds), _INT64)
    total = code.count_segments(ids.itemsize, ids, bounds, first_ids, output_bounds)
    if total < 0:
        raise ValueError("each piece must have rows within data, and ids from its first id up that int64 can count")
    if not columns:
        return np.empty((total, 0), data.dtype), output_bounds
    output = np.empty((total + OUTPUT_SLACK_BYTES // (columns * data.itemsize) + 1, columns), data.dtype)
    code.segment_max[data.itemsize](ids.itemsize, data, encoding, ids, bounds, first_ids, output, output_bounds)
    return output[:total], output_bounds


def read_parts(descriptor: int, offsets: Array, out: Array) -> int:
    """Fill equal parts of `out` from these offsets of a file, up to the first that falls short. Returns how many.

    It gives up the GIL once for them all. Winning it back from a busy loop can take as long as reading a part does.
    """
    _check_vector("offsets", offsets, len(offsets), (_INT64,))
    if not (out.flags.c_contiguous and out.flags.writeable) or out.dtype.hasobject or out.nbytes % len(offsets):
        raise ValueError(f"out must be writable, contiguous numbers, in {len(offsets)} equal parts")
    return library().read_parts(descriptor, offsets, out.nbytes // len(offsets), out)


def warm_up() -> None:
    """Load every kernel, compiling them first if no cache has them. No later call compiles or loads anything."""
    library()


def _check_matrix(matrix: Array) -> Array:
    if matrix.ndim != 2 or not matrix.flags.c_contiguous:
        raise ValueError(f"expected a C-contiguous matrix, got shape {matrix.shape} and strides {matrix.strides}")
    return encoding_of(matrix.dtype)


def _check_vector(name: str, vector: Array, length: int, dtypes: tuple[np.dtype[Any], ...]) -> None:
    if vector.dtype not in dtypes or vector.shape != (length,) or not vector.flags.c_contiguous:
        allowed = " or ".join(map(str, dtypes))
        raise ValueError(f"{name} must be a contiguous {allowed} [{length}], got {vector.dtype} {list(vector.shape)}")
