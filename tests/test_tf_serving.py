"""TensorFlow Serving's Predict, GetModelMetadata and GetModelStatus."""

import asyncio

import numpy as np
import pytest

from batchloom_proto.compat import tensorflow_pb2 as tf
from batchloom_proto.compat import tensorflow_serving_pb2 as pb
from batchloom_proto.compat.wire import MAX_VARINTS
from tests import golden
from tests.checks import assert_identical, refused
from tests.foreign import CASES, MODELS, OWN_OPS, foreign_client, outcome_of, predict_request
from tests.servers import local_server

ROW = np.array([[1, 3, 2]], np.float32)


@pytest.fixture
async def foreign(default_server):
    async with foreign_client(default_server) as client:
        yield client


def top_k(**fields):
    request = predict_request("top_k", {"input": ROW, "k": 2})
    request.MergeFrom(pb.PredictRequest(**fields))
    return request


def with_input(dtype, shape, k=1, **elements):
    tensor = tf.TensorProto(dtype=dtype, tensor_shape={"dim": [{"size": size} for size in shape]}, **elements)
    request = predict_request("top_k", {"k": k})
    request.inputs["input"].CopyFrom(tensor)
    return request


@pytest.mark.parametrize("as_list", [False, True], ids=["content", "lists"])
async def test_vectors(padded_server, as_list):
    def request(case):
        k = {"k": case["attrs"]["k"]} if case["op"] == "TopK" else {}
        return predict_request(MODELS[case["op"]], case["inputs"] | k, as_list)

    async with foreign_client(padded_server) as foreign:
        outcomes = await asyncio.gather(*(outcome_of(foreign.predict(request(case))) for case in CASES))
    for case, outcome in zip(CASES, outcomes):
        golden.assert_outcome(case, outcome)


async def test_the_reply_has_lists_and_names_the_model(foreign):
    response = await foreign.call("Predict", top_k())
    assert (response.outputs["values"].float_val, response.outputs["indices"].int_val) == ([3, 2], [1, 2])
    spec = response.model_spec
    assert (spec.name, spec.version.value, spec.signature_name) == ("top_k", 1, "serving_default")


async def test_a_very_long_list_of_integers_comes_as_content(foreign):
    data = np.ones((1, MAX_VARINTS + 1), np.int8)
    response = await foreign.call("Predict", predict_request("segment_max", {"data": data, "segment_ids": [0]}))
    assert response.outputs["output"].tensor_content == data.tobytes()


@pytest.mark.parametrize(
    ("dtype", "elements", "want"),
    [
        (tf.DT_FLOAT, {"float_val": [1, 5]}, np.array([5, 5, 1], "f4")),
        (tf.DT_INT64, {}, np.zeros(3, "i8")),
        (tf.DT_HALF, {"half_val": [0x3C00, 0x7FFF4000]}, np.array([2, 2, 1], "f2")),
        (tf.DT_UINT8, {"int_val": [9], "tensor_content": b"\1\2\3"}, np.array([3, 2, 1], "u1")),
    ],
    ids=["last value repeats", "no values are zeros", "upper bits of a half", "content wins"],
)
async def test_lists_are_read_as_tensorflow_reads_them(foreign, dtype, elements, want):
    assert_identical((await foreign.predict(with_input(dtype, [3], k=3, **elements)))["values"], want)


async def test_output_filter(foreign):
    outputs = await foreign.predict(top_k(output_filter=["indices", "batchloom/batch_index"]))
    assert outputs.keys() == {"indices", "batchloom/batch_index"}
    assert outputs["batchloom/batch_index"][:, 1:].tolist() == [[0, 1]]


INVALID = "INVALID_ARGUMENT"
REFUSALS = [
    (b"\xff", INVALID, "not a valid tensorflow.serving.PredictRequest"),
    (top_k(model_spec={"name": "absent"}), "NOT_FOUND", "'absent'"),
    (top_k(model_spec={"version": {"value": 2}}), "NOT_FOUND", "version '2'"),
    (top_k(model_spec={"version_label": "canary"}), "UNIMPLEMENTED", "version_label"),
    (top_k(model_spec={"signature_name": "other"}), INVALID, "signature_name"),
    (top_k(request_options=b""), "UNIMPLEMENTED", "request_options"),
    (top_k(output_filter=["value"]), INVALID, "no output 'value'"),
    (top_k(inputs={"input": {"dtype": tf.DT_FLOAT, "tensor_shape": {"unknown_rank": True}}}), INVALID, "unknown_rank"),
    (with_input(tf.DT_FLOAT, [2**20, 2**20], float_val=[1]), "RESOURCE_EXHAUSTED", "--max-message-bytes"),
    (with_input(tf.DT_STRING, [10**6], string_val=[bytes(1000)]), "RESOURCE_EXHAUSTED", "1008000000 bytes"),
    (with_input(tf.DT_FLOAT, [1], float_val=[1, 2]), INVALID, "lists 2 values"),
    (with_input(tf.DT_FLOAT, [1], double_val=[1]), INVALID, "set float_val"),
    (with_input(tf.DT_FLOAT, [1], tensor_content=b"abc"), INVALID, "3 bytes"),
    (with_input(tf.DT_INT8, [1], int_val=[128]), INVALID, "does not fit int8"),
    (with_input(tf.DT_FLOAT, [-1]), INVALID, "negative"),
    (with_input(tf.DT_FLOAT, [1] * 40), INVALID, "rank 40"),
    (with_input(11, [1]), INVALID, "dtype 11"),
    (with_input(tf.DT_FLOAT, [1], k=1.0), INVALID, "one integer"),
    (predict_request("top_k", {"input": ROW}), INVALID, "k is missing"),
]


@pytest.mark.parametrize(("request_", "code", "words"), REFUSALS, ids=[words for _, _, words in REFUSALS])
async def test_refusal_names_its_cause(foreign, request_, code, words):
    with refused(code, words):
        await foreign.call("Predict", request_)


async def test_own_ops_with_metadata_and_status():
    async with local_server(op=OWN_OPS) as server, foreign_client(server) as foreign:
        shouted = await foreign.predict(predict_request("shout", {"text": np.array([b"ab", b""], object)}))
        assert shouted["loud"].tolist() == [b"AB", b""]
        doubled = await foreign.predict(predict_request("double", {"x": np.array([1 + 2j])}, as_list=True))
        assert doubled["y"].tolist() == [2 + 4j]
        assert (await foreign.predict(predict_request("scorer", {"x": -ROW, "k": 1})))["indices"].tolist() == [[4]]

        spec, signatures = {"name": "scorer"}, pb.SignatureDefMap()
        response = await foreign.call("GetModelMetadata", model_spec=spec, metadata_field=["signature_def"])
        assert response.metadata["signature_def"].Unpack(signatures)
        signature = signatures.signature_def["serving_default"]
        shapes = {name: [dim.size for dim in info.tensor_shape.dim] for name, info in signature.inputs.items()}
        assert (shapes, set(signature.outputs)) == ({"x": [-1, 3], "k": []}, {"values", "indices"})
        with refused(INVALID, "metadata_field"):
            await foreign.call("GetModelMetadata", model_spec=spec)

        assert (await foreign.call("GetModelStatus", model_spec=spec)).model_version_status[0].state == 30
        await server.service.announce_exit()
        assert (await foreign.call("GetModelStatus", model_spec=spec)).model_version_status[0].state == 40


async def test_an_unsupported_rpc_is_named(foreign):
    with refused("UNIMPLEMENTED", "Classify"):
        await foreign.call_path("/tensorflow.serving.PredictionService/Classify")
