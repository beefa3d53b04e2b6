"""Loads the compatibility messages into a descriptor pool of their own.

They must carry the names that tritonclient, KServe and TensorFlow register in protobuf's default pool, where a second
definition is an error at import. So protoc writes only a descriptor set and type stubs for them.
"""

from importlib import resources
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper

_POOL = descriptor_pool.DescriptorPool()
_SERIALIZED = resources.files("batchloom_proto.compat").joinpath("compat.protoset").read_bytes()
for _file in descriptor_pb2.FileDescriptorSet.FromString(_SERIALIZED).file:
    _POOL.AddSerializedFile(_file.SerializeToString())


def definitions(file_name: str) -> dict[str, Any]:
    """What a generated module would define for one .proto file."""
    file = _POOL.FindFileByName(f"batchloom_proto/compat/{file_name}")
    names: dict[str, Any] = {"DESCRIPTOR": file}
    for name, message in file.message_types_by_name.items():
        names[name] = message_factory.GetMessageClass(message)
    for name, enum in file.enum_types_by_name.items():
        names[name] = EnumTypeWrapper(enum)
        names |= {value.name: value.number for value in enum.values}
    return names
