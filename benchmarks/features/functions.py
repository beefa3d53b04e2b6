"""Functions that cost almost nothing, so that the time goes to the feature that carries their tensors."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def doubled(x: Array) -> dict[str, Array]:
    return {"y": x * 2}


def scaled(x: Array, factor: Array) -> dict[str, Array]:
    return {"y": x * factor.reshape(-1, 1)}


def lengths(text: Array) -> dict[str, Array]:
    return {"y": np.fromiter(map(len, text), np.float32, len(text))}


def first(x: Array) -> dict[str, Array]:
    return {"score": x[:, 0]}
