"""The kernel-bound op. TopK and SegmentMax cost about as much as moving their tensors, so they cannot be that load."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_FREQUENCIES = np.linspace(1, 100, 128)


def features(x: NDArray[Any]) -> dict[str, NDArray[Any]]:
    """The same cost for every row, in a few numpy calls that release the GIL."""
    return {"y": np.cos(x[:, :, None] * _FREQUENCIES).sum(axis=1)}
