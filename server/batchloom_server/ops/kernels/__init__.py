"""TopK and SegmentMax over a whole batch, on order-preserving integer keys."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

__all__ = ["first_descent", "segment_max", "top_k", "warm_up"]

Array = NDArray[Any]


def _keys(x: Array) -> Array:
    """One integer for each bit pattern, ordered as the values are, with -0 below +0 and every NaN on top."""
    if x.dtype.kind in "iu":
        return x
    bits = x.view(f"i{x.itemsize}")
    negative_nans = (1 << int(ml_dtypes.finfo(x.dtype).nmant)) - 1
    return np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits) - negative_nans


def top_k(rows: Array, ks: Array) -> tuple[Array, Array]:
    """The ks[i] largest values of each row and their indices, flat, row after row."""
    with np.errstate(invalid="ignore"):
        wide = rows if rows.dtype.kind in "iu" else rows.astype(np.float64)
    order = rows.shape[1] - 1 - np.argsort(wide[:, ::-1], axis=1, kind="stable")[:, ::-1]
    wanted = np.arange(rows.shape[1]) < ks[:, None]
    return np.take_along_axis(rows, order, axis=1)[wanted], order[wanted].astype(np.int32)


def segment_max(data: Array, ids: Array, bounds: Array, first_ids: Array) -> tuple[Array, Array]:
    """The maxima of each piece's segments, and where each piece's output rows begin and end."""
    output_bounds = np.zeros(len(bounds), np.int64)
    np.cumsum(ids[bounds[1:] - 1] - first_ids + 1, out=output_bounds[1:])
    output = np.zeros((output_bounds[-1], data.shape[1]), data.dtype)
    if not output.size:
        return output, output_bounds
    targets = ids[: bounds[-1]] + np.repeat(output_bounds[:-1] - first_ids, np.diff(bounds))
    present, starts = np.unique(targets, return_index=True)
    maxima = np.maximum.reduceat(_keys(data[: bounds[-1]]), starts)
    if data.dtype.kind not in "iu":
        maxima += (1 << int(ml_dtypes.finfo(data.dtype).nmant)) - 1
        maxima = np.where(maxima < 0, maxima ^ np.iinfo(maxima.dtype).max, maxima).view(data.dtype)
    output[present] = maxima
    return output, output_bounds


def first_descent(ids: Array) -> int:
    """The first i with ids[i] < ids[i - 1], or -1."""
    descents = np.flatnonzero(ids[1:] < ids[:-1])
    return int(descents[0]) + 1 if len(descents) else -1


def warm_up() -> None:
    """Make every kernel ready to run."""
