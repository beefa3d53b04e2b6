"""ndarray to Tensor and back. Decoding trusts nothing, and names the field in every error."""

import functools
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from google.protobuf.message import Message
from numpy.typing import NDArray

from batchloom_proto.errors import invalid, quoted
from batchloom_proto.v1 import batchloom_pb2 as pb
from batchloom_proto.wire import field_header

Array = NDArray[Any]
DType = np.dtype[Any]
Shape = tuple[int, ...]

STRING: DType = np.dtype(object)  # An array of `bytes`.
MAX_RANK = 30  # numpy 1.x stops at 32 dimensions, and packing adds one.

_CODES_BY_NAME = {name.lower(): code for name, code in pb.DataType.items() if code}
_PLAIN_DTYPES = frozenset(np.dtype(name) for name in _CODES_BY_NAME.keys() - {"bfloat16", "string"})

# Importing ml_dtypes can take longer than all the rest of a client, so these are made when they are first asked for.
BFLOAT16: DType
DTYPES: dict[int, DType]
CODES: dict[DType, pb.DataType.ValueType]
REAL_DTYPES: frozenset[DType]
"""The 12 dtypes of TopK and SegmentMax."""

_LIST_DTYPES = {
    "float_values": np.float32,
    "double_values": np.float64,
    "int_values": np.int64,
    "uint_values": np.uint64,
    "bool_values": np.bool_,
    "string_values": object,
}
_STRING_OVERHEAD_BYTES = 48  # The pointer and the header of a `bytes` object.


@functools.cache
def _dtype_of(code: int) -> DType:
    if code == pb.BFLOAT16:
        import ml_dtypes

        bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
        return bfloat16
    return STRING if code == pb.STRING else np.dtype(pb.DataType.Name(pb.DataType.ValueType(code)).lower())


