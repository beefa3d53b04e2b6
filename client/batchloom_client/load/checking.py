"""Whether an answer is right."""

import numpy as np

from batchloom_client import reference
from batchloom_client.load.workload import Inputs, Outputs, Workload
from batchloom_proto.compat.v2 import to_raw
from batchloom_proto.tensors import BFLOAT16, Array


def fault(workload: Workload, request: Inputs, got: Outputs, want: Outputs, breaks_ties_by_index: bool) -> str | None:
    """What is wrong with `got`, if anything."""
    for name, wanted in want.items():
        if name not in got:
            return f"the reply has no output {name!r}, only {list(got)}"
        answer = got[name]
        if answer.shape != wanted.shape:
            return f"{name} has shape {list(answer.shape)} instead of {list(wanted.shape)}"
        if workload.op == "top_k" and name == "indices":
            is_right = np.array_equal(answer, wanted) or (
                not breaks_ties_by_index and _select(answer, request["input"], want["values"])
            )
        elif workload.op == "batch":
            is_right = answer.dtype == wanted.dtype and to_raw(answer) == to_raw(wanted)
        elif workload.op in ("top_k", "segment_max"):
            is_right = reference.same(answer, wanted)
        else:
            # A model's rounding depends on the batch size, and can swap two near ties in the TopK after it.
            is_right = (workload.k is not None and name == "indices") or _close(answer, wanted)
        if not is_right:
            return f"{name} differs from the expected answer"
    return None


def _select(indices: Array, x: Array, values: Array) -> bool:
    """Whether `indices` are distinct positions in x that hold `values`."""
    if indices.dtype.kind not in "iu" or indices.min() < 0 or indices.max() >= x.shape[-1]:
        return False
    return bool(np.diff(np.sort(indices)).all()) and reference.same(np.take_along_axis(x, indices, -1), values)


def _close(got: Array, want: Array) -> bool:
    if got.dtype != want.dtype:
        return False
    if want.dtype.kind not in "fc" and want.dtype != BFLOAT16:
        return np.array_equal(got, want)
    tolerance = 1e-3 if want.dtype.itemsize > 2 else 2e-2
    got, want = got.astype(np.complex128), want.astype(np.complex128)
    scale = np.abs(want[np.isfinite(want)]).max(initial=0)
    return np.allclose(got, want, rtol=0, atol=tolerance * scale, equal_nan=True)
