"""The standard health and reflection services. tests/oldest_grpcio runs this on the oldest grpcio too."""

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from tests.bare_transport import serving


@pytest.fixture
async def served():
    async with serving() as served:
        yield served


@pytest.mark.skipif(not hasattr(health_pb2, "HealthListResponse"), reason="this version cannot read the reply")
async def test_health_lists_its_services(served):
    listed = await served.channel.unary_unary("/grpc.health.v1.Health/List")(b"")
    statuses = health_pb2.HealthListResponse.FromString(listed).statuses
    assert {name: each.ServingStatus.Name(each.status) for name, each in statuses.items()} == {
        "": "SERVING",
        "other": "NOT_SERVING",
    }


async def test_a_drain_ends_a_health_watch(served):
    watch = health_pb2_grpc.HealthStub(served.channel).Watch(health_pb2.HealthCheckRequest(service="absent"))
    assert (await watch.read()).status == health_pb2.HealthCheckResponse.SERVICE_UNKNOWN
    served.health.drain()
    assert await watch.read() is grpc.aio.EOF and (await watch.code()).name == "OK"


async def test_reflection_finds_a_method_by_its_name(served):
    names = ["grpc.health.v1.Health", "grpc.health.v1.Health.Check", "grpc.health.v1.Health.Absent", "absent", ""]
    requests = [reflection_pb2.ServerReflectionRequest(file_containing_symbol=name) for name in names]
    call = reflection_pb2_grpc.ServerReflectionStub(served.channel).ServerReflectionInfo(iter(requests))
    service, method, *absent = [response async for response in call]
    assert method.file_descriptor_response == service.file_descriptor_response
    assert method.file_descriptor_response.file_descriptor_proto
    assert [each.error_response.error_code for each in absent] == [grpc.StatusCode.NOT_FOUND.value[0]] * 3
