"""What the Python side and the machine code agree on. It imports no numba, so a running server need not."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

ELEMENT_BYTES = (1, 2, 4, 8)
# SegmentMax writes a narrow row as a whole vector of up to this size, so its output needs room after the end.
OUTPUT_SLACK_BYTES = 64


class Encoding(NamedTuple):
    """What a dtype's bits mean, when they are read as a signed integer.

    It is data rather than code so that all the dtypes of one width share one compiled kernel.
    """

    magnitude_mask: int  # for a float, every bit but the sign; 0 for an integer
    mantissa_mask: int  # also the number of NaNs of each sign; 0 for an integer
    unsigned_offset: int  # moves an unsigned integer into the signed range; otherwise 0

    @classmethod
    def of(cls, dtype: np.dtype[Any]) -> "Encoding":
        sign_bit = 1 << (8 * dtype.itemsize - 1)
        if dtype.kind in "iu":
            return cls(0, 0, -sign_bit if dtype.kind == "u" else 0)
        return cls(sign_bit - 1, (1 << int(ml_dtypes.finfo(dtype).nmant)) - 1, 0)
