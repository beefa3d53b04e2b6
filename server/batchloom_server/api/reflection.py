"""Server reflection, as v1 and v1alpha, whose messages are the same on the wire."""

from collections.abc import AsyncIterator, Iterable
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, text_format
from grpc_reflection.v1alpha import reflection, reflection_pb2

from batchloom_server.api.rpc import Methods, Rpc, Send, Streaming, parse

FileDescriptor = Any  # protobuf has one class for each of its implementations, and no common base.


def _with_imports(files: Iterable[FileDescriptor]) -> dict[str, bytes]:
    """The files and all that they import, each after its imports."""
    found: dict[str, bytes] = {}
    for file in files:
        found |= _with_imports(file.dependencies) | {file.name: file.serialized_pb}
    return found


def _as_v1(alpha: FileDescriptor) -> bytes:
    text = str(descriptor_pb2.FileDescriptorProto.FromString(alpha.serialized_pb))
    return text_format.Parse(text.replace("v1alpha", "v1"), descriptor_pb2.FileDescriptorProto()).SerializeToString()


def reflection_methods(files: Iterable[FileDescriptor]) -> Methods:
    """Reflection over the services of `files`, which may come from different descriptor pools."""
    pool = descriptor_pool.DescriptorPool()
    serialized = [*_with_imports([*files, reflection_pb2.DESCRIPTOR]).values(), _as_v1(reflection_pb2.DESCRIPTOR)]
    added = [pool.AddSerializedFile(file) for file in serialized]
    services = [service.full_name for file in added for service in file.services_by_name.values()]
    servicer: Any = reflection.aio.ReflectionServicer(services, pool)

    async def handle(requests: AsyncIterator[bytes], send: Send, rpc: Rpc) -> None:
        parsed = (parse(reflection_pb2.ServerReflectionRequest, raw) async for raw in requests)
        async for response in servicer.ServerReflectionInfo(parsed, None):
            await send(response.SerializeToString())

    return {
        f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo": Streaming(handle)
        for version in ("v1", "v1alpha")
    }
