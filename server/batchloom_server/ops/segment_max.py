"""SegmentMax over each request's own rows. Segments of different requests never meet."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from batchloom_proto.errors import BatchloomError, invalid
from batchloom_proto.tensors import Array, dtype_name
from batchloom_server.batching.assembly import Rows
from batchloom_server.ops import kernels
from batchloom_server.ops.base import (
    Batch,
    Description,
    Input,
    Member,
    Model,
    Op,
    Outputs,
    Parameters,
    Part,
    Plan,
    Port,
    Spec,
    Traits,
    as_rows,
    check_outputs,
    common_rows,
    dense,
    one_row_of,
    require_inputs,
    require_real,
)

IDS = "segment_ids"
OUTPUT = "output"


def check_ids_spec(spec: Spec) -> None:
    if spec.dtype not in (np.int32, np.int64):
        raise invalid(f"segment_ids is {dtype_name(spec.dtype)}; it must be int32 or int64")
    if len(spec.shape) != 1:
        raise invalid(f"segment_ids has shape {list(spec.shape)}; it must be a vector")


def _fault_in(ids: Array) -> BatchloomError | None:
    if ids[0] < 0:
        return invalid(f"segment_ids[0]={ids[0]} is negative; ids must be 0 or more")
    descents = ids[1:] < ids[:-1]
    if not descents.any():
        return None
    at = int(descents.argmax()) + 1
    return invalid(f"segment_ids[{at}]={ids[at]} follows {ids[at - 1]}; ids must not decrease")


def pooled_sizes(ids: Array, count: int, row_bytes: int) -> list[int | BatchloomError]:
    """For the ids of each of `count` requests: its output's bytes, or what is wrong with them."""
    each = ids.reshape(count, -1)
    # Rows without elements count as a byte, so that the output limit bounds every id.
    sizes: list[int | BatchloomError] = [(last + 1) * max(row_bytes, 1) for last in each[:, -1].tolist()]
    if min(each[:, 0].tolist()) < 0 or np.count_nonzero(each[:, 1:] < each[:, :-1]):
        return [_fault_in(own) or size for own, size in zip(each, sizes)]
    return sizes


def _reduce(data: Array, ids: Array, bounds: Sequence[int], first_ids: Sequence[int]) -> tuple[Array, list[int]]:
    flat = data.reshape(len(data), math.prod(data.shape[1:]))
    output, ends = kernels.segment_max(flat, ids, np.array(bounds, np.int64), np.array(first_ids, np.int64))
    return output.reshape(len(output), *data.shape[1:]), ends.tolist()


def pool(data: Array, ids: Array, members: Sequence[Member]) -> list[Array]:
    """SegmentMax of each member's requests, in one kernel call.

    The output of a member that continues a request starts at its own first id instead of at 0.
    """
    bounds, first_ids, marks = [0], [], [0]
    for member in members:
        start, count = bounds[-1], len(member.ids)
        each = member.rows // count
        bounds += range(start + each, start + member.rows + 1, each)
        first_ids += [int(ids[start])] if member.continues else [0] * count
        marks.append(len(first_ids))
    output, ends = _reduce(data, ids, bounds, first_ids)
    return [output[ends[first] : ends[last]] for first, last in itertools.pairwise(marks)]


def merge_pooled(ids: Array, parts: Sequence[Part]) -> Array:
    """Put together what `pool` gave for the parts of the request whose ids these start with."""
    starts = [int(ids[part.rows[0]]) if part.rows[0] else 0 for part in parts]
    pieces = [dense(part.outputs[OUTPUT]) for part in parts]
    last = pieces[-1]
    output = np.zeros((starts[-1] + len(last), *last.shape[1:]), last.dtype)
    filled = 0
    for start, piece in zip(starts, pieces):
        straddles = start < filled
        if straddles:
            halves = np.concatenate([output[start : start + 1], piece[:1]])
            output[start : start + 1] = _reduce(halves, np.zeros(2, np.int64), [0, 2], [0])[0]
        filled = start + len(piece)
        output[start + straddles : filled] = piece[int(straddles) :]
    return output


class SegmentMax(Op):
    name = "segment_max"
    traits = Traits(default_max_batch_size=65536, keeps_rows=False)
    description = Description(
        inputs=(Port("data", np.dtype(np.float32), (-1, -1)), Port(IDS, np.dtype(np.int32), (-1,))),
        outputs=(Port(OUTPUT, np.dtype(np.float32), (-1, -1)),),
    )

    def plan(self, specs: Mapping[str, Spec], k: int | None, outputs: Sequence[str], parameters: Parameters) -> Plan:
        data, ids = require_inputs(self.name, specs, "data", IDS)
        require_real("data", data)
        check_ids_spec(ids)
        check_outputs(self.name, outputs, (OUTPUT,))
        ordered = {"data": data, IDS: ids}
        return Plan(self, common_rows(ordered), one_row_of(ordered))

    def rows_of(self, plan: Plan, inputs: Mapping[str, Input], count: int) -> list[Rows]:
        rows = count * plan.rows
        data = as_rows(inputs["data"], (rows, *plan.row_specs["data"].shape))
        return [data, as_rows(inputs[IDS], (rows,), is_inspected=True)]

    def output_sizes(self, plan: Plan, inputs: Sequence[Rows], count: int) -> list[int | BatchloomError]:
        ids = dense(inputs[1])
        return pooled_sizes(ids, count, plan.row_bytes - ids.itemsize)

    def answer_empty(self, plan: Plan) -> Outputs:
        dtype, shape = plan.row_specs["data"]
        return {OUTPUT: np.empty((0, *shape), dtype)}

    def load(self, worker: int, on_death: Callable[[], None]) -> Model:
        kernels.warm_up()
        return Model()

    def run(self, batch: Batch, model: Model) -> list[Outputs]:
        data, ids = batch.inputs
        return [{OUTPUT: output} for output in pool(data, ids, batch.members)]

    def merge(self, plan: Plan, inputs: Sequence[Rows], start: int, parts: Sequence[Part]) -> Outputs:
        return {OUTPUT: merge_pooled(dense(inputs[1])[start:], parts)}
