"""The unary RPCs of batchloom.v1.Batchloom."""

import asyncio
import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from grpc import StatusCode

from batchloom_proto import tensors
from batchloom_proto.errors import BatchloomError, invalid, quoted
from batchloom_proto.v1 import batchloom_pb2 as pb
from batchloom_proto.wire import SERVICE
from batchloom_server.api.messages import OpRequest, add_receipts, contents_of, is_low
from batchloom_server.api.rpc import Methods, Rpc, Unary, deadline_of, parse
from batchloom_server.batching.rendezvous import Rendezvous
from batchloom_server.engine.batchers import Batchers, Scope
from batchloom_server.engine.gateway import Gateway
from batchloom_server.engine.tasks import Task
from batchloom_server.settings.schema import Batching

_MAX_NAME_LENGTH = 256
_MAX_TIMEOUT_MICROS = 2**31 - 1

_Response = pb.TopKResponse | pb.SegmentMaxResponse | pb.CallResponse | pb.BatchResponse


def _uses_lists(inputs: Iterable[pb.Tensor]) -> bool:
    """Whether to answer with value lists. Strings have no other form, so they say nothing."""
    return any(tensor.dtype != pb.STRING and tensors.lists_used(tensor) for tensor in inputs)


def _name(field: str, value: str) -> str:
    if len(value) > _MAX_NAME_LENGTH:
        raise invalid(f"{field} {quoted(value)} is too long; the most is {_MAX_NAME_LENGTH} characters")
    return value


def _scope(request: pb.BatchRequest | pb.UnbatchRequest | pb.UnbatchGradRequest) -> Scope:
    if not request.shared_name:
        raise invalid("shared_name is empty; callers see each other's rows, so they opt in by giving the same name")
    return _name("container", request.container), _name("shared_name", request.shared_name)


def _attributes(request: pb.BatchRequest) -> dict[str, Any]:
    given = {field.name: value for field, value in request.ListFields() if field.name in Batching.__struct_fields__}
    if "allowed_batch_sizes" in given:
        given["allowed_batch_sizes"] = tuple(request.allowed_batch_sizes.sizes)
    return given


def _finish(response: _Response, task: Task, as_list: bool) -> bytes:
    response.id = task.id
    index = task.outputs["batch_index"] if task.plan.op.is_collective else None
    if index is None:
        index = np.array([(task.id, start, end) for _, start, end in task.rides], np.int64).reshape(-1, 3)
    tensors.encode(response.batch_index, index, as_list=as_list)
    add_receipts(response, task.rides, task.arrived)
    return response.SerializeToString()


