"""What holds across the native API, the Open Inference Protocol and TensorFlow Serving's."""

import asyncio

import grpc
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from batchloom_proto.compat import v2
from tests.checks import assert_top_k, scores
from tests.foreign import SERVICES, assert_top_k_outputs, foreign_client, predict_request
from tests.servers import FakeClock, local_server, read_metric


async def test_callers_on_every_protocol_share_one_batch():
    rows = [scores(1, 20, seed=seed) for seed in range(4)]
    settings = {"max_batch_size": 4, "batch_timeout_micros": 1000}
    async with local_server(FakeClock(), **settings) as server, foreign_client(server) as foreign:
        wanted = ["values", "indices", "batchloom/receipts"]
        native, inferred, streamed, predicted = await asyncio.gather(
            server.client.top_k(rows[0], k=1),
            foreign.infer("top_k", {"input": rows[1]}, k=2),
            foreign.stream([v2.infer_request("top_k", {"input": rows[2]}, {"k": 3})]).read(),
            foreign.predict(predict_request("top_k", {"input": rows[3], "k": 4}, output_filter=wanted)),
        )
    assert_top_k(native, rows[0], 1)
    assert_top_k_outputs(v2.outputs_of(inferred), rows[1], 2)
    assert_top_k_outputs(v2.outputs_of(streamed.infer_response), rows[2], 3)
    assert_top_k_outputs(predicted, rows[3], 4)
    batch = [native.receipts[0].batch_id, 4]
    assert predicted["batchloom/receipts"][0, :2].tolist() == batch
    for receipt in map(v2.parameters_of, (inferred, streamed.infer_response)):
        assert [receipt["batch_id"], receipt["size"]] == batch


async def test_refusals_are_counted_under_their_model():
    async with local_server(http_listen="127.0.0.1:0") as server, foreign_client(server) as foreign:
        refusals = await asyncio.gather(
            foreign.infer("top_k", {"input": scores(1, 4)}, k=9),
            foreign.infer("top_k", {"input": scores(1, 4)}, colour="red"),
            foreign.predict(predict_request("top_k", {"input": scores(1, 4)})),
            return_exceptions=True,
        )
        assert [refusal.code.name for refusal in refusals] == ["INVALID_ARGUMENT"] * 3
        assert await asyncio.to_thread(read_metric, server.http, "requests_total", op="top_k") == 3


@pytest.mark.parametrize("service", SERVICES, ids=lambda service: service.name)
async def test_reflection_describes_the_service(default_server, service):
    async with grpc.aio.insecure_channel(default_server.target) as channel:
        asked = [{"list_services": ""}, {"file_containing_symbol": service.full_name}]
        call = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(
            [reflection_pb2.ServerReflectionRequest(**fields) for fields in asked]
        )
        listed, found = [reply async for reply in call]
    assert service.full_name in [each.name for each in listed.list_services_response.service]
    file = descriptor_pb2.FileDescriptorProto.FromString(found.file_descriptor_response.file_descriptor_proto[0])
    assert service.name in [each.name for each in file.service]


@pytest.mark.parametrize("name", ["inference.ModelInferRequest", "tensorflow.TensorProto"])
def test_other_projects_names_stay_free_in_the_default_pool(name):
    with pytest.raises(KeyError):
        descriptor_pool.Default().FindMessageTypeByName(name)
