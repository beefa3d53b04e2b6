"""Vectors of signed integers for numba, in portable LLVM IR. LLVM maps them onto the registers that the CPU has.

Vectors support + - * & ^ and comparisons, lane by lane; arithmetic wraps around. The right operand may be a
scalar, which stands for a vector full of it. A comparison gives a mask: a vector with -1 where it holds, else 0.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from .machine import INT32, INT64, call_llvm, primitive

type Vector = Any


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, bits: int, lanes: int) -> None:
        self.bits, self.lanes = bits, lanes
        super().__init__(f"v{lanes}i{bits}")  # as LLVM spells it in the names of its intrinsics

    @property
    def llvm(self) -> Any:
        return ir.VectorType(ir.IntType(self.bits), self.lanes)


register_model(VectorType)(lambda manager, vector: models.PrimitiveModel(manager, vector, vector.llvm))


def _operand_type(operand: Any) -> Any:
    return operand if isinstance(operand, VectorType) else types.int64


def _spread(builder: Any, value: Any, vector: Any) -> Any:
    """`value` if it is a vector already, and otherwise a vector full of it."""
    if isinstance(value.type, ir.VectorType):
        return value
    first = builder.insert_element(vector(None), builder.trunc(value, vector.element), INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(INT32, vector.count)(None))


def _holds(builder: Any, mask: Any) -> Any:
    return builder.icmp_signed("<", mask, mask.type(None))


def _define_operator(function: Callable[..., Any], emit: Callable[..., Any]) -> None:
    def result_type(left: Any, right: Any) -> Any:
        return left(left, _operand_type(right)) if isinstance(left, VectorType) else None

    def lower(_context: Any, builder: Any, _signature: Any, operands: Any) -> Any:
        left, right = operands
        return emit(builder, left, _spread(builder, right, left.type))

    type_callable(function)(lambda _: result_type)
    for right_type in (VectorType, types.int64):
        lower_builtin(function, VectorType, right_type)(lower)


def _comparison(symbol: str) -> Callable[..., Any]:
    return lambda builder, left, right: builder.sext(builder.icmp_signed(symbol, left, right), left.type)


for _function, _emit in {
    operator.add: ir.IRBuilder.add,
    operator.sub: ir.IRBuilder.sub,
    operator.mul: ir.IRBuilder.mul,
    operator.and_: ir.IRBuilder.and_,
    operator.xor: ir.IRBuilder.xor,
    operator.lt: _comparison("<"),
    operator.le: _comparison("<="),
    operator.eq: _comparison("=="),
    operator.ge: _comparison(">="),
    operator.gt: _comparison(">"),
}.items():
    _define_operator(_function, _emit)


def _lane_by_lane(instruction: str) -> Callable[..., Any]:
    def operation(_: Any, left: Any, right: Any) -> Any:
        def emit(builder: Any, a: Any, b: Any) -> Any:
            return call_llvm(builder, f"{instruction}.{left.name}", a.type, a, _spread(builder, b, a.type))

        return left(left, _operand_type(right)), emit

    return primitive(operation)


def _across_lanes(instruction: str) -> Callable[..., Any]:
    def operation(_: Any, vector: Any) -> Any:
        def emit(builder: Any, value: Any) -> Any:
            name = f"vector.reduce.{instruction}.{vector.name}"
            return builder.sext(call_llvm(builder, name, value.type.element, value), INT64)

        return types.int64(vector), emit

    return primitive(operation)


maximum, minimum = _lane_by_lane("smax"), _lane_by_lane("smin")
largest_lane, smallest_lane = _across_lanes("smax"), _across_lanes("smin")


@primitive
def fold_maximum(_: Any, vector: Any) -> Any:
    """The maximum of a vector's four quarters, lane by lane."""
    quarter = VectorType(vector.bits, vector.lanes // 4)

    def emit(builder: Any, value: Any) -> Any:
        selector = ir.VectorType(INT32, quarter.lanes)
        starts = range(0, vector.lanes, quarter.lanes)
        parts = [builder.shuffle_vector(value, value, selector([*range(s, s + quarter.lanes)])) for s in starts]
        return functools.reduce(lambda a, b: call_llvm(builder, f"smax.{quarter.name}", a.type, a, b), parts)

    return quarter(vector), emit


@primitive
def widen(_: Any, vector: Any) -> Any:
    """The same numbers in 64-bit lanes."""
    wide = VectorType(64, vector.lanes)
    return wide(vector), lambda builder, value: builder.sext(value, wide.llvm)


def _lane_numbers(lanes_for_element_bytes: Callable[[int], int]) -> Callable[..., Any]:
    def lane_numbers(_: Any, pointer: Any) -> Any:
        bits = pointer.dtype.bitwidth
        vector = VectorType(bits, lanes_for_element_bytes(bits // 8))
        return vector(pointer), lambda *_: vector.llvm(list(range(vector.lanes)))

    return primitive(lane_numbers)


def lanes_by_count(count: int) -> Callable[..., Any]:
    """A function from a pointer to the vector 0, 1, ... count - 1 of its element type.

    Such a vector, called `lanes` throughout, also tells `load` and `full` what type of vector to make.
    """
    return _lane_numbers(lambda _: count)


def lanes_by_size(vector_bytes: int) -> Callable[..., Any]:
    """Like `lanes_by_count`, with as many lanes as fill `vector_bytes`."""
    return _lane_numbers(lambda element_bytes: vector_bytes // element_bytes)


@primitive
def lane_count(_: Any, vector: Any) -> Any:
    return types.int64(vector), lambda *_: INT64(vector.lanes)


@primitive
def first_lane(_: Any, vector: Any) -> Any:
    return types.int64(vector), lambda builder, value: builder.sext(builder.extract_element(value, INT32(0)), INT64)


@primitive
def full(_: Any, lanes: Any, number: Any) -> Any:
    return lanes(lanes, types.int64), lambda builder, _, value: _spread(builder, value, lanes.llvm)


@primitive
def where(_: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    def emit(builder: Any, condition: Any, *choices: Any) -> Any:
        return builder.select(_holds(builder, condition), *(_spread(builder, one, mask.llvm) for one in choices))

    return mask(mask, _operand_type(chosen), _operand_type(otherwise)), emit


@primitive
def bits_of(_: Any, mask: Any) -> Any:
    """A mask as an integer, with lane 0 in the lowest bit."""

    def emit(builder: Any, value: Any) -> Any:
        return builder.zext(builder.bitcast(_holds(builder, value), ir.IntType(mask.lanes)), INT64)

    return types.int64(mask), emit


def _address(builder: Any, start: Any, index: Any, vector: Any) -> Any:
    return builder.bitcast(builder.gep(start, [index]), vector.llvm.as_pointer())


@primitive
def load(_: Any, pointer: Any, index: Any, lanes: Any) -> Any:
    def emit(builder: Any, start: Any, offset: Any, _: Any) -> Any:
        return builder.load(_address(builder, start, offset, lanes), align=1)

    return lanes(pointer, types.int64, lanes), emit


@primitive
def load_within(_: Any, pointer: Any, index: Any, limit: Any, lanes: Any) -> Any:
    """Like `load`, but touches no element from `limit` on. Those lanes hold arbitrary values."""

    def emit(builder: Any, start: Any, offset: Any, end: Any, _: Any) -> Any:
        address, readable = _address(builder, start, offset, lanes), builder.sub(end, offset)
        spare, usual_case = cgutils.alloca_once(builder, lanes.llvm), builder.block
        with builder.if_then(builder.icmp_signed("<", readable, INT64(lanes.lanes)), likely=False):
            builder.store(lanes.llvm(None), spare)
            cgutils.raw_memcpy(builder, spare, address, readable, lanes.bits // 8)
            rare_case = builder.block
        source = builder.phi(address.type)
        source.add_incoming(address, usual_case)
        source.add_incoming(spare, rare_case)
        return builder.load(source, align=1)

    return lanes(pointer, types.int64, types.int64, lanes), emit


@primitive
def store(_: Any, pointer: Any, index: Any, vector: Any) -> Any:
    def emit(builder: Any, start: Any, offset: Any, value: Any) -> None:
        builder.store(value, _address(builder, start, offset, vector), align=1)

    return types.void(pointer, types.int64, vector), emit
