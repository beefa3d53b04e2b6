"""What the Python side and the machine code agree on. It imports no numba, so a running server need not."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

ELEMENT_BYTES = (1, 2, 4, 8)
# SegmentMax writes a narrow row as a whole vector of up to this size, so its output needs room after the end.
OUTPUT_SLACK_BYTES = 64
_MANTISSA_BITS = {"float16": 10, "bfloat16": 7, "float32": 23, "float64": 52}


class Encoding(NamedTuple):
    """What a dtype's bits mean, when they are read as a signed integer.

    It is data rather than code so that all the dtypes of one width share one compiled kernel.
    """

    magnitude_mask: int  # for a float, every bit but the sign; 0 for an integer
    mantissa_mask: int  # also the number of NaNs of each sign; 0 for an integer
    unsigned_offset: int  # moves an unsigned integer into the signed range; otherwise 0


@functools.cache
def encoding_of(dtype: np.dtype[Any]) -> NDArray[np.int64]:
    """The fields of a dtype's Encoding, as the machine code takes them."""
    sign_bit = 1 << (8 * dtype.itemsize - 1)
    if dtype.isnative and dtype.kind in "iu":
        return np.array(Encoding(0, 0, -sign_bit if dtype.kind == "u" else 0), np.int64)
    if dtype.isnative and dtype.name in _MANTISSA_BITS:
        return np.array(Encoding(sign_bit - 1, (1 << _MANTISSA_BITS[dtype.name]) - 1, 0), np.int64)
    raise ValueError(f"the kernels take native-endian integers and floats of up to 64 bits, not {dtype}")
