"""TensorFlow Serving's Predict, GetModelMetadata and GetModelStatus."""

import functools
from collections.abc import Callable, Sequence
from typing import Final

import numpy as np

from batchloom_proto.compat import tensor_proto, tensorflow_pb2
from batchloom_proto.compat import tensorflow_serving_pb2 as pb
from batchloom_proto.errors import BatchloomError, invalid, quoted, too_large
from batchloom_proto.tensors import Array
from batchloom_server.api import models
from batchloom_server.api.rpc import Methods, Rpc, Unary, deadline_of, parse
from batchloom_server.engine.gateway import Gateway, as_rows
from batchloom_server.engine.tasks import Route, Task
from batchloom_server.ops.base import Op, Outputs, Port

_PREDICTION = "tensorflow.serving.PredictionService"
_MODELS = "tensorflow.serving.ModelService"
_SIGNATURE = "serving_default"
_SIGNATURE_DEF = "signature_def"
_UNSUPPORTED_FIELDS: Final = ("predict_streamed_options", "client_id", "request_options")

# A PredictResponse has no place for a receipt but among the outputs, where it is put only for those who ask.
_BATCH_INDEX = "batchloom/batch_index"
_RECEIPTS = "batchloom/receipts"


def _version(spec: pb.ModelSpec) -> str:
    """The version that a ModelSpec asks for, once the rest of it is checked."""
    if spec.signature_name not in ("", _SIGNATURE):
        raise invalid(f"signature_name is {quoted(spec.signature_name)}; the only signature is {_SIGNATURE}")
    if spec.version_label:
        raise models.unimplemented(f"version_label {quoted(spec.version_label)}", "leave it out")
    return str(spec.version.value) if spec.HasField("version") else ""


def _served_spec(name: str) -> pb.ModelSpec:
    spec = pb.ModelSpec(name=name)
    spec.version.value = models.VERSION
    return spec


@functools.cache
def _response_head(name: str) -> bytes:
    response = pb.PredictResponse(model_spec=_served_spec(name))
    response.model_spec.signature_name = _SIGNATURE
    return response.SerializeToString()


def _filtered(task: Task, wanted: Sequence[str]) -> Outputs:
    outputs = dict(task.outputs)
    if _BATCH_INDEX in wanted:
        index = [(task.id, start, end) for _, start, end in task.rides]
        outputs[_BATCH_INDEX] = np.array(index, np.int64).reshape(-1, 3)
    if _RECEIPTS in wanted:
        outputs[_RECEIPTS] = np.array(list(models.receipts(task)), np.int64).reshape(-1, len(models.RECEIPT_FIELDS))
    models.check_outputs(task.plan.op, wanted, outputs)
    return {name: outputs[name] for name in wanted}


def _signature(op: Op) -> tensorflow_pb2.SignatureDef:
    signature = tensorflow_pb2.SignatureDef(method_name="tensorflow/serving/predict")
    k = [Port(models.K, np.dtype(np.int32), ())] if op.takes_k else []
    for described, ports in ((signature.inputs, [*op.inputs, *k]), (signature.outputs, op.outputs)):
        for port in ports:
            info = described[port.name]
            info.name, info.dtype = f"{port.name}:0", tensor_proto.CODES[port.dtype]
            tensor_proto.encode_shape(info.tensor_shape, port.shape)
    return signature


