"""Ops as other servers' clients see them: models with one version, named tensors and a choice of outputs."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from google.protobuf.message import Message
from grpc import StatusCode

from batchloom_proto.errors import BatchloomError, invalid, quoted, unavailable
from batchloom_proto.tensors import DType, Shape, dtype_name
from batchloom_server.api.rpc import M, Methods, Rpc, Unary, parse
from batchloom_server.engine.gateway import Gateway
from batchloom_server.engine.tasks import Task
from batchloom_server.ops.base import Op

VERSION = 1
VERSION_NAMES = ("", str(VERSION))  # None given means the latest.
K = "k"
RECEIPT_FIELDS = ("batch_id", "size", "padded_size", "queue_micros", "compute_micros", "reason")


def find(gateway: Gateway, name: str, version: str) -> Op:
    op = gateway.op(name)
    if version not in VERSION_NAMES:
        raise BatchloomError(StatusCode.NOT_FOUND, f"{name} has no version {quoted(version)}; it has only {VERSION}")
    return op


def find_loaded(gateway: Gateway, name: str, version: str) -> Op:
    """For metadata: a user's function declares its tensors only once it has loaded."""
    op = find(gateway, name, version)
    if not (op.is_builtin or gateway.destinations[name][""].workers.slots.capacity):
        raise unavailable(f"{name} is still loading", 500)
    return op


def input_field(name: str) -> str:
    """A caller's name for an input, safe to put in an error."""
    return name if name.isidentifier() and len(name) <= 100 else quoted(name)


def check_k_tensor(dtype: DType, shape: Shape) -> None:
    if dtype.kind not in "iu" or any(extent != 1 for extent in shape):
        raise invalid(f"k is {dtype_name(dtype)} {list(shape)}; it must be one integer")


def check_outputs(op: Op, wanted: Sequence[str], available: Collection[str] | None = None) -> None:
    """Without `available`, checks against what the op declares, which for a user's function may be nothing."""
    if available is None:
        available = [port.name for port in op.outputs] or set(wanted)
    seen = set()
    for name in wanted:
        if name not in available:
            raise invalid(f"{op.name} has no output {quoted(name)}; its outputs are {quoted(list(available))}")
        if name in seen:
            raise invalid(f"the output {quoted(name)} is asked for twice")
        seen.add(name)


def receipts(task: Task) -> Iterator[tuple[int, ...]]:
    """RECEIPT_FIELDS for each batch that the request rode in."""
    for run, _, _ in task.rides:
        waited = run.left_at - task.arrived
        yield run.batch_id, run.size, run.padded_size, waited // 1000, run.compute // 1000, run.reason.value


def answering(kind: type[M], answer: Callable[[M], Message]) -> Unary:
    """A handler that never waits."""

    async def handle(raw: bytes, rpc: Rpc) -> bytes:
        return answer(parse(kind, raw)).SerializeToString()

    return Unary(handle)


def unimplemented(what: str, instead: str) -> BatchloomError:
    return BatchloomError(StatusCode.UNIMPLEMENTED, f"batchloom does not support {what}; {instead}")


def refusing(service: str, alternatives: Mapping[str, str]) -> Methods:
    """Handlers for a service's other RPCs, since gRPC's own refusal does not name the method."""

    def handler(name: str) -> Unary:
        async def refuse(raw: bytes, rpc: Rpc) -> bytes:
            raise unimplemented(name, alternatives[name])

        return Unary(refuse)

    return {f"/{service}/{name}": handler(name) for name in alternatives}
