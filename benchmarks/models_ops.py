"""The functions that benchmarks/models.py serves beside the examples' own."""

import functools
import pkgutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]
VECTORS, DIMENSIONS = 100_000, 384

CURVES: dict[str, Callable[[int, int], float]] = {
    "flat": lambda rows, longest: 40 + 0.05 * rows,
    "linear": lambda rows, longest: 8 * rows,
    "worse than linear": lambda rows, longest: 8 * rows**1.3,
    "best at 8": lambda rows, longest: 16 + 0.25 * rows**2,
    "longest row": lambda rows, longest: 6 + rows * longest / 80,
}
"""What a batch costs, in milliseconds, given its rows and the bytes of the longest."""


class Curve:
    """Sleeps for what the batch would cost, as a function that waits for an accelerator does."""

    def __init__(self, name: str) -> None:
        self._cost = CURVES[name]

    def __call__(self, text: NDArray[Any]) -> Arrays:
        lengths = np.array([len(row) for row in text])
        time.sleep(self._cost(len(text), lengths.max()) / 1000)
        return {"length": lengths}


def fifty_milliseconds(text: NDArray[Any]) -> Arrays:
    time.sleep(0.05)
    return {"length": np.array([len(row) for row in text])}


class VectorSearch:
    def __init__(self) -> None:
        self._vectors = np.random.default_rng(0).standard_normal((VECTORS, DIMENSIONS), np.float32)

    def __call__(self, query: NDArray[Any]) -> Arrays:
        return {"score": query @ self._vectors.T}


_THREAD = ThreadPoolExecutor(1)


@functools.cache
def _built(model: str) -> Callable[..., Arrays]:
    built: Callable[..., Arrays] = pkgutil.resolve_name(model)()
    return built


class Shared:
    """Lets many ops, each with its own settings, serve one model on one thread.

    They would otherwise each start a pool of OpenMP threads, and a second pool slows every call by milliseconds.
    """

    def __init__(self, model: str) -> None:
        self._model = _THREAD.submit(_built, model).result()

    def __call__(self, **inputs: NDArray[Any]) -> Arrays:
        return _THREAD.submit(self._model, **inputs).result()
