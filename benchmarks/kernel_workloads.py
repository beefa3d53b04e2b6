"""The work that the kernels are measured on, and how an answer to it is checked."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from batchloom_client import reference
from batchloom_client.reference import Array

OTHER_DTYPES = ["float16", "bfloat16", "float64", *(f"{u}int{bits}" for bits in (8, 16, 32, 64) for u in ("", "u"))]


def _values(rng: np.random.Generator, shape: tuple[int, int], dtype_name: str, pattern: str = "random") -> Array:
    dtype = np.dtype(ml_dtypes.bfloat16 if dtype_name == "bfloat16" else dtype_name)
    if dtype.kind in "iu":
        x = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    else:
        x = rng.standard_normal(shape, np.float64 if dtype.itemsize == 8 else np.float32).astype(dtype)
    match pattern:
        case "ascending":
            x.sort(axis=1)
        case "descending":
            x = np.sort(x, axis=1)[:, ::-1].copy()
        case "all equal":
            x[:] = x[:, :1]
        case "mostly -inf":
            x[rng.random(shape, np.float32) < 0.995] = -np.inf
    return x


@dataclass(frozen=True)
class TopK:
    rows: int
    columns: int
    k: int
    dtype: str = "float32"
    pattern: str = "random"
    headline: bool = False

    def __str__(self) -> str:
        pattern = "" if self.pattern == "random" else f", {self.pattern}"
        return f"TopK {self.dtype} [{self.rows},{self.columns}] k={self.k}{pattern}"

    def inputs(self, rng: np.random.Generator) -> tuple[Any, ...]:
        return _values(rng, (self.rows, self.columns), self.dtype, self.pattern), self.k

    def expected(self, x: Array, k: int) -> Array:
        wide = x.astype(np.float32) if x.dtype.kind not in "iu" and x.itemsize == 2 else x
        return np.sort(wide, axis=1)[:, ::-1][:, :k].astype(x.dtype)

    def is_right(self, answer: list[Array], expected: Array, x: Array, k: int) -> bool:
        """Any order among ties is accepted, since the peers promise none."""
        values, indices = (part.reshape(self.rows, k) for part in answer)
        distinct = np.diff(np.sort(indices, axis=1), axis=1).all()
        return bool(distinct and (values == expected).all() and (np.take_along_axis(x, indices, 1) == expected).all())


@dataclass(frozen=True)
class SegmentMax:
    rows: int
    columns: int
    segments: int
    dtype: str = "float32"
    headline: bool = False

    def __str__(self) -> str:
        return f"SegmentMax {self.dtype} [{self.rows},{self.columns}], {self.segments:,} segments"

    def inputs(self, rng: np.random.Generator) -> tuple[Any, ...]:
        """Segments of random lengths, none empty, because the peers disagree on what an empty one gives."""
        begins_segment = np.zeros(self.rows, np.int32)
        begins_segment[1 + rng.choice(self.rows - 1, self.segments - 1, replace=False)] = 1
        return _values(rng, (self.rows, self.columns), self.dtype), begins_segment.cumsum(dtype=np.int32)

    def expected(self, data: Array, ids: Array) -> Array:
        return reference.segment_max(data, ids)

    def is_right(self, answer: Array, expected: Array, *_: Array) -> bool:
        return bool(np.array_equal(answer, expected))


Work = TopK | SegmentMax

WORKLOADS: list[Work] = [
    TopK(64, 1000, 10, headline=True),
    TopK(64, 50257, 50, headline=True),
    TopK(8, 1_000_000, 100, headline=True),
    TopK(64, 32000, 1, headline=True),
    SegmentMax(16384, 64, 1024, headline=True),
    SegmentMax(4096, 768, 64, headline=True),
    SegmentMax(1_000_000, 1, 100_000, headline=True),
    TopK(1, 1000, 10),
    *(TopK(64, 1000, k, dtype) for dtype in OTHER_DTYPES for k in (1, 10, 1000)),
    *(TopK(16, 50257, k, dtype) for dtype in OTHER_DTYPES for k in (1, 50)),
    *(
        TopK(rows, columns, k, pattern=pattern)
        for pattern in ("ascending", "descending", "all equal", "mostly -inf")
        for rows, columns, ks in ((64, 1000, (1, 10, 100, 1000)), (8, 50257, (50, 5000)))
        for k in ks
    ),
    *(TopK(64, 1000, k) for k in (1, 2, 30, 100, 500, 1000)),
    *(TopK(65536 // columns, columns, k) for columns in (4, 16, 64, 256) for k in (1, 2, columns)),
    *(TopK(1, 1_000_000, k) for k in (1, 1000, 100_000, 1_000_000)),
    SegmentMax(256, 64, 16),
    *(SegmentMax(8192, 64, 512, dtype) for dtype in OTHER_DTYPES),
    *(SegmentMax(200_000, 1, 20_000, dtype) for dtype in OTHER_DTYPES),
    *(
        SegmentMax(rows, columns, rows // length)
        for rows, columns in ((200_000, 1), (200_000, 4), (100_000, 8), (100_000, 32))
        for length in (1, 3, 100, 100_000)
    ),
    *(SegmentMax(1000, 1000, segments) for segments in (1, 300, 1000)),
    SegmentMax(4, 1_000_000, 2),
]
