"""The functions that batchloom serves as own ops in the benchmark."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from peers import numpy_ops

Array = NDArray[Any]
_FREQUENCIES = np.linspace(1, 100, 128)


def features(x: Array) -> dict[str, Array]:
    """The kernel-bound op: the same cost for every row, in a few numpy calls that release the GIL.

    TopK and SegmentMax cost about as much as moving their tensors, so they cannot be that load.
    """
    return {"y": np.cos(x[:, :, None] * _FREQUENCIES).sum(axis=1)}


def numpy_top_10(input: Array) -> dict[str, Array]:
    """The peers' function, whose k is fixed as theirs is."""
    return dict(zip(("values", "indices"), numpy_ops.top_k(input, 10)))


def numpy_top_50(input: Array) -> dict[str, Array]:
    return dict(zip(("values", "indices"), numpy_ops.top_k(input, 50)))
