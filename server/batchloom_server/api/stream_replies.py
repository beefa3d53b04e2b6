"""Encodes the Stream RPC's replies, with those that are alike packed together."""

import itertools
from collections.abc import Hashable, Iterator, Sequence

from batchloom_proto import tensors
from batchloom_proto.errors import BatchloomError
from batchloom_proto.tensors import Array, Shape
from batchloom_proto.v1 import batchloom_pb2 as pb
from batchloom_server.api.messages import add_receipts
from batchloom_server.engine.tasks import Task, request_ids

_MESSAGE_BYTES = 2**20  # Replies are not packed past this, well under the 4 MiB that clients take by default.
_REPLY_BYTES = 64  # Beside its outputs.


def of_error(error: BatchloomError, tags: Sequence[int]) -> bytes:
    response = pb.StreamResponse()
    _add_error(response, tags, error)
    return response.SerializeToString()


def of_whole_pack(whole: Task, tags: Sequence[int]) -> bytes:
    """The replies in what `Engine.run_at_once` returned."""
    plan = whole.plan
    ids = list(itertools.islice(request_ids, len(tags)))
    bounds = range(0, (len(tags) + 1) * plan.rows, plan.rows)
    index = ids * 3
    index[0::3], index[1::3], index[2::3] = ids, bounds[:-1], bounds[1:]
    response = pb.StreamResponse()
    replies = response.replies.add(tags=tags, ids=ids, batch_index=index)
    for name, output in whole.outputs.items():
        _add_output(replies, name, plan.output_shape, (output,))
    add_receipts(replies, whole.rides, whole.arrived)
    return response.SerializeToString()


def of_tasks(tasks: Sequence[Task]) -> Iterator[bytes]:
    response, size = pb.StreamResponse(), 0
    for group in _alike(tasks):
        error = group[0].error
        each = _REPLY_BYTES + (
            len(error.message) if error else sum(map(tensors.memory_bytes, group[0].outputs.values()))
        )
        step = max(1, _MESSAGE_BYTES // each)
        for start in range(0, len(group), step):
            part = group[start : start + step]
            if size and size + each * len(part) > _MESSAGE_BYTES:
                yield response.SerializeToString()
                response, size = pb.StreamResponse(), 0
            size += each * len(part)
            if error:
                _add_error(response, [task.tag for task in part], error)
            else:
                _add_answers(response, part)
    yield response.SerializeToString()


def _alike(tasks: Sequence[Task]) -> list[list[Task]]:
    """Tasks in groups that can share a Replies: the same error, or the same receipts and output shapes."""
    groups: dict[Hashable, list[Task]] = {}
    for task in tasks:
        key: Hashable
        if task.error is not None:
            key = task.error.args
        elif len(task.rides) != 1:
            key = task
        elif task.plan.op.fixed_output_shapes:
            key = (task.pack, task.rides[0][0].batch_id)
        else:
            layouts = [(name, output.dtype, output.shape) for name, output in task.outputs.items()]
            key = (task.pack, task.rides[0][0].batch_id, *layouts)
        if key in groups:
            groups[key].append(task)
        else:
            groups[key] = [task]
    return list(groups.values())


def _add_error(response: pb.StreamResponse, tags: Sequence[int], error: BatchloomError) -> None:
    status = pb.Error(code=error.code.value[0], message=error.message, retry_pushback_ms=error.pushback_ms)
    response.replies.add(tags=tags, error=status)


def _add_output(replies: pb.Replies, name: str, shape: Shape, arrays: Sequence[Array]) -> None:
    tensor = replies.outputs[name]
    tensors.encode_layout(tensor, arrays[0].dtype, shape)
    tensors.encode_elements(tensor, arrays)


def _add_answers(response: pb.StreamResponse, tasks: Sequence[Task]) -> None:
    first = tasks[0]
    replies = response.replies.add(
        tags=[task.tag for task in tasks],
        ids=[task.id for task in tasks],
        batch_index=[number for task in tasks for _, start, end in task.rides for number in (task.id, start, end)],
    )
    for name, output in first.outputs.items():
        _add_output(replies, name, output.shape, [task.outputs[name] for task in tasks])
    add_receipts(replies, first.rides, first.arrived)
