"""TensorFlow's Batch op itself: the last caller of a batch gets all of it."""

from collections.abc import Mapping, Sequence

import numpy as np

from batchloom_proto.errors import invalid
from batchloom_server.ops.base import Batch, Model, Op, Outputs, Parameters, Plan, Spec, Traits, common_rows, one_row_of

INDEX = "batch_index"


class BatchOp(Op):
    """Its outputs are named as its inputs are, followed by TensorFlow's index: (id, start, end) for each member."""

    name = "batch"
    traits = Traits(default_max_batch_size=1024, is_collective=True)

    def plan(self, specs: Mapping[str, Spec], k: int | None, outputs: Sequence[str], parameters: Parameters) -> Plan:
        if not specs:
            raise invalid("in_tensors is empty; Batch needs at least one tensor")
        return Plan(self, common_rows(specs), one_row_of(specs), runs_together=False)

    def answer_empty(self, plan: Plan) -> Outputs:
        tensors: Outputs = {name: np.empty((0, *shape), dtype) for name, (dtype, shape) in plan.row_specs.items()}
        return tensors | {INDEX: np.empty((0, 3), np.int64)}

    def run(self, batch: Batch, model: Model) -> list[Outputs]:
        plan, ids = batch.members[0].plan, [member.ids[0] for member in batch.members]
        whole: Outputs = dict(zip(plan.row_specs, batch.inputs))
        whole[INDEX] = np.array(list(zip(ids, batch.bounds, batch.bounds[1:])), np.int64)
        return [self.answer_empty(plan)] * (len(ids) - 1) + [whole]
