"""The Open Inference Protocol over HTTP, with Triton's binary extension: its routes, and its requests."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
import orjson
from google.protobuf.message import Message

from batchloom_proto import tensors
from batchloom_proto.compat import inference_pb2 as pb
from batchloom_proto.compat import v2
from batchloom_proto.errors import invalid, quoted
from batchloom_proto.tensors import Array, DType, Ragged, Shape
from batchloom_server.api import json_tensors, json_text, models
from batchloom_server.api.rest import RestAdapter
from batchloom_server.api.routes import JSON, Body, Exchange, Route
from batchloom_server.api.submitting import Reading
from batchloom_server.api.v2.metadata import MetadataApi
from batchloom_server.api.v2.requests import ask_of, check_supported
from batchloom_server.api.v2.rest_replies import JSON_LENGTH, Replier
from batchloom_server.engine.core import Engine
from batchloom_server.ops.base import Input, check_names

_MODEL = "/v2/models/{model}[/versions/{version}]"
_MAX_FORMS = 4096
_MAX_FORM_BYTES = 2048
_MAX_ID_LENGTH = 8192  # It waits with the request, and the engine does not count it.


class _Output(msgspec.Struct):
    name: str
    parameters: dict[str, Any] | None = None


class _Input(msgspec.Struct):
    name: str
    datatype: str
    shape: tuple[int, ...]
    parameters: dict[str, Any] | None = None
    data: Any = None


class _Request(msgspec.Struct):
    inputs: list[_Input]
    outputs: list[_Output] | None = None
    parameters: dict[str, Any] | None = None
    id: str | None = None


class _Form(NamedTuple):
    """How to read any body of one length that starts with the same JSON, when all its inputs are binary numbers."""

    reading: Reading
    inputs: Sequence[tuple[str, DType, Shape, int]]
    """Each with its start in the body."""


def _flag(parameters: dict[str, Any] | None, name: str, default: bool) -> bool:
    value = (parameters or {}).get(name, default)
    if type(value) is not bool:
        raise invalid(f"the parameter {name} is {quoted(value)}; it must be true or false")
    return value


def _json_length(exchange: Exchange) -> int:
    given, size = exchange.header(JSON_LENGTH), len(exchange.message)
    if given is None:
        return size
    if not (given.isdecimal() and len(given) < 20 and 0 < (length := int(given)) <= size):
        raise invalid(f"{JSON_LENGTH} is {quoted(given)}; it must be from 1 to the body's length, {size}")
    return length


def _from_json(tensor: _Input, dtype: DType, field: str) -> Array | Ragged:
    shape = tensor.shape
    if tensor.data is None and 0 not in shape:
        raise invalid(f"{field} has neither data nor the parameter binary_data_size")
    x = json_tensors.decode([] if tensor.data is None else tensor.data, dtype, field)
    if tensors.is_ragged(shape) or isinstance(x, Ragged):
        if len(x.shape) > 1 and shape == (x.shape[0], -1, *x.shape[2:]):
            return x
    elif tensors.checked_size(shape, field) == x.size and (x.ndim != len(shape) or x.shape == shape):
        return x.reshape(shape)
    raise invalid(f"{field} has shape {quoted(list(shape))}, but its data has shape {list(x.shape)}")


def _from_binary(tensor: _Input, dtype: DType, field: str, body: Body, start: int, size: Any) -> Array:
    shape, left = tensor.shape, len(body) - start
    tensors.checked_size(shape, field)
    if tensor.data is not None:
        raise invalid(f"{field} has both data and binary_data_size; give only one")
    if type(size) is not int or not 0 <= size <= left:
        raise invalid(f"{field} has binary_data_size {quoted(size)}, but {left} bytes are left after the JSON")
    # A view keeps the whole body alive, so it must be most of it.
    if dtype.hasobject or size * 2 < len(body) or size != math.prod(shape) * dtype.itemsize:
        return v2.from_raw(bytes(memoryview(body)[start : start + size]), dtype, shape, field)
    return np.ndarray(shape, dtype, body, start)


class _InferAdapter(RestAdapter):
    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._forms: dict[object, _Form] = {}

    def read(self, exchange: Exchange) -> Reading:
        body, model, version = exchange.message, exchange.names["model"], exchange.names["version"]
        length = _json_length(exchange)
        if length > _MAX_FORM_BYTES:
            return self._read_whole(model, version, body, length)[0]
        key = (bytes(body[:length]), len(body), model, version, self.engine.generation)
        if form := self._forms.get(key):
            ask, _, replier, timeout, echo = form.reading
            inputs = {name: np.ndarray(shape, dtype, body, start) for name, dtype, shape, start in form.inputs}
            return Reading(ask, inputs, replier, timeout, echo)
        reading, starts = self._read_whole(model, version, body, length)
        if starts.keys() == reading.inputs.keys():
            if len(self._forms) >= _MAX_FORMS:
                self._forms.clear()
            layouts = [(*spec, starts[spec[0]]) for spec in reading.ask.specs]
            self._forms[key] = _Form(reading._replace(inputs={}), layouts)
        return reading

    def _read_whole(self, model: str, version: str, body: Body, length: int) -> tuple[Reading, dict[str, int]]:
        """Also gives the start of each tensor of binary numbers."""
        op, limit = models.find(self.engine, model, version), self.engine.settings.max_wire_bytes
        parsed = json_text.parse_object(body if length == len(body) else body[:length], limit)
        try:
            request = msgspec.convert(parsed, _Request)
        except msgspec.ValidationError as error:
            raise invalid(f"the body is not an inference request: {error}") from None
        if request.id and len(request.id) > _MAX_ID_LENGTH:
            raise invalid(f"the id has {len(request.id)} characters; the most is {_MAX_ID_LENGTH}")

        check_names([tensor.name for tensor in request.inputs])
        inputs: dict[str, Input] = {}
        starts, end = {}, length
        for tensor in request.inputs:
            name, field, parameters = tensor.name, models.input_field(tensor.name), tensor.parameters or {}
            if name in inputs:
                raise invalid(f"the input {quoted(name)} is given twice")
            check_supported(parameters, f"the input {field}")
            dtype, size = v2.dtype_of(tensor.datatype, field), parameters.get("binary_data_size")
            if size is None:
                inputs[name] = _from_json(tensor, dtype, field)
                continue
            inputs[name] = _from_binary(tensor, dtype, field, body, end, size)
            starts[name if not dtype.hasobject else ""], end = end, end + size
        if end != len(body):
            raise invalid(f"{len(body) - length} bytes follow the JSON, but binary_data_size adds up to {end - length}")

        outputs, is_binary = request.outputs or [], _flag(request.parameters, "binary_data_output", False)
        wanted = [output.name for output in outputs]
        check_names(wanted, "output")
        for output in outputs:
            check_supported(output.parameters or {}, f"the output {quoted(output.name)}")
        others = [output.name for output in outputs if _flag(output.parameters, "binary_data", is_binary) != is_binary]
        ask, timeout = ask_of(op, request.parameters or {}, inputs, wanted)
        echo = b"" if request.id is None else b'"id":%b,' % orjson.dumps(request.id)
        return Reading(ask, inputs, Replier(is_binary, tuple(others), limit), timeout, echo), starts


def _plain(message: Message) -> dict[str, Any]:
    """Protobuf's own JSON has 64-bit integers as strings, where this protocol has numbers."""

    def plain(field: Any, value: Any) -> Any:
        if field.enum_type:
            return field.enum_type.values_by_number[value].name
        return _plain(value) if field.message_type else value

    fields = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.is_repeated:
            fields[field.name] = [plain(field, each) for each in value]
        elif not field.has_presence or message.HasField(field.name):
            fields[field.name] = plain(field, value)
    return fields


