"""What numba's Python lacks for scalar code: raw memory, the fields of an ndarray, and bit counting."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

type Pointer = Any  # to signed integers of one width; pointer[i] reads and writes them

BYTE, INT32, INT64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
# Nothing here needs numba's rewrite passes, which take a tenth of the build.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True, "no_rewrites": True}

malloc = types.ExternalFunction("malloc", types.CPointer(types.int8)(types.intp))
free = types.ExternalFunction("free", types.void(types.CPointer(types.int8)))
pread = types.ExternalFunction("pread", types.intp(types.intc, types.CPointer(types.int8), types.intp, types.int64))


def compiled[Function: Callable[..., Any]](function: Function) -> Function:
    """Makes a function callable from compiled code. It is compiled once for each combination of argument types."""
    return cast(Function, register_jitable(**_OPTIONS)(function))


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `compiled`, for a function that must cost no call."""
    return cast(Function, register_jitable(forceinline=True, **_OPTIONS)(function))


def primitive(define: Callable[..., tuple[Any, Callable[..., Any]]]) -> Callable[..., Any]:
    """Defines an operation in LLVM IR.

    `define` takes a typing context and numba types. It returns a signature, and a function that emits the IR from a
    builder and the arguments.
    """

    def typed(context: Any, *argument_types: Any) -> tuple[Any, Callable[..., Any]]:
        signature, emit = define(context, *argument_types)
        return signature, lambda _context, builder, _signature, arguments: emit(builder, *arguments)

    return cast(Callable[..., Any], intrinsic(functools.wraps(define)(typed)))


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}"), arguments)


def _element_type(pointer: Any) -> Any:
    return ir.IntType(pointer.dtype.bitwidth)


def _bytes_in(builder: Any, pointer: Any, count: Any) -> Any:
    return builder.mul(count, INT64(pointer.dtype.bitwidth // 8))


@primitive
def advance(_: Any, pointer: Any, count: Any) -> Any:
    """A pointer `count` elements further on."""
    return pointer(pointer, types.int64), lambda builder, start, offset: builder.gep(start, [offset])


@primitive
def view_as(_: Any, pointer: Any, element: Any) -> Any:
    """The same address as a pointer to `element`: an integer type, or the elements of another pointer."""
    result = types.CPointer(element.dtype)
    return result(pointer, element), lambda builder, start, _: builder.bitcast(
        start, _element_type(result).as_pointer()
    )


def stack_space(size: int) -> Callable[..., Any]:
    """A function that gives `size` bytes, which last until its caller returns."""

    def allocate(_: Any) -> Any:
        def emit(builder: Any) -> Any:
            space = cgutils.alloca_once(builder, BYTE, size=size)
            space.align = 64
            return space

        return types.CPointer(types.int8)(), emit

    return primitive(allocate)


@primitive
def is_null(_: Any, pointer: Any) -> Any:
    return types.boolean(pointer), cgutils.is_null


@primitive
def element_bytes(_: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda builder, _: _bytes_in(builder, pointer, INT64(1))


@primitive
def lowest(_: Any, pointer: Any) -> Any:
    """The lowest number that an element can hold."""
    return types.int64(pointer), lambda *_: INT64(pointer.dtype.minval)


@primitive
def copy(_: Any, target: Any, source: Any, count: Any) -> Any:
    def emit(builder: Any, to: Any, start: Any, elements: Any) -> None:
        cgutils.raw_memcpy(builder, to, start, _bytes_in(builder, target, elements), 1)

    return types.void(target, target, types.int64), emit


@primitive
def clear(_: Any, target: Any, count: Any) -> Any:
    def emit(builder: Any, start: Any, elements: Any) -> None:
        cgutils.memset(builder, start, _bytes_in(builder, target, elements), 0)

    return types.void(target, types.int64), emit


@primitive
def prefetch(_: Any, pointer: Any, index: Any) -> Any:
    """Asks for an element to be brought into the cache. It need not exist."""

    def emit(builder: Any, start: Any, offset: Any) -> None:
        address = builder.bitcast(builder.gep(start, [offset]), BYTE.as_pointer())
        for_reading, keep_close, as_data = INT32(0), INT32(3), INT32(1)
        call_llvm(builder, "prefetch.p0", ir.VoidType(), address, for_reading, keep_close, as_data)

    return types.void(pointer, types.int64), emit


@primitive
def trailing_zeros(_: Any, number: Any) -> Any:
    return types.int64(types.int64), lambda builder, bits: builder.cttz(bits, cgutils.false_bit)


@primitive
def count_ones(_: Any, number: Any) -> Any:
    return types.int64(types.int64), lambda builder, bits: builder.ctpop(bits)


@primitive
def bit_length(_: Any, number: Any) -> Any:
    """Of the number read as unsigned."""
    return types.int64(types.int64), lambda builder, bits: builder.sub(INT64(64), builder.ctlz(bits, cgutils.false_bit))


@primitive
def shift_unsigned(_: Any, number: Any, places: Any) -> Any:
    """Shifts right, bringing in zeros."""
    return types.int64(types.int64, types.int64), lambda builder, bits, by: builder.lshr(bits, by)


def _array_field(position: int, result: Any) -> Callable[..., Any]:
    """Reads a field of numpy's PyArrayObject, whose layout is part of numpy's stable ABI.

    Asking for an array's address from Python costs more than a small kernel does. The caller holds a reference to
    the array throughout, so the GIL is not needed.
    """

    def field(_: Any, array: Any) -> Any:
        def emit(builder: Any, start: Any) -> Any:
            address = builder.gep(start, [INT64(object.__basicsize__ + position * ctypes.sizeof(ctypes.c_void_p))])
            return builder.load(builder.bitcast(address, _element_type(result).as_pointer().as_pointer()))

        return result(array), emit

    return primitive(field)


data_of = _array_field(0, types.CPointer(types.int8))
shape_of = _array_field(2, types.CPointer(types.intp))
