"""Integers that compare as the values do, so that no kernel needs floating point.

A key belongs to exactly one bit pattern: -0 is below +0, and the NaNs lie in a fixed order above infinity.
A rank is a key with TopK's ties applied: both zeros share one rank, and so do all NaNs.
"""

from ..layout import Order
from .machine import inlined
from .simd import Vector, minimum


@inlined
def key_of(bits: Vector, order: Order) -> Vector:
    return (bits ^ ((bits < 0) & order.negative_flip)) + order.bias


@inlined
def bits_of_key(key: Vector, order: Order) -> Vector:
    flipped = key - order.bias
    return flipped ^ ((flipped < 0) & order.negative_flip)


@inlined
def rank_of_key(key: Vector, order: Order) -> Vector:
    return minimum(key, order.lowest_nan) + ((key == order.minus_zero) & (order.plus_zero - order.minus_zero))
