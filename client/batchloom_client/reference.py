"""Plain, slow TopK and SegmentMax in numpy, to check the server's answers against."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def _widened(x: Array) -> Array:
    """Floats as float64, which holds every narrower float exactly and has all of numpy's functions."""
    with np.errstate(invalid="ignore"):
        return x if x.dtype.kind in "iu" else x.astype(np.float64)


def top_k(x: Array, k: int) -> tuple[Array, Array]:
    """The k largest of the last axis and their indices. NaN ranks highest and ties go to the lower index."""
    # A stable ascending sort of the reversed row, read backwards, puts the lower index first among equals.
    ascending = np.argsort(_widened(x)[..., ::-1], axis=-1, kind="stable")
    indices = x.shape[-1] - 1 - ascending[..., ::-1][..., :k]
    return np.take_along_axis(x, indices, axis=-1), indices.astype(np.int32)


def segment_max(data: Array, segment_ids: Array) -> Array:
    """The maximum of each run of rows. NaN propagates, +0 beats -0, and a segment with no rows is 0."""
    segments = int(segment_ids[-1]) + 1 if len(segment_ids) else 0
    output = np.zeros((segments, *data.shape[1:]), data.dtype)
    if not data.size:
        return output
    present, starts = np.unique(segment_ids, return_index=True)
    wide = _widened(data)
    with np.errstate(invalid="ignore"):
        maxima = np.maximum.reduceat(wide, starts)
        if wide.dtype.kind == "f":
            has_plus_zero = np.logical_or.reduceat((wide == 0) & ~np.signbit(wide), starts)
            maxima[(maxima == 0) & has_plus_zero] = 0.0
        output[present] = maxima.astype(data.dtype)
    return output


def same(got: Array, want: Array) -> bool:
    """Whether two arrays agree in dtype, shape and every bit, except that any NaN equals any NaN."""
    if got.dtype != want.dtype or got.shape != want.shape:
        return False
    bits = f"u{got.dtype.itemsize}"
    both_nan = np.isnan(_widened(got)) & np.isnan(_widened(want))
    return bool(((got.view(bits) == want.view(bits)) | both_nan).all())
