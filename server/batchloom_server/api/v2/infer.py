"""ModelInfer and ModelStreamInfer."""

from collections import deque
from collections.abc import Callable
from typing import Any

from google.protobuf.message import DecodeError

from batchloom_proto.compat import inference_pb2 as pb
from batchloom_proto.compat import v2
from batchloom_proto.errors import BatchloomError, invalid, quoted
from batchloom_proto.tensors import Array
from batchloom_proto.wire import field_header
from batchloom_server.api import models
from batchloom_server.api.calls import Call, Methods, Stream, Streaming, Unary
from batchloom_server.api.messages import Holes, Lifted
from batchloom_server.api.streams import RequestSession
from batchloom_server.api.submitting import Reading
from batchloom_server.api.unary import ECHO, UnaryAdapter
from batchloom_server.api.v2 import replies
from batchloom_server.api.v2.requests import ask_of, check_supported
from batchloom_server.engine.core import Engine
from batchloom_server.ops.base import Input

_REQUEST, _CONTENTS = pb.ModelInferRequest, pb.InferTensorContents
_FLOAT_LISTS = {"FP32": "fp32_contents", "FP64": "fp64_contents"}
_FLOAT_HOLES: Holes = dict.fromkeys((_CONTENTS.FP32_CONTENTS_FIELD_NUMBER, _CONTENTS.FP64_CONTENTS_FIELD_NUMBER))
_HOLES: Holes = {
    _REQUEST.ID_FIELD_NUMBER: None,
    _REQUEST.RAW_INPUT_CONTENTS_FIELD_NUMBER: None,
    _REQUEST.INPUTS_FIELD_NUMBER: {_REQUEST.InferInputTensor.CONTENTS_FIELD_NUMBER: _FLOAT_HOLES},
}
_INFER_RESPONSE = pb.ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER
_IS_FINAL = pb.ModelInferResponse(
    parameters={"triton_final_response": pb.InferParameter(bool_param=True)}
).SerializeToString()
MAX_WAITING_BYTES = 32 * 2**20
"""A stream is not read while the replies that wait behind an earlier request's come to this much."""
_TURN_BYTES = 256  # What a request's place in the order takes.


def _from_raw(tensor: pb.ModelInferRequest.InferInputTensor, content: bytes, lifted: Lifted) -> Array:
    (dtype, shape), name = v2.layout(tensor), tensor.name
    if dtype.hasobject:
        content = bytes(lifted.view(content, name) or content)
    elif (found := lifted.array(content, dtype, shape, name)) is not None:
        return found
    return v2.from_raw(content, dtype, shape, models.input_field(name))


def _from_list(tensor: pb.ModelInferRequest.InferInputTensor, lifted: Lifted) -> Array:
    fields = tensor.contents.ListFields()
    if len(fields) == 1 and fields[0][0].name == _FLOAT_LISTS.get(tensor.datatype):
        found = lifted.array(fields[0][1], *v2.layout(tensor), tensor.name)
        if found is not None:
            return found
    return v2.from_list(tensor)


class _InferAdapter(UnaryAdapter[pb.ModelInferRequest]):
    kind = pb.ModelInferRequest
    holes = _HOLES

    def read(self, request: pb.ModelInferRequest, lifted: Lifted) -> Reading:
        op = models.find(self.engine, request.model_name, request.model_version)
        described, contents = request.inputs[:], request.raw_input_contents[:]
        if contents:
            v2.check_raw_count(described, len(contents))
        inputs: dict[str, Input] = {}
        for position, tensor in enumerate(described):
            name = tensor.name
            if name in inputs or name == ECHO:
                raise invalid(f"the input {quoted(name)} is given twice")
            check_supported(tensor.parameters, f"the input {models.input_field(name)}")
            inputs[name] = _from_raw(tensor, contents[position], lifted) if contents else _from_list(tensor, lifted)
        for output in request.outputs:
            check_supported(output.parameters, f"the output {quoted(output.name)}")
        wanted = [output.name for output in request.outputs]
        ask, timeout = ask_of(op, v2.plain_values(request.parameters), inputs, wanted)
        echo = request.id.encode()
        if view := lifted.view(echo, ECHO):
            echo = bytes(view)
            if not echo.isascii():
                raise invalid("only the parser can tell whether the id is text")
        is_typed = not contents and any(tensor.contents.ListFields() for tensor in described)
        return Reading(ask, inputs, replies.typed_replies if is_typed else replies.raw_replies, timeout, echo)

    def identify(self, raw: bytes) -> tuple[str, bytes]:
        try:
            request = pb.ModelInferRequest.FromString(raw)
        except DecodeError:
            return "", b""
        return request.model_name, request.id.encode()


