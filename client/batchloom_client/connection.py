"""How a request is sent, and the one policy for trying again. `on_loop` and `on_threads` supply the I/O."""

import random
import threading
import time
import urllib.parse
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpc import StatusCode

from batchloom_client import forks
from batchloom_client.arguments import as_deadline
from batchloom_client.channel import Metadata, NoRetry, Tls, never_left
from batchloom_client.forms import Form, elements_of
from batchloom_client.link import Link
from batchloom_client.outbox import Call
from batchloom_client.results import shared_of
from batchloom_proto import errors, tensors
from batchloom_proto.errors import BatchloomError
from batchloom_proto.tensors import Array, Ragged
from batchloom_proto.v1 import batchloom_pb2 as pb
from batchloom_proto.wire import SERVICE, SHARED_NAME_HEADER

_FIRST_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.01, 2.0
_MAX_WIRE_BYTES = 2000 * 2**20


@dataclass(frozen=True)
class Options:
    target: str
    tls: Tls | None
    retries: int
    stream: bool
    shared_memory: bool | Path
    tracing: bool


def check_fits_wire(arrays: Sequence[Array | Ragged]) -> None:
    """Protocol Buffers cannot even encode more than this."""
    if (nbytes := sum(map(tensors.memory_bytes, arrays))) > _MAX_WIRE_BYTES:
        raise errors.too_large("the request", nbytes, _MAX_WIRE_BYTES, "highest possible --max-message-bytes")


def _current_trace() -> Metadata:
    """`traceparent` and `tracestate`, where there are any."""
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    carrier: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(carrier)
    return tuple(carrier.items())


