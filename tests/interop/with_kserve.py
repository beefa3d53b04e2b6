"""The real KServe client."""

import numpy as np
import pytest
from kserve import InferenceGRPCClient, InferInput, InferRequest

from tests.interop import beside

ROW = np.array([[1, 3, 2]], np.float32)


@pytest.fixture(scope="module")
def server():
    with beside.start_server() as server:
        yield server


@pytest.mark.parametrize("data", [ROW, ROW.ravel().tolist()], ids=["raw", "typed"])
async def test_inference(server, data):
    request = InferRequest("top_k", [InferInput("input", [1, 3], "FP32", data)], "mine", parameters={"k": 2})
    async with InferenceGRPCClient(server.target) as client:
        assert await client.is_server_live() and await client.is_server_ready() and await client.is_model_ready("top_k")
        response = await client.infer(request)
    outputs = {output.name: output.as_numpy().tolist() for output in response.outputs}
    assert (response.id, outputs) == ("mine", {"values": [[3, 2]], "indices": [[1, 2]]})
    assert response.parameters["size"].int64_param == 1


def test_imports():
    beside.assert_imports_in_either_order("kserve.protocol.grpc.grpc_predict_v2_pb2")
