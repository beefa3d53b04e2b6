"""A driver sends a workload's requests in one protocol."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol, Self

import grpc

from batchloom_client.async_client import AsyncClient
from batchloom_client.channel import Tls, from_rpc_error, open_channel
from batchloom_client.forms import Priority
from batchloom_client.load.workload import Inputs, Outputs, Workload
from batchloom_client.results import CallResult, Receipt
from batchloom_proto.wire import DEFAULT_ADDRESS


class Reply(Protocol):
    @property
    def receipts(self) -> Sequence[Receipt]: ...


Send = Callable[[], Awaitable[Reply]]


class Driver(ABC):
    """An async context manager. `str` says what it drives."""

    breaks_ties_by_index = True
    """Whether TopK must choose the lower index among equal values, as batchloom does."""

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
    """batchloom's own API, through AsyncClient. It does not retry unless asked, so that overload shows."""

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
    ) -> None:
        self._client = AsyncClient(target, tls=tls, retries=retries, stream=stream, shared_memory=shared_memory)
        self._name = f"{target}, native {'stream' if stream else 'unary'}" + f", {retries} retries" * bool(retries)
        given = {"timeout": timeout, "priority": priority, "batching_queue": batching_queue}
        # A partial with keywords copies them on every call, so those with their default are left out.
        self._options: dict[str, Any] = {name: x for name, x in given.items() if x is not None and x != ""}
        if priority == "high":
            del self._options["priority"]

    def prepare(self, workload: Workload, request: Inputs) -> Send:
        client, options = self._client, self._options
        if workload.op == "top_k" and workload.k is not None:
            return functools.partial(client.top_k, request["input"], workload.k, **options)
        if workload.op == "segment_max":
            return functools.partial(client.segment_max, request["data"], request["segment_ids"], **options)
        return functools.partial(client.call, workload.op, request, k=workload.k, **options)

    def outputs(self, reply: Any) -> Outputs:
        return reply.outputs if isinstance(reply, CallResult) else {n: getattr(reply, n) for n in reply.__slots__}

    async def close(self) -> None:
        await self._client.close()

    def __str__(self) -> str:
        return self._name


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
        return f"{self._target}, {self.method.rpartition('/')[2]}"