class Connection(ABC):
    """Connects on first use. It calls `disown` when its client should make another.

    A caller awaits a promise, whose value is its result or its error.
    """

    def __init__(self, options: Options, disown: Callable[[], object], new_promise: Callable[[], Any]) -> None:
        self._options = options
        self._disown = disown
        self._new_promise = new_promise
        self._lock = threading.Lock()
        # One stream for each priority, so that urgent calls do not queue behind a flood on their way out.
        self.links: list[Link | None] = [None, None]
        self.is_closed = False

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    def close_soon(self) -> None:
        """For other loops, and for the garbage collector, which may run on any thread and under any lock."""

    @abstractmethod
    def close_at_exit(self) -> None: ...

    @abstractmethod
    def before_fork(self) -> None: ...

    def in_child(self) -> None:
        self._disown()

    @abstractmethod
    def _open_link(self) -> Link:
        """Called with the lock held."""

    @abstractmethod
    def _wait(self, promise: Any, deadline: int) -> Awaitable[Any]:
        """The promise's value, which is DEADLINE_EXCEEDED once `time.monotonic_ns` reaches the deadline."""

    @abstractmethod
    async def _send(
        self, path: str, request: bytes, seconds: float | None, metadata: Metadata, by_shared_name: bool
    ) -> bytes | BatchloomError:
        """One attempt at a unary RPC."""

    def _check_may_connect(self) -> None:
        if self.is_closed:
            raise errors.cancelled("the client is closed")
        forks.check_grpc_survived()
        forks.connections.add(self)

    def _renew_link(self, is_low: bool) -> Link:
        with self._lock:
            link = self.links[is_low]
            if link is None or not link.is_open:
                link = self.links[is_low] = self._open_link()
            return link

    async def request(self, form: Form, arrays: Sequence[Array | Ragged], timeout: float | None) -> Any:
        """The result of TopK, SegmentMax or a user's op."""
        options = self._options
        if not options.stream:
            return await self._request_unary(form, arrays, timeout)
        deadline = None if timeout is None else as_deadline(timeout)
        trace = _current_trace() if options.tracing else ()
        attempt = 0
        while True:
            call = Call(form, arrays, deadline, trace, self._new_promise())
            link = self.links[form.is_low]
            while link is None or not link.start(call):
                link = self._renew_link(form.is_low)
            try:
                outcome = await (call.promise if deadline is None else self._wait(call.promise, deadline))
            except BaseException:
                link.abandon(call, cancel=True)
                raise
            if not isinstance(outcome, BatchloomError):
                return outcome
            link.abandon(call, cancel=False)  # If it timed out here, the server has the same deadline.
            await self._back_off(outcome, attempt, deadline)
            attempt += 1

    async def _request_unary(self, form: Form, arrays: Sequence[Array | Ragged], timeout: float | None) -> Any:
        check_fits_wire(arrays)
        kind = form.kind
        raw = b"".join(form.encode([elements_of([array]) for array in arrays])[1])
        # Without a stream's Welcome, there is no knowing which ops have side effects.
        response = kind.response.FromString(
            await self.unary(kind.method, raw, timeout, is_repeatable=kind.request is not pb.CallRequest)
        )
        fields: Mapping[str, pb.Tensor] = (
            response.outputs
            if isinstance(response, pb.CallResponse)
            else {name: getattr(response, name) for name in kind.result.__slots__}
        )
        outputs = {name: tensors.decode_reply(tensor, 1) for name, tensor in fields.items()}
        return kind.result.unpack(outputs, shared_of(response))[0]

    async def unary(
        self, method: str, request: bytes, timeout: float | None, *, is_repeatable: bool = False, shared_name: str = ""
    ) -> bytes:
        """Unless `is_repeatable`, tries again only when the request is known not to have been admitted."""
        deadline = None if timeout is None else as_deadline(timeout)
        metadata = [(SHARED_NAME_HEADER, urllib.parse.quote(shared_name[:256], safe=""))] if shared_name else []
        if self._options.tracing:
            metadata += _current_trace()
        attempt = 0
        while True:
            left = None if deadline is None else (deadline - time.monotonic_ns()) / 1e9
            outcome = await self._send(f"/{SERVICE}/{method}", request, left, tuple(metadata), bool(shared_name))
            if isinstance(outcome, bytes):
                return outcome
            outcome = self._cause(outcome)
            may_retry = is_repeatable or outcome.pushback_ms is not None or never_left(outcome)
            await self._back_off(outcome if may_retry else NoRetry(*outcome.args), attempt, deadline)
            attempt += 1

    def _cause(self, failure: BatchloomError) -> BatchloomError:
        if self.is_closed:
            return errors.cancelled("the client was closed")
        # Nobody here cancelled it, so this is how a server that is stopping turned it away.
        is_turned_away = failure.code is StatusCode.CANCELLED
        # This is how a proxy says that it lost the server in the middle of a reply.
        is_cut_off = failure.code is StatusCode.INTERNAL and "RST_STREAM" in failure.message
        return BatchloomError(StatusCode.UNAVAILABLE, failure.message) if is_turned_away or is_cut_off else failure

    async def _back_off(self, error: BatchloomError, attempt: int, deadline: int | None) -> None:
        """Wait until it is time to try again, or raise if that is not allowed or would come too late."""
        if error.code is not StatusCode.UNAVAILABLE or isinstance(error, NoRetry) or attempt >= self._options.retries:
            raise error.copy()
        backoff = min(_FIRST_BACKOFF_SECONDS * 2 ** min(attempt, 30), _MAX_BACKOFF_SECONDS) * random.uniform(0.5, 1)
        resume = time.monotonic_ns() + int((error.pushback_ms or 0) * 1e6 + backoff * 1e9)
        if deadline is not None and resume >= deadline:
            raise error.copy()
        await self._wait(self._new_promise(), resume)  # Nobody settles it.


class Connections:
    """A client's connection for each place that it is used in: an event loop, or the whole process."""

    def __init__(
        self, options: Options, place: Callable[[], object], kind: Callable[[Options, Callable[[], object]], Connection]
    ) -> None:
        self._options = options
        self._place = place
        self._kind = kind
        self._by_place: dict[object, Connection] = {}
        self._is_closed = False

    @property
    def uses_shared_memory(self) -> bool:
        return any(link and link.uses_shared_memory for each in self._by_place.copy().values() for link in each.links)

    def here(self) -> Connection:
        return self._by_place.get(self._place()) or self._add()

    def _add(self) -> Connection:
        # It is made on first use, and not with the client, since gevent may have replaced the locks in between.
        place, by_place = self._place(), self._by_place
        connection = by_place.setdefault(place, self._kind(self._options, lambda: by_place.pop(place, None)))
        connection.is_closed |= self._is_closed
        return connection

    async def close(self) -> None:
        self.close_soon(but=(own := self._by_place.get(self._place())))
        if own is not None:
            await own.close()

    def close_soon(self, but: Connection | None = None) -> None:
        self._is_closed = True
        for connection in self._by_place.copy().values():
            if connection is not but and not connection.is_closed:
                connection.close_soon()
