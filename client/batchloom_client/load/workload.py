"""The requests of a load test: generated, or read from the user's files."""

import os
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from batchloom_client import reference
from batchloom_proto.errors import invalid, quoted
from batchloom_proto.tensors import Array, DType, canonical, checked_size, dtype_name, memory_bytes

Inputs = Mapping[str, Array]
Outputs = Mapping[str, Array]

BUILT_IN_INPUTS = {"top_k": ("input",), "segment_max": ("data", "segment_ids")}
DISTINCT = 64
"""Replaying one input would train the server's branch predictor and flatter it."""
_POOL_BYTES = 256 * 2**20
_MAX_REQUEST_BYTES = 2000 * 2**20


class Generated(NamedTuple):
    """Random elements. Floats are standard normal. Integers are from 0 to `below`, or else span their dtype."""

    shape: Sequence[int]
    dtype: DTypeLike = "float32"
    below: int | None = None

    def draw(self, rng: np.random.Generator) -> Array:
        dtype: DType = np.dtype(self.dtype)
        if dtype.kind == "b":
            return rng.integers(2, size=self.shape, dtype=bool)
        if dtype.kind not in "iu":
            return rng.standard_normal(self.shape, np.float64 if dtype.itemsize > 4 else np.float32).astype(dtype)
        limits = np.iinfo(dtype)
        if self.below is not None and not 0 < self.below <= limits.max + 1:
            raise invalid(f"integers below {self.below} cannot be drawn as {dtype.name}")
        low, high = (limits.min, limits.max) if self.below is None else (0, self.below - 1)
        drawn: Array = rng.integers(low, high, self.shape, dtype, endpoint=True)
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
        nbytes = sum(checked_size(tuple(x.shape), name) * np.dtype(x.dtype).itemsize for name, x in inputs.items())
        if nbytes > _MAX_REQUEST_BYTES:
            raise invalid(f"one request would have {nbytes} bytes; a message holds at most {_MAX_REQUEST_BYTES}")
        rng = np.random.default_rng(seed)
        requests = []
        for _ in range(min(distinct, max(_POOL_BYTES // max(nbytes, 1), 1))):
            request = {name: x.draw(rng) for name, x in inputs.items()}
            if segments is not None:
                request["segment_ids"] = _segment_ids(rng, _rows(request), segments)
            requests.append(request)
        return cls(op, requests, k)

    @classmethod
    def read(
        cls, op: str, paths: Iterable[str | os.PathLike[str]], *, k: int | None = None, rows: int | None = None
    ) -> Self:
        """Each .npy or .npz file is one request, or is cut into requests of `rows` rows."""
        whole = [_read(op, os.fspath(path)) for path in paths]
        return cls(op, whole if rows is None else [part for request in whole for part in _cut(request, rows)], k)

    def expected(self, position: int) -> Outputs | None:
        """The reference's answer to a request. None for a user's op, which has no reference."""
        if position not in self._expected:
            request = self.requests[position]
            if self.op == "top_k" and self.k is not None:
                self._expected[position] = dict(zip(("values", "indices"), reference.top_k(request["input"], self.k)))
            elif self.op == "segment_max":
                self._expected[position] = {"output": reference.segment_max(request["data"], request["segment_ids"])}
        return self._expected.get(position)

    @property
    def request_bytes(self) -> int:
        return sum(map(memory_bytes, self.requests[0].values()))

    def __str__(self) -> str:
        parts = [f"{name} {dtype_name(x.dtype)} {list(x.shape)}" for name, x in self.requests[0].items()]
        return f"{self.op}({', '.join(parts + [f'k={self.k}'] * (self.k is not None))})"


def _rows(request: Inputs) -> int:
    counts = {name: x.shape[:1] for name, x in request.items()}
    if len(set(counts.values())) != 1 or () in counts.values():
        shapes = {name: list(x.shape) for name, x in request.items()}
        raise invalid(f"the inputs have shapes {quoted(shapes)}; they must all have the same number of rows")
    return len(next(iter(request.values())))


def _read(op: str, path: str) -> Inputs:
    try:
        with open(path, "rb") as file:
            loaded = np.load(file, allow_pickle=False)
            arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        # numpy takes any other kind of file for a pickle, and suggests loading it unsafely.
        reason = "it is another kind of file, or holds Python objects" if "pickle" in str(error) else error
        raise invalid(f"{path} cannot be read as .npy or .npz: {reason}") from None
    if op == "top_k" and len(arrays) == 1:
        return {"input": arrays.popitem()[1]}
    if "" in arrays:
        raise invalid(f"{path} has no names; {op} needs an .npz file with an array for each input")
    return arrays


def _cut(request: Inputs, rows: int) -> list[Inputs]:
    parts: list[Inputs] = []
    for start in range(0, _rows(request), rows):
        part = {name: x[start : start + rows] for name, x in request.items()}
        if (ids := part.get("segment_ids")) is not None and ids.dtype.kind in "iu":
            part["segment_ids"] = ids - ids[0]
        parts.append(part)
    return parts