class NativeApi:
    def __init__(self, gateway: Gateway, batchers: Batchers, rendezvous: Rendezvous) -> None:
        self._gateway = gateway
        self._batchers = batchers
        self._rendezvous = rendezvous

    def methods(self) -> Methods:
        handlers = {
            "TopK": self._top_k,
            "SegmentMax": self._segment_max,
            "Call": self._call,
            "Batch": self._batch,
            "Unbatch": self._unbatch,
            "UnbatchGrad": self._unbatch_grad,
        }
        return {f"/{SERVICE}/{name}": Unary(handler) for name, handler in handlers.items()}

    async def _run(self, kind: type[OpRequest], op_name: str, raw: bytes, rpc: Rpc) -> tuple[Task, bool]:
        gateway = self._gateway
        try:
            request = parse(kind, raw)
            op_name, fields, k = contents_of(request)
            inputs = {name: tensors.decode(tensor, name) for name, tensor in fields.items()}
            low_priority = is_low(request.priority)
        except BatchloomError as error:
            gateway.count_unqueued(op_name, error.code)
            raise
        as_list, queue = _uses_lists(fields.values()), request.batching_queue
        del request, fields  # The message holds another copy of the tensors.
        task = await gateway.call(
            op_name,
            inputs,
            k=k,
            batching_queue=queue,
            low_priority=low_priority,
            deadline=deadline_of(rpc, gateway.clock.now()),
            traceparent=rpc.header("traceparent") or "",
        )
        return task, as_list

    async def _top_k(self, raw: bytes, rpc: Rpc) -> bytes:
        task, as_list = await self._run(pb.TopKRequest, "top_k", raw, rpc)
        response = pb.TopKResponse()
        tensors.encode(response.values, task.outputs["values"], as_list=as_list)
        tensors.encode(response.indices, task.outputs["indices"], as_list=as_list)
        return _finish(response, task, as_list)

    async def _segment_max(self, raw: bytes, rpc: Rpc) -> bytes:
        task, as_list = await self._run(pb.SegmentMaxRequest, "segment_max", raw, rpc)
        response = pb.SegmentMaxResponse()
        tensors.encode(response.output, task.outputs["output"], as_list=as_list)
        return _finish(response, task, as_list)

    async def _call(self, raw: bytes, rpc: Rpc) -> bytes:
        task, as_list = await self._run(pb.CallRequest, "", raw, rpc)
        response = pb.CallResponse()
        for name, output in task.outputs.items():
            tensors.encode(response.outputs[name], output, as_list=as_list)
        return _finish(response, task, as_list)

    async def _batch(self, raw: bytes, rpc: Rpc) -> bytes:
        with self._gateway.screening("batch"):
            request = parse(pb.BatchRequest, raw)
            scope, queue = _scope(request), _name("batching_queue", request.batching_queue)
            fields = {f"in_tensors[{position}]": tensor for position, tensor in enumerate(request.in_tensors)}
            inputs = {name: tensors.decode(tensor, name) for name, tensor in fields.items()}
            attributes, low_priority, as_list = (
                _attributes(request),
                is_low(request.priority),
                _uses_lists(fields.values()),
            )
        del request, fields
        deadline = deadline_of(rpc, self._gateway.clock.now())
        task = await self._batchers.batch(
            scope, queue, attributes, inputs, low_priority, deadline, rpc.header("traceparent") or ""
        )
        response = pb.BatchResponse()
        for name in inputs:
            tensors.encode(response.batched_tensors.add(), task.outputs[name], as_list=as_list)
        return _finish(response, task, as_list)

    @contextlib.contextmanager
    def _counted(self, op_name: str) -> Iterator[None]:
        try:
            with self._gateway.screening(op_name):
                yield
        except asyncio.CancelledError:
            self._gateway.count_unqueued(op_name, StatusCode.CANCELLED)
            raise
        self._gateway.count_unqueued(op_name, StatusCode.OK)

    def _meeting(
        self, request: pb.UnbatchRequest | pb.UnbatchGradRequest, timeout_field: str
    ) -> tuple[Scope, tensors.Array, int]:
        """The scope, batch_index and timeout of a rendezvous."""
        scope = _scope(request)
        given: Mapping[str, int] = {field.name: value for field, value in request.ListFields()}
        timeout = given.get(timeout_field, self._batchers.grad_timeout_micros(scope))
        if not 0 <= timeout <= _MAX_TIMEOUT_MICROS:
            raise invalid(f"{timeout_field}={timeout} must be from 0 to {_MAX_TIMEOUT_MICROS}")
        return scope, tensors.decode(request.batch_index, "batch_index"), timeout

    async def _unbatch(self, raw: bytes, rpc: Rpc) -> bytes:
        with self._counted("unbatch"):
            request = parse(pb.UnbatchRequest, raw)
            scope, index, timeout = self._meeting(request, "timeout_micros")
            batched = tensors.decode(request.batched_tensor, "batched_tensor")
            as_list = _uses_lists((request.batched_tensor, request.batch_index))
            own = await self._rendezvous.unbatch(scope, batched, index, request.id, timeout)
        response = pb.UnbatchResponse()
        tensors.encode(response.unbatched_tensor, own, as_list=as_list)
        return response.SerializeToString()

    async def _unbatch_grad(self, raw: bytes, rpc: Rpc) -> bytes:
        with self._counted("unbatch_grad"):
            request = parse(pb.UnbatchGradRequest, raw)
            scope, index, timeout = self._meeting(request, "grad_timeout_micros")
            _, input_shape, _ = tensors.layout(request.original_input, "original_input")
            grad = tensors.decode(request.grad, "grad")
            whole = await self._rendezvous.unbatch_grad(scope, input_shape, index, grad, request.id, timeout)
        response = pb.UnbatchGradResponse()
        tensors.encode(response.batched_grad, whole, as_list=_uses_lists((request.grad,)))
        return response.SerializeToString()
