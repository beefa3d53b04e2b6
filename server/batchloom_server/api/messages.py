"""What the unary RPCs and the stream both read from, and write to, native messages."""

from collections.abc import Sequence
from typing import Protocol, cast

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer

from batchloom_proto.errors import invalid
from batchloom_proto.v1 import batchloom_pb2 as pb
from batchloom_server.engine.tasks import Ride
from batchloom_server.ops.base import check_input_names

OpRequest = pb.TopKRequest | pb.SegmentMaxRequest | pb.CallRequest


class HasReceipts(Protocol):
    @property
    def receipts(self) -> RepeatedCompositeFieldContainer[pb.Receipt]: ...


def contents_of(request: OpRequest) -> tuple[str, dict[str, pb.Tensor], int | None]:
    """The op's name, its inputs and k."""
    if isinstance(request, pb.SegmentMaxRequest):
        return "segment_max", {"data": request.data, "segment_ids": request.segment_ids}, None
    k = request.k if request.HasField("k") else None
    if isinstance(request, pb.TopKRequest):
        return "top_k", {"input": request.input}, k
    check_input_names(request.inputs)
    return request.op, dict(request.inputs), k


def is_low(priority: int) -> bool:
    if priority not in (pb.HIGH, pb.LOW):
        raise invalid(f"priority is {priority}; it must be HIGH or LOW")
    return priority == pb.LOW


def add_receipts(message: HasReceipts, rides: Sequence[Ride], arrived: int) -> None:
    for run, _, _ in rides:
        message.receipts.add(
            batch_id=run.batch_id,
            size=run.size,
            padded_size=run.padded_size,
            queue_micros=(run.left_at - arrived) // 1000,
            compute_micros=run.compute // 1000,
            reason=cast("pb.Receipt.Reason.ValueType", run.reason),
        )
