"""TopK, SegmentMax and Call."""

from google.protobuf.message import DecodeError

from batchloom_proto.v1 import batchloom_pb2 as pb
from batchloom_proto.wire import SERVICE
from batchloom_server.api.calls import Methods, Unary
from batchloom_server.api.messages import Lifted
from batchloom_server.api.native.messages import REQUEST_HOLES, OpRequest, op_of, read_request, tensors_of, uses_lists
from batchloom_server.api.native.replies import UnaryReplier
from batchloom_server.api.submitting import Reading
from batchloom_server.api.unary import UnaryAdapter
from batchloom_server.engine.core import Engine

_TOP_K_FIELDS = {"values": pb.TopKResponse.VALUES_FIELD_NUMBER, "indices": pb.TopKResponse.INDICES_FIELD_NUMBER}


class _OpAdapter(UnaryAdapter[OpRequest]):
    def __init__(self, engine: Engine, kind: type[OpRequest], fields: dict[str, int] | int) -> None:
        super().__init__(engine)
        self.kind, self.holes = kind, REQUEST_HOLES[kind]
        self._repliers = {as_list: UnaryReplier(fields, as_list) for as_list in (False, True)}

    def read(self, request: OpRequest, lifted: Lifted) -> Reading:
        ask, inputs = read_request(request, 1, lifted)
        return Reading(ask, inputs, self._repliers[uses_lists(tensors_of(request).values())])

    def identify(self, raw: bytes) -> tuple[str, bytes]:
        try:
            return op_of(self.kind.FromString(raw if self.kind is pb.CallRequest else b"")), b""
        except DecodeError:
            return "", b""


def op_methods(engine: Engine) -> Methods:
    adapters = {
        "TopK": _OpAdapter(engine, pb.TopKRequest, _TOP_K_FIELDS),
        "SegmentMax": _OpAdapter(engine, pb.SegmentMaxRequest, {"output": pb.SegmentMaxResponse.OUTPUT_FIELD_NUMBER}),
        "Call": _OpAdapter(engine, pb.CallRequest, pb.CallResponse.OUTPUTS_FIELD_NUMBER),
    }
    return {f"/{SERVICE}/{name}": Unary(adapter.handle) for name, adapter in adapters.items()}
