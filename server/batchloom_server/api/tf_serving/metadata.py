"""TensorFlow Serving's GetModelMetadata and GetModelStatus."""

from collections.abc import Callable

import numpy as np

from batchloom_proto.compat import tensor_proto, tensorflow_pb2
from batchloom_proto.compat import tensorflow_serving_pb2 as pb
from batchloom_proto.errors import invalid, quoted
from batchloom_server.api import models
from batchloom_server.api.calls import Methods
from batchloom_server.api.tf_serving.predict import PREDICTION, SIGNATURE, served_spec, version_of
from batchloom_server.engine.core import Engine
from batchloom_server.ops.base import Op, Port

MODELS = "tensorflow.serving.ModelService"
SIGNATURE_DEF = "signature_def"


def _signature(op: Op) -> tensorflow_pb2.SignatureDef:
    signature = tensorflow_pb2.SignatureDef(method_name="tensorflow/serving/predict")
    k = [Port(models.K, np.dtype(np.int32), ())] if op.traits.takes_k else []
    for described, ports in (
        (signature.inputs, [*op.description.inputs, *k]),
        (signature.outputs, op.description.outputs),
    ):
        for port in ports:
            info = described[port.name]
            info.name, info.dtype = f"{port.name}:0", tensor_proto.CODES[port.dtype]
            tensor_proto.encode_shape(info.tensor_shape, port.shape)
    return signature


class ServingMetadataApi:
    def __init__(self, engine: Engine, is_ready: Callable[[], bool], is_leaving: Callable[[], bool]) -> None:
        self._engine = engine
        self._is_ready = is_ready
        self._is_leaving = is_leaving

    def methods(self) -> Methods:
        return {
            f"/{PREDICTION}/GetModelMetadata": models.answering(pb.GetModelMetadataRequest, self.metadata),
            f"/{MODELS}/GetModelStatus": models.answering(pb.GetModelStatusRequest, self.status),
            **models.refusing(MODELS, {"HandleReloadConfigRequest": "send the server SIGHUP"}),
        }

    def metadata(self, request: pb.GetModelMetadataRequest) -> pb.GetModelMetadataResponse:
        op = models.find_loaded(self._engine, request.model_spec.name, version_of(request.model_spec))
        if set(request.metadata_field) != {SIGNATURE_DEF}:
            raise invalid(f"metadata_field is {quoted(request.metadata_field[:])}; it must be [{SIGNATURE_DEF!r}]")
        response = pb.GetModelMetadataResponse(model_spec=served_spec(op.name))
        response.metadata[SIGNATURE_DEF].Pack(pb.SignatureDefMap(signature_def={SIGNATURE: _signature(op)}))
        return response

    def status(self, request: pb.GetModelStatusRequest) -> pb.GetModelStatusResponse:
        models.find(self._engine, request.model_spec.name, version_of(request.model_spec))
        response = pb.GetModelStatusResponse()
        entry = response.model_version_status.add(version=models.VERSION, status=pb.StatusProto())
        if self._is_ready():
            entry.state = pb.ModelVersionStatus.AVAILABLE
        else:
            entry.state = pb.ModelVersionStatus.UNLOADING if self._is_leaving() else pb.ModelVersionStatus.LOADING
        return response
