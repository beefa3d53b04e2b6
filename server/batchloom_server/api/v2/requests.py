"""Reads ModelInferRequests, checking only once whatever repeats from one to the next."""

import functools

import numpy as np
from google.protobuf.message import DecodeError

from batchloom_proto.compat import inference_pb2 as pb
from batchloom_proto.compat import v2
from batchloom_proto.errors import BatchloomError
from batchloom_proto.tensors import Array
from batchloom_server.api import models
from batchloom_server.api.rpc import parse
from batchloom_server.api.v2.forms import Form
from batchloom_server.gateway import Gateway
from batchloom_server.tasks import Route

_MAX_KEY_BYTES = 2048

Request = tuple[Form, str, Route, dict[str, Array]]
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
        self._known_form = functools.lru_cache(1024)(self._form)

    def read(self, raw: bytes) -> Request:
        """Raises BatchloomError, and counts the refusal."""
        try:
            form, request_id, inputs = self._read_familiar(raw) or self._read_whole(raw)
            k = inputs.pop(models.K).item() if form.k_is_input else form.k
            return form, request_id, self._gateway.route(form.model, form.specs, k, form.batching_queue), inputs
        except BatchloomError as error:
            self._gateway.count_unqueued(identify(raw).model_name, error.code)
            raise

    def _read_whole(self, raw: bytes) -> tuple[Form, str, dict[str, Array]]:
        request = parse(pb.ModelInferRequest, raw)
        form = Form(self._gateway, request, len(request.raw_input_contents))
        if not request.raw_input_contents:
            return form, request.id, {tensor.name: v2.from_list(tensor) for tensor in request.inputs}
        inputs = {
            name: v2.from_raw(content, dtype, shape, models.input_field(name))
            for (name, dtype, shape), content in zip(form.layouts, request.raw_input_contents)
        }
        return form, request.id, inputs

    def _form(self, key: bytes, raw_count: int) -> Form | None:
        form = Form(self._gateway, pb.ModelInferRequest.FromString(key), raw_count)
        return None if any(dtype.hasobject for _, dtype, _ in form.layouts) else form

    def _read_familiar(self, raw: bytes) -> tuple[Form, str, dict[str, Array]] | None:
        """`_read_whole` for well-formed raw numbers, several times faster. None for anything else."""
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
        return form, request_id, inputs
