"""Files through which a stream's client passes large tensors.

The server makes each file itself, so it opens no path that a caller chose. It never maps one: it reads rows into its
own buffers, so a client that truncates or rewrites its region changes only its own requests.
"""

import contextlib
import math
import os
import secrets
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from batchloom_proto.errors import invalid
from batchloom_proto.tensors import Array, DType, Shape
from batchloom_server.ops import kernels


class Region:
    """An empty file for the client to fill. Its memory is freed when the last request that refers to it ends."""

    def __init__(self, directory: str, mode: int) -> None:
        self.path = Path(directory, f"batchloom-{secrets.token_hex(16)}").absolute()
        self._descriptor = os.open(self.path, os.O_RDONLY | os.O_CREAT | os.O_EXCL, 0o600)
        weakref.finalize(self, os.close, self._descriptor)
        os.fchmod(self._descriptor, mode)

    def unlink(self) -> None:
        with contextlib.suppress(OSError):
            self.path.unlink()

    def read_into(self, out: Array, offset: int, field: str) -> None:
        if offset + out.nbytes >= 2**62 or os.preadv(self._descriptor, [out], offset) != out.nbytes:
            raise invalid(f"{field} needs {out.nbytes} bytes at offset {offset}, past the end of its shared memory")

    def read_parts(self, out: Array, offsets: Sequence[int]) -> int:
        """Like `read_into` for each equal part of `out`, but it stops at one that fails. Returns how many were read."""
        return kernels.read_parts(self._descriptor, np.array(offsets, np.uint64).view(np.int64), out)


class SharedRows:
    """The rows of several requests, each of which starts at its own offset in a region."""

    def __init__(self, region: Region, field: str, offsets: Sequence[int], dtype: DType, shape: Shape) -> None:
        self.dtype = dtype
        self.shape = shape
        self._region = region
        self._field = field
        self._offsets = offsets
        self._rows_each = shape[0] // len(offsets)
        self._row_bytes = dtype.itemsize * math.prod(shape[1:])

    def reshape(self, shape: Shape, /) -> SharedRows:
        return SharedRows(self._region, self._field, self._offsets, self.dtype, shape)

    def read_into(self, out: Array, first_row: int) -> None:
        (first, row), whole = divmod(first_row, self._rows_each), len(out) // self._rows_each
        filled = 0
        if whole > 1 and not row and kernels.is_loaded():  # An op that needs no kernel does not wait for them.
            offsets = self._offsets[first : first + whole]
            filled = self._region.read_parts(out[: whole * self._rows_each], offsets) * self._rows_each
        self._read_each(out, first_row, filled)

    def _read_each(self, out: Array, first_row: int, filled: int) -> None:
        while filled < len(out):
            request, row = divmod(first_row + filled, self._rows_each)
            part = out[filled : filled + self._rows_each - row]
            self._region.read_into(part, self._offsets[request] + row * self._row_bytes, self._field)
            filled += len(part)

    def copy(self) -> Array:
        out = np.empty(self.shape, self.dtype)
        self.read_into(out, 0)
        return out
