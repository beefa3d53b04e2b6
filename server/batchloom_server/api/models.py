"""Ops as other servers' clients see them: models with one version, named tensors and a choice of outputs."""

from collections.abc import Callable, Mapping, Sequence

from google.protobuf.message import Message
from grpc import StatusCode

from batchloom_proto.errors import BatchloomError, invalid, quoted, unavailable
from batchloom_proto.tensors import DType, Shape, dtype_name
from batchloom_server.api.calls import Call, Methods, Unary
from batchloom_server.api.messages import parse
from batchloom_server.engine.core import Engine
from batchloom_server.engine.requests import Answer
from batchloom_server.ops.base import Input, Op, Outputs, dense

VERSION = 1
VERSION_NAMES = ("", str(VERSION))  # None given means the latest.
K = "k"


def find(engine: Engine, name: str, version: str) -> Op:
    op = engine.catalog.op(name)
    if version not in VERSION_NAMES:
        raise BatchloomError(StatusCode.NOT_FOUND, f"{name} has no version {quoted(version)}; it has only {VERSION}")
    return op


def find_loaded(engine: Engine, name: str, version: str) -> Op:
    """For metadata: a user's function declares its tensors only once it has loaded."""
    op = find(engine, name, version)
    if not op.is_loaded:
        raise unavailable(f"{name} is still loading", 500)
    return op


def input_field(name: str) -> str:
    """A caller's name for an input, safe to put in an error."""
    return name if name.isidentifier() and len(name) <= 100 else quoted(name)


def check_k_tensor(dtype: DType, shape: Shape) -> None:
    if dtype.kind not in "iu" or any(extent != 1 for extent in shape):
        raise invalid(f"k is {dtype_name(dtype)} {list(shape)}; it must be one integer")


def take_k(op: Op, inputs: dict[str, Input]) -> int | None:
    """Takes it out of the inputs, if it is there and is for TopK."""
    if not (op.traits.takes_k and K in inputs):
        return None
    given = inputs.pop(K)
    check_k_tensor(given.dtype, given.shape)
    return int(dense(given).item())


def chosen_outputs(answer: Answer) -> Outputs:
    """Only those that the caller named, if it named any, and in its order."""
    wanted = answer.pack.ask.outputs
    return {name: answer.outputs[name] for name in wanted} if wanted else answer.outputs


def answering[M: Message](kind: type[M], answer: Callable[[M], Message]) -> Unary:
    """A handler of small requests that never waits."""

    def handle(calls: Sequence[Call]) -> None:
        for call in calls:
            try:
                call.reply(answer(parse(kind, call.message)).SerializeToString())
            except BatchloomError as error:
                call.fail(error)

    return Unary(handle, is_probe=True)


def unimplemented(what: str, instead: str) -> BatchloomError:
    return BatchloomError(StatusCode.UNIMPLEMENTED, f"batchloom does not support {what}; {instead}")


def refusing(service: str, alternatives: Mapping[str, str]) -> Methods:
    """Handlers for a service's other RPCs, since gRPC's own refusal does not name the method."""

    def handler(name: str) -> Unary:
        def refuse(calls: Sequence[Call]) -> None:
            raise unimplemented(name, alternatives[name])

        return Unary(refuse)

    return {f"/{service}/{name}": handler(name) for name in alternatives}
