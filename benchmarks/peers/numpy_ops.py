"""The numpy kernels that every peer server runs, and that the in-process rows time."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
_WIDEST_WORTH_JOINING = 8192  # Joining wider rows only evicts them from the cache.


def top_k(x: Array, k: int) -> tuple[Array, Array]:
    rows = np.arange(len(x))[:, None]
    chosen = np.argpartition(x, -k, axis=1)[:, -k:]
    values = x[rows, chosen]
    order = np.argsort(-values, axis=1)
    return values[rows, order], chosen[rows, order]


def top_k_each(requests: list[Array], k: int) -> list[tuple[Array, Array]]:
    """For requests of one row."""
    if len(requests) == 1 or requests[0].shape[1] > _WIDEST_WORTH_JOINING:
        return [top_k(x, k) for x in requests]
    values, indices = top_k(np.concatenate(requests), k)
    return list(zip(values[:, None], indices[:, None]))


def segment_max(data: Array, segment_ids: Array) -> Array:
    """For sorted ids with no empty segment."""
    output: Array = np.maximum.reduceat(data, np.searchsorted(segment_ids, np.arange(segment_ids[-1] + 1)))
    return output
