"""What a transport and a handler know of each other: bytes, headers, a deadline, and BatchloomError."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from google.protobuf.message import DecodeError, Message

from batchloom_proto.errors import invalid
from batchloom_server.api import calls
from batchloom_server.engine.workers import as_status


class Rpc(Protocol):
    def seconds_left(self) -> float | None: ...

    def header(self, name: str) -> str | None: ...


Send = Callable[[bytes], Awaitable[None]]


@dataclass(frozen=True, slots=True)
class Unary:
    handle: Callable[[bytes, Rpc], Awaitable[bytes]]


@dataclass(frozen=True, slots=True)
class Streaming:
    """Any method with a stream on either side. `Send` waits while the client does not read."""

    handle: Callable[[AsyncIterator[bytes], Send, Rpc], Awaitable[None]]


Methods = Mapping[str, Unary | Streaming]
"""By path, such as /batchloom.v1.Batchloom/TopK. A transport cancels a handler whose caller has gone."""

M = TypeVar("M", bound=Message)


def parse(kind: type[M], raw: bytes) -> M:
    try:
        return kind.FromString(raw)
    except DecodeError:
        raise invalid(f"the request's {len(raw)} bytes are not a valid {kind.DESCRIPTOR.full_name}") from None


def deadline_of(rpc: Rpc, now: int) -> int | None:
    left = rpc.seconds_left()
    return None if left is None else now + int(left * 1e9)


class _Rpc:
    def __init__(self, rpc: calls.Rpc) -> None:
        self.header = rpc.header
        self._deadline = None if rpc.timeout is None else time.monotonic() + rpc.timeout / 1e9

    def seconds_left(self) -> float | None:
        return None if self._deadline is None else self._deadline - time.monotonic()


class _Session:
    def __init__(self, path: str, method: Streaming, stream: calls.Stream) -> None:
        self._stream = stream
        self._inbox: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._task = asyncio.create_task(self._run(path, method))

    async def _run(self, path: str, method: Streaming) -> None:
        async def requests() -> AsyncIterator[bytes]:
            while (message := await self._inbox.get()) is not None:
                self._stream.set_reading(self._inbox.empty())
                yield message

        async def send(message: bytes) -> None:
            self._stream.send(message)
            while getattr(self._stream, "unsent_bytes", 0) > 2**20:
                await asyncio.sleep(0.001)

        try:
            await method.handle(requests(), send, _Rpc(self._stream))
            self._stream.finish()
        except Exception as failure:
            self._stream.finish(as_status(failure, path))

    def receive(self, messages: list[bytes]) -> None:
        self._stream.set_reading(self._inbox.empty())
        for message in messages:
            self._inbox.put_nowait(message)

    def half_closed(self) -> None:
        self._inbox.put_nowait(None)

    def closed(self) -> None:
        self._task.cancel()


def as_calls(methods: Methods) -> calls.Methods:
    """Runs async handlers on the transport's interface, with a task for each call."""

    def adapt(path: str, method: Unary | Streaming) -> calls.Unary | calls.Streaming:
        if isinstance(method, Streaming):
            return calls.Streaming(lambda stream: _Session(path, method, stream))

        async def run(call: calls.Call) -> None:
            try:
                call.reply(await method.handle(call.message, _Rpc(call)))
            except Exception as failure:
                call.fail(as_status(failure, path))

        def start(call: calls.Call) -> None:
            task = asyncio.create_task(run(call))

            def gone() -> None:
                task.cancel()

            call.watch(gone)

        def handle(arrivals: Sequence[calls.Call]) -> None:
            for call in arrivals:
                start(call)

        return calls.Unary(handle)

    return {path: adapt(path, method) for path, method in methods.items()}