class TfServingApi:
    def __init__(self, gateway: Gateway, is_ready: Callable[[], bool], is_leaving: Callable[[], bool]) -> None:
        self._gateway = gateway
        self._is_ready = is_ready
        self._is_leaving = is_leaving

    def methods(self) -> Methods:
        others = dict.fromkeys(("Classify", "Regress", "MultiInference"), "use Predict")
        return {
            f"/{_PREDICTION}/Predict": Unary(self._predict),
            f"/{_PREDICTION}/GetModelMetadata": models.answering(pb.GetModelMetadataRequest, self._metadata),
            f"/{_MODELS}/GetModelStatus": models.answering(pb.GetModelStatusRequest, self._status),
            **models.refusing(_PREDICTION, others),
            **models.refusing(_MODELS, {"HandleReloadConfigRequest": "its models are fixed at start"}),
        }

    async def _predict(self, raw: bytes, rpc: Rpc) -> bytes:
        gateway = self._gateway
        request = None
        try:
            request = parse(pb.PredictRequest, raw)
            route, inputs, wanted = self._read(request)
        except BatchloomError as error:
            gateway.count_unqueued(request.model_spec.name if request else "", error.code)
            raise
        del request  # The message holds another copy of the tensors.
        deadline = deadline_of(rpc, gateway.clock.now())
        task = await gateway.run(route, as_rows(route, inputs, 1), False, deadline, rpc.header("traceparent") or "")
        response = pb.PredictResponse.FromString(_response_head(task.plan.op.name))
        # Lists, as TensorFlow Serving sends: tf.make_ndarray reads either form, but much code reads `float_val`.
        for name, output in (_filtered(task, wanted) if wanted else task.outputs).items():
            tensor_proto.encode(response.outputs[name], output, as_list=True)
        return response.SerializeToString()

    def _read(self, request: pb.PredictRequest) -> tuple[Route, dict[str, Array], list[str]]:
        spec, tensors = request.model_spec, request.inputs
        op = models.find(self._gateway, spec.name, _version(spec))
        for option in _UNSUPPORTED_FIELDS:
            if request.HasField(option):
                raise models.unimplemented(option, "leave it out")
        if wanted := request.output_filter[:]:
            models.check_outputs(op, [name for name in wanted if name not in (_BATCH_INDEX, _RECEIPTS)])

        given, k, size = [], None, 0
        for name in sorted(tensors):
            tensor, field = tensors[name], models.input_field(name)
            dtype, shape = tensor_proto.layout(tensor, field)
            if name == models.K and op.takes_k:
                models.check_k_tensor(dtype, shape)
                k = tensor_proto.decode(tensor, dtype, shape, field).item()
            else:
                size += tensor_proto.decoded_bytes(tensor, dtype, shape)
                given.append((name, dtype, shape, tensor, field))
        limit = self._gateway.settings.max_message_bytes
        if size > limit:
            raise too_large("the request", size, limit, "--max-message-bytes")
        route = self._gateway.route(op.name, tuple([each[:3] for each in given]), k, "")
        inputs = {name: tensor_proto.decode(tensor, dtype, shape, field) for name, dtype, shape, tensor, field in given}
        return route, inputs, wanted

    def _metadata(self, request: pb.GetModelMetadataRequest) -> pb.GetModelMetadataResponse:
        op = models.find_loaded(self._gateway, request.model_spec.name, _version(request.model_spec))
        if set(request.metadata_field) != {_SIGNATURE_DEF}:
            raise invalid(f"metadata_field is {quoted(request.metadata_field[:])}; it must be [{_SIGNATURE_DEF!r}]")
        response = pb.GetModelMetadataResponse(model_spec=_served_spec(op.name))
        response.metadata[_SIGNATURE_DEF].Pack(pb.SignatureDefMap(signature_def={_SIGNATURE: _signature(op)}))
        return response

    def _status(self, request: pb.GetModelStatusRequest) -> pb.GetModelStatusResponse:
        models.find(self._gateway, request.model_spec.name, _version(request.model_spec))
        response = pb.GetModelStatusResponse()
        entry = response.model_version_status.add(version=models.VERSION, status=pb.StatusProto())
        if self._is_ready():
            entry.state = pb.ModelVersionStatus.AVAILABLE
        else:
            entry.state = pb.ModelVersionStatus.UNLOADING if self._is_leaving() else pb.ModelVersionStatus.LOADING
        return response
