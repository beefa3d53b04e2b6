"""ndarrays to and from TensorFlow's TensorProto. Decoding trusts nothing."""

import functools
import math

import numpy as np

from batchloom_proto import tensors
from batchloom_proto.compat import tensorflow_pb2 as pb
from batchloom_proto.compat.wire import MAX_VARINTS, list_as_array
from batchloom_proto.errors import invalid
from batchloom_proto.tensors import Array, DType, Shape
from batchloom_proto.wire import field_header

# For each DataType: the numpy type, its list, and the type of that list's elements.
_TYPES: dict[int, tuple[DType, str, DType]] = {
    code: (np.dtype(dtype), name, np.dtype(element))
    for code, dtype, name, element in (
        (pb.DT_HALF, "float16", "half_val", "int32"),
        (pb.DT_BFLOAT16, tensors.BFLOAT16, "half_val", "int32"),
        (pb.DT_FLOAT, "float32", "float_val", "float32"),
        (pb.DT_DOUBLE, "float64", "double_val", "float64"),
        (pb.DT_INT8, "int8", "int_val", "int32"),
        (pb.DT_INT16, "int16", "int_val", "int32"),
        (pb.DT_INT32, "int32", "int_val", "int32"),
        (pb.DT_INT64, "int64", "int64_val", "int64"),
        (pb.DT_UINT8, "uint8", "int_val", "int32"),
        (pb.DT_UINT16, "uint16", "int_val", "int32"),
        (pb.DT_UINT32, "uint32", "uint32_val", "uint32"),
        (pb.DT_UINT64, "uint64", "uint64_val", "uint64"),
        (pb.DT_BOOL, "bool", "bool_val", "bool"),
        (pb.DT_COMPLEX64, "complex64", "scomplex_val", "float32"),
        (pb.DT_COMPLEX128, "complex128", "dcomplex_val", "float64"),
        (pb.DT_STRING, tensors.STRING, "string_val", tensors.STRING),
    )
}
CODES = {dtype: pb.DataType.ValueType(code) for code, (dtype, _, _) in _TYPES.items()}
_LISTS = {name: pb.TensorProto.DESCRIPTOR.fields_by_name[name].number for _, name, _ in _TYPES.values()}


@functools.lru_cache(1024)
def _layout(code: int, shape: Shape, field: str) -> tuple[DType, Shape]:
    if code not in _TYPES:
        raise invalid(f"{field} has dtype {code}; it needs one of {', '.join(pb.DataType.keys()[1:])}")
    tensors.checked_size(shape, field)
    return _TYPES[code][0], shape


def layout(tensor: pb.TensorProto, field: str) -> tuple[DType, Shape]:
    """A tensor's dtype and shape, without touching its elements."""
    shape = tensor.tensor_shape
    if shape.unknown_rank:
        raise invalid(f"{field} has unknown_rank; it needs a shape")
    return _layout(tensor.dtype, tuple([dim.size for dim in shape.dim[:]]), field)


def decoded_bytes(tensor: pb.TensorProto, dtype: DType, shape: Shape) -> int:
    """The size that `decode` will give a tensor of this layout. A short list can stand for any number of elements."""
    size = math.prod(shape)
    if not dtype.hasobject:
        return size * dtype.itemsize
    lengths = list(map(len, tensor.string_val)) or [0]
    return size * dtype.itemsize + sum(lengths) + max(size - len(lengths), 0) * lengths[-1]


def decode(tensor: pb.TensorProto, dtype: DType, shape: Shape, field: str) -> Array:
    """The tensor as an array, which may be read-only. Check `decoded_bytes` first."""
    if content := tensor.tensor_content:
        if dtype.hasobject:
            raise invalid(f"{field} is DT_STRING and sets tensor_content; set string_val")
        return tensors.from_bytes(content, dtype, shape, field)[0, ...]
    values, size = _listed(tensor, field), math.prod(shape)
    if len(values) == size:
        return values.reshape(shape)
    if len(values) > size:
        raise invalid(f"{field} lists {len(values)} values, but shape {list(shape)} has room for {size}")
    filled = np.empty(size, dtype)
    filled[: len(values)] = values
    filled[len(values) :] = values[-1:] if len(values) else b"" if dtype.hasobject else 0
    return filled.reshape(shape)


def _listed(tensor: pb.TensorProto, field: str) -> Array:
    dtype, name, element = _TYPES[tensor.dtype]
    listed = getattr(tensor, name)
    # TensorFlow would read zeros here, which is never what was meant.
    if not listed and (others := [other for other in _LISTS if getattr(tensor, other)]):
        raise invalid(f"{field} is {pb.DataType.Name(tensor.dtype)} and sets {others[0]}; set {name}")
    values = list_as_array(listed, element)
    if name == "half_val":
        return values.astype(np.uint16).view(dtype)  # As in TensorFlow, the upper 16 bits do not count.
    if dtype.kind == "c":
        if len(values) % 2:
            raise invalid(f"{field} has {len(values)} {name}; each number needs two, real then imaginary")
        return values.view(dtype)
    return values if element == dtype else tensors.narrowed(values, dtype, field)


def encode_shape(message: pb.TensorShapeProto, shape: Shape) -> None:
    message.SetInParent()  # A scalar has a shape too.
    for extent in shape:
        message.dim.add(size=extent)


@functools.lru_cache(1024)
def listed_head(dtype: DType, shape: Shape) -> tuple[bytes, int | None]:
    """A tensor without its elements, and the field that takes their bytes as they are, if one is to.

    A packed list of floats is their bytes, which keeps every bit of a NaN. A very long list of integers goes as
    tensor_content.
    """
    tensor = pb.TensorProto(dtype=CODES[dtype])
    encode_shape(tensor.tensor_shape, shape)
    _, name, element = _TYPES[tensor.dtype]
    is_long = math.prod(shape) > MAX_VARINTS and not dtype.hasobject
    field = _LISTS[name] if element.kind == "f" else pb.TensorProto.TENSOR_CONTENT_FIELD_NUMBER if is_long else None
    return tensor.SerializeToString(), field


def listed(rows: Array) -> list[bytes]:
    """For each row of a matrix that is not of floats: its elements, as the list that follows `listed_head`."""
    name = _TYPES[CODES[rows.dtype]][1]
    tensor = pb.TensorProto()
    values, encoded = getattr(tensor, name), []
    for row in (rows.view(np.uint16) if name == "half_val" else rows).tolist():
        values.extend(row)
        encoded.append(tensor.SerializeToString())
        del values[:]
    return encoded


def encode(tensor: pb.TensorProto, array: Array, *, as_list: bool) -> None:
    """Fill an empty `tensor` from a C-contiguous array."""
    head, field = listed_head(array.dtype, array.shape)
    if not (as_list or array.dtype.hasobject):
        field = pb.TensorProto.TENSOR_CONTENT_FIELD_NUMBER
    elements = [field_header(field, array.nbytes), array] if field else listed(array.reshape(1, -1))
    tensor.MergeFromString(b"".join([head, *elements]))
