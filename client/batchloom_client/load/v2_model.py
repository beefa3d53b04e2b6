"""What the Open Inference Protocol's gRPC and REST drivers share: a model's names, and receipts in parameters."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

import numpy as np

from batchloom_client.arguments import Priority, as_text
from batchloom_client.load.workload import Inputs, Outputs, Workload
from batchloom_client.results import Receipt

_RECEIPT_NUMBERS = ("batch_id", "size", "padded_size", "queue_micros", "compute_micros")
_LOW_PRIORITY = 2  # In Triton's scheme, 1 is the highest.


class ModelOptions(TypedDict, total=False):
    priority: Priority
    batching_queue: str
    model: str | None
    names: Mapping[str, str]
    k_as: Literal["parameter", "tensor", "none"]
    batch_axis: bool


@dataclass(frozen=True)
class Model:
    """`names` maps our names for inputs, outputs and k to the model's.

    `batch_axis` adds a leading axis of 1 to each input and takes it off each output, for a model that batches whole
    requests.
    """

    priority: Priority = "high"
    batching_queue: str = ""
    model: str | None = None
    names: Mapping[str, str] = field(default_factory=dict)
    k_as: Literal["parameter", "tensor", "none"] = "parameter"
    batch_axis: bool = False

    def _theirs(self, name: str) -> str:
        return as_text(self.names.get(name, name), "a tensor's name")

    def request(self, workload: Workload, request: Inputs) -> tuple[str, Inputs, dict[str, int | str]]:
        """The model's name, its inputs and the request's parameters."""
        inputs = {name: x[None] if self.batch_axis else x for name, x in request.items()}
        parameters: dict[str, int | str] = {}
        if self.priority == "low":
            parameters["priority"] = _LOW_PRIORITY
        if self.batching_queue:
            parameters["batching_queue"] = as_text(self.batching_queue, "batching_queue")
        if workload.k is not None and self.k_as == "parameter":
            parameters[self._theirs("k")] = workload.k
        if workload.k is not None and self.k_as == "tensor":
            inputs["k"] = np.full((1, 1), min(workload.k, 2**31 - 1), np.int32)
        renamed = {self._theirs(name): x for name, x in inputs.items()}
        return as_text(self.model or workload.op, "model"), renamed, parameters

    def outputs(self, found: Outputs) -> Outputs:
        ours = {theirs: name for name, theirs in self.names.items()}
        return {ours.get(n, n): x[0, ...] if self.batch_axis and x.shape[:1] == (1,) else x for n, x in found.items()}


def receipts_in(names: Container[str], value_of: Callable[[str], Any]) -> tuple[Receipt, ...]:
    """From a reply's parameters, of which only those needed are read. Other servers send none.

    The batches after a request's first have a suffix, from ".1".
    """
    receipts, suffix = [], ""
    while "padded_size" + suffix in names:
        numbers = {name: value_of(name + suffix) for name in _RECEIPT_NUMBERS}
        receipts.append(Receipt(**numbers, reason=value_of("reason" + suffix).lower()))
        suffix = f".{len(receipts)}"
    return tuple(receipts)
