"""TensorFlow Serving's Predict."""

import functools
from collections.abc import Iterable, Sequence
from typing import Final

import numpy as np
from google.protobuf.message import DecodeError

from batchloom_proto.compat import tensor_proto
from batchloom_proto.compat import tensorflow_serving_pb2 as pb
from batchloom_proto.compat.tensorflow_pb2 import DT_DOUBLE, DT_FLOAT, TensorProto
from batchloom_proto.errors import invalid, quoted, too_large
from batchloom_proto.tensors import Array, DType, Shape
from batchloom_proto.wire import field_header
from batchloom_server.api import models
from batchloom_server.api.calls import Methods, Unary
from batchloom_server.api.messages import Holes, Lifted, Piece, each_share, joined, map_entry_head
from batchloom_server.api.submitting import Reading
from batchloom_server.api.unary import UnaryAdapter
from batchloom_server.engine.core import Engine
from batchloom_server.engine.requests import Answer, Ask, specs_of
from batchloom_server.ops.base import Input, Op, Outputs, check_names, check_outputs, dense

PREDICTION = "tensorflow.serving.PredictionService"
SIGNATURE = "serving_default"
_UNSUPPORTED_FIELDS: Final = ("predict_streamed_options", "client_id", "request_options")
_FLOAT_LISTS = {DT_FLOAT: "float_val", DT_DOUBLE: "double_val"}
_TENSOR_HOLES: Holes = dict.fromkeys(
    (TensorProto.TENSOR_CONTENT_FIELD_NUMBER, TensorProto.FLOAT_VAL_FIELD_NUMBER, TensorProto.DOUBLE_VAL_FIELD_NUMBER)
)

# A PredictResponse has no place for a receipt but among the outputs, where it is put only for those who ask.
_BATCH_INDEX = "batchloom/batch_index"
_RECEIPTS = "batchloom/receipts"
_SIZING = "batchloom/sizing"
RECEIPT_OUTPUTS = (_BATCH_INDEX, _RECEIPTS, _SIZING)


def check_signature(name: str) -> None:
    if name not in ("", SIGNATURE):
        raise invalid(f"signature_name is {quoted(name)}; the only signature is {SIGNATURE}")


def version_of(spec: pb.ModelSpec) -> str:
    """The version that a ModelSpec asks for, once the rest of it is checked."""
    check_signature(spec.signature_name)
    if spec.version_label:
        raise models.unimplemented(f"version_label {quoted(spec.version_label)}", "leave it out")
    return str(spec.version.value) if spec.HasField("version") else ""


def served_spec(name: str) -> pb.ModelSpec:
    spec = pb.ModelSpec(name=name)
    spec.version.value = models.VERSION
    return spec


@functools.lru_cache(1024)
def _response_head(name: str) -> bytes:
    response = pb.PredictResponse(model_spec=served_spec(name))
    response.model_spec.signature_name = SIGNATURE
    return response.SerializeToString()


def ask_of(op: Op, inputs: dict[str, Input], wanted: Sequence[str]) -> Ask:
    """If `k` is among the inputs, it is taken out of them."""
    check_names(wanted, "output")
    check_outputs(op.name, wanted, None)
    k = models.take_k(op, inputs)
    return Ask(op.name, specs_of(inputs), k, tuple([name for name in wanted if name not in RECEIPT_OUTPUTS]))


def filtered(answer: Answer, wanted: Sequence[str]) -> Outputs:
    outputs = dict(answer.outputs)
    if any(name in RECEIPT_OUTPUTS for name in wanted):
        receipts = np.array(answer.receipts() * answer.count, np.int64).reshape(-1, 9)
        outputs[_RECEIPTS], outputs[_SIZING] = receipts[:, :6].copy(), receipts[:, 6:].copy()
        outputs[_BATCH_INDEX] = np.array(answer.batch_index(), np.int64).reshape(-1, 3)
    return {name: outputs[name] for name in wanted} if wanted else outputs


def _replies(wanted: Sequence[str], answer: Answer, echoes: Sequence[bytes]) -> list[bytes]:
    """Lists, as TensorFlow Serving sends: tf.make_ndarray reads either form, but much code reads `float_val`."""
    count, number = answer.count, pb.PredictResponse.OUTPUTS_FIELD_NUMBER
    columns: list[bytes | Iterable[Piece]] = [_response_head(answer.pack.ask.op)]
    for name, output in filtered(answer, wanted).items():
        output, shape = dense(output), answer.shape_of(output)
        head, raw_field = tensor_proto.listed_head(output.dtype, shape)
        if raw_field:
            head += field_header(raw_field, output.nbytes // count)
            columns += [
                map_entry_head(number, name, len(head) + output.nbytes // count) + head,
                each_share(output, count),
            ]
        else:
            lists = tensor_proto.listed(output.reshape(count, output.size // count))
            columns += [[map_entry_head(number, name, len(head) + len(own)) for own in lists], head, lists]
    return joined(count, columns)


def _in_place(tensor: TensorProto, dtype: DType, shape: Shape, name: str, lifted: Lifted) -> Array | None:
    if not lifted.unclaimed:
        return None
    if content := tensor.tensor_content:
        return lifted.array(content, dtype, shape, name)
    listed = _FLOAT_LISTS.get(tensor.dtype)
    return lifted.array(getattr(tensor, listed), dtype, shape, name) if listed else None


class _PredictAdapter(UnaryAdapter[pb.PredictRequest]):
    kind = pb.PredictRequest
    holes = {pb.PredictRequest.INPUTS_FIELD_NUMBER: {2: _TENSOR_HOLES}}  # noqa: RUF012 (2 is a map entry's value)

    def read(self, request: pb.PredictRequest, lifted: Lifted) -> Reading:
        spec, tensors, wanted = request.model_spec, request.inputs, request.output_filter[:]
        op = models.find(self.engine, spec.name, version_of(spec))
        for option in _UNSUPPORTED_FIELDS:
            if request.HasField(option):
                raise models.unimplemented(option, "leave it out")
        check_names(tensors)

        inputs: dict[str, Input] = {}
        size, limit = 0, self.engine.settings.max_message_bytes
        for name in sorted(tensors):
            tensor, field = tensors[name], models.input_field(name)
            dtype, shape = tensor_proto.layout(tensor, field)
            if name == models.K and op.traits.takes_k:
                models.check_k_tensor(dtype, shape)
            # A short list stands for a whole tensor, which has to be measured before it is written out.
            elif (size := size + tensor_proto.decoded_bytes(tensor, dtype, shape)) > limit:
                raise too_large("the request", size, limit, "--max-message-bytes")
            x = _in_place(tensor, dtype, shape, name, lifted)
            inputs[name] = tensor_proto.decode(tensor, dtype, shape, field) if x is None else x
        ask = ask_of(op, inputs, wanted)
        return Reading(ask, inputs, functools.partial(_replies, wanted))

    def identify(self, raw: bytes) -> tuple[str, bytes]:
        try:
            return pb.PredictRequest.FromString(raw).model_spec.name, b""
        except DecodeError:
            return "", b""


def predict_methods(engine: Engine) -> Methods:
    others = dict.fromkeys(("Classify", "Regress", "MultiInference"), "use Predict")
    return {f"/{PREDICTION}/Predict": Unary(_PredictAdapter(engine).handle), **models.refusing(PREDICTION, others)}
