"""A small client of the Open Inference Protocol and TensorFlow Serving's. tests/interop has the real ones."""

import contextlib

import grpc
import numpy as np

from batchloom_client import BatchloomError, reference
from batchloom_client.channel import from_rpc_error
from batchloom_proto.compat import inference_pb2, tensor_proto, tensorflow_serving_pb2, v2
from tests import golden
from tests.checks import assert_identical

CASES = golden.cases("TopK", "SegmentMax")
MODELS = {"TopK": "top_k", "SegmentMax": "segment_max"}
OWN_OPS = ["shout=tests.functions:shout", "double=tests.functions:double", "scorer=tests.functions:Scorer,top_k=scores"]
SERVICES = [
    service for file in (inference_pb2, tensorflow_serving_pb2) for service in file.DESCRIPTOR.services_by_name.values()
]


class Foreign:
    """A client of both protocols, which raises BatchloomError."""

    def __init__(self, channel):
        self.channel = channel

    async def call(self, name, request=None, /, **fields):
        """`request` is a message or its bytes. Without one, `fields` make it."""
        (method,) = [service.methods_by_name[name] for service in SERVICES if name in service.methods_by_name]
        module = inference_pb2 if method.full_name.startswith("inference") else tensorflow_serving_pb2
        request = getattr(module, method.input_type.name)(**fields) if request is None else request
        raw = await self.call_path(f"/{method.containing_service.full_name}/{name}", request)
        return getattr(module, method.output_type.name).FromString(raw)

    async def call_path(self, path, request=b""):
        try:
            return await self.channel.unary_unary(path)(_serialized(request))
        except grpc.aio.AioRpcError as error:
            raise from_rpc_error(error) from None

    async def infer(self, model, inputs, **parameters):
        return await self.call("ModelInfer", v2.infer_request(model, inputs, parameters))

    async def predict(self, request):
        outputs = (await self.call("Predict", request)).outputs
        return {name: tensor_proto.decode(x, *tensor_proto.layout(x, name), name) for name, x in outputs.items()}

    def stream(self, requests=None, **options):
        replies = inference_pb2.ModelStreamInferResponse.FromString
        return self.channel.stream_stream(f"/{v2.SERVICE}/ModelStreamInfer", _serialized, replies)(requests, **options)


def _serialized(request):
    return request if isinstance(request, bytes) else request.SerializeToString()


@contextlib.asynccontextmanager
async def foreign_client(server):
    async with grpc.aio.insecure_channel(server.target, [("grpc.max_receive_message_length", -1)]) as channel:
        yield Foreign(channel)


def predict_request(model, inputs, as_list=False, **fields):
    request = tensorflow_serving_pb2.PredictRequest(model_spec={"name": model}, **fields)
    for name, value in inputs.items():
        tensor_proto.encode(request.inputs[name], np.asarray(value, order="C"), as_list=as_list)
    return request


def assert_top_k_outputs(outputs, x, k):
    values, indices = reference.top_k(x, k)
    assert_identical(outputs["values"], values)
    assert_identical(outputs["indices"], indices)


async def outcome_of(call):
    """What `golden.assert_outcome` takes."""
    try:
        return await call
    except BatchloomError as error:
        return error.code.name
