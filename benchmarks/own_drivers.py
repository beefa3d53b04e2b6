"""Drivers for the ways into batchloom that `batchloom load` does not take."""

from typing import NamedTuple

import numpy as np
from peer_drivers import AnsweringDriver

from batchloom_client import Client, Receipt
from batchloom_client.load import Workload
from batchloom_client.load.drivers import NativeDriver, Send, UnaryDriver
from batchloom_client.load.workload import Inputs, Outputs
from batchloom_proto import tensors
from batchloom_proto.compat import tensor_proto, tensorflow_serving_pb2
from batchloom_proto.v1 import batchloom_pb2
from batchloom_proto.wire import SERVICE


class Unread(NamedTuple):
    """A reply that is parsed only if it is checked, so that the driver costs the same in every protocol."""

    raw: bytes
    receipts: tuple[Receipt, ...] = ()


class UnreadDriver(UnaryDriver):
    def decode(self, raw: bytes) -> Unread:
        return Unread(raw)


class NativeTopK(UnreadDriver):
    method = f"/{SERVICE}/TopK"

    def encode(self, workload: Workload, request: Inputs) -> bytes:
        message = batchloom_pb2.TopKRequest(k=workload.k)
        tensors.encode(message.input, request["input"])
        return message.SerializeToString()

    def outputs(self, reply: Unread) -> Outputs:
        response = batchloom_pb2.TopKResponse.FromString(reply.raw)
        return {name: tensors.decode(getattr(response, name), name) for name in ("values", "indices")}


class NativeSegmentMax(UnreadDriver):
    method = f"/{SERVICE}/SegmentMax"

    def encode(self, workload: Workload, request: Inputs) -> bytes:
        message = batchloom_pb2.SegmentMaxRequest()
        for name, x in request.items():
            tensors.encode(getattr(message, name), x)
        return message.SerializeToString()

    def outputs(self, reply: Unread) -> Outputs:
        return {"output": tensors.decode(batchloom_pb2.SegmentMaxResponse.FromString(reply.raw).output, "output")}


class Predict(UnreadDriver):
    method = "/tensorflow.serving.PredictionService/Predict"
    as_lists = False

    def encode(self, workload: Workload, request: Inputs) -> bytes:
        message = tensorflow_serving_pb2.PredictRequest()
        message.model_spec.name = workload.op
        # As tf.make_tensor_proto does: bytes for an array, and a list for a scalar.
        for name, x in request.items():
            tensor_proto.encode(message.inputs[name], x, as_list=self.as_lists)
        if workload.k is not None:
            tensor_proto.encode(message.inputs["k"], np.array(workload.k, np.int32), as_list=True)
        return message.SerializeToString()

    def outputs(self, reply: Unread) -> Outputs:
        outputs = tensorflow_serving_pb2.PredictResponse.FromString(reply.raw).outputs
        return {name: tensor_proto.decode(x, *tensor_proto.layout(x, name), name) for name, x in outputs.items()}


class BlockingClient(AnsweringDriver):
    """It blocks the loop, so it is only for one request in flight."""

    def __init__(self, address: str) -> None:
        self._client = Client(address, retries=0)

    async def ask(self, workload: Workload, request: Inputs) -> Outputs:
        top = self._client.top_k(request["input"], workload.k or 0)
        return {"values": top.values, "indices": top.indices}

    async def close(self) -> None:
        self._client.close()


class NumpyTopK(NativeDriver):
    """Sends TopK's requests to the own op that runs the peers' function, so that the same reference checks them."""

    breaks_ties_by_index = False

    def prepare(self, workload: Workload, request: Inputs) -> Send:
        return super().prepare(Workload(numpy_top_k_name(workload), [request]), request)


def numpy_top_k_name(workload: Workload) -> str:
    return f"numpy_top_{workload.k}"
