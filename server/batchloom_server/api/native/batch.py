"""Batch, Unbatch and UnbatchGrad."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from batchloom_proto import tensors
from batchloom_proto.errors import BatchloomError, invalid, quoted
from batchloom_proto.v1 import batchloom_pb2 as pb
from batchloom_proto.wire import SERVICE
from batchloom_server.api.calls import Call, Methods, Unary
from batchloom_server.api.messages import Lifted, parse
from batchloom_server.api.native.messages import TENSOR_HOLES, decode, is_low, uses_lists
from batchloom_server.api.native.replies import UnaryReplier, tensor_field
from batchloom_server.api.submitting import Reading, Watcher
from batchloom_server.api.unary import UnaryAdapter
from batchloom_server.engine.core import Engine
from batchloom_server.engine.requests import Ask, specs_of
from batchloom_server.ops.batch.batchers import BatcherChoice, Scope
from batchloom_server.ops.batch.rendezvous import Done, Rendezvous, Slice, Waiter
from batchloom_server.settings.schema import Batching

_MAX_NAME_LENGTH = 256
_MAX_TIMEOUT_MICROS = 2**31 - 1
_OUTPUT_PLACE = (pb.UnbatchResponse.UNBATCHED_TENSOR_FIELD_NUMBER, None)  # UnbatchGradResponse's is the same.


def _name(field: str, value: str) -> str:
    if len(value) > _MAX_NAME_LENGTH:
        raise invalid(f"{field} {quoted(value)} is too long; the most is {_MAX_NAME_LENGTH} characters")
    return value


def _scope(request: pb.BatchRequest | pb.UnbatchRequest | pb.UnbatchGradRequest) -> Scope:
    if not request.shared_name:
        raise invalid("shared_name is empty; callers see each other's rows, so they opt in by giving the same name")
    return _name("container", request.container), _name("shared_name", request.shared_name)


class _BatchAdapter(UnaryAdapter[pb.BatchRequest]):
    kind = pb.BatchRequest
    holes = {pb.BatchRequest.IN_TENSORS_FIELD_NUMBER: TENSOR_HOLES}  # noqa: RUF012

    def read(self, request: pb.BatchRequest, lifted: Lifted) -> Reading:
        scope, queue = _scope(request), _name("batching_queue", request.batching_queue)
        fields = {f"in_tensors[{position}]": tensor for position, tensor in enumerate(request.in_tensors)}
        inputs = {name: decode(tensor, name, lifted) for name, tensor in fields.items()}
        given: dict[str, Any] = {f.name: v for f, v in request.ListFields() if f.name in Batching.__struct_fields__}
        if "allowed_batch_sizes" in given:
            given["allowed_batch_sizes"] = tuple(request.allowed_batch_sizes.sizes)
        choice = BatcherChoice(scope, tuple(given.items()))
        ask = Ask("batch", specs_of(inputs), None, (), queue, is_low(request.priority), batcher=choice)
        places = dict.fromkeys(fields, pb.BatchResponse.BATCHED_TENSORS_FIELD_NUMBER)
        return Reading(ask, inputs, UnaryReplier(places, uses_lists(fields.values())))

    def identify(self, raw: bytes) -> tuple[str, bytes]:
        return "batch", b""


class _MeetingApi:
    def __init__(self, engine: Engine) -> None:
        self._meetings = engine.meetings
        self._watcher = Watcher()

    def unbatch(self, calls: Sequence[Call]) -> None:
        self._meet("unbatch", self._enter_unbatch, calls)

    def unbatch_grad(self, calls: Sequence[Call]) -> None:
        self._meet("unbatch_grad", self._enter_unbatch_grad, calls)

    def _meet(
        self, op: str, enter: Callable[[bytes, Rendezvous, int, Done], Waiter | None], calls: Sequence[Call]
    ) -> None:
        for call in calls:
            raw, call.message = call.message, b""
            if cancel := self._meetings.meet(op, functools.partial(enter, raw), functools.partial(_reply, call)):
                self._watcher.soon(cancel, functools.partial(call.watch, cancel))

    def _timeout(self, request: pb.UnbatchRequest | pb.UnbatchGradRequest, field: Any, scope: Scope) -> int:
        if not request.HasField(field):
            return self._meetings.batchers.grad_timeout_micros(scope)
        timeout: int = getattr(request, field)
        if not 0 <= timeout <= _MAX_TIMEOUT_MICROS:
            raise invalid(f"{field}={timeout} must be from 0 to {_MAX_TIMEOUT_MICROS}")
        return timeout

    def _enter_unbatch(self, raw: bytes, rendezvous: Rendezvous, now: int, done: Done) -> Waiter | None:
        request = parse(pb.UnbatchRequest, raw)
        scope = _scope(request)
        timeout = self._timeout(request, "timeout_micros", scope)
        index = tensors.decode(request.batch_index, "batch_index")
        batched = tensors.decode(request.batched_tensor, "batched_tensor")
        is_listed = bool(index.size) and uses_lists((request.batched_tensor, request.batch_index))
        return rendezvous.unbatch(scope, Slice(batched, is_listed), index, request.id, timeout, now, done)

    def _enter_unbatch_grad(self, raw: bytes, rendezvous: Rendezvous, now: int, done: Done) -> Waiter | None:
        request = parse(pb.UnbatchGradRequest, raw)
        scope = _scope(request)
        timeout = self._timeout(request, "grad_timeout_micros", scope)
        index = tensors.decode(request.batch_index, "batch_index")
        _, input_shape, _ = tensors.layout(request.original_input, "original_input")
        grad = Slice(tensors.decode(request.grad, "grad"), uses_lists((request.grad,)))
        return rendezvous.unbatch_grad(scope, input_shape, grad, index, request.id, timeout, now, done)


def _reply(call: Call, result: Slice | BatchloomError) -> None:
    if isinstance(result, BatchloomError):
        call.fail(result)
    else:
        call.reply(b"".join(tensor_field(_OUTPUT_PLACE, *result)))


def batch_methods(engine: Engine) -> Methods:
    meeting = _MeetingApi(engine)
    handlers = {"Batch": _BatchAdapter(engine).handle, "Unbatch": meeting.unbatch, "UnbatchGrad": meeting.unbatch_grad}
    return {f"/{SERVICE}/{name}": Unary(handler) for name, handler in handlers.items()}
