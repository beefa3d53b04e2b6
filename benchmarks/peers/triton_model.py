"""A model for Triton's Python backend, which hands over a list of requests. K is unset for SegmentMax."""

import os
from typing import Any

import numpy_ops
import triton_python_backend_utils as triton

K = int(os.environ.get("K", 0))


def _input(request: Any, name: str) -> Any:
    return triton.get_input_tensor_by_name(request, name).as_numpy()


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        if K:
            answers = numpy_ops.top_k_each([_input(request, "input") for request in requests], K)
            tensors = [[triton.Tensor("values", v), triton.Tensor("indices", i)] for v, i in answers]
        else:
            maxima = [numpy_ops.segment_max(_input(r, "data")[0], _input(r, "segment_ids")[0]) for r in requests]
            tensors = [[triton.Tensor("output", output[None])] for output in maxima]
        return [triton.InferenceResponse(outputs) for outputs in tensors]
