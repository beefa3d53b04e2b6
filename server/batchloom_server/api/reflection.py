"""Server reflection, as v1 and v1alpha, whose messages are the same on the wire."""

from collections.abc import Iterable
from functools import partial
from typing import Any, cast

from google.protobuf import descriptor_pb2, descriptor_pool, text_format
from google.protobuf.message import DecodeError
from grpc_reflection.v1alpha import reflection, reflection_pb2

from batchloom_proto.errors import invalid
from batchloom_server.api.calls import Methods, Stream, Streaming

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


class _Pool:
    """A descriptor pool in which a method is a symbol too, as the protocol requires."""

    def __init__(self, pool: descriptor_pool.DescriptorPool) -> None:
        self._pool: Any = pool

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pool, name)

    def FindFileContainingSymbol(self, symbol: str) -> FileDescriptor:
        try:
            return self._pool.FindFileContainingSymbol(symbol)
        except KeyError:
            return self._pool.FindMethodByName(symbol).containing_service.file


class _Session:
    def __init__(self, servicer: Any, stream: Stream) -> None:
        self._servicer = servicer
        self._stream = stream

    def receive(self, messages: list[bytes]) -> None:
        try:
            requests = map(reflection_pb2.ServerReflectionRequest.FromString, messages)
            for response in self._servicer.ServerReflectionInfo(requests, None):
                self._stream.send(response.SerializeToString())
        except DecodeError:
            raise invalid("the request is not a valid ServerReflectionRequest") from None

    def half_closed(self) -> None:
        self._stream.finish()

    def closed(self) -> None:
        pass


def reflection_methods(files: Iterable[FileDescriptor]) -> Methods:
    """Reflection over the services of `files`, which may come from different descriptor pools."""
    pool = descriptor_pool.DescriptorPool()
    serialized = [*_with_imports([*files, reflection_pb2.DESCRIPTOR]).values(), _as_v1(reflection_pb2.DESCRIPTOR)]
    added = [pool.AddSerializedFile(file) for file in serialized]
    services = [service.full_name for file in added for service in file.services_by_name.values()]
    servicer = reflection.ReflectionServicer(services, cast(Any, _Pool(pool)))
    method = Streaming(partial(_Session, servicer))
    return {
        f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo": method for version in ("v1", "v1alpha")
    }
