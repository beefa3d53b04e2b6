"""The real tritonclient.http: blocking and asyncio, with binary tensors and with JSON."""

import asyncio

import numpy as np
import pytest
import tritonclient.http as triton
import tritonclient.http.aio as triton_aio
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests import golden
from tests.foreign import CASES, MODELS, OWN_OPS
from tests.servers import ServerProcess

ROW = np.array([[1, 3, 2]], np.float32)
CODES = {"400": "INVALID_ARGUMENT", "413": "RESOURCE_EXHAUSTED"}


@pytest.fixture(scope="module")
def server():
    with ServerProcess(op=OWN_OPS, rest_listen="127.0.0.1:0") as server:
        yield server


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.rest) as client:
        yield client


def inputs(binary=True, **arrays):
    return [
        triton.InferInput(name, list(x.shape), np_to_triton_dtype(x.dtype)).set_data_from_numpy(x, binary)
        for name, x in arrays.items()
    ]


def arguments(case, binary=True):
    parameters = {name: case["attrs"][name] for name in ("k", "sorted") if name in case["attrs"]}
    return {"model_name": MODELS[case["op"]], "inputs": inputs(binary, **case["inputs"]), "parameters": parameters}


def outcome(end):
    if isinstance(end, InferenceServerException):
        return CODES[end.status()]
    return {output["name"]: end.as_numpy(output["name"]) for output in end.get_response()["outputs"]}


def attempt(client, **arguments):
    try:
        return outcome(client.infer(**arguments))
    except InferenceServerException as error:
        return outcome(error)


def test_vectors_blocking(client):
    for case in CASES:
        golden.assert_outcome(case, attempt(client, **arguments(case)))


def test_vectors_in_json(client):
    # The client has no JSON for bfloat16, and JSON has only one NaN.
    def fits(x):
        return x.dtype.name != "bfloat16" and x[x != x].tobytes() == np.full_like(x[x != x], np.nan).tobytes()

    cases = [case for case in CASES if all(x.dtype.kind in "iu" or fits(x) for x in case["inputs"].values())]
    assert len(cases) > len(CASES) * 3 // 4
    for case in cases:
        outputs = [triton.InferRequestedOutput(name, binary_data=False) for name in case.get("outputs", ())]
        golden.assert_outcome(case, attempt(client, **arguments(case, binary=False), outputs=outputs))


async def test_vectors_with_asyncio(server):
    async with triton_aio.InferenceServerClient(server.rest) as client:
        ends = await asyncio.gather(*(client.infer(**arguments(case)) for case in CASES), return_exceptions=True)
    for case, end in zip(CASES, ends, strict=True):
        golden.assert_outcome(case, outcome(end))


@pytest.mark.parametrize("compression", ["gzip", "deflate"])
def test_options_of_infer(client, compression):
    result = client.infer(
        "top_k",
        inputs(input=ROW, k=np.array([[2]], np.int32)),
        model_version="1",
        outputs=[triton.InferRequestedOutput("indices")],
        request_id="mine",
        priority=2,
        timeout=60_000_000,
        query_params={"a": "b"},
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
    )
    assert (result.as_numpy("indices").tolist(), result.as_numpy("values")) == ([[1, 2]], None)
    assert (result.get_response()["id"], result.get_response()["parameters"]["size"]) == ("mine", 1)
    with pytest.raises(InferenceServerException, match=r"501.*sequence_"):
        client.infer("top_k", inputs(input=ROW), parameters={"k": 1}, sequence_id=7)


@pytest.mark.parametrize("binary", [True, False])
def test_strings(client, binary):
    text = inputs(binary, text=np.array([b"a", b""], object))
    assert client.infer("shout", text).as_numpy("loud").tolist() == [b"A", b""]


def test_health_metadata_config_and_statistics(client):
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("top_k", "1")
    assert not client.is_model_ready("absent")
    assert {"binary_tensor_data", "statistics"} <= set(client.get_server_metadata()["extensions"])
    assert client.get_model_metadata("scorer")["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 3]}]
    assert client.get_model_config("scorer")["input"] == [{"name": "x", "data_type": "TYPE_FP32", "dims": [3]}]
    before = client.get_inference_statistics("top_k")["model_stats"][0]["inference_count"]
    client.infer("top_k", inputs(input=ROW), parameters={"k": 1})
    counts = {each["name"]: each["inference_count"] for each in client.get_inference_statistics()["model_stats"]}
    assert counts["top_k"] == before + 1
