"""SegmentMax over each request's own rows. Segments of different requests never meet."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from batchloom_proto.errors import BatchloomError, invalid
from batchloom_proto.tensors import Array, dtype_name
from batchloom_server.batching.assembly import Rows, split
from batchloom_server.ops import kernels
from batchloom_server.ops.base import (
    Batch,
    Member,
    Op,
    Outputs,
    Plan,
    Port,
    Spec,
    common_rows,
    one_row_of,
    require_inputs,
    require_real,
)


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


def pooled_sizes(ids: Rows, count: int, row_bytes: int) -> list[int | BatchloomError]:
    """For the ids of each of `count` requests: its output's bytes, or what is wrong with them."""
    assert isinstance(ids, np.ndarray)
    if not len(ids):
        return [0] * count
    each = ids.reshape(count, -1)
    # Rows without elements count as a byte, so that the output limit bounds every id.
    sizes: list[int | BatchloomError] = [(last + 1) * max(row_bytes, 1) for last in each[:, -1].tolist()]
    if min(each[:, 0].tolist()) < 0 or np.count_nonzero(each[:, 1:] < each[:, :-1]):
        return [_fault_in(own) or size for own, size in zip(each, sizes)]
    return sizes


def pool(data: Array, ids: Array, bounds: Sequence[int], continues: bool) -> list[Array]:
    """SegmentMax of each run of rows between bounds, in one kernel call.

    If the first run `continues` a request, its output starts at its own first id instead of at 0.
    """
    first_ids = np.zeros(len(bounds) - 1, np.int64)
    if continues:
        first_ids[0] = ids[0]
    flat = data.reshape(len(data), math.prod(data.shape[1:]))
    output, output_bounds = kernels.segment_max(flat, ids, np.array(bounds, np.int64), first_ids)
    return split(output.reshape(len(output), *data.shape[1:]), output_bounds.tolist())


def merge_pooled(ids: Rows, first_row: int, parts: Sequence[tuple[int, Array]]) -> Array:
    """Put together what `pool` gave for the (first row, output) parts of the request at `first_row` of `ids`."""
    assert isinstance(ids, np.ndarray)
    starts = [int(ids[first_row + row]) if row else 0 for row, _ in parts]
    last = parts[-1][1]
    output = np.zeros((starts[-1] + len(last), *last.shape[1:]), last.dtype)
    filled = 0
    for start, (_, part) in zip(starts, parts):
        straddles = start < filled
        if straddles:
            halves = np.concatenate([output[start : start + 1], part[:1]])
            output[start : start + 1] = pool(halves, np.zeros(2, np.int64), [0, 2], continues=False)[0]
        filled = start + len(part)
        output[start + straddles : filled] = part[int(straddles) :]
    return output


class SegmentMax(Op):
    name = "segment_max"
    default_max_batch_size = 65536
    inputs = (Port("data", np.dtype(np.float32), (-1, -1)), Port("segment_ids", np.dtype(np.int32), (-1,)))
    outputs = (Port("output", np.dtype(np.float32), (-1, -1)),)
    inspected_inputs = frozenset({"segment_ids"})

    def plan(self, specs: Mapping[str, Spec], k: int | None) -> Plan:
        data, ids = require_inputs(self.name, specs, "data", "segment_ids")
        require_real("data", data)
        check_ids_spec(ids)
        ordered = {"data": data, "segment_ids": ids}
        return Plan(self, common_rows(ordered), one_row_of(ordered))

    def output_sizes(self, plan: Plan, inputs: Sequence[Rows], count: int) -> list[int | BatchloomError]:
        dtype, shape = plan.row_specs["data"]
        return pooled_sizes(inputs[1], count, dtype.itemsize * math.prod(shape))

    def answer_empty(self, plan: Plan) -> Outputs:
        dtype, shape = plan.row_specs["data"]
        return {"output": np.empty((0, *shape), dtype)}

    def run(self, batch: Batch) -> list[Outputs]:
        data, ids = batch.inputs
        return [{"output": output} for output in pool(data, ids, batch.bounds, continues=batch.skip > 0)]

    def merge(self, member: Member, parts: Sequence[tuple[int, Outputs]]) -> Outputs:
        pooled = [(row, outputs["output"]) for row, outputs in parts]
        return {"output": merge_pooled(member.inputs[1], member.first_row, pooled)}

    def warm_up(self) -> None:
        kernels.warm_up()
