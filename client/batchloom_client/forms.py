"""A form is everything about a request but its elements. Requests with one form travel together."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from batchloom_client.results import CallResult, Result, SegmentMaxResult, TopKResult
from batchloom_proto import tensors
from batchloom_proto.errors import invalid, quoted
from batchloom_proto.tensors import Array, DType, Shape
from batchloom_proto.v1 import batchloom_pb2 as pb
from batchloom_proto.wire import field_header

Priority = Literal["high", "low"]
Kind = Literal["top_k", "segment_max", "call"]
OpRequest = pb.TopKRequest | pb.SegmentMaxRequest | pb.CallRequest

_RESULTS: dict[Kind, type[Result]] = {"top_k": TopKResult, "segment_max": SegmentMaxResult, "call": CallResult}
_REQUEST_FIELDS = {"top_k": pb.Calls.TOP_K_FIELD_NUMBER, "segment_max": pb.Calls.SEGMENT_MAX_FIELD_NUMBER}
_INPUT_FIELDS = {
    "input": pb.TopKRequest.INPUT_FIELD_NUMBER,
    "data": pb.SegmentMaxRequest.DATA_FIELD_NUMBER,
    "segment_ids": pb.SegmentMaxRequest.SEGMENT_IDS_FIELD_NUMBER,
}
_MAX_FORMS = 4096
_forms: dict[tuple[Any, ...], "Form"] = {}


def as_int64(value: Any, field: str) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise invalid(f"{field}={quoted(value)} must be an integer") from None
    if not -(2**63) <= number < 2**63:
        raise invalid(f"{field}={quoted(number)} does not fit 64 bits")
    return int(number)


def as_text(value: Any, field: str) -> str:
    if not isinstance(value, str) or value.encode(errors="replace").decode() != value:
        raise invalid(f"{field}={quoted(value)} must be a string of valid Unicode")
    return value


def as_priority(value: Any) -> pb.Priority.ValueType:
    if value not in ("high", "low"):
        raise invalid(f'priority={quoted(value)} must be "high" or "low"')
    return pb.LOW if value == "low" else pb.HIGH


@dataclass(slots=True, eq=False)
class Form:
    kind: Kind
    op: str
    names: tuple[str, ...]
    template: pb.Calls
    result: type[Result]
    nbytes: int
    """Of one request's elements, unless it has strings."""
    has_strings: bool
    is_low: bool

    def request_in(self, calls: pb.Calls) -> OpRequest:
        request: OpRequest = getattr(calls, self.kind)
        return request

    def tensors_in(self, calls: pb.Calls) -> list[pb.Tensor]:
        if self.kind == "call":
            return [calls.call.inputs[name] for name in self.names]
        return [getattr(self.request_in(calls), name) for name in self.names]

    def fill(self, calls: pb.Calls, requests: Sequence[Sequence[Array]]) -> None:
        """Write the elements of some requests into a copy of the template."""
        for tensor, arrays in zip(self.tensors_in(calls), zip(*requests)):
            tensors.encode_elements(tensor, arrays)

    def pieces(self, calls: pb.Calls, requests: Sequence[Sequence[Array]]) -> tuple[int, list[bytes | Array]]:
        """The size and the pieces of `calls` as `fill` would leave it. Filling and encoding would copy more."""
        if self.kind == "call" or self.has_strings:  # Map entries do not merge, and strings are not content.
            self.fill(calls, requests)
            whole = calls.SerializeToString()
            return len(whole), [whole]
        pieces: list[bytes | Array] = []
        size = 0
        for name, arrays in zip(self.names, zip(*requests)):
            nbytes = arrays[0].nbytes * len(arrays)
            header = field_header(pb.Tensor.CONTENT_FIELD_NUMBER, nbytes)
            header = field_header(_INPUT_FIELDS[name], len(header) + nbytes) + header
            pieces += header, *arrays
            size += len(header) + nbytes
        head = calls.SerializeToString() + field_header(_REQUEST_FIELDS[self.kind], size)
        return len(head) + size, [head, *pieces]


def form_of(*key: Any) -> Form:
    """The form for the arguments of `_new_form`, which are flat because this is looked up for every request."""
    try:
        return _forms[key]
    except (KeyError, TypeError):  # What cannot be hashed is no valid argument either, and is refused by name.
        form = _new_form(*key)
    if len(_forms) >= _MAX_FORMS:
        _forms.clear()
    _forms[key] = form
    return form


def _new_form(kind: Kind, op: str, k: int | None, queue: str, priority: Priority, *specs: str | DType | Shape) -> Form:
    """`specs` is each input's name, dtype and shape in turn."""
    inputs: list[tuple[str, DType, Shape]] = list(zip(*[iter(specs)] * 3))
    form = Form(
        kind,
        as_text(op, "op"),
        names=tuple(as_text(name, "an input's name") for name, _, _ in inputs),
        template=pb.Calls(),
        result=_RESULTS[kind],
        nbytes=sum(dtype.itemsize * math.prod(shape) for _, dtype, shape in inputs),
        has_strings=any(dtype.hasobject for _, dtype, _ in inputs),
        is_low=priority == "low",
    )
    request = form.request_in(form.template)
    request.priority = as_priority(priority)
    request.batching_queue = as_text(queue, "batching_queue")
    if isinstance(request, pb.CallRequest):
        request.op = op
    if k is not None and not isinstance(request, pb.SegmentMaxRequest):
        request.k = as_int64(k, "k")
    for tensor, (_, dtype, shape) in zip(form.tensors_in(form.template), inputs):
        tensors.encode_layout(tensor, dtype, shape)
    return form
