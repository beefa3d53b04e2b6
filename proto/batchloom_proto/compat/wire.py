"""Lists of values, for both codecs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from batchloom_proto.tensors import Array

MAX_VARINTS = 2**20
"""A longer list of integers is sent as raw bytes instead: each takes a step in Python, and up to 10 bytes."""


def list_as_array(listed: Sequence[Any], element: DTypeLike) -> Array:
    """A repeated field as an array. protobuf's own conversion is a plain copy, but takes microseconds to set up."""
    return np.array(listed[:] if len(listed) < 64 or np.dtype(element).hasobject else listed, element)
