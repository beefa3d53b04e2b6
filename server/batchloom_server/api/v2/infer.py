"""ModelInfer and ModelStreamInfer."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass

from batchloom_proto.compat import inference_pb2 as pb
from batchloom_proto.compat.v2 import SERVICE
from batchloom_proto.errors import BatchloomError
from batchloom_proto.wire import field_header
from batchloom_server.api.outlet import Outlet
from batchloom_server.api.rpc import Methods, Rpc, Send, Streaming, Unary
from batchloom_server.api.v2.replies import Replier
from batchloom_server.api.v2.requests import Reader, identify
from batchloom_server.engine.gateway import Gateway
from batchloom_server.engine.tasks import Pack, Task
from batchloom_server.engine.workers import as_status

_INFER_RESPONSE = pb.ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER
_IS_FINAL = pb.ModelInferResponse(
    parameters={"triton_final_response": pb.InferParameter(bool_param=True)}
).SerializeToString()
_MAX_WAITING_BYTES = 2**20
"""A stream is not read while its ids, and its refusals that wait behind earlier requests, come to this much."""


class InferApi:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._reader = Reader(gateway)
        self._outlets: set[Outlet] = set()

    def methods(self) -> Methods:
        return {f"/{SERVICE}/ModelInfer": Unary(self._infer), f"/{SERVICE}/ModelStreamInfer": Streaming(self._stream)}

    def drain(self) -> None:
        for outlet in self._outlets:
            outlet.leave()

    async def _infer(self, raw: bytes, rpc: Rpc) -> bytes:
        gateway = self._gateway
        form, request_id, route, inputs = self._reader.read(raw)
        deadline = form.deadline(gateway.clock.now(), rpc.seconds_left())
        task = await gateway.run(route, inputs, form.low_priority, deadline, rpc.header("traceparent") or "")
        return form.replier.reply(task, request_id)

    async def _stream(self, requests: AsyncIterator[bytes], send: Send, rpc: Rpc) -> None:
        gateway = self._gateway
        if gateway.engine.refusal is not None:
            raise gateway.engine.refusal.copy()
        session = _Session(gateway, self._reader, send, rpc)
        self._outlets.add(session.outlet)
        try:
            await session.outlet.run(session.read(requests))
        finally:
            self._outlets.remove(session.outlet)


class _Ending(bytes):
    """Stands among the replies for an error that is to end the stream when its turn comes."""

    error: BatchloomError


@dataclass(slots=True)
class _Turn:
    """A request's place in the order of replies."""

    task: Task
    replier: Replier
    request_id: str
    messages: list[bytes]
    """Its reply, once it has ended, and then those of the requests refused straight after it."""
    held_bytes: int


class _Session:
    """Replies leave in the order of the requests, as Triton's do: its clients need not give ids."""

    def __init__(self, gateway: Gateway, reader: Reader, send: Send, rpc: Rpc) -> None:
        async def send_until_ending(message: bytes) -> None:
            if isinstance(message, _Ending):
                raise message.error
            await send(message)

        self._ends_on_error = rpc.header("triton_grpc_error") == "true"
        self.outlet = Outlet(gateway.engine, send_until_ending if self._ends_on_error else send, self._collect)
        self._gateway = gateway
        self._reader = reader
        self._rpc = rpc
        self._traceparent = rpc.header("traceparent") or ""
        self._turns: dict[Task, _Turn] = {}
        """In order, every request whose reply the outlet has not collected."""
        self._undelivered: deque[_Turn] = deque()
        self._held_bytes = 0
        self._collected = asyncio.Event()

    async def read(self, requests: AsyncIterator[bytes]) -> None:
        async for raw in requests:
            if task := self._receive(raw):
                await self.outlet.submit((task,))
            del raw, task  # An idle stream must not keep its last message.
            while self._held_bytes >= _MAX_WAITING_BYTES:
                self._collected.clear()
                await self._collected.wait()
            await self.outlet.has_room()

    def _receive(self, raw: bytes) -> Task | None:
        gateway = self._gateway
        try:
            form, request_id, route, inputs = self._reader.read(raw)
        except BatchloomError as error:
            self._refuse(self._failure(error, identify(raw).id))
            return None
        now = gateway.clock.now()
        pack = Pack(route, inputs, 1, form.low_priority, now, self._deliver, self._traceparent)
        (task,) = gateway.tasks(pack, (0,), (form.deadline(now, self._rpc.seconds_left()),))
        self._turns[task] = turn = _Turn(task, form.replier, request_id, [], len(request_id))
        self._undelivered.append(turn)
        self._held_bytes += turn.held_bytes
        return task

    def _refuse(self, reply: bytes) -> None:
        if not self._turns:
            self.outlet.put(reply)
            return
        previous = next(reversed(self._turns.values()))
        previous.messages.append(reply)
        previous.held_bytes += len(reply)
        self._held_bytes += len(reply)

    def _deliver(self, task: Task) -> None:
        turn, undelivered = self._turns[task], self._undelivered
        turn.messages.insert(0, self._reply(turn))
        # It may wait for its turn, and its outputs are views that keep a whole batch's alive.
        task.outputs = {}
        while undelivered and undelivered[0].task.done:
            self.outlet.deliver(undelivered.popleft().task)

    def _reply(self, turn: _Turn) -> bytes:
        if turn.task.error is not None:
            return self._failure(turn.task.error, turn.request_id)
        try:
            reply = turn.replier.reply(turn.task, turn.request_id)
            return b"".join((field_header(_INFER_RESPONSE, len(reply) + len(_IS_FINAL)), reply, _IS_FINAL))
        except Exception as failure:  # The engine is calling, and must not be harmed.
            return self._failure(as_status(failure, "ModelStreamInfer"), turn.request_id)

    def _failure(self, error: BatchloomError, request_id: str) -> bytes:
        response = pb.ModelStreamInferResponse(error_message=str(error))
        response.infer_response.id = request_id
        response.infer_response.MergeFromString(_IS_FINAL)
        if not self._ends_on_error:
            return response.SerializeToString()
        ending = _Ending(response.SerializeToString())
        ending.error = error.copy()
        return ending

    def _collect(self, tasks: Sequence[Task]) -> Iterator[bytes]:
        for task in tasks:
            turn = self._turns.pop(task)
            self._held_bytes -= turn.held_bytes
            yield from turn.messages
        self._collected.set()
