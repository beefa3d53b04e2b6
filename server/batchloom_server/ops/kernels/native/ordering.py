"""Integers that compare as the values do, so that no kernel needs floating point.

SegmentMax compares keys. A key stands for exactly one bit pattern: -0 is below +0, and the NaNs lie in a fixed order
above infinity.

TopK compares ranks, in which both zeros tie and so do all NaNs. A score is a rank before those ties are settled.
It is cheaper, and settling keeps the order, so a scan takes the maximum of scores and settles only that.
"""

from ..layout import Encoding
from .machine import inlined
from .simd import Vector, full, minimum, where


@inlined
def key_of(bits: Vector, encoding: Encoding) -> Vector:
    # Flipping the magnitude of a negative float leaves the negative NaNs lowest. Subtracting wraps them to the top.
    return (bits ^ ((bits < 0) & encoding.magnitude_mask)) + (encoding.unsigned_offset - encoding.mantissa_mask)


@inlined
def bits_of_key(key: Vector, encoding: Encoding) -> Vector:
    flipped = key - (encoding.unsigned_offset - encoding.mantissa_mask)
    return flipped ^ ((flipped < 0) & encoding.magnitude_mask)


@inlined
def score_of(bits: Vector, encoding: Encoding) -> Vector:
    if encoding.mantissa_mask:
        # Negative floats are mirrored so that -inf is the lowest integer and their NaNs wrap around to the others.
        return where(bits < 0, full(bits, encoding.magnitude_mask - encoding.mantissa_mask) - bits, bits)
    return bits + encoding.unsigned_offset


@inlined
def settle(scores: Vector, encoding: Encoding) -> Vector:
    """The ranks for these scores."""
    if encoding.mantissa_mask:
        lowest_nan, minus_zero = encoding.magnitude_mask - encoding.mantissa_mask + 1, ~encoding.mantissa_mask
        return where(scores == minus_zero, 0, minimum(scores, lowest_nan))
    return scores


@inlined
def may_tie(score: int, encoding: Encoding) -> bool:
    """Whether a different score has the same rank."""
    return bool(encoding.mantissa_mask) and (score == 0 or score > encoding.magnitude_mask - encoding.mantissa_mask)
