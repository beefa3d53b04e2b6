"""TopK along the last axis, with `k` for each request."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from batchloom_proto.errors import invalid
from batchloom_proto.tensors import Array, Shape
from batchloom_server.ops import kernels
from batchloom_server.ops.base import (
    Batch,
    Description,
    Model,
    Op,
    Outputs,
    Parameters,
    Plan,
    Port,
    Spec,
    Traits,
    check_outputs,
    require_inputs,
    require_real,
)

OUTPUTS = ("values", "indices")


def check_k(k: int | None, width: int | None = None) -> int:
    if k is None:
        raise invalid("k is missing; TopK needs it")
    if k < 0:
        raise invalid(f"k={k} is negative; it must be 0 or more")
    if width is not None and k > width:
        raise invalid(f"k={k} is larger than the row width, {width}")
    return k


def select(x: Array, runs: Sequence[tuple[int, int, Shape]]) -> list[Outputs]:
    """TopK of consecutive runs of x's vectors, in one kernel call. A run is (vectors, k, its outputs' shape)."""
    matrix = x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    if len(runs) == 1:
        vectors, k, shape = runs[0]
        ks = np.empty(vectors, np.int64)
        ks.fill(k)
        values, indices = kernels.top_k(matrix[:vectors], ks)
        return [{"values": values.reshape(shape), "indices": indices.reshape(shape)}]
    ks = np.array([k for _, k, _ in runs], np.int64).repeat([vectors for vectors, _, _ in runs])
    values, indices = kernels.top_k(matrix[: len(ks)], ks)
    outputs: list[Outputs] = []
    start = 0
    for vectors, k, shape in runs:
        stop = start + vectors * k
        outputs.append({"values": values[start:stop].reshape(shape), "indices": indices[start:stop].reshape(shape)})
        start = stop
    return outputs


class TopK(Op):
    name = "top_k"
    traits = Traits(default_max_batch_size=4096, takes_k=True)
    description = Description(
        inputs=(Port("input", np.dtype(np.float32), (-1, -1)),),
        outputs=(Port("values", np.dtype(np.float32), (-1, -1)), Port("indices", np.dtype(np.int32), (-1, -1))),
    )

    def plan(self, specs: Mapping[str, Spec], k: int | None, outputs: Sequence[str], parameters: Parameters) -> Plan:
        (spec,) = require_inputs(self.name, specs, "input")
        require_real("input", spec)
        check_outputs(self.name, outputs, OUTPUTS)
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

    def load(self, worker: int, on_death: Callable[[], None]) -> Model:
        kernels.warm_up()
        return Model()

    def run(self, batch: Batch, model: Model) -> list[Outputs]:
        (x,) = batch.inputs
        vectors = math.prod(x.shape[1:-1])
        runs = []
        for plan, _, _, rows, _, _ in batch.members:
            trailing = plan.output_shape[1:]
            runs.append((rows * vectors, plan.k, (rows, *trailing) if trailing else (rows * plan.k,)))
        return select(x, runs)
