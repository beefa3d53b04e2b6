"""What the clients' tests share."""

import subprocess
import sys

from tests.foreign import OWN_OPS
from tests.servers import ServerProcess


def start_server():
    """From the client's own environment, so that it runs on the client's protobuf and gRPC."""
    return ServerProcess(op=OWN_OPS)


def assert_imports_in_either_order(theirs):
    ours = "batchloom_client, batchloom_server.service"
    for first, second in ((ours, theirs), (theirs, ours)):
        subprocess.run([sys.executable, "-c", f"import {first}, {second}"], check=True, timeout=100)


def assert_same_fields(ours, theirs, seen=None):
    """Every field of our message, at any depth, has the name, number and type that the real one gives it."""
    seen = set() if seen is None else seen
    if ours.full_name in seen:
        return
    seen.add(ours.full_name)
    for field in ours.fields:
        real = theirs.fields_by_name[field.name]
        is_opaque = field.type == field.TYPE_BYTES and real.type == real.TYPE_MESSAGE
        assert (field.number, field.is_repeated) == (real.number, real.is_repeated), field.full_name
        assert field.type == real.type or is_opaque, field.full_name
        if field.message_type:
            assert_same_fields(field.message_type, real.message_type, seen)
        for value in field.enum_type.values if field.enum_type else ():
            assert real.enum_type.values_by_name[value.name].number == value.number


def assert_same_service(ours, theirs):
    assert ours.full_name == theirs.full_name
    for method in ours.methods:
        real = theirs.methods_by_name[method.name]
        assert_same_fields(method.input_type, real.input_type)
        assert_same_fields(method.output_type, real.output_type)
