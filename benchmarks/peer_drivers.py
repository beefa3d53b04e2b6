"""Drivers for the peers' own clients and protocols."""

import asyncio
import functools
import itertools
from abc import abstractmethod
from collections.abc import AsyncIterator
from multiprocessing.shared_memory import SharedMemory
from typing import Any

import numpy as np
import tritonclient.grpc
import tritonclient.grpc.aio
from grpc import StatusCode
from tritonclient.utils import InferenceServerException, np_to_triton_dtype
from works import IN_FLIGHT

from batchloom_client import BatchloomError
from batchloom_client.load import Driver, Workload
from batchloom_client.load.drivers import Answer, Reply, Send
from batchloom_client.load.v2 import V2Driver
from batchloom_client.load.workload import Inputs, Outputs


class AnsweringDriver(Driver):
    """Goes from arrays to arrays on every request, as AsyncClient does."""

    breaks_ties_by_index = False

    @abstractmethod
    async def ask(self, workload: Workload, request: Inputs) -> Outputs: ...

    def prepare(self, workload: Workload, request: Inputs) -> Send:
        async def send() -> Answer:
            return Answer(await self.ask(workload, request))

        return send

    def outputs(self, reply: Answer) -> Outputs:
        return reply.outputs


class TritonClient(AnsweringDriver):
    """tritonclient.grpc.aio's `infer`."""

    parameters: dict[str, int] | None = None
    """A peer's k is fixed, and batchloom's goes here."""

    def __init__(self, address: str) -> None:
        self._client = tritonclient.grpc.aio.InferenceServerClient(address)

    async def infer(self, model: str, inputs: list[Any]) -> Any:
        return await self._client.infer(model, inputs, parameters=self.parameters)

    async def ask(self, workload: Workload, request: Inputs) -> Outputs:
        inputs, is_top_k = [], workload.op == "top_k"
        for name, x in request.items():
            x = x if is_top_k else x[None]
            inputs.append(tritonclient.grpc.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)))
            inputs[-1].set_data_from_numpy(x)
        try:
            result = await self.infer(workload.op, inputs)
        except InferenceServerException as error:
            raise BatchloomError(StatusCode.UNKNOWN, str(error)) from None
        if is_top_k:
            return {"values": result.as_numpy("values"), "indices": result.as_numpy("indices")}
        return {"output": result.as_numpy("output")[0]}

    async def close(self) -> None:
        await self._client.close()


class TritonBlockingClient(TritonClient):
    """tritonclient.grpc's `infer`. It blocks the loop, so it is only for one request in flight."""

    def __init__(self, address: str) -> None:
        self._client = tritonclient.grpc.InferenceServerClient(address)

    async def infer(self, model: str, inputs: list[Any]) -> Any:
        return self._client.infer(model, inputs, parameters=self.parameters)

    async def close(self) -> None:
        self._client.close()


class TritonStreamClient(TritonClient):
    """tritonclient.grpc.aio's `stream_infer`."""

    def __init__(self, address: str) -> None:
        super().__init__(address)
        self._ids = map(str, itertools.count())
        self._pending: dict[str, asyncio.Future[Any]] = {}
        self._unsent: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
        self._reader = asyncio.create_task(self._read())

    async def _requests(self) -> AsyncIterator[dict[str, Any]]:
        while True:
            yield await self._unsent.get()

    async def _read(self) -> None:
        async for result, error in self._client.stream_infer(self._requests()):
            if error is None:
                self._pending.pop(result.get_response().id).set_result(result)
            else:
                self._pending.pop(next(iter(self._pending))).set_exception(error)

    async def infer(self, model: str, inputs: list[Any]) -> Any:
        id = next(self._ids)
        self._pending[id] = future = asyncio.get_running_loop().create_future()
        self._unsent.put_nowait({"model_name": model, "inputs": inputs, "request_id": id})
        return await future

    async def close(self) -> None:
        self._reader.cancel()
        await super().close()


class TritonSharedMemory(Driver):
    """Triton's system shared memory. A request copies its inputs into a free slot, as batchloom's clients do."""

    breaks_ties_by_index = False

    def __init__(self, address: str, inner: V2Driver, workload: Workload) -> None:
        self._inner = inner
        size = workload.request_bytes
        self._region = SharedMemory(create=True, size=size * IN_FLIGHT)
        self._control = tritonclient.grpc.InferenceServerClient(address)
        self._control.register_system_shared_memory(self._region.name, f"/{self._region.name}", self._region.size)
        self._free = [self._slot(workload, start) for start in range(0, size * IN_FLIGHT, size)]

    def _slot(self, workload: Workload, start: int) -> tuple[int, bytes]:
        message, offset = self._inner.message(workload, workload.requests[0]), start
        for tensor, content in zip(message.inputs, message.raw_input_contents):
            tensor.parameters["shared_memory_region"].string_param = self._region.name
            tensor.parameters["shared_memory_offset"].int64_param = offset
            tensor.parameters["shared_memory_byte_size"].int64_param = len(content)
            offset += len(content)
        message.ClearField("raw_input_contents")
        return start, message.SerializeToString()

    def prepare(self, workload: Workload, request: Inputs) -> Send:
        return functools.partial(self._send, b"".join(request.values()))

    async def _send(self, elements: bytes) -> Reply:
        start, raw = slot = self._free.pop()
        assert self._region.buf is not None
        self._region.buf[start : start + len(elements)] = elements
        try:
            return await self._inner.send(raw)
        finally:
            self._free.append(slot)

    def outputs(self, reply: Any) -> Outputs:
        return self._inner.outputs(reply)

    async def close(self) -> None:
        self._region.close()
        self._region.unlink()
        await self._inner.close()
        self._control.unregister_system_shared_memory(self._region.name)
        self._control.close()


class MosecDriver(AnsweringDriver):
    """The least of HTTP/1.1 that mosec needs, since a full client library would be the limit."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def ask(self, workload: Workload, request: Inputs) -> Outputs:
        body = b"".join(request.values())
        try:
            reader, writer = (
                self._idle.pop() if self._idle else await asyncio.open_connection(*self._address.split(":"))
            )
            writer.writelines([b"POST /inference HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n" % len(body), body])
            head = await reader.readuntil(b"\r\n\r\n")
            reply = await reader.readexactly(int(head.partition(b"content-length: ")[2].partition(b"\r")[0]))
        except (OSError, EOFError) as error:
            raise BatchloomError(StatusCode.UNAVAILABLE, str(error)) from None
        self._idle.append((reader, writer))
        if not head.startswith(b"HTTP/1.1 200"):
            raise BatchloomError(StatusCode.UNKNOWN, f"{head[:12]!r}: {reply[:200]!r}")
        if workload.k is None:
            return {"output": np.frombuffer(reply, np.float32).reshape(-1, request["data"].shape[1])}
        shape = (1, workload.k)
        return {
            "values": np.ndarray(shape, np.float32, reply),
            "indices": np.ndarray(shape, np.int64, reply, 4 * workload.k),
        }

    async def close(self) -> None:
        for _, writer in self._idle:
            writer.close()
