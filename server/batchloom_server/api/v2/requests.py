"""Reads ModelInferRequests, checking only once whatever repeats from one to the next.

`_read_whole` reads anything and is the reference. Two shortcuts serve well-formed raw numbers, and leave every
doubtful request to it.
"""

import functools
from collections.abc import Sequence

import numpy as np
from google.protobuf.message import DecodeError

from batchloom_proto.compat import inference_pb2 as pb
from batchloom_proto.compat import v2
from batchloom_proto.errors import BatchloomError
from batchloom_proto.tensors import Array
from batchloom_proto.wire import field_header
from batchloom_server.api import models
from batchloom_server.api.rpc import parse
from batchloom_server.api.v2.forms import Form
from batchloom_server.batching.assembly import Rows
from batchloom_server.engine.gateway import Gateway, as_rows
from batchloom_server.engine.tasks import Route

_MAX_REMEMBERED = 1024
_MAX_KEY_BYTES = 2048
_RAW_INPUT = pb.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER

Request = tuple[Form, str, Route, list[Rows]]
"""The form, the caller's id, the route and the op's inputs."""


def identify(raw: bytes) -> pb.ModelInferRequest:
    """For the model name and id of a request that has been refused, if it has any."""
    try:
        return pb.ModelInferRequest.FromString(raw)
    except DecodeError:
        return pb.ModelInferRequest()


class _Stencil:
    """Where the elements lie in a request with no id, and the bytes around them. It reads others like it in place."""

    __slots__ = ("_form", "_literals", "_route", "_views", "length")

    def __init__(self, request: Request, key: bytes, sizes: Sequence[int]) -> None:
        self._form, _, self._route, rows = request
        self._literals: list[tuple[bytes, int]] = []
        offsets, end = {}, 0
        for (name, _, _), size in zip(self._form.layouts, sizes):
            literal = (b"" if end else key) + field_header(_RAW_INPUT, size)
            self._literals.append((literal, end))
            offsets[name] = end + len(literal)
            end = offsets[name] + size
        self._views = [(x.shape, x.dtype, offsets[name]) for name, x in zip(self._route.plan.row_specs, rows)]
        self.length = end

    def read(self, raw: bytes) -> Request | None:
        """`raw` has this stencil's length. The arrays may be unaligned."""
        for literal, start in self._literals:
            if not raw.startswith(literal, start):
                return None
        rows: list[Rows] = []
        for shape, dtype, start in self._views:
            rows.append(np.ndarray(shape, dtype, raw, start))
        return self._form, "", self._route, rows


class Reader:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._known_form = functools.lru_cache(_MAX_REMEMBERED)(self._form)
        self._stencils: dict[int, _Stencil] = {}
        """By message length."""

    def read(self, raw: bytes) -> Request:
        """Raises BatchloomError, and counts the refusal."""
        stencil = self._stencils.get(len(raw))
        if stencil and (request := stencil.read(raw)):
            return request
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
        request = self._routed(form, request_id, inputs)
        if not (request_id or form.k_is_input):  # The route depends on the value of k.
            if len(self._stencils) >= _MAX_REMEMBERED:
                self._stencils.clear()
            stencil = _Stencil(request, key, [len(content) for content in contents])
            self._stencils[stencil.length] = stencil
        return request
