import sys
import tracemalloc
import types
import urllib.parse

import numpy as np
import pytest

from batchloom_proto import errors, tensors
from batchloom_proto.tensors import Ragged
from batchloom_proto.v1 import batchloom_pb2 as pb
from tests.checks import refused


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize("lengths", [[2, 0, 3], [0, 0], []])
@pytest.mark.parametrize("dtype", ["int32", "complex64", "S"])
def test_rows_of_different_lengths_cross_the_wire(dtype, lengths, as_list):
    values = tensors.canonical(np.arange(sum(lengths) * 2).reshape(-1, 2).astype(dtype), "x")
    tensor = pb.Tensor()
    tensors.encode(tensor, Ragged(values, np.array(lengths, np.int64)), as_list=as_list)
    assert tensors.layout(tensor, "x") == (values.dtype, (len(lengths), -1, 2), values.size)
    reply = tensors.decode_reply(pb.Tensor.FromString(tensor.SerializeToString()), 1)
    for decoded in (tensors.decode_packed(tensor, "x", 1), reply):
        assert (decoded.lengths.dtype, [len(row) for row in decoded.rows()]) == (np.int64, lengths)
        np.testing.assert_array_equal(decoded.values, values, strict=True)
    assert reply.values.flags.writeable
    assert tensors.memory_bytes(reply) == tensors.memory_bytes(values) + 8 * len(lengths)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"row_lengths": []}, "0 row_lengths"),
        ({"row_lengths": [3]}, "1 row_lengths"),
        ({"row_lengths": [4, -1]}, "-1 among"),
        ({"row_lengths": [2, 2]}, "needs 4"),
        ({"shape": [3, -1], "row_lengths": [2**63 - 1, 2**63 - 1, 5]}, "less than 2^46"),
        ({"shape": [2, 3]}, "dimension 1 is -1"),
        ({"shape": [2]}, "dimension 1 is -1"),
        ({"shape": [2, -1, -1]}, "negative"),
        ({"int_values": [1]}, "content and int_values"),
        ({"shared_offsets": [0]}, "shared_offsets"),
    ],
)
def test_lengths_that_do_not_describe_the_elements_are_refused(fields, words):
    tensor = pb.Tensor(**{"dtype": pb.INT8, "shape": [2, -1], "row_lengths": [1, 2], "content": b"abc"} | fields)
    with refused("INVALID_ARGUMENT", words):
        tensors.decode_packed(tensor, "x", 1)


def test_a_ragged_tensor_is_refused_where_it_has_no_meaning():
    tensor = pb.Tensor(dtype=pb.INT8, shape=[2, -1], row_lengths=[1, 2], content=b"abc")
    with refused("INVALID_ARGUMENT", "2 tags"):
        tensors.decode_packed(tensor, "x", 2)
    with refused("INVALID_ARGUMENT", "`pad`"):
        tensors.decode(tensor, "x")


def test_inputs_are_read_while_another_thread_is_importing_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", types.ModuleType("torch"))
    assert tensors.canonical([[1, 2]], "x").tolist() == [[1, 2]]


def test_one_long_string_does_not_widen_the_others():
    texts = ["x" * 100_000] + ["y\0"] * 1000
    tracemalloc.start()
    array = tensors.canonical(texts, "texts")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert array[-1] == b"y\0" and peak < 10**6


def test_an_ordinary_message_stays_whole_and_on_one_line():
    assert errors.quoted_message("it's 100% naïve " * 100) == "it's 100% naïve " * 100
    assert errors.quoted_message("a\nb\x1b[0m\udc80") == r"a\nb\x1b[0m\udc80"


@pytest.mark.parametrize("character", ["x", "%", "é", "😀", "\n", "\U000e0001"])
def test_any_message_fits_in_a_status(character):
    message = errors.quoted_message(character * 100_000)
    on_the_wire = urllib.parse.quote(message, safe=bytes(range(32, 127)).replace(b"%", b""))
    assert 4000 < len(on_the_wire) < 4200 and message.endswith("more characters)")
