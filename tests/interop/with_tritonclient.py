"""The real tritonclient.grpc: blocking, asyncio and streaming."""

import asyncio
import queue

import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.grpc.aio as triton_aio
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from batchloom_proto.compat import inference_pb2
from tests import golden
from tests.foreign import CASES, MODELS
from tests.interop import beside

ROW = np.array([[1, 3, 2]], np.float32)


@pytest.fixture(scope="module")
def server():
    with beside.start_server() as server:
        yield server


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.target) as client:
        yield client


def inputs(**arrays):
    return [
        triton.InferInput(name, list(x.shape), np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
        for name, x in arrays.items()
    ]


def arguments(case):
    parameters = {name: case["attrs"][name] for name in ("k", "sorted") if name in case["attrs"]}
    return {"model_name": MODELS[case["op"]], "inputs": inputs(**case["inputs"]), "parameters": parameters}


def outcome(result, error=None):
    if error is None:
        return {output.name: result.as_numpy(output.name) for output in result.get_response().outputs}
    return error.status().removeprefix("StatusCode.") if error.status() else error.message().partition(":")[0]


def test_vectors_blocking(client):
    for case in CASES:
        try:
            golden.assert_outcome(case, outcome(client.infer(**arguments(case))))
        except InferenceServerException as error:
            golden.assert_outcome(case, outcome(None, error))


async def test_vectors_with_asyncio(server):
    async with triton_aio.InferenceServerClient(server.target) as client:
        ends = await asyncio.gather(*(client.infer(**arguments(case)) for case in CASES), return_exceptions=True)
    for case, end in zip(CASES, ends, strict=True):
        golden.assert_outcome(case, outcome(None, end) if isinstance(end, Exception) else outcome(end))


def test_vectors_streamed(client):
    replies = queue.SimpleQueue()
    client.start_stream(lambda result, error: replies.put((result, error)))
    for case in CASES:
        client.async_stream_infer(**arguments(case), enable_empty_final_response=True)
    for case in CASES:
        golden.assert_outcome(case, outcome(*replies.get(timeout=60)))
    client.stop_stream()


async def test_vectors_streamed_with_asyncio(server):
    async def requests():
        for case in CASES:
            yield arguments(case)

    async with triton_aio.InferenceServerClient(server.target) as client:
        replies = [reply async for reply in client.stream_infer(requests())]
    for case, reply in zip(CASES, replies, strict=True):
        golden.assert_outcome(case, outcome(*reply))


def test_options_of_infer(client):
    result = client.infer(
        "top_k",
        inputs(input=ROW, k=np.array([[2]], np.int32)),
        model_version="1",
        outputs=[triton.InferRequestedOutput("indices")],
        request_id="mine",
        priority=2,
        timeout=60_000_000,
        client_timeout=60,
        compression_algorithm="gzip",
    )
    assert (result.as_numpy("indices").tolist(), result.as_numpy("values")) == ([[1, 2]], None)
    assert (result.get_response().id, result.get_response().parameters["size"].int64_param) == ("mine", 1)
    with pytest.raises(InferenceServerException, match=r"UNIMPLEMENTED.*sequence_"):
        client.infer("top_k", inputs(input=ROW), parameters={"k": 1}, sequence_id=7)


def test_own_ops(client):
    assert client.infer("shout", inputs(text=np.array([b"a", b""], object))).as_numpy("loud").tolist() == [b"A", b""]
    assert client.infer("scorer", inputs(x=ROW), parameters={"k": 1}).as_numpy("values").tolist() == [[3]]


def test_health_metadata_config_and_statistics(client):
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("top_k")
    assert not client.is_model_ready("absent")
    assert "statistics" in client.get_server_metadata().extensions
    assert client.get_model_metadata("scorer", as_json=True)["inputs"] == [
        {"name": "x", "datatype": "FP32", "shape": ["-1", "3"]}
    ]
    assert client.get_model_config("scorer", as_json=True)["config"]["input"] == [
        {"name": "x", "data_type": "TYPE_FP32", "dims": ["3"]}
    ]
    before = client.get_inference_statistics("top_k").model_stats[0].inference_count
    client.infer("top_k", inputs(input=ROW), parameters={"k": 1})
    assert client.get_inference_statistics("top_k").model_stats[0].inference_count == before + 1


def test_every_other_rpc_is_refused_by_name(client):
    real = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
    ours = inference_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
    beside.assert_same_service(ours, real)
    others = [method for method in real.methods if method.name not in ours.methods_by_name]
    assert len(others) == 11
    for method in others:
        with pytest.raises(Exception, match=rf"(?s)UNIMPLEMENTED.*does not support {method.name}"):
            getattr(client._client_stub, method.name)(getattr(service_pb2, method.input_type.name)())


def test_imports():
    beside.assert_imports_in_either_order("tritonclient.grpc")
