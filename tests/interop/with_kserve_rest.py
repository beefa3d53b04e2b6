"""The real KServe REST client, on both protocols."""

import numpy as np
import pytest
from kserve import InferenceRESTClient, InferInput, InferRequest, RESTConfig

from tests.foreign import OWN_OPS
from tests.servers import ServerProcess


@pytest.fixture(scope="module")
def url():
    with ServerProcess(op=OWN_OPS, rest_listen="127.0.0.1:0") as server:
        yield f"http://{server.rest}"


@pytest.mark.parametrize("binary", [True, False])
async def test_v2(url, binary):
    tensor = InferInput("input", [1, 3], "FP32")
    tensor.set_data_from_numpy(np.array([[1, 3, 2]], np.float32), binary_data=binary)
    request = InferRequest("top_k", [tensor], "mine", parameters={"k": 2, "binary_data_output": binary})
    async with InferenceRESTClient(RESTConfig(protocol="v2")) as client:
        assert await client.is_server_live(url) and await client.is_server_ready(url)
        assert await client.is_model_ready(url, "top_k")
        response = await client.infer(url, request, "top_k")
    outputs = {output.name: output.as_numpy().tolist() for output in response.outputs}
    assert (response.id, outputs) == ("mine", {"values": [[3, 2]], "indices": [[1, 2]]})
    assert response.parameters["size"] == 1


async def test_v1(url):
    async with InferenceRESTClient(RESTConfig(protocol="v1")) as client:
        assert await client.infer(url, {"instances": [[1, 2]]}, "double") == {"predictions": [[2, 4]]}
