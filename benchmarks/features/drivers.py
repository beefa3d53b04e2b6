"""Every way of calling an own op, as drivers whose requests are encoded before the run."""

import functools
import json
from typing import Any

import numpy as np
from own_drivers import Predict, Unread, UnreadDriver

from batchloom_client.load import NativeDriver, Workload
from batchloom_client.load.drivers import Send
from batchloom_client.load.rest import Post, RestDriver, RestReply, as_list
from batchloom_client.load.v2 import V2Driver
from batchloom_client.load.workload import Inputs, Outputs
from batchloom_proto import tensors
from batchloom_proto.compat import inference_pb2, v2
from batchloom_proto.tensors import Array
from batchloom_proto.v1 import batchloom_pb2
from batchloom_proto.wire import SERVICE


class Call(UnreadDriver):
    method = f"/{SERVICE}/Call"
    as_lists = False

    def encode(self, workload: Workload, request: Inputs) -> bytes:
        message = batchloom_pb2.CallRequest(op=workload.op, k=workload.k)
        for name, x in request.items():
            tensors.encode(message.inputs[name], x, as_list=self.as_lists)
        return message.SerializeToString()

    def outputs(self, reply: Unread) -> Outputs:
        outputs = batchloom_pb2.CallResponse.FromString(reply.raw).outputs
        return {name: tensors.decode(tensor, name) for name, tensor in outputs.items()}


class CallWithLists(Call):
    as_lists = True


class PredictWithLists(Predict):
    as_lists = True


class ModelInferWithLists(V2Driver):
    def message(self, workload: Workload, request: Inputs) -> inference_pb2.ModelInferRequest:
        message = super().message(workload, {})
        for name, x in request.items():
            v2.to_list(message.inputs.add(), name, x)
        return message


def _without_padding(x: Array) -> list[Array]:
    return [np.trim_zeros(row, "b") for row in x]


def _padded(rows: Any) -> Array:
    longest = max(map(len, rows))
    return np.array([np.pad(row, (0, longest - len(row))) for row in rows], np.float32)


class RaggedClient(NativeDriver):
    """A workload holds arrays, so its rows are padded with zeros, which are taken off here."""

    def prepare(self, workload: Workload, request: Inputs) -> Send:
        return functools.partial(self._client.call, workload.op, {"x": _without_padding(request["x"])})

    def outputs(self, reply: Any) -> Outputs:
        return {"y": _padded(reply.outputs["y"])}


class RestPredict(RestDriver):
    """TensorFlow Serving's column form."""

    def _inputs(self, request: Inputs) -> dict[str, Any]:
        return {name: as_list(x, name) if x.dtype.hasobject else x.tolist() for name, x in request.items()}

    def encode(self, workload: Workload, request: Inputs) -> Post:
        inputs = self._inputs(request) | ({} if workload.k is None else {"k": workload.k})
        return Post(f"http://{self}/v1/models/{workload.op}:predict", {}, json.dumps({"inputs": inputs}).encode())

    def outputs(self, reply: RestReply) -> Outputs:
        found = reply.header["outputs"]
        named = found if isinstance(found, dict) else {"y": found}
        return {name: np.array(x, np.int32 if name == "indices" else np.float32) for name, x in named.items()}


class RaggedRestPredict(RestPredict):
    def _inputs(self, request: Inputs) -> dict[str, Any]:
        return {"x": [row.tolist() for row in _without_padding(request["x"])]}

    def outputs(self, reply: RestReply) -> Outputs:
        return {"y": _padded(reply.header["outputs"])}
