"""The client's side of a stream's shared-memory region."""

import contextlib
import mmap
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from batchloom_proto.tensors import Array

MIN_BYTES = 16 * 1024
"""Smaller requests are faster on the socket, where many share one copy."""
_CAPACITY = 512 * 2**20  # Of address space. Memory is taken only as it is first used.
_KEPT_BYTES = 64 * 2**20  # An idle region gives back what it holds beyond this.


class Region:
    """Hands out blocks, reusing the most recently freed of each size, which are the likeliest to be in the cache."""

    def __init__(self, path: Path) -> None:
        """Raises OSError if the file cannot be reached from here."""
        # The server chose the path, so take only what can be nothing but the empty file that it made for us.
        if not re.fullmatch("batchloom-[0-9a-f]{32}", path.name):
            raise OSError(f"{path} is not a region")
        self._file = open(os.open(path, os.O_RDWR | os.O_NOFOLLOW), "r+b", buffering=0)  # noqa: SIM115
        try:
            if os.fstat(self._file.fileno()).st_size:
                raise OSError(f"{path} is already in use")
            self._file.truncate(_CAPACITY)
            self._map = mmap.mmap(self._file.fileno(), _CAPACITY)
        except OSError:
            self._file.close()
            raise
        with contextlib.suppress(OSError):  # The server removes it too, but may be killed first.
            path.unlink()
        self._free: dict[int, list[int]] = defaultdict(list)
        self._end = 0
        self._backed = 0
        self._blocks: dict[int, tuple[int, int]] = {}  # Each tag's offset and size.

    def close(self) -> None:
        self._map.close()
        self._file.close()

    def write(self, tag: int, arrays: Sequence[Array], nbytes: int) -> int | None:
        """Copy arrays, of `nbytes` in all, one after another into a block. Its offset, or None if there is no room."""
        step = max(4096, 1 << nbytes.bit_length() >> 4)
        size = -(-nbytes // step) * step
        free = self._free[size]
        if free:
            offset = free.pop()
        elif self._extend(size):
            offset = self._end - size
        else:
            return None
        self._blocks[tag] = offset, size
        self._map.seek(offset)
        for array in arrays:
            self._map.write(array)
        return offset

    def free(self, tags: Iterable[int]) -> None:
        """The server has replied to these, so any blocks of theirs can be written again."""
        if not self._blocks:
            return
        for tag in tags:
            if block := self._blocks.pop(tag, None):
                self._free[block[1]].append(block[0])
        if not self._blocks:
            self._free.clear()
            self._end = 0
            if self._backed > _KEPT_BYTES:
                self._file.truncate(_KEPT_BYTES)
                self._file.truncate(_CAPACITY)
                self._backed = _KEPT_BYTES

    def _extend(self, size: int) -> bool:
        end = self._end + size
        if end > _CAPACITY:
            return False
        if end > self._backed:
            try:
                # Touching a page that a full tmpfs cannot supply would kill the process with SIGBUS.
                os.posix_fallocate(self._file.fileno(), self._backed, end - self._backed)
            except OSError:
                return False
            self._backed = end
        self._end = end
        return True
