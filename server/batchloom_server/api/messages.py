"""Parses protobuf messages without copying their tensors' elements, and writes replies as pieces.

Before a message is parsed, each field of raw elements is lifted out of it and a short token put in its place. The
protocol's reader then exchanges a token for a view of the original bytes.
"""

import functools
import itertools
import math
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError, Message

from batchloom_proto.errors import BatchloomError, invalid
from batchloom_proto.tensors import Array, DType, Shape
from batchloom_proto.wire import field_header

Holes = Mapping[int, "Holes | None"]
"""By field number: None for a field that may be lifted, or the holes of the message that it holds."""
Piece = bytes | Array

# A token is text, and a whole number of floats or doubles. A caller who cannot guess it cannot forge one.
_SECRET = secrets.token_hex(10).encode()
_TOKEN_BYTES = 24
_MAX_FIELDS = 2048  # Walking is slow in Python, so whatever lies beyond these is left to the parser.
_FIXED_SIZES = {1: 8, 5: 4}


def parse[M: Message](kind: type[M], raw: bytes) -> M:
    try:
        return kind.FromString(raw)
    except DecodeError:
        raise invalid(f"the request's {len(raw)} bytes are not a valid {kind.DESCRIPTOR.full_name}") from None


def _varint(raw: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte = raw[at]
        at += 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, at
    raise IndexError


class Lifted:
    """The fields that were taken out of one message."""

    def __init__(self, raw: bytes = b"") -> None:
        self.raw = raw
        self.unclaimed: dict[bytes, tuple[int, int]] = {}
        self.claimed: dict[str, tuple[int, int]] = {}
        """Where each tensor lies that was read in place, by the name that its reader gave."""
        self._fields_left = _MAX_FIELDS

    def skeleton(self, holes: Holes, least: int) -> bytes:
        """The message with a token for each of those fields that has at least `least` bytes."""
        try:
            return self._lift(0, len(self.raw), holes, least) or self.raw
        except IndexError:
            self.unclaimed.clear()
            return self.raw

    def _lift(self, at: int, end: int, holes: Holes, least: int) -> bytes | None:
        raw, pieces, kept = self.raw, [], at
        while at < end and self._fields_left > 0:
            self._fields_left -= 1
            field, tag = at, raw[at]
            tag, at = (tag, at + 1) if tag < 128 else _varint(raw, at)
            if tag & 7 in _FIXED_SIZES:
                at += _FIXED_SIZES[tag & 7]
                continue
            if tag & 7 not in (0, 2):
                break
            length, body = (raw[at], at + 1) if raw[at] < 128 else _varint(raw, at)
            at = body + length if tag & 7 else body
            if not (tag & 7 and length >= least and at <= end and tag >> 3 in holes):
                continue
            if (inner := holes[tag >> 3]) is None:
                token = b"%b%04d" % (_SECRET, len(self.unclaimed))
                self.unclaimed[token] = (body, at)
            elif not (token := self._lift(body, at, inner, least) or b""):
                continue
            pieces += [raw[kept:field], field_header(tag >> 3, len(token)), token]
            kept = at
        return b"".join([*pieces, raw[kept:end]]) if pieces else None

    def view(self, token: bytes, name: str) -> memoryview | None:
        """What a field held, if it holds a token now."""
        if len(token) != _TOKEN_BYTES or token not in self.unclaimed:
            return None
        start, end = self.claimed[name] = self.unclaimed.pop(token)
        return memoryview(self.raw)[start:end]

    def array(self, value: bytes | Sequence[float], dtype: DType, shape: Shape, name: str) -> Array | None:
        """The same for raw numbers, or for a list of floats of `dtype`. The array is read-only and may be unaligned."""
        if not isinstance(value, bytes):
            value = np.array(value[:], dtype).tobytes() if len(value) * dtype.itemsize == _TOKEN_BYTES else b""
        view = self.view(value, name)
        if view is None:
            return None
        if dtype.hasobject or min(shape, default=0) < 0 or len(view) != math.prod(shape) * dtype.itemsize:
            raise invalid("the elements do not fit the shape")  # The second reading will say how.
        return np.ndarray(shape, dtype, view)


def read_in_place[M: Message, T](
    kind: type[M], raw: bytes, holes: Holes, least: int, read: Callable[[M, Lifted], T]
) -> tuple[T, Lifted]:
    """What `read` makes of a message. It must have no effects, for anything unusual is read again as it came."""
    lifted = Lifted(raw)
    skeleton = lifted.skeleton(holes, least) if len(raw) >= least else raw
    if lifted.unclaimed:
        try:
            result = read(kind.FromString(skeleton), lifted)
            if not lifted.unclaimed:
                return result, lifted
        except DecodeError, BatchloomError:
            pass
    lifted = Lifted()
    return read(parse(kind, raw), lifted), lifted


def each_share(output: Array, count: int) -> Sequence[Piece]:
    """The raw elements of each of the `count` requests whose outputs follow each other."""
    if count == 1:
        return (output,)
    raw = output.tobytes()
    size = len(raw) // count
    return [raw[start : start + size] for start in range(0, len(raw), size)] if size else [b""] * count


def joined(count: int, columns: Iterable[bytes | Iterable[Any]]) -> list[bytes]:
    """`count` messages. A column is a piece that they all have, or gives one piece for each."""
    each = [itertools.repeat(column, count) if isinstance(column, bytes) else column for column in columns]
    return list(map(b"".join, zip(*each)))


@functools.lru_cache(4096)
def map_entry_head(number: int, key: str, size: int) -> bytes:
    """What precedes a message of `size` bytes that is the value for `key` in a map field."""
    name = key.encode()
    entry = field_header(1, len(name)) + name + field_header(2, size)
    return field_header(number, len(entry) + size) + entry


def id_varint(id: int) -> bytes:
    """A request's id as a varint, which always has eight bytes."""
    id = id & 0xFFFFFFF | id >> 28 << 32
    id = id & 0x00003FFF00003FFF | (id & 0x0FFFC0000FFFC000) << 2
    return (id & 0x007F007F007F007F | (id & 0x3F803F803F803F80) << 1 | 0x0080808080808080).to_bytes(8, "little")