def _get(path: str, answer: Callable[[str, str], dict[str, Any]], verdict: str | None = None) -> Route:
    """`answer` takes the model and the version. The status is 503 if its `verdict` is false."""

    def handle(exchange: Exchange) -> None:
        fields = answer(exchange.names.get("model", ""), exchange.names.get("version", ""))
        exchange.reply((orjson.dumps(fields), JSON, 503 if verdict and not fields[verdict] else 200))

    return Route("GET", path, handle)


def v2_routes(engine: Engine, api: MetadataApi) -> list[Route]:
    def server(*_: str) -> dict[str, Any]:
        response = api.server_metadata(pb.ServerMetadataRequest())
        response.extensions.append("binary_tensor_data")
        return _plain(response)

    def metadata(name: str, version: str) -> dict[str, Any]:
        return _plain(api.model_metadata(pb.ModelMetadataRequest(name=name, version=version)))

    def config(name: str, version: str) -> dict[str, Any]:
        return _plain(api.model_config(pb.ModelConfigRequest(name=name, version=version)).config)

    def statistics(name: str, version: str) -> dict[str, Any]:
        return _plain(api.model_statistics(pb.ModelStatisticsRequest(name=name, version=version)))

    def ready(name: str, version: str) -> dict[str, Any]:
        return {"name": models.find(engine, name, version).name, "ready": api.is_ready()}

    return [
        Route("POST", f"{_MODEL}/infer", _InferAdapter(engine).handle),
        _get("/v2", server),
        _get("/v2/health/live", lambda *_: {"live": api.is_live()}, "live"),
        _get("/v2/health/ready", lambda *_: {"ready": api.is_ready()}, "ready"),
        _get("/v2/models/stats", statistics),
        _get(_MODEL, metadata),
        _get(f"{_MODEL}/ready", ready, "ready"),
        _get(f"{_MODEL}/config", config),
        _get(f"{_MODEL}/stats", statistics),
    ]
