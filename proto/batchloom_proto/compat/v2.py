"""ndarrays to and from Open Inference Protocol tensors, for both ends. Decoding trusts nothing."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from batchloom_proto import tensors
from batchloom_proto.compat import inference_pb2 as pb
from batchloom_proto.compat.wire import MAX_VARINTS, list_as_array
from batchloom_proto.errors import invalid, quoted
from batchloom_proto.tensors import Array, DType, Shape

if TYPE_CHECKING:
    Tensor = pb.ModelInferRequest.InferInputTensor | pb.ModelInferResponse.InferOutputTensor

SERVICE = "inference.GRPCInferenceService"

DTYPES: dict[str, DType] = {
    "FP16": np.dtype(np.float16),
    "BF16": tensors.BFLOAT16,
    "FP32": np.dtype(np.float32),
    "FP64": np.dtype(np.float64),
    **{f"{kind}{bits}": np.dtype(f"{kind.lower()}{bits}") for kind in ("INT", "UINT") for bits in (8, 16, 32, 64)},
    "BOOL": np.dtype(np.bool_),
    "BYTES": tensors.STRING,
}
_DATATYPES = {dtype: name for name, dtype in DTYPES.items()}

# For each datatype that has a list in `contents`: its name, and the type of its elements.
_LISTS: dict[str, tuple[str, type]] = {
    "BOOL": ("bool_contents", np.bool_),
    **dict.fromkeys(("INT8", "INT16", "INT32"), ("int_contents", np.int32)),
    "INT64": ("int64_contents", np.int64),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), ("uint_contents", np.uint32)),
    "UINT64": ("uint64_contents", np.uint64),
    "FP32": ("fp32_contents", np.float32),
    "FP64": ("fp64_contents", np.float64),
    "BYTES": ("bytes_contents", object),
}


def datatype(dtype: DType, field: str) -> str:
    if dtype not in _DATATYPES:
        raise invalid(f"{field} is {dtype.name}, for which the Open Inference Protocol has no datatype")
    return _DATATYPES[dtype]


def dtype_of(datatype: str, field: str) -> DType:
    if datatype not in DTYPES:
        raise invalid(f"{field} has datatype {quoted(datatype)}; it needs one of {', '.join(DTYPES)}")
    return DTYPES[datatype]


def layout(tensor: Tensor) -> tuple[DType, Shape]:
    """A tensor's dtype and shape, without touching its elements."""
    field, shape = quoted(tensor.name), tuple(tensor.shape[:])
    dtype = dtype_of(tensor.datatype, field)
    tensors.checked_size(shape, field)
    return dtype, shape


def from_raw(content: bytes, dtype: DType, shape: Shape, field: str) -> Array:
    """One entry of raw contents as an array, which may be read-only."""
    if not dtype.hasobject:
        return tensors.from_bytes(content, dtype, shape, field)[0, ...]
    strings: list[bytes] = []
    size, end = math.prod(shape), 0
    while end < len(content) and len(strings) < size:
        start = end + 4
        end = start + int.from_bytes(content[end:start], "little")
        strings.append(content[start:end])
    if end != len(content) or len(strings) != size:
        raise invalid(f"{field} is BYTES {list(shape)}, so it needs {size} strings, each after its 4-byte length")
    return np.array(strings, object).reshape(shape)


def to_raw(array: Array) -> bytes:
    if array.dtype.hasobject:
        return b"".join([len(string).to_bytes(4, "little") + string for string in array.flat])
    return array.tobytes()


def from_list(tensor: Tensor) -> Array:
    """A tensor whose elements are in its `contents`."""
    (dtype, shape), field = layout(tensor), quoted(tensor.name)
    used = [descriptor.name for descriptor, _ in tensor.contents.ListFields()]
    if not used and 0 in shape:
        return np.empty(shape, dtype)
    if tensor.datatype not in _LISTS:
        raise invalid(f"{field} is {tensor.datatype}, which travels only in raw_input_contents")
    name, element = _LISTS[tensor.datatype]
    if used not in ([], [name]):
        raise invalid(f"{field} is {tensor.datatype} and sets {' and '.join(used)}; set only {name}")
    listed = getattr(tensor.contents, name)
    if len(listed) != math.prod(shape):
        raise invalid(f"{field} has {len(listed)} {name}, but shape {list(shape)} needs {math.prod(shape)}")
    return tensors.narrowed(list_as_array(listed, element), dtype, field).reshape(shape)


def fits_list(array: Array) -> bool:
    return _DATATYPES.get(array.dtype) in _LISTS and array.size <= MAX_VARINTS


def describe(tensor: Tensor, name: str, dtype: DType, shape: Shape) -> None:
    tensor.name, tensor.datatype = name, datatype(dtype, quoted(name))
    tensor.shape.extend(shape)


def to_list(tensor: Tensor, name: str, array: Array) -> None:
    """Fill an empty `tensor` from an array for which `fits_list` holds."""
    describe(tensor, name, array.dtype, array.shape)
    tensors.fill_list(tensor.contents, _LISTS[tensor.datatype][0], array.ravel())


def check_raw_count(described: Sequence[Tensor], count: int) -> None:
    """Raw contents serve every tensor of a message, or none."""
    if count != len(described):
        raise invalid(f"there are {count} raw contents for {len(described)} tensors; give one each or none")
    for tensor in described:
        if tensor.contents.ListFields():
            raise invalid(f"{quoted(tensor.name)} has both contents and raw contents; use only one")


def infer_request(
    model: str, inputs: Mapping[str, Array], parameters: Mapping[str, bool | int | str] = {}, id: str = ""
) -> pb.ModelInferRequest:
    """A request with raw contents, from arrays in native byte order."""
    request = pb.ModelInferRequest(model_name=model, id=id)
    for name, array in inputs.items():
        describe(request.inputs.add(), name, array.dtype, array.shape)
        request.raw_input_contents.append(to_raw(array))
    for name, value in parameters.items():
        kind = "bool_param" if isinstance(value, bool) else "string_param" if isinstance(value, str) else "int64_param"
        setattr(request.parameters[name], kind, value)
    return request


def outputs_of(response: pb.ModelInferResponse) -> dict[str, Array]:
    """A reply's outputs, whether they came as raw contents or as lists."""
    if not response.raw_output_contents:
        return {tensor.name: from_list(tensor) for tensor in response.outputs}
    return {
        tensor.name: from_raw(content, *layout(tensor), tensor.name)
        for tensor, content in zip(response.outputs, response.raw_output_contents, strict=True)
    }


def plain_values(parameters: Mapping[str, pb.InferParameter]) -> dict[str, bool | int | float | str | None]:
    return {
        name: getattr(parameter, kind) if (kind := parameter.WhichOneof("parameter_choice")) else None
        for name, parameter in parameters.items()
    }


def parameters_of(response: pb.ModelInferResponse) -> dict[str, bool | int | float | str | None]:
    """A reply's parameters. From batchloom, they are the receipt."""
    return plain_values(response.parameters)
