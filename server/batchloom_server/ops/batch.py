"""TensorFlow's Batch op itself: the last caller of a batch gets all of it."""

from collections.abc import Mapping

import numpy as np

from batchloom_proto.errors import invalid
from batchloom_server.batching.assembly import batch_index
from batchloom_server.ops.base import Batch, Op, Outputs, Plan, Spec, common_rows, one_row_of


class BatchOp(Op):
    """Its outputs are named as its inputs are, with "batch_index" after them."""

    name = "batch"
    default_max_batch_size = 1024
    is_collective = True

    def plan(self, specs: Mapping[str, Spec], k: int | None) -> Plan:
        if not specs:
            raise invalid("in_tensors is empty; Batch needs at least one tensor")
        return Plan(self, common_rows(specs), one_row_of(specs))

    def answer_empty(self, plan: Plan) -> Outputs:
        tensors = {name: np.empty((0, *shape), dtype) for name, (dtype, shape) in plan.row_specs.items()}
        return tensors | {"batch_index": batch_index([], [0])}

    def run(self, batch: Batch) -> list[Outputs]:
        plan = batch.members[0].plan
        index = batch_index([member.id for member in batch.members], batch.bounds)
        whole = dict(zip(plan.row_specs, batch.inputs)) | {"batch_index": index}
        return [self.answer_empty(plan)] * (len(batch.members) - 1) + [whole]
