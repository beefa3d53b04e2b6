"""What the unary RPCs and the stream both read from native messages."""

import functools
from collections.abc import Callable, Iterable, Mapping

from batchloom_proto import tensors
from batchloom_proto.errors import invalid
from batchloom_proto.tensors import Array, DType, Ragged, Shape
from batchloom_proto.v1 import batchloom_pb2 as pb
from batchloom_server.api.messages import Holes, Lifted
from batchloom_server.engine.requests import Ask
from batchloom_server.ops.base import Input, check_names

OpRequest = pb.TopKRequest | pb.SegmentMaxRequest | pb.CallRequest

_MAX_HOLLOW_BYTES = 512
_FLOAT_LISTS = {pb.FLOAT32: "float_values", pb.FLOAT64: "double_values"}
_TENSOR = pb.Tensor
TENSOR_HOLES: Holes = dict.fromkeys(
    (_TENSOR.CONTENT_FIELD_NUMBER, _TENSOR.FLOAT_VALUES_FIELD_NUMBER, _TENSOR.DOUBLE_VALUES_FIELD_NUMBER)
)
REQUEST_HOLES: Mapping[type[OpRequest], Holes] = {
    pb.TopKRequest: {pb.TopKRequest.INPUT_FIELD_NUMBER: TENSOR_HOLES},
    pb.SegmentMaxRequest: dict.fromkeys(
        (pb.SegmentMaxRequest.DATA_FIELD_NUMBER, pb.SegmentMaxRequest.SEGMENT_IDS_FIELD_NUMBER), TENSOR_HOLES
    ),
    pb.CallRequest: {pb.CallRequest.INPUTS_FIELD_NUMBER: {2: TENSOR_HOLES}},  # 2 is a map entry's value.
}


def op_of(request: OpRequest) -> str:
    if isinstance(request, pb.CallRequest):
        return request.op
    return "top_k" if isinstance(request, pb.TopKRequest) else "segment_max"


def tensors_of(request: OpRequest) -> dict[str, pb.Tensor]:
    if isinstance(request, pb.TopKRequest):
        return {"input": request.input}
    if isinstance(request, pb.SegmentMaxRequest):
        return {"data": request.data, "segment_ids": request.segment_ids}
    inputs = request.inputs
    check_names(inputs)
    return {name: inputs[name] for name in sorted(inputs)}


def is_low(priority: int) -> bool:
    if priority not in (pb.HIGH, pb.LOW):
        raise invalid(f"priority is {priority}; it must be HIGH or LOW")
    return priority == pb.LOW


def uses_lists(given: Iterable[pb.Tensor]) -> bool:
    """For tensors that have been read: whether to answer with value lists. Strings have no other form."""
    return any(tensor.dtype != pb.STRING and tensors.lists_used(tensor) for tensor in given)


def in_place(tensor: pb.Tensor, name: str, lifted: Lifted, leading: Shape = ()) -> Array | None:
    """The tensor's elements where they lie, if they were lifted and it holds nothing else."""
    if not lifted.unclaimed:
        return None
    dtype, shape, _ = tensors.layout(tensor, name)
    fields = tensor.ListFields()
    field, value = fields[-1]
    if len(fields) != 2 + bool(shape) or field.name not in ("content", _FLOAT_LISTS.get(tensor.dtype)):
        return None
    return lifted.array(value, dtype, (*leading, *shape), name)


def decode(tensor: pb.Tensor, name: str, lifted: Lifted) -> Array:
    found = in_place(tensor, name, lifted)
    return tensors.decode(tensor, name) if found is None else found


def _ask(request: OpRequest, specs: Iterable[tuple[str, DType, Shape]]) -> Ask:
    k = request.k if not isinstance(request, pb.SegmentMaxRequest) and request.HasField("k") else None
    outputs = tuple(request.outputs) if isinstance(request, pb.CallRequest) else ()
    return Ask(op_of(request), tuple(specs), k, outputs, request.batching_queue, is_low(request.priority))


@functools.lru_cache(16384)
def _ask_of_hollow(kind: str, hollow: bytes) -> Ask | None:
    """For a request whose contents have been taken out, if its tensors hold only layouts of numbers."""
    request, specs = getattr(pb, kind).FromString(hollow), []
    for name, tensor in tensors_of(request).items():
        dtype, shape, _ = tensors.layout(tensor, name)
        if dtype.hasobject or len(tensor.ListFields()) != 1 + bool(shape) or tensors.is_ragged(shape):
            return None
        specs.append((name, dtype, shape))
    return _ask(request, specs)


def read_request(
    request: OpRequest, count: int, lifted: Lifted, shared: Callable[[str, pb.Tensor], Input] | None = None
) -> tuple[Ask, dict[str, Input]]:
    """The ask and the inputs of `count` requests. `shared` reads a tensor that has `shared_offsets`."""
    given = tensors_of(request)
    inputs: dict[str, Input] = {}
    contents = [] if lifted.unclaimed else [tensor.content for tensor in given.values()]
    if contents and all(contents):
        for tensor in given.values():
            tensor.ClearField("content")
        hollow = request.SerializeToString()
        if len(hollow) <= _MAX_HOLLOW_BYTES and (ask := _ask_of_hollow(request.DESCRIPTOR.name, hollow)):
            for (name, dtype, shape), content in zip(ask.specs, contents):
                inputs[name] = tensors.from_bytes(content, dtype, shape, name, count)
            return ask, inputs
        for tensor, content in zip(given.values(), contents):
            tensor.content = content
    del contents
    for name, tensor in given.items():
        x = shared(name, tensor) if shared and tensor.shared_offsets else in_place(tensor, name, lifted, (count,))
        inputs[name] = tensors.decode_packed(tensor, name, count) if x is None else x
    specs = [(name, x.dtype, x.shape if isinstance(x, Ragged) else x.shape[1:]) for name, x in inputs.items()]
    return _ask(request, specs), inputs
