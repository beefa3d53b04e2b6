"""A form is everything about a request but its elements. Requests with one form travel together.

Requests are framed here, in pieces that are joined once. Filling in a message and encoding it would copy each
element three times.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from batchloom_client.arguments import Priority, as_int64, as_priority, as_text
from batchloom_client.results import CallResult, Result, SegmentMaxResult, TopKResult
from batchloom_proto import tensors
from batchloom_proto.tensors import Array, DType, Ragged, Shape
from batchloom_proto.v1 import batchloom_pb2 as pb
from batchloom_proto.wire import field_header

Encoded = tuple[int, Sequence[bytes | Array]]
"""Some fields of a message: their size, and their pieces."""

_CONTENT = pb.Tensor.CONTENT_FIELD_NUMBER
_MAX_FORMS = 4096
_forms: dict[tuple[Any, ...], Form] = {}


class Kind(NamedTuple):
    method: str
    field_in_calls: int
    request: type[pb.TopKRequest | pb.SegmentMaxRequest | pb.CallRequest]
    response: type[pb.TopKResponse | pb.SegmentMaxResponse | pb.CallResponse]
    result: type[Result]


_KINDS = {
    "top_k": Kind("TopK", pb.Calls.TOP_K_FIELD_NUMBER, pb.TopKRequest, pb.TopKResponse, TopKResult),
    "segment_max": Kind(
        "SegmentMax", pb.Calls.SEGMENT_MAX_FIELD_NUMBER, pb.SegmentMaxRequest, pb.SegmentMaxResponse, SegmentMaxResult
    ),
    "call": Kind("Call", pb.Calls.CALL_FIELD_NUMBER, pb.CallRequest, pb.CallResponse, CallResult),
}


def elements_of(arrays: Sequence[Any]) -> Encoded:
    """The fields of a Tensor that hold one input of each request: arrays of one dtype and shape, or one Ragged."""
    first = arrays[0]
    if isinstance(first, Ragged):
        lengths = pb.Tensor(row_lengths=first.lengths.tolist()).SerializeToString()
        size, pieces = elements_of([first.values])
        return len(lengths) + size, (lengths, *pieces)
    if first.dtype.hasobject:
        strings = pb.Tensor(string_values=[item for array in arrays for item in array.flat]).SerializeToString()
        return len(strings), (strings,)
    nbytes = first.nbytes * len(arrays)
    header = field_header(_CONTENT, nbytes)
    return len(header) + nbytes, (header, *arrays)


@dataclass(slots=True, eq=False)
class Form:
    kind: Kind
    op: str
    head: bytes
    """The request without its tensors."""
    inputs: list[tuple[int, bytes | None, bytes]]
    """Each tensor's field number, its encoded key if that field is a map, and its encoded dtype and shape."""
    nbytes: int
    """Of one request's elements. It is 0 if that varies, as with strings and rows of different lengths."""
    is_ragged: bool
    is_low: bool

    def encode(self, elements: Iterable[Encoded]) -> Encoded:
        """The request, given the fields that hold each tensor's elements."""
        pieces: list[bytes | Array] = [self.head]
        total = len(self.head)
        for (number, key, layout), (size, body) in zip(self.inputs, elements):
            start = layout if key is None else key + field_header(2, len(layout) + size) + layout
            start = field_header(number, len(start) + size) + start
            pieces.append(start)
            pieces += body
            total += len(start) + size
        return total, pieces


def form_of(*key: Any) -> Form:
    """The form for the arguments of `_new_form`, which are flat because this is looked up for every request."""
    try:
        return _forms[key]
    except KeyError, TypeError:  # What cannot be hashed is no valid argument either, and is refused by name.
        form = _new_form(*key)
    if len(_forms) >= _MAX_FORMS:
        _forms.clear()
    _forms[key] = form
    return form


def _new_form(
    kind_name: Literal["top_k", "segment_max", "call"],
    op: str,
    k: int | None,
    outputs: tuple[str, ...],
    queue: str,
    priority: Priority,
    *specs: Any,
) -> Form:
    """`specs` is each input's name, dtype and shape in turn."""
    kind = _KINDS[kind_name]
    request = kind.request(priority=as_priority(priority), batching_queue=as_text(queue, "batching_queue"))
    if isinstance(request, pb.CallRequest):
        request.op = as_text(op, "op")
        request.outputs.extend(outputs)
    if k is not None and not isinstance(request, pb.SegmentMaxRequest):
        request.k = as_int64(k, "k")
    inputs: list[tuple[str, DType, Shape]] = list(zip(specs[::3], specs[1::3], specs[2::3]))
    is_ragged = any(tensors.is_ragged(shape) for _, _, shape in inputs)
    varies = is_ragged or any(dtype.hasobject for _, dtype, _ in inputs)
    return Form(
        kind,
        op,
        head=request.SerializeToString(),
        inputs=[(*_place_of(name, kind), tensors.encoded_layout(dtype, shape)) for name, dtype, shape in inputs],
        nbytes=0 if varies else sum(dtype.itemsize * math.prod(shape) for _, dtype, shape in inputs),
        is_ragged=is_ragged,
        is_low=priority == "low",
    )


def _place_of(name: str, kind: Kind) -> tuple[int, bytes | None]:
    if kind.request is not pb.CallRequest:
        return kind.request.DESCRIPTOR.fields_by_name[name].number, None
    key = as_text(name, "an input's name").encode()
    # On the wire, a map's entry is a message with the key in field 1 and the value in field 2.
    return pb.CallRequest.INPUTS_FIELD_NUMBER, field_header(1, len(key)) + key