if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in ("BFLOAT16", "DTYPES", "CODES", "REAL_DTYPES"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        dtypes = {code: _dtype_of(code) for code in _CODES_BY_NAME.values()}
        globals().update(
            BFLOAT16=dtypes[pb.BFLOAT16],
            DTYPES=dtypes,
            CODES={dtype: code for code, dtype in dtypes.items()},
            REAL_DTYPES=frozenset(dtype for code, dtype in dtypes.items() if code <= pb.UINT64),
        )
        return globals()[name]


@dataclass(frozen=True, slots=True)
class Ragged:
    """Rows whose dimension 1 differs. Row i is the next `lengths[i]` entries of `values`."""

    values: Array
    lengths: Array

    @property
    def dtype(self) -> DType:
        return self.values.dtype

    @property
    def shape(self) -> Shape:
        return (len(self.lengths), -1, *self.values.shape[1:])

    def rows(self) -> list[Array]:
        """Views of `values`."""
        ends = self.lengths.cumsum().tolist()
        return [self.values[start:end] for start, end in zip([0, *ends], ends)]


def is_ragged(shape: Shape) -> bool:
    return shape[1:2] == (-1,)


def dtype_name(dtype: DType) -> str:
    return "string" if dtype == STRING else dtype.name


def memory_bytes(array: Array | Ragged) -> int:
    """Like `nbytes`, but counting the strings that an object array points to."""
    if isinstance(array, Ragged):
        return memory_bytes(array.values) + array.lengths.nbytes
    if array.dtype.hasobject:
        return sum(map(len, array.flat)) + array.size * _STRING_OVERHEAD_BYTES
    return array.nbytes


def _as_strings(array: Array, field: str) -> Array:
    strings = [item.encode(errors="surrogateescape") if isinstance(item, str) else item for item in array.flat]
    for item in strings:
        if not isinstance(item, bytes):
            raise invalid(f"{field} holds {quoted(item)}; an array of objects must hold only bytes or str")
    return np.array(list(map(bytes, strings)), object).reshape(array.shape)


def _as_array(value: Any) -> Array:
    # Whoever holds a PyTorch tensor has imported it. Another thread may be only part of the way through doing so.
    torch: Any = sys.modules.get("torch")
    torch_tensor: Any = getattr(torch, "Tensor", ())
    if isinstance(value, torch_tensor):
        if value.dtype == torch.bfloat16:  # PyTorch does not know that numpy can hold it.
            return _as_array(value.detach().view(torch.int16)).view(_dtype_of(pb.BFLOAT16))
        return np.asarray(value.numpy(force=True))
    first = value
    for _ in range(MAX_RANK):
        if not (isinstance(first, list | tuple) and first):
            break
        first = first[0]
    if isinstance(first, torch_tensor):
        return np.array([_as_array(item) for item in value])
    # numpy's own string types drop trailing zero bytes, and give every string the room of the longest.
    array = np.asarray(value, object if isinstance(first, str | bytes) else None)
    return np.asarray(value, object) if array.dtype.kind in "SU" and not isinstance(value, np.ndarray) else array


def canonical(value: Any, field: str) -> Array:
    """A PyTorch tensor or anything that numpy can view, as a C-contiguous, native-order array that a Tensor carries."""
    if type(value) is np.ndarray and value.dtype in _PLAIN_DTYPES and value.flags.c_contiguous:
        return value
    try:
        array = _as_array(value)
    except Exception as error:
        raise invalid(f"{field} cannot be read as an array: {error}") from None
    if array.dtype.kind in "OSUT":
        return _as_strings(array, field)
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    if dtype not in _PLAIN_DTYPES and dtype != _dtype_of(pb.BFLOAT16):
        raise invalid(f"{field} has dtype {array.dtype}, which a tensor cannot carry")
    return np.asarray(array, dtype, order="C")


def _check_rank(rank: int, field: str) -> None:
    if rank > MAX_RANK:
        raise invalid(f"{field} has rank {rank}; the most is {MAX_RANK}")


def checked_size(shape: Shape, field: str) -> int:
    """The element count of a shape that a caller sent."""
    _check_rank(len(shape), field)
    if any(extent < 0 for extent in shape):
        raise invalid(f"{field} has shape {list(shape)}; dimensions must not be negative")
    # numpy refuses such shapes even when another dimension is 0.
    if math.prod(filter(None, shape)) >= 2**46:
        raise invalid(f"{field} has shape {list(shape)}; its dimensions must multiply to less than 2^46")
    return math.prod(shape)


@functools.lru_cache(1024)
def _layout(code: int, shape: Shape, field: str) -> tuple[DType, Shape, int]:
    if code not in _CODES_BY_NAME.values():
        problem = f"has dtype {code}" if code else "is missing or has no dtype"
        raise invalid(f"{field} {problem}; it needs one of {', '.join(pb.DataType.keys()[1:])}")
    return _dtype_of(code), shape, checked_size(shape, field)


def _row_lengths(tensor: pb.Tensor, shape: Shape, field: str) -> tuple[Array, Shape]:
    """A ragged tensor's lengths, and the shape of its values."""
    count = len(tensor.row_lengths)
    if not is_ragged(shape) or count != shape[0]:
        rule = "dimensions must not be negative, except that with a length for each row, dimension 1 is -1"
        raise invalid(f"{field} has shape {list(shape)} and {count} row_lengths; {rule}")
    lengths = np.fromiter(tensor.row_lengths, np.int64, count)
    if count and lengths.min() < 0:
        raise invalid(f"{field} has {lengths.min()} among its row_lengths; they must not be negative")
    # A sum of floats cannot wrap round, and is exact for any total that `checked_size` lets through.
    return lengths, (int(lengths.sum(dtype=np.float64)), *shape[2:])


def layout(tensor: pb.Tensor, field: str) -> tuple[DType, Shape, int]:
    """A tensor's dtype, shape and element count, without touching its elements. A ragged one is (rows, -1, ...)."""
    extents = tensor.shape
    _check_rank(len(extents), field)
    shape = tuple(extents[:])
    if is_ragged(shape) or tensor.row_lengths:
        dtype, _, size = _layout(tensor.dtype, _row_lengths(tensor, shape, field)[1], field)
        return dtype, shape, size
    return _layout(tensor.dtype, shape, field)


def from_bytes(content: bytes, dtype: DType, shape: Shape, field: str, count: int = 1) -> Array:
    """A read-only view, of shape [count, *shape], of little-endian elements."""
    needed = count * math.prod(shape) * dtype.itemsize
    if len(content) != needed:
        each = f" for each of {count} tags" if count > 1 else ""
        raise invalid(f"{field} has {len(content)} bytes, but {dtype.name} {list(shape)}{each} needs {needed}")
    return np.ndarray((count, *shape), dtype, content)


def narrowed(values: Array, dtype: DType, field: str) -> Array:
    """Listed values as `dtype`. Floats are rounded; an integer that does not fit is refused."""
    if dtype.kind in "iu" and values.size:
        limits = np.iinfo(dtype)
        for extreme in (int(values.min()), int(values.max())):
            if not limits.min <= extreme <= limits.max:
                raise invalid(f"{field} holds {extreme}, which does not fit {dtype.name}")
    with np.errstate(over="ignore", invalid="ignore"):
        return values.astype(dtype, copy=False)


def _list_fields(dtype: DType) -> Sequence[str]:
    """The value lists that can hold this dtype, the natural one first."""
    if dtype.kind in "iu":
        return ("int_values", "uint_values") if dtype.kind == "i" else ("uint_values", "int_values")
    if dtype.kind in "bO":
        return ("bool_values",) if dtype.kind == "b" else ("string_values",)
    is_double = dtype in (np.float64, np.complex128)
    return ("double_values", "float_values") if is_double else ("float_values", "double_values")


def _part_dtype(dtype: DType) -> DType:
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype


def lists_used(tensor: pb.Tensor) -> list[str]:
    """This copies any content, so it is for tensors that have none, or have been decoded."""
    return [field.name for field, _ in tensor.ListFields() if field.name in _LIST_DTYPES]


def decode_packed(tensor: pb.Tensor, field: str, count: int) -> Array | Ragged:
    """The tensors of `count` requests, as one array of shape [count, *shape], or one request's Ragged."""
    dtype, shape, _ = layout(tensor, field)
    if not is_ragged(shape):
        return _elements(tensor, dtype, shape, field, count)
    if count > 1:
        raise invalid(f"{field} has row_lengths and {count} tags; rows of different lengths take one tag an entry")
    lengths, shape = _row_lengths(tensor, shape, field)
    return Ragged(_elements(tensor, dtype, shape, field, 1, has_lengths=bool(len(lengths)))[0], lengths)


def _elements(
    tensor: pb.Tensor, dtype: DType, shape: Shape, field: str, count: int, has_lengths: bool = False
) -> Array:
    content = tensor.content
    # With the content gone, anything left beside the layout shows in the field count, at little cost.
    tensor.ClearField("content")
    if len(tensor.ListFields()) == 1 + bool(shape) + has_lengths and not dtype.hasobject:
        return from_bytes(content, dtype, shape, field, count)
    if tensor.shared_offsets:
        raise invalid(f"{field} has shared_offsets, which need a stream with a shared-memory region")
    accepted = _list_fields(dtype)
    used = ["content"] * bool(content) + lists_used(tensor) or [accepted[0]]
    if len(used) > 1 or used[0] not in accepted:
        raise invalid(f"{field} is {dtype_name(dtype)} and sets {' and '.join(used)}; set only {accepted[0]}")
    listed = getattr(tensor, used[0])
    needed = count * math.prod(shape) * (2 if dtype.kind == "c" else 1)
    if len(listed) != needed:
        raise invalid(f"{field} has {len(listed)} {used[0]}, but shape {list(shape)} needs {needed}")
    values: Array = np.array(listed[:], _LIST_DTYPES[used[0]])
    return narrowed(values, _part_dtype(dtype), field).view(dtype).reshape(count, *shape)


def decode(tensor: pb.Tensor, field: str) -> Array:
    """The tensor as an array, which may be read-only. Takes the content out of `tensor`. It must not be ragged."""
    dtype, shape, _ = layout(tensor, field)
    if is_ragged(shape):
        raise invalid(f"{field} has row_lengths, which only the `pad` inputs of an op may have")
    return _elements(tensor, dtype, shape, field, 1)[0, ...]


def decode_reply(tensor: pb.Tensor, count: int) -> Array | Ragged:
    """Like `decode_packed`, for what the server sent: writable, and without the checks that numpy makes anyway."""
    dtype, shape = _dtype_of(tensor.dtype), tensor.shape[:]
    if not (dtype.hasobject or -1 in shape):
        return np.ndarray((count, *shape), dtype, bytearray(tensor.content))
    decoded = decode_packed(tensor, "an output", count)
    return Ragged(decoded.values.copy(), decoded.lengths) if isinstance(decoded, Ragged) else decoded


@functools.lru_cache(1024)
def encoded_layout(dtype: DType, shape: Shape) -> bytes:
    return pb.Tensor(dtype=_CODES_BY_NAME[dtype_name(dtype)], shape=shape).SerializeToString()


def encode_layout(tensor: pb.Tensor, dtype: DType, shape: Shape) -> None:
    tensor.MergeFromString(encoded_layout(dtype, shape))  # Quicker than filling a repeated field.


def encode_elements(tensor: pb.Tensor, arrays: Sequence[Array]) -> None:
    """Give `tensor` the elements of C-contiguous arrays of its dtype and shape, one array after another."""
    if arrays[0].dtype.hasobject:
        for array in arrays:
            tensor.string_values.extend(array.flat)
    else:
        tensor.content = b"".join(arrays)


def fill_list(message: Message, name: str, values: Array) -> None:
    """Fill a repeated field from a vector of its elements' type. A packed list of floats is simply their bytes."""
    if values.dtype.kind == "f":
        header = field_header(message.DESCRIPTOR.fields_by_name[name].number, values.nbytes)
        message.MergeFromString(b"".join((header, values)))
    else:
        getattr(message, name).extend(values.tolist())


def encode(tensor: pb.Tensor, array: Array | Ragged, *, as_list: bool = False) -> None:
    """Fill an empty `tensor` from a C-contiguous array, as bytes or as the value list for its dtype."""
    encode_layout(tensor, array.dtype, array.shape)
    if isinstance(array, Ragged):
        tensor.row_lengths.extend(array.lengths.tolist())
        array = array.values
    if as_list:
        name = _list_fields(array.dtype)[0]
        fill_list(tensor, name, array.ravel().view(_part_dtype(array.dtype)).astype(_LIST_DTYPES[name], copy=False))
    else:
        encode_elements(tensor, (array,))
