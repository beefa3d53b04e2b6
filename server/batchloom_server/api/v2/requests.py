"""Reads ModelInferRequests, checking only once whatever repeats from one to the next.

`_read_whole` reads anything and is the reference. Two shortcuts serve well-formed raw numbers, and leave every
doubtful request to it.
"""

import functools

import numpy as np
from google.protobuf.message import DecodeError

from batchloom_proto.compat import inference_pb2 as pb
from batchloom_proto.compat import v2
from batchloom_proto.compat.wire import field_header
from batchloom_proto.errors import BatchloomError
from batchloom_proto.tensors import Array, DType, Shape
from batchloom_server.api import models
from batchloom_server.api.rpc import parse
from batchloom_server.api.v2.forms import Form
from batchloom_server.batching.assembly import Rows
from batchloom_server.gateway import Gateway, as_rows
from batchloom_server.tasks import Route

_MAX_REMEMBERED = 1024
_MAX_KEY_BYTES = 2048

Request = tuple[Form, str, Route, list[Rows]]
"""The form, the caller's id, the route and the op's inputs."""


def identify(raw: bytes) -> pb.ModelInferRequest:
    """For the model name and id of a request that has been refused, if it has any."""
    try:
        return pb.ModelInferRequest.FromString(raw)
    except DecodeError:
        return pb.ModelInferRequest()


class Reader:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._known_form = functools.lru_cache(_MAX_REMEMBERED)(self._form)
        self._prefixes: dict[int, tuple[bytes, Form, Route, Shape, DType]] = {}
        """By message length: all that precedes the elements in a request with one input and no id."""

    def read(self, raw: bytes) -> Request:
        """Raises BatchloomError, and counts the refusal."""
        known = self._prefixes.get(len(raw))
        if known and raw.startswith(known[0]):
            prefix, form, route, shape, dtype = known
            # The slice is a copy, which aligns the elements.
            return form, "", route, [np.ndarray(shape, dtype, raw[len(prefix) :])]
        try:
            return self._read_familiar(raw) or self._read_whole(raw)
        except BatchloomError as error:
            self._gateway.count_unqueued(identify(raw).model_name, error.code)
            raise

    def _routed(self, form: Form, request_id: str, inputs: dict[str, Array]) -> Request:
        k = inputs.pop(models.K).item() if form.k_is_input else form.k
        route = self._gateway.route(form.model, form.specs, k, form.batching_queue)
        return form, request_id, route, as_rows(route, inputs, 1)

    def _read_whole(self, raw: bytes) -> Request:
        request = parse(pb.ModelInferRequest, raw)
        form = Form(self._gateway, request, len(request.raw_input_contents))
        if not request.raw_input_contents:
            return self._routed(form, request.id, {tensor.name: v2.from_list(tensor) for tensor in request.inputs})
        inputs = {
            name: v2.from_raw(content, dtype, shape, models.input_field(name))
            for (name, dtype, shape), content in zip(form.layouts, request.raw_input_contents)
        }
        return self._routed(form, request.id, inputs)

    def _form(self, key: bytes, raw_count: int) -> Form | None:
        form = Form(self._gateway, pb.ModelInferRequest.FromString(key), raw_count)
        return None if any(dtype.hasobject for _, dtype, _ in form.layouts) else form

    def _read_familiar(self, raw: bytes) -> Request | None:
        """Takes out the id and the elements, and looks up the form by the bytes that are left."""
        try:
            payload = pb.ModelInferPayload.FromString(raw)
            request_id, contents = payload.id, payload.raw_input_contents[:]
            if not contents:
                return None
            payload.ClearField("raw_input_contents")
            if request_id:
                payload.id = ""
            key = payload.SerializeToString()
            form = self._known_form(key, len(contents)) if len(key) <= _MAX_KEY_BYTES else None
            if form is None:
                return None
            inputs: dict[str, Array] = {}
            for (name, dtype, shape), content in zip(form.layouts, contents):
                inputs[name] = array = np.ndarray(shape, dtype, content)
                if array.nbytes != len(content):
                    return None
        except (DecodeError, TypeError):  # TypeError: too few bytes for the shape.
            return None
        _, _, route, rows = request = self._routed(form, request_id, inputs)
        if len(contents) == 1 and not request_id:
            if len(self._prefixes) >= _MAX_REMEMBERED:
                self._prefixes.clear()
            size = len(contents[0])
            prefix = key + field_header(pb.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER, size)
            self._prefixes[len(prefix) + size] = (prefix, form, route, rows[0].shape, rows[0].dtype)
        return request
