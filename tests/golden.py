"""Reads the vectors recorded from TensorFlow. It needs only numpy and ml_dtypes, so any environment can use it."""

import functools
import json
from pathlib import Path

import ml_dtypes
import numpy as np

_FOLDER = Path(__file__).parent / "vectors"


@functools.cache
def _arrays(file):
    return dict(np.load(_FOLDER / file))


def _with_arrays(node, file):
    if isinstance(node, list):
        return [_with_arrays(item, file) for item in node]
    if not isinstance(node, dict):
        return node
    if "key" not in node:
        return {name: _with_arrays(item, file) for name, item in node.items()}
    array = _arrays(file)[node["key"]]
    return array.view(ml_dtypes.bfloat16) if node["dtype"] == "bfloat16" else array


def cases(*ops):
    """The cases of vectors/README.md, with an array in place of each tensor."""
    recorded = json.loads((_FOLDER / "cases.json").read_text())["cases"]
    return [_with_arrays(case, case["file"]) for case in recorded if case["op"] in ops]


def _by_index(outputs):
    order = np.argsort(outputs["indices"], axis=-1)
    return {name: np.take_along_axis(array, order, axis=-1) for name, array in outputs.items()}


def assert_outcome(case, outcome):
    """`outcome` is a dict of outputs, or the name of a status code."""
    if "error" in case or isinstance(outcome, str):
        assert outcome == case.get("error"), case["name"]
        return
    want = case["outputs"]
    if case.get("order") == "free":
        outcome, want = _by_index(outcome), _by_index(want)
    assert outcome.keys() == want.keys(), case["name"]
    for name, got in outcome.items():
        assert (got.dtype, got.shape) == (want[name].dtype, want[name].shape), case["name"]
        assert got.tobytes() == want[name].tobytes(), case["name"]
