"""Quick ways into and out of Protocol Buffers, for both codecs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from batchloom_proto.tensors import Array

MAX_VARINTS = 2**20
"""A longer list of integers is sent as raw bytes instead: each takes a step in Python, and up to 10 bytes."""


def field_header(number: int, length: int) -> bytes:
    """What precedes `length` bytes of a string, message or packed list whose field number is under 16.

    Serialized messages merge when they are joined, so with this a part that never changes is encoded only once.
    """
    header = [number << 3 | 2]
    while length > 127:
        header.append(length & 127 | 128)
        length >>= 7
    header.append(length)
    return bytes(header)


def list_as_array(listed: Sequence[Any], element: DTypeLike) -> Array:
    """A repeated field as an array. protobuf's own conversion is a plain copy, but takes microseconds to set up."""
    return np.array(listed[:] if len(listed) < 64 or np.dtype(element).hasobject else listed, element)
