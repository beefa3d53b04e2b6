"""Drivers for the ways into batchloom that `batchloom load` does not take."""

from typing import NamedTuple

import numpy as np
from grpc import StatusCode
from peer_drivers import AnsweringDriver

from batchloom_client import AsyncClient, BatchloomError, Client, Receipt
from batchloom_client.load import Workload
from batchloom_client.load.drivers import UnaryDriver
from batchloom_client.load.workload import Inputs, Outputs
from batchloom_proto import tensors
from batchloom_proto.compat import inference_pb2, tensor_proto, tensorflow_serving_pb2, v2
from batchloom_proto.v1 import batchloom_pb2
from batchloom_proto.wire import SERVICE


class Unread(NamedTuple):
    """A reply that is parsed only if it is checked, so that the driver costs the same in every protocol."""

    raw: bytes
    receipts: tuple[Receipt, ...] = ()


class _UnreadDriver(UnaryDriver):
    def decode(self, raw: bytes) -> Unread:
        return Unread(raw)


class NativeUnary(_UnreadDriver):
    method = f"/{SERVICE}/TopK"

    def encode(self, workload: Workload, request: Inputs) -> bytes:
        message = batchloom_pb2.TopKRequest(k=workload.k)
        tensors.encode(message.input, request["input"])
        return message.SerializeToString()

    def outputs(self, reply: Unread) -> Outputs:
        response = batchloom_pb2.TopKResponse.FromString(reply.raw)
        return {name: tensors.decode(getattr(response, name), name) for name in ("values", "indices")}


class ModelInfer(_UnreadDriver):
    method = f"/{v2.SERVICE}/ModelInfer"

    def encode(self, workload: Workload, request: Inputs) -> bytes:
        return v2.infer_request(workload.op, request, {"k": workload.k or 0}).SerializeToString()

    def outputs(self, reply: Unread) -> Outputs:
        return v2.outputs_of(inference_pb2.ModelInferResponse.FromString(reply.raw))


class Predict(_UnreadDriver):
    method = "/tensorflow.serving.PredictionService/Predict"

    def encode(self, workload: Workload, request: Inputs) -> bytes:
        message = tensorflow_serving_pb2.PredictRequest()
        message.model_spec.name = workload.op
        # As tf.make_tensor_proto does: bytes for an array, and a list for a scalar.
        tensor_proto.encode(message.inputs["input"], request["input"], as_list=False)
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


class BatchThenUnbatch(AnsweringDriver):
    """With no step between them, so each caller must get back what it sent."""

    SIZE = 16

    def __init__(self, address: str) -> None:
        self._client = AsyncClient(address, retries=0)

    async def ask(self, workload: Workload, request: Inputs) -> Outputs:
        client, x = self._client, request["x"]
        batch = await client.batch([x], shared_name="step", max_batch_size=self.SIZE, batch_timeout_micros=5000)
        mine = await client.unbatch(batch.batched_tensors[0], batch.batch_index, batch.id, shared_name="step")
        if not np.array_equal(mine, x):
            raise BatchloomError(StatusCode.DATA_LOSS, "Unbatch returned other rows than Batch was given")
        return {"x": mine}

    async def close(self) -> None:
        await self._client.close()
