"""The real tensorflow-serving-api stubs, with tf.make_tensor_proto and tf.make_ndarray."""

import grpc
import numpy as np
import pytest
import tensorflow as tf
from tensorflow_serving.apis import (
    get_model_metadata_pb2,
    get_model_status_pb2,
    model_service_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2,
    prediction_service_pb2_grpc,
)

from batchloom_proto.compat import tensorflow_serving_pb2
from tests import golden
from tests.foreign import CASES, MODELS
from tests.interop import beside


@pytest.fixture(scope="module")
def channel():
    with beside.start_server() as server, grpc.insecure_channel(server.target) as channel:
        yield channel


def predict(channel, model, **inputs):
    request = predict_pb2.PredictRequest(model_spec={"name": model, "signature_name": "serving_default"})
    for name, value in inputs.items():
        request.inputs[name].CopyFrom(tf.make_tensor_proto(value))
    return prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict(request, timeout=60).outputs


@pytest.mark.filterwarnings("ignore:Setting the dtype:DeprecationWarning:tensorflow.*")  # In its own make_ndarray.
def test_vectors(channel):
    for case in CASES:
        k = {"k": case["attrs"]["k"]} if case["op"] == "TopK" else {}
        try:
            outputs = predict(channel, MODELS[case["op"]], **case["inputs"], **k)
            golden.assert_outcome(case, {name: tf.make_ndarray(tensor) for name, tensor in outputs.items()})
        except grpc.RpcError as error:
            golden.assert_outcome(case, error.code().name)


def test_code_that_reads_the_lists(channel):
    outputs = predict(channel, "top_k", input=[[1.0, 3.0, 2.0]], k=2)
    assert (outputs["values"].float_val, outputs["indices"].int_val) == ([3, 2], [1, 2])


def test_a_short_list_means_what_it_does_to_tensorflow(channel):
    short = tf.make_tensor_proto([5.0, 7.0], shape=[2, 2])
    assert len(short.float_val) == 2
    outputs = predict(channel, "segment_max", data=short, segment_ids=[0, 1])
    assert np.array_equal(tf.make_ndarray(outputs["output"]), tf.make_ndarray(short))


def test_own_op_with_strings(channel):
    assert tf.make_ndarray(predict(channel, "shout", text=["a", "bc"])["loud"]).tolist() == [b"A", b"BC"]


def test_metadata_and_status(channel):
    request = get_model_metadata_pb2.GetModelMetadataRequest(
        model_spec={"name": "scorer"}, metadata_field=["signature_def"]
    )
    packed = prediction_service_pb2_grpc.PredictionServiceStub(channel).GetModelMetadata(request).metadata
    signatures = get_model_metadata_pb2.SignatureDefMap()
    assert packed["signature_def"].Unpack(signatures)
    described = signatures.signature_def["serving_default"].inputs
    specs = {name: tf.TensorSpec(info.tensor_shape, info.dtype) for name, info in described.items()}
    assert specs == {"x": tf.TensorSpec([None, 3], tf.float32), "k": tf.TensorSpec([], tf.int32)}
    request = get_model_status_pb2.GetModelStatusRequest(model_spec={"name": "top_k"})
    (status,) = model_service_pb2_grpc.ModelServiceStub(channel).GetModelStatus(request).model_version_status
    assert (status.version, status.state) == (1, status.AVAILABLE)


def test_our_messages_are_theirs():
    ours = tensorflow_serving_pb2.DESCRIPTOR.services_by_name
    for module in (prediction_service_pb2, model_service_pb2):
        for name, real in module.DESCRIPTOR.services_by_name.items():
            beside.assert_same_service(ours[name], real)


def test_imports():
    beside.assert_imports_in_either_order("tensorflow_serving.apis.prediction_service_pb2_grpc")
