"""JSON and the tensors in it, against the standard library's parser and numpy."""

import json
import random

import numpy as np
import pytest

from batchloom_proto.errors import BatchloomError
from batchloom_proto.tensors import REAL_DTYPES, STRING, Ragged
from batchloom_server.api import json_tensors, json_text
from batchloom_server.api.json_text import MAX_DEPTH, parse_object
from tests.checks import assert_identical

LIMIT = 2**28


def read(text, dtype=None):
    value = parse_object(b'{"x": %b}' % text, LIMIT)["x"]
    return json_tensors.decode(value, dtype and np.dtype(dtype), "x")


@pytest.mark.parametrize("dtype", sorted(REAL_DTYPES, key=str), ids=str)
def test_any_bits_survive_the_round_trip(dtype):
    rng = np.random.default_rng(0)
    for shape in [(), (5000,), (3, 1, 4), (2, 0), (0,)]:
        x = np.frombuffer(rng.bytes(int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape).copy()
        if dtype.kind not in "iu":
            with np.errstate(invalid="ignore"):
                x[np.isnan(x)] = np.nan  # JSON has one NaN.
            x.flat[:4] = [np.inf, -0.0, np.nan, -np.inf]
        text = json_tensors.to_text(x, "x")
        assert_identical(np.array(json.loads(text), dtype), x)
        assert_identical(read(text, dtype), x)
        if shape:
            assert json_tensors.row_texts(x, "x") == [json_tensors.to_text(np.array(row), "x") for row in x]


@pytest.mark.parametrize(
    ("text", "dtype", "shape"),
    [
        (b"[[1, 2]]", "int64", (1, 2)),
        (b"[1, 2.5]", "float32", (2,)),
        (b"true", "bool", ()),
        (b'[["a"], [{"b64": "/w=="}]]', STRING, (2, 1)),
        (b"[[], []]", "float32", (2, 0)),
        (b"[[], [[1, 2]], [[3, 4], [5, 6]]]", "int64", (3, -1, 2)),
    ],
)
def test_dtypes_and_shapes_follow_from_the_values(text, dtype, shape):
    x = read(text)
    assert (x.dtype, x.shape, isinstance(x, Ragged)) == (dtype, shape, -1 in shape)
    assert json.loads(json_tensors.to_text(x, "x")) == json.loads(text)


@pytest.mark.parametrize(
    ("text", "dtype", "problem"),
    [
        (b'[1, "2", 3]', "float32", "cannot hold '2'"),
        (b"[1, null]", "float32", "cannot hold None"),
        (b"[1, 2, 2.5]", "int32", "cannot hold 2.5"),
        (b"[0, 256]", "uint8", "cannot hold 256"),
        (b"[true, 1]", "bool", "cannot hold 1"),
        (b'["a", 1]', STRING, "cannot hold 1"),
        (b'[{"b64": "?"}]', STRING, "cannot hold {'b64'"),
        (b'["\\ud800", NaN]', STRING, "not JSON"),
        (b"[1, [2]]", "float32", r"cannot hold \[2\]"),
        (b'[[1], "a"]', "float32", "both lists and values"),
        (b"[[[1], [2, 3]]]", "float32", "lengths 1 and 2 as dimension 2"),
        (b"[" * 31 + b"]" * 31, "float32", "rank 31"),
        (b"[1,]", "float32", "not JSON"),
    ],
)
def test_nothing_is_quietly_converted(text, dtype, problem):
    with pytest.raises(BatchloomError, match=f"INVALID_ARGUMENT.*{problem}"):
        read(text, dtype)


def test_nesting_is_measured_exactly_whatever_the_strings_hold(monkeypatch):
    monkeypatch.setattr(json_text, "_MARKS_AT_ONCE", 7)
    rng = random.Random(0)

    def noise():
        return "".join(rng.choices('[]{}"\\,:a', k=rng.randrange(8)))

    for depth in [MAX_DEPTH, MAX_DEPTH + 1] * 40:
        value = noise()
        for _ in range(depth - 1):
            value = rng.choice([[noise(), value, noise()], {noise(): value}])
        text = json.dumps({"x": value}).encode()
        if depth <= MAX_DEPTH:
            assert parse_object(text, LIMIT) == {"x": value}
        else:
            with pytest.raises(BatchloomError, match="nested"):
                parse_object(text, LIMIT)


@pytest.mark.parametrize("item", [b"0,", b"[],", b"{},"])
def test_json_that_would_swell_is_refused_before_it_is_parsed(item):
    with pytest.raises(BatchloomError, match="RESOURCE_EXHAUSTED"):
        parse_object(b'{"x": [%b and this is not JSON' % (item * 100_000), 2**20)
    assert parse_object(b'\xef\xbb\xbf{"x": "%b"}' % (item * 100_000), 2**20)["x"] == item.decode() * 100_000
