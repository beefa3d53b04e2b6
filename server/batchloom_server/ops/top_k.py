"""TopK along the last axis, with `k` for each request."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from batchloom_proto.errors import invalid
from batchloom_proto.tensors import Array, Shape
from batchloom_server.ops import kernels
from batchloom_server.ops.base import Batch, Op, Outputs, Plan, Port, Spec, require_inputs, require_real


def check_k(k: int | None, width: int | None = None) -> int:
    if k is None:
        raise invalid("k is missing; TopK needs it")
    if k < 0:
        raise invalid(f"k={k} is negative; it must be 0 or more")
    if width is not None and k > width:
        raise invalid(f"k={k} is larger than the row width, {width}")
    return k


def select(x: Array, shapes: Sequence[Shape]) -> list[Outputs]:
    """TopK of consecutive runs of x's vectors, in one kernel call. Each run is given by its output's shape."""
    first = shapes[0]
    alike = shapes.count(first) == len(shapes)
    if alike:
        ks = np.empty(len(shapes) * math.prod(first[:-1]), np.int64)
        ks.fill(first[-1])
    else:
        ks = np.array([shape[-1] for shape in shapes], np.int64).repeat([math.prod(shape[:-1]) for shape in shapes])
    values, indices = kernels.top_k(x.reshape(math.prod(x.shape[:-1]), x.shape[-1])[: len(ks)], ks)
    if alike:
        stacked = (len(shapes), *first)
        values, indices = values.reshape(stacked), indices.reshape(stacked)
        # Iterating over an array ends in an IndexError whose message costs more than a short batch's views do.
        return [{"values": values[run], "indices": indices[run]} for run in range(len(shapes))]
    outputs, start = [], 0
    for shape in shapes:
        stop = start + math.prod(shape)
        outputs.append({"values": values[start:stop].reshape(shape), "indices": indices[start:stop].reshape(shape)})
        start = stop
    return outputs


class TopK(Op):
    name = "top_k"
    default_max_batch_size = 4096
    inputs = (Port("input", np.dtype(np.float32), (-1, -1)),)
    outputs = (Port("values", np.dtype(np.float32), (-1, -1)), Port("indices", np.dtype(np.int32), (-1, -1)))
    takes_k = True
    fixed_output_shapes = True

    def plan(self, specs: Mapping[str, Spec], k: int | None) -> Plan:
        (spec,) = require_inputs(self.name, specs, "input")
        require_real("input", spec)
        dtype, shape = spec
        k = check_k(k, shape[-1])
        # Rank 1 has no axis to batch along but the one that TopK reduces, so it is a single row.
        rows, *row_shape = shape if len(shape) > 1 else (1, *shape)
        output_shape = (*shape[:-1], k)
        output_bytes = math.prod(output_shape) * (dtype.itemsize + 4)
        row_specs = {"input": Spec(dtype, tuple(row_shape))}
        return Plan(self, rows if math.prod(shape) else 0, row_specs, output_bytes, k, output_shape)

    def answer_empty(self, plan: Plan) -> Outputs:
        return {
            "values": np.empty(plan.output_shape, plan.row_specs["input"].dtype),
            "indices": np.empty(plan.output_shape, np.int32),
        }

    def run(self, batch: Batch) -> list[Outputs]:
        shapes = [member.plan.output_shape for member in batch.members]
        first = batch.members[0].plan
        if batch.bounds[1] != first.rows:  # Only the first member can be part of a request, or a whole pack of them.
            shapes[0] = (batch.bounds[1], *batch.inputs[0].shape[1:-1], first.k)
        return select(batch.inputs[0], shapes)

    def warm_up(self) -> None:
        kernels.warm_up()
