"""A driver sends a workload's requests in one protocol."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

import grpc

from batchloom_client.arguments import Priority
from batchloom_client.async_client import AsyncClient
from batchloom_client.channel import Tls, from_rpc_error, open_channel
from batchloom_client.load.workload import Inputs, Outputs, Workload
from batchloom_client.results import CallResult, Receipt, SegmentMaxResult, TopKResult
from batchloom_proto.tensors import Array
from batchloom_proto.wire import DEFAULT_ADDRESS


class Reply(Protocol):
    @property
    def receipts(self) -> Sequence[Receipt]: ...


Send = Callable[[], Awaitable[Reply]]


class Answer(NamedTuple):
    outputs: Outputs
    receipts: Sequence[Receipt] = ()


class Driver(ABC):
    """An async context manager. `str` names the server."""

    breaks_ties_by_index = True
    """Whether TopK must choose the lower index among equal values, as batchloom does."""

    @property
    def interface(self) -> str:
        """The protocol and call, for the report."""
        return type(self).__name__

    @abstractmethod
    def prepare(self, workload: Workload, request: Inputs) -> Send:
        """A function that sends this request each time it is called, and raises BatchloomError if that fails."""

    @abstractmethod
    def outputs(self, reply: Any) -> Outputs:
        """Called after the run, and only for the replies that are checked."""

    @abstractmethod
    async def close(self) -> None: ...

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()


class NativeDriver(Driver):
    """batchloom's own API, through AsyncClient. It does not retry unless asked, so that overload shows.

    `batch_attributes` are keywords of `AsyncClient.batch`, for the op "batch".
    """

    def __init__(
        self,
        target: str = DEFAULT_ADDRESS,
        *,
        tls: Tls | None = None,
        stream: bool = True,
        shared_memory: bool = True,
        retries: int = 0,
        timeout: float | None = None,
        priority: Priority = "high",
        batching_queue: str = "",
        batch_attributes: Mapping[str, Any] = {},
    ) -> None:
        self._client = AsyncClient(target, tls=tls, retries=retries, stream=stream, shared_memory=shared_memory)
        self._target = target
        self._stream, self._retries, self._makes_round_trips = stream, retries, False
        # A batcher's first call fixes its attributes, so other attributes need another name.
        self._shared_name = f"load test {dict(batch_attributes)} {batching_queue}"
        self._batch_attributes = batch_attributes
        self._timeout = timeout
        given = {"timeout": timeout, "priority": priority, "batching_queue": batching_queue}
        # A partial with keywords copies them on every call, so those with their default are left out.
        self._options: dict[str, Any] = {name: x for name, x in given.items() if x is not None and x != ""}
        if priority == "high":
            del self._options["priority"]

    @property
    def interface(self) -> str:
        if self._makes_round_trips:
            how = "Batch and then Unbatch"
        elif self._stream:
            how = "AsyncClient's stream, on which concurrent requests share messages"
            how += ", with shared memory for large tensors" if self._client.uses_shared_memory else ""
        else:
            how = "one unary call a request"
        return f"native gRPC, {how}" + (f", with up to {self._retries} retries" if self._retries else "")

    def prepare(self, workload: Workload, request: Inputs) -> Send:
        client, options = self._client, self._options
        if workload.op == "top_k" and workload.k is not None:
            return functools.partial(client.top_k, request["input"], workload.k, **options)
        if workload.op == "batch":
            self._makes_round_trips = True
            return functools.partial(self._round_trip, request["input"])
        if workload.op == "segment_max":
            return functools.partial(client.segment_max, request["data"], request["segment_ids"], **options)
        return functools.partial(client.call, workload.op, request, k=workload.k, **options)

    async def _round_trip(self, x: Array) -> Answer:
        client, name = self._client, self._shared_name
        batch = await client.batch([x], shared_name=name, **self._batch_attributes, **self._options)
        (batched,), index = batch.batched_tensors, batch.batch_index
        mine = await client.unbatch(batched, index, batch.id, shared_name=name, timeout=self._timeout)
        return Answer({"output": mine}, batch.receipts)

    def outputs(self, reply: TopKResult | SegmentMaxResult | CallResult | Answer) -> Outputs:
        if isinstance(reply, TopKResult):
            return {"values": reply.values, "indices": reply.indices}
        return {"output": reply.output} if isinstance(reply, SegmentMaxResult) else reply.outputs

    async def close(self) -> None:
        await self._client.close()

    def __str__(self) -> str:
        return self._target


class UnaryDriver(Driver):
    """One gRPC call a request. Requests are encoded once, before the run."""

    method: str

    def __init__(self, target: str = DEFAULT_ADDRESS, *, tls: Tls | None = None, timeout: float | None = None) -> None:
        self._target = target
        self._timeout = timeout
        self._channel = open_channel(target, tls)
        self._call: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(self.method)

    @abstractmethod
    def encode(self, workload: Workload, request: Inputs) -> bytes: ...

    @abstractmethod
    def decode(self, raw: bytes) -> Reply: ...

    def prepare(self, workload: Workload, request: Inputs) -> Send:
        return functools.partial(self.send, self.encode(workload, request))

    async def send(self, raw: bytes) -> Reply:
        try:
            return self.decode(await self._call(raw, timeout=self._timeout))
        except grpc.aio.AioRpcError as error:
            raise from_rpc_error(error) from None

    async def close(self) -> None:
        await self._channel.close()

    def __str__(self) -> str:
        return self._target
