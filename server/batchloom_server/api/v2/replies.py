"""Writes ModelInferResponses, as pieces of which most are encoded only once."""

import functools
from collections.abc import Sequence

from batchloom_proto.compat import inference_pb2 as pb
from batchloom_proto.compat import v2
from batchloom_proto.tensors import Array, DType, Shape
from batchloom_proto.wire import field_header
from batchloom_server.api import models
from batchloom_server.engine.tasks import Run, Task
from batchloom_server.ops.base import Op, Outputs, Plan

_ID = pb.ModelInferResponse.ID_FIELD_NUMBER
_RAW_OUTPUT = pb.ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER

_Frame = tuple[bytes, Sequence[tuple[str, bytes]]]
"""A raw reply's start, then each output's name and the bytes that precede its elements."""


def _add_receipts(response: pb.ModelInferResponse, task: Task) -> None:
    """Integers go as int64_param, since the KServe and MLServer clients cannot read uint64_param."""
    parameters = response.parameters
    parameters["id"].int64_param = task.id
    parameters["batches"].int64_param = len(task.rides)
    for number, ((run, start, end), receipt) in enumerate(zip(task.rides, models.receipts(task))):
        suffix = f".{number}" if number else ""
        for name, value in (*zip(models.RECEIPT_FIELDS, receipt), ("start", start), ("end", end)):
            parameters[name + suffix].int64_param = value
        parameters["reason" + suffix].string_param = run.reason.name


class _OneReceipt:
    """`_add_receipts` for a request that rode in one batch. What its neighbours share is encoded once."""

    def __init__(self) -> None:
        self._run: Run | None = None
        self._of_run = b""
        # Overwriting integers in a message allocates nothing.
        self._shared, self._own = pb.ModelInferResponse(), pb.ModelInferResponse()
        self._shared.parameters["batches"].int64_param = 1
        shared = ("batch_id", "size", "padded_size", "compute_micros", "reason")
        self._shared_slots = [self._shared.parameters[name] for name in shared]
        self._own_slots = [self._own.parameters[name] for name in ("id", "start", "end", "queue_micros")]

    def encode(self, task: Task) -> bytes:
        id, start, end, queue_micros = self._own_slots
        run, start.int64_param, end.int64_param = task.rides[0]
        id.int64_param = task.id
        queue_micros.int64_param = (run.left_at - task.arrived) // 1000
        if run is not self._run:
            batch_id, size, padded_size, compute_micros, reason = self._shared_slots
            batch_id.int64_param = run.batch_id
            size.int64_param = run.size
            padded_size.int64_param = run.padded_size
            compute_micros.int64_param = run.compute // 1000
            reason.string_param = run.reason.name
            self._run, self._of_run = run, self._shared.SerializeToString()
        return self._of_run + self._own.SerializeToString()


_ONE_RECEIPT = _OneReceipt()


def _new_response(model: str) -> pb.ModelInferResponse:
    return pb.ModelInferResponse(model_name=model, model_version=str(models.VERSION))


@functools.lru_cache(1024)
def _frame(model: str, layouts: tuple[tuple[str, DType, Shape, int], ...]) -> _Frame | None:
    response = _new_response(model)
    for name, dtype, shape, _ in layouts:
        if dtype.hasobject:
            return None
        v2.describe(response.outputs.add(), name, dtype, shape)
    return response.SerializeToString(), [(name, field_header(_RAW_OUTPUT, size)) for name, _, _, size in layouts]


class Replier:
    """Answers the requests of one form. For use on the event loop only."""

    __slots__ = ("_frame", "_framed_plan", "_op", "_uses_lists", "_wanted")

    def __init__(self, op: Op, wanted: Sequence[str], uses_lists: bool) -> None:
        self._op = op
        self._wanted = wanted
        self._uses_lists = uses_lists
        self._framed_plan: Plan | None = None
        self._frame: _Frame | None = None

    def reply(self, task: Task, request_id: str) -> bytes:
        """Raises BatchloomError if a user's function did not return what was asked for in a form that can be sent."""
        outputs = task.outputs
        if task.plan is not self._framed_plan and not self._uses_lists:
            layouts = [(name, x.dtype, x.shape, x.nbytes) for name, x in self._chosen(outputs).items()]
            self._frame = _frame(self._op.name, tuple(layouts))
            self._framed_plan = task.plan if self._op.fixed_output_shapes else None
        if self._frame is None or len(task.rides) != 1:
            return self._plain_reply(task, request_id)
        head, headers = self._frame
        pieces: list[bytes | Array] = [head, _ONE_RECEIPT.encode(task)]
        if request_id:
            encoded = request_id.encode()
            pieces += field_header(_ID, len(encoded)), encoded
        for name, header in headers:
            pieces += header, outputs[name]
        return b"".join(pieces)

    def _chosen(self, outputs: Outputs) -> Outputs:
        if not self._wanted:
            return outputs
        models.check_outputs(self._op, self._wanted, outputs)
        return {name: outputs[name] for name in self._wanted}

    def _plain_reply(self, task: Task, request_id: str) -> bytes:
        response, outputs = _new_response(self._op.name), self._chosen(task.outputs)
        response.id = request_id
        as_lists = self._uses_lists and all(map(v2.fits_list, outputs.values()))
        for name, output in outputs.items():
            if as_lists:
                v2.to_list(response.outputs.add(), name, output)
            else:
                v2.describe(response.outputs.add(), name, output.dtype, output.shape)
                response.raw_output_contents.append(v2.to_raw(output))
        _add_receipts(response, task)
        return response.SerializeToString()
