"""The requests of a load test: generated, or read from the user's files."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from batchloom_client import reference
from batchloom_client.load import files
from batchloom_proto.errors import invalid, quoted
from batchloom_proto.tensors import Array, DType, canonical, checked_size, dtype_name, memory_bytes

Inputs = files.Inputs
Outputs = Mapping[str, Array]

BUILT_IN_INPUTS = {"top_k": ("input",), "segment_max": ("data", "segment_ids"), "batch": ("input",)}
"""The op "batch" is a round trip through Batch and Unbatch."""
DISTINCT = 64
"""Replaying one input would train the server's branch predictor and flatter it."""
_POOL_BYTES = 256 * 2**20
_MAX_REQUEST_BYTES = 2000 * 2**20
_MAX_LISTED = 4


class Generated(NamedTuple):
    """Random elements. Floats are standard normal. Integers are from 0 to `below`, or else span their dtype.

    A range in the shape is a size that is drawn for each request. Inputs with the same range get the same size.
    """

    shape: Sequence[int | range]
    dtype: DTypeLike = "float32"
    below: int | None = None

    def largest_bytes(self, name: str) -> int:
        shape = tuple(size[-1] if isinstance(size, range) else size for size in self.shape)
        return checked_size(shape, name) * np.dtype(self.dtype).itemsize

    def draw(self, rng: np.random.Generator, sizes: Mapping[range, int] = {}) -> Array:
        shape = [sizes[size] if isinstance(size, range) else size for size in self.shape]
        dtype: DType = np.dtype(self.dtype)
        if dtype.kind == "b":
            return rng.integers(2, size=shape, dtype=bool)
        if dtype.kind not in "iu":
            return rng.standard_normal(shape, np.float64 if dtype.itemsize > 4 else np.float32).astype(dtype)
        limits = np.iinfo(dtype)
        if self.below is not None and not 0 < self.below <= limits.max + 1:
            raise invalid(f"integers below {self.below} cannot be drawn as {dtype.name}")
        low, high = (limits.min, limits.max) if self.below is None else (0, self.below - 1)
        drawn: Array = rng.integers(low, high, shape, dtype, endpoint=True)
        return drawn


def _segment_ids(rng: np.random.Generator, rows: int, segments: int) -> Array:
    """Segments of random lengths, none of them empty."""
    if not 0 < segments <= rows:
        raise invalid(f"{segments} segments cannot be made from {rows} rows; it needs from 1 to {rows}")
    starts = np.zeros(rows, np.int32)
    starts[1 + rng.choice(rows - 1, segments - 1, replace=False)] = 1
    return np.cumsum(starts, dtype=np.int32)


class Workload:
    """Requests for one op, which a load test sends in rotation."""

    def __init__(self, op: str, requests: Iterable[Mapping[str, ArrayLike]], k: int | None = None) -> None:
        self.op = op
        self.k = k
        self._expected: dict[int, Outputs] = {}
        self.requests: list[Inputs] = [{name: canonical(x, name) for name, x in one.items()} for one in requests]
        if not self.requests or not all(self.requests):
            raise invalid("a workload needs at least one request, with at least one input")
        if op == "top_k" and k is None:
            raise invalid("top_k needs k")
        for request in self.requests:
            if op in BUILT_IN_INPUTS and set(request) != set(BUILT_IN_INPUTS[op]):
                raise invalid(f"{op} takes {' and '.join(BUILT_IN_INPUTS[op])}, but was given {quoted(list(request))}")

    @classmethod
    def generate(
        cls,
        op: str,
        inputs: Mapping[str, Generated],
        *,
        k: int | None = None,
        segments: int | None = None,
        distinct: int = DISTINCT,
        seed: int = 0,
    ) -> Self:
        """`distinct` requests, or as many as fit 256 MiB. `segments` adds `segment_ids` for the first input's rows."""
        nbytes = sum(x.largest_bytes(name) for name, x in inputs.items())
        if nbytes > _MAX_REQUEST_BYTES:
            raise invalid(f"one request would have {nbytes} bytes; a message holds at most {_MAX_REQUEST_BYTES}")
        rng = np.random.default_rng(seed)
        ranges = [size for x in inputs.values() for size in x.shape if isinstance(size, range)]
        requests = []
        for _ in range(min(distinct, max(_POOL_BYTES // max(nbytes, 1), 1))):
            sizes = {each: each[rng.integers(len(each))] for each in ranges}
            request = {name: x.draw(rng, sizes) for name, x in inputs.items()}
            if segments is not None:
                request["segment_ids"] = _segment_ids(rng, files.row_count(request), segments)
            requests.append(request)
        return cls(op, requests, k)

    @classmethod
    def read(
        cls, op: str, paths: Iterable[str | os.PathLike[str]], *, k: int | None = None, rows: int | None = None
    ) -> Self:
        """Each .npy or .npz file is one request, or is cut into requests of `rows` rows."""
        names = BUILT_IN_INPUTS.get(op, ())
        whole = [files.read_arrays(os.fspath(path), op, names[0] if len(names) == 1 else None) for path in paths]
        return cls(op, whole if rows is None else [part for request in whole for part in files.cut(request, rows)], k)

    @classmethod
    def read_text(
        cls, op: str, paths: Mapping[str, str | os.PathLike[str]], *, k: int | None = None, rows: int = 1
    ) -> Self:
        """Each input has a UTF-8 file, with one string a line. A request takes the next `rows` lines of each."""
        lines = {name: files.read_lines(os.fspath(path)) for name, path in paths.items()}
        if len(set(map(len, lines.values()))) > 1:
            counts = ", ".join(f"{paths[name]} has {len(own):,}" for name, own in lines.items())
            raise invalid(f"the files must have the same number of lines that are not blank, but {counts}")
        return cls(op, files.cut(lines, rows), k)

    def expected(self, position: int) -> Outputs | None:
        """The reference's answer to a request. None for a user's op, which has no reference."""
        if position not in self._expected:
            request = self.requests[position]
            if self.op == "top_k" and self.k is not None:
                self._expected[position] = dict(zip(("values", "indices"), reference.top_k(request["input"], self.k)))
            elif self.op == "segment_max":
                self._expected[position] = {"output": reference.segment_max(request["data"], request["segment_ids"])}
            elif self.op == "batch":
                self._expected[position] = {"output": request["input"]}
        return self._expected.get(position)

    @property
    def request_bytes(self) -> int:
        return sum(map(memory_bytes, self.requests[0].values()))

    def __str__(self) -> str:
        return label(self.op, self.requests, {self.k})


def _values(numbers: Iterable[int]) -> str:
    distinct = sorted(set(numbers))
    return "|".join(map(str, distinct)) if len(distinct) <= _MAX_LISTED else f"{distinct[0]}..{distinct[-1]}"


def label(op: str, requests: Iterable[Inputs], ks: Collection[int | None]) -> str:
    """Such as `top_k(input float32 [1, 100|5000], k=1..64)`, which names every size that varies."""
    alike: dict[tuple[str, DType, int], list[Array]] = {}
    for request in requests:
        for name, x in request.items():
            alike.setdefault((name, x.dtype, x.ndim), []).append(x)
    parts = []
    for (name, dtype, _), arrays in alike.items():
        parts.append(f"{name} {dtype_name(dtype)} [{', '.join(map(_values, zip(*(x.shape for x in arrays))))}]")
        if dtype.hasobject and (lengths := [len(string) for x in arrays for string in x.flat]):
            parts[-1] += f" of {_values(lengths)} bytes"
    if given := [k for k in ks if k is not None]:
        parts.append(f"k={_values(given)}")
    return f"{op}({', '.join(parts)})"
