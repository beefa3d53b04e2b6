"""Drivers for any gRPC server of the Open Inference Protocol (KServe v2): batchloom, Triton, MLServer and others."""

import asyncio
import itertools
from typing import NamedTuple, Unpack

import grpc
from google.protobuf.message import DecodeError
from grpc import StatusCode

from batchloom_client.channel import Tls, from_rpc_error
from batchloom_client.load.drivers import UnaryDriver
from batchloom_client.load.v2_model import Model, ModelOptions, receipts_in
from batchloom_client.load.workload import Inputs, Outputs, Workload
from batchloom_client.results import Receipt
from batchloom_proto import errors
from batchloom_proto.compat import inference_pb2 as pb
from batchloom_proto.compat import v2
from batchloom_proto.errors import BatchloomError
from batchloom_proto.wire import DEFAULT_ADDRESS


class V2Reply(NamedTuple):
    response: pb.ModelInferResponse

    @property
    def receipts(self) -> tuple[Receipt, ...]:
        found = self.response.parameters
        return receipts_in(found, lambda name: (value := found[name]).int64_param or value.string_param or 0)


class V2Driver(UnaryDriver):
    """ModelInfer."""

    method = f"/{v2.SERVICE}/ModelInfer"
    interface = "KServe v2 gRPC, one ModelInfer call a request"
    breaks_ties_by_index = False

    def __init__(
        self,
        target: str = DEFAULT_ADDRESS,
        *,
        tls: Tls | None = None,
        timeout: float | None = None,
        **options: Unpack[ModelOptions],
    ) -> None:
        super().__init__(target, tls=tls, timeout=timeout)
        self._model = Model(**options)

    def message(self, workload: Workload, request: Inputs) -> pb.ModelInferRequest:
        return v2.infer_request(*self._model.request(workload, request))

    def encode(self, workload: Workload, request: Inputs) -> bytes:
        return self.message(workload, request).SerializeToString()

    def decode(self, raw: bytes) -> V2Reply:
        return V2Reply(pb.ModelInferResponse.FromString(raw))

    def outputs(self, reply: V2Reply) -> Outputs:
        return self._model.outputs(v2.outputs_of(reply.response))


class _Stream:
    """One ModelStreamInfer call. Replies are matched to requests by id."""

    def __init__(self, channel: grpc.aio.Channel) -> None:
        self._call: grpc.aio.StreamStreamCall[bytes, bytes] = channel.stream_stream(V2StreamDriver.stream_method)()
        self._ids = map(str, itertools.count())
        self._pending: dict[str, asyncio.Future[V2Reply]] = {}
        self._unsent: asyncio.Queue[tuple[str, bytes]] = asyncio.Queue()
        self.reader = asyncio.create_task(self._read())

    def send(self, raw: bytes) -> asyncio.Future[V2Reply]:
        id = next(self._ids)
        self._pending[id] = future = asyncio.get_running_loop().create_future()
        self._unsent.put_nowait((id, raw))
        return future

    async def _write(self) -> None:
        try:
            while True:
                id, raw = await self._unsent.get()
                if self._pending[id].cancelled():
                    del self._pending[id]
                else:  # Encoded messages merge when they are joined.
                    await self._call.write(raw + pb.ModelInferRequest(id=id).SerializeToString())
        except grpc.aio.AioRpcError, asyncio.InvalidStateError:
            pass  # The stream has ended, and the reader is told why.

    async def _read(self) -> None:
        writer = asyncio.create_task(self._write())
        end = BatchloomError(StatusCode.UNAVAILABLE, "the stream ended")
        try:
            async for raw in self._call:
                self._receive(pb.ModelStreamInferResponse.FromString(raw))
        except grpc.aio.AioRpcError as error:
            end = from_rpc_error(error)
        except DecodeError, KeyError:
            end = BatchloomError(StatusCode.UNIMPLEMENTED, "the stream's replies are not Triton's; use --unary")
        finally:
            writer.cancel()
            self._call.cancel()
            for future in self._pending.values():
                if not future.done():
                    future.set_exception(end.copy())

    def _receive(self, message: pb.ModelStreamInferResponse) -> None:
        id = message.infer_response.id
        if message.error_message and not id:
            id = next(iter(self._pending), "")  # Triton does not always say whose error it is.
        future = self._pending.pop(id)
        if future.done():
            return
        if message.error_message:
            future.set_exception(_stream_error(message.error_message))
        else:
            future.set_result(V2Reply(message.infer_response))


def _stream_error(text: str) -> BatchloomError:
    """The stream has no field for a status. batchloom starts the text with one, and other servers' are UNKNOWN."""
    name, _, message = text.partition(": ")
    if name not in StatusCode.__members__:
        return BatchloomError(StatusCode.UNKNOWN, text)
    return errors.unavailable(message) if name == "UNAVAILABLE" else BatchloomError(StatusCode[name], message)


class V2StreamDriver(V2Driver):
    """Triton's ModelStreamInfer. A timeout is kept here, and the server is not told of it."""

    stream_method = f"/{v2.SERVICE}/ModelStreamInfer"
    interface = "KServe v2 gRPC, Triton's ModelStreamInfer"
    _stream: _Stream | None = None

    async def send(self, raw: bytes) -> V2Reply:
        if self._stream is None or self._stream.reader.done():
            self._stream = _Stream(self._channel)
        try:
            return await asyncio.wait_for(self._stream.send(raw), self._timeout)
        except TimeoutError:
            raise errors.expired() from None

    async def close(self) -> None:
        if self._stream is not None:
            self._stream.reader.cancel()
            await asyncio.wait([self._stream.reader])
        await super().close()