class _StreamInferAdapter(_InferAdapter):
    def fail(self, call: Call, error: BatchloomError, echo: bytes) -> None:
        assert isinstance(call, _Turn)
        call.fail(error, echo)


class _Turn:
    """One request of a stream, which is handled as a unary call is, and its place in the order of replies."""

    __slots__ = ("gone", "message", "outcome", "session", "timeout")

    def __init__(self, session: _Session, message: bytes, timeout: int | None) -> None:
        self.session = session
        self.message = message
        self.timeout = timeout
        self.outcome: bytes | BatchloomError | None = None
        self.gone: Callable[[], None] | None = None

    def header(self, name: str) -> str | None:
        return self.session.stream.header(name)

    def peer(self) -> str:
        return self.session.stream.peer()

    def reply(self, message: bytes) -> None:
        self._end(b"".join((field_header(_INFER_RESPONSE, len(message) + len(_IS_FINAL)), message, _IS_FINAL)))

    def fail(self, error: BatchloomError, id: bytes = b"") -> None:
        response = pb.ModelStreamInferResponse(error_message=str(error))
        response.infer_response.id = id.decode()
        response.infer_response.MergeFromString(_IS_FINAL)
        self._end(error if self.session.ends_on_error else response.SerializeToString())

    def watch(self, gone: Callable[[], None]) -> None:
        if self.session.is_closed:
            gone()
        elif self.outcome is None:
            self.gone = gone

    def _end(self, outcome: bytes | BatchloomError) -> None:
        if self.outcome is None and not self.session.is_closed:
            self.outcome, self.gone = outcome, None
            self.session.ended(self)


class _Session(RequestSession):
    """Replies leave in the order of the requests, as Triton's do: its clients need not give ids."""

    def __init__(self, stream: Stream, sessions: set[RequestSession], adapter: _StreamInferAdapter) -> None:
        super().__init__(stream, sessions)
        self.ends_on_error = stream.header("triton_grpc_error") == "true"
        self.is_closed = False
        self._adapter = adapter
        self._engine = adapter.engine
        self._deadline = None if stream.timeout is None else self._engine.clock.now() + stream.timeout
        self._turns: deque[_Turn] = deque()
        self._waiting_bytes = 0

    def is_owing(self) -> bool:
        return bool(self._turns)

    def receive(self, messages: list[bytes]) -> None:
        timeout = None if self._deadline is None else self._deadline - self._engine.clock.now()
        turns: list[Any] = [_Turn(self, message, timeout) for message in messages]
        messages.clear()
        self._turns += turns
        self._adapter.handle(turns)

    def ended(self, turn: _Turn) -> None:
        turns = self._turns
        if turn is not turns[0]:
            return self._hold(_weight(turn))
        freed = -_weight(turn) if self._waiting_bytes else 0
        while turns and (outcome := turns[0].outcome) is not None:
            turn = turns.popleft()
            freed += _weight(turn) if self._waiting_bytes else 0
            turn.outcome = b""
            if isinstance(outcome, BatchloomError):
                self.stream.finish(outcome)
            else:
                self.stream.send(outcome)
        if freed:
            self._hold(-freed)
        if not turns:
            self.settle()

    def closed(self) -> None:
        super().closed()
        self.is_closed = True
        self._engine.budget.held_bytes -= self._waiting_bytes
        turns, self._turns = self._turns, deque()
        for turn in turns:
            gone, turn.gone = turn.gone, None
            if gone:
                gone()

    def _hold(self, nbytes: int) -> None:
        self._waiting_bytes += nbytes
        self._engine.budget.held_bytes += nbytes
        self.stream.set_reading(self._waiting_bytes < MAX_WAITING_BYTES)


def _weight(turn: _Turn) -> int:
    return _TURN_BYTES + (len(turn.outcome) if isinstance(turn.outcome, bytes) else 0)


def infer_methods(engine: Engine, sessions: set[RequestSession]) -> Methods:
    streamed = _StreamInferAdapter(engine)

    def open_stream(stream: Stream) -> _Session:
        if engine.refusal is not None:
            raise engine.refusal.copy()
        return _Session(stream, sessions, streamed)

    return {
        f"/{v2.SERVICE}/ModelInfer": Unary(_InferAdapter(engine).handle),
        f"/{v2.SERVICE}/ModelStreamInfer": Streaming(open_stream),
    }
