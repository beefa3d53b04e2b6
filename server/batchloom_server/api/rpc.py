"""What a transport and a handler know of each other: bytes, headers, a deadline, and BatchloomError."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Protocol, TypeVar

from google.protobuf.message import DecodeError, Message

from batchloom_proto.errors import invalid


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
