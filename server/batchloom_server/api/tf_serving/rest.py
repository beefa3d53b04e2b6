"""TensorFlow Serving's REST API: :predict in its row and column forms, and a model's status and metadata."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import orjson
from google.protobuf import json_format
from google.protobuf.message import Message

from batchloom_proto.compat import tensorflow_serving_pb2 as pb
from batchloom_proto.errors import invalid, quoted
from batchloom_server.api import json_tensors, json_text, models
from batchloom_server.api.json_tensors import is_base64
from batchloom_server.api.messages import Piece, joined
from batchloom_server.api.rest import RestAdapter
from batchloom_server.api.routes import JSON, Exchange, Reply, Route
from batchloom_server.api.submitting import Reading
from batchloom_server.api.tf_serving.metadata import SIGNATURE_DEF, ServingMetadataApi
from batchloom_server.api.tf_serving.predict import ask_of, check_signature, filtered
from batchloom_server.engine.core import Engine
from batchloom_server.engine.requests import Answer
from batchloom_server.ops.base import Input, Op, Outputs, check_names

_MODEL = "/v1/models/{model}[/versions/{version}]"
_BINARY_SUFFIX = "_bytes"


class _Request(msgspec.Struct):
    signature_name: str = ""
    instances: list[Any] | None = None
    inputs: Any = None
    output_filter: tuple[str, ...] = ()
    """Only gRPC has this in TensorFlow Serving."""


def _is_named(value: Any) -> bool:
    return type(value) is dict and not is_base64(value)


def _only_input(op: Op) -> str:
    description = op.description
    names = description.required | {port.name for port in description.inputs}
    names = names - description.optional or description.optional
    if len(names) != 1:
        raise invalid(f"{op.name} takes the inputs {sorted(names)}, so give an object with each input under its name")
    return next(iter(names))


def _columns(op: Op, instances: list[Any]) -> dict[str, Any]:
    if not instances:
        raise invalid("instances is empty")
    if not _is_named(instances[0]):
        return {_only_input(op): instances}
    names = instances[0].keys()
    check_names(names)
    for position, instance in enumerate(instances):
        if type(instance) is not dict or instance.keys() != names:
            raise invalid(f"instance {position} must be an object with the keys of the first, {quoted(list(names))}")
    columns = {name: [instance[name] for instance in instances] for name in names}
    if op.traits.takes_k and (ks := columns.get(models.K)):
        if ks.count(ks[0]) != len(ks):
            raise invalid("the instances differ in k; a request has only one")
        columns[models.K] = ks[0]
    return columns


def _objects(outputs: Outputs, texts: Iterable[Iterable[bytes]], count: int) -> list[bytes]:
    """`count` objects, with a text of each output under its name."""
    columns: list[bytes | Iterable[Piece]] = []
    for name, own in zip(outputs, texts):
        columns += [(b"," if columns else b"{") + orjson.dumps(name) + b":", own]
    return joined(count, [*columns, b"}"])


@dataclass(frozen=True, slots=True)
class _Replier:
    in_rows: bool
    wanted: tuple[str, ...]
    limit: int

    def __call__(self, answer: Answer, echoes: Sequence[bytes]) -> list[Reply]:
        opening = b'{"predictions":%b}' if self.in_rows else b'{"outputs":%b}'
        return [(opening % self._text(filtered(own, self.wanted)), JSON, 200) for own in answer.each()]

    def _text(self, outputs: Outputs) -> bytes:
        json_tensors.check_size(outputs.values(), self.limit)
        given = [(output, name, name.endswith(_BINARY_SUFFIX)) for name, output in outputs.items()]
        if len(outputs) == 1:
            return json_tensors.to_text(*given[0])
        if not self.in_rows:
            return _objects(outputs, [[json_tensors.to_text(*each)] for each in given], 1)[0]
        rows = {output.shape[:1] for output in outputs.values()}
        if len(rows) != 1 or () in rows:
            shapes = {name: list(output.shape) for name, output in outputs.items()}
            raise invalid(f'the outputs differ in their rows, {quoted(shapes)}; send "inputs" and not "instances"')
        (count,) = rows.pop()
        return b"[%b]" % b",".join(_objects(outputs, [json_tensors.row_texts(*each) for each in given], count))


class _PredictAdapter(RestAdapter):
    def read(self, exchange: Exchange) -> Reading:
        # Only the op can say what dtypes the numbers have.
        op = models.find_loaded(self.engine, exchange.names["model"], exchange.names["version"])
        limit = self.engine.settings.max_wire_bytes
        try:
            request = msgspec.convert(json_text.parse_object(exchange.message, limit), _Request)
        except msgspec.ValidationError as error:
            raise invalid(f"the body is not a predict request: {error}") from None
        check_signature(request.signature_name)
        if (request.instances is None) == (request.inputs is None):
            raise invalid('the body must have either "instances" or "inputs"')
        if request.instances is not None:
            columns = _columns(op, request.instances)
        else:
            columns = request.inputs if _is_named(request.inputs) else {_only_input(op): request.inputs}
        check_names(columns)
        dtypes = {port.name: port.dtype for port in op.description.inputs}
        inputs: dict[str, Input] = {
            name: json_tensors.decode(columns[name], dtypes.get(name), models.input_field(name))
            for name in sorted(columns)
        }
        replier = _Replier(request.instances is not None, request.output_filter, limit)
        return Reading(ask_of(op, inputs, request.output_filter), inputs, replier)


def _plain(message: Message) -> dict[str, Any]:
    return json_format.MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )


def _refusing(method: str, path: str, what: str, instead: str) -> Route:
    def refuse(exchange: Exchange) -> None:
        raise models.unimplemented(what, instead)

    return Route(method, path, refuse)


def serving_routes(engine: Engine, api: ServingMetadataApi) -> list[Route]:
    def spec_of(exchange: Exchange) -> pb.ModelSpec:
        return pb.ModelSpec(name=models.find(engine, exchange.names["model"], exchange.names["version"]).name)

    def status(exchange: Exchange) -> None:
        fields = _plain(api.status(pb.GetModelStatusRequest(model_spec=spec_of(exchange))))
        for entry in fields["model_version_status"]:
            entry["status"] = {"error_code": "OK", "error_message": ""}
        exchange.reply((orjson.dumps(fields), JSON, 200))

    def metadata(exchange: Exchange) -> None:
        response = api.metadata(
            pb.GetModelMetadataRequest(model_spec=spec_of(exchange), metadata_field=[SIGNATURE_DEF])
        )
        signatures = pb.SignatureDefMap.FromString(response.metadata[SIGNATURE_DEF].value)
        fields = {"model_spec": _plain(response.model_spec), "metadata": {SIGNATURE_DEF: _plain(signatures)}}
        exchange.reply((orjson.dumps(fields), JSON, 200))

    return [
        Route("POST", f"{_MODEL}:predict", _PredictAdapter(engine).handle),
        Route("GET", _MODEL, status),
        Route("GET", f"{_MODEL}/metadata", metadata),
        _refusing("POST", f"{_MODEL}:classify", ":classify", "use :predict"),
        _refusing("POST", f"{_MODEL}:regress", ":regress", "use :predict"),
        _refusing("POST", "/v1/models/{model}/labels/{label}:predict", "version labels", "leave the label out"),
    ]
