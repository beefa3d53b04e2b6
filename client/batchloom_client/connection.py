"""A client's channel, its streams, and the one policy for trying again."""

import asyncio
import itertools
import random
import time
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message
from grpc import StatusCode

from batchloom_client.channel import NoRetry, Tls, from_rpc_error, open_channel
from batchloom_client.forms import Form
from batchloom_client.link import Call, Link
from batchloom_client.results import Shared, read_receipts
from batchloom_proto import errors, tensors
from batchloom_proto.errors import BatchloomError
from batchloom_proto.tensors import Array
from batchloom_proto.v1 import batchloom_pb2 as pb
from batchloom_proto.wire import SERVICE, SHARED_NAME_HEADER

_FIRST_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.01, 2.0
_SETTLE_SECONDS = 0.01
_MAX_TIMEOUT_SECONDS = 10**8
_MAX_WIRE_BYTES = 2000 * 2**20
_UNARY: dict[str, tuple[str, Any]] = {
    "top_k": ("TopK", pb.TopKResponse),
    "segment_max": ("SegmentMax", pb.SegmentMaxResponse),
    "call": ("Call", pb.CallResponse),
}
M = TypeVar("M", bound=Message)


def _deadline_after(timeout: float) -> int | None:
    try:
        if timeout > _MAX_TIMEOUT_SECONDS:
            return None
        if timeout > 0:
            return time.monotonic_ns() + int(timeout * 1e9)
        if timeout <= 0:
            raise errors.expired(f"timeout={timeout} has already passed")
    except (TypeError, ValueError):
        pass
    raise errors.invalid(f"timeout={errors.quoted(timeout)} must be a number of seconds, or None")


def shared_of(response: pb.TopKResponse | pb.SegmentMaxResponse | pb.CallResponse | pb.BatchResponse) -> Shared:
    index = tensors.decode_reply(response.batch_index, 1)
    return Shared((response.id,), index.ravel().tolist(), read_receipts(response.receipts))


def check_fits_wire(arrays: Sequence[Array]) -> None:
    """Protocol Buffers cannot even encode more than this."""
    if (nbytes := sum(map(tensors.memory_bytes, arrays))) > _MAX_WIRE_BYTES:
        raise errors.too_large("the request", nbytes, _MAX_WIRE_BYTES, "highest possible --max-message-bytes")


def _current_traceparent() -> str:
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    carrier: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(carrier)
    return carrier.get("traceparent", "")


def _is_being_cancelled() -> bool:
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


class Connection:
    """Connects on first use, and then belongs to that event loop."""

    def __init__(
        self, target: str, tls: Tls | None, retries: int, stream: bool, shared_memory: bool | Path, tracing: bool
    ) -> None:
        self._target = target
        self._tls = tls
        self._retries = retries
        self._stream = stream
        self._shared_memory = shared_memory
        self._tracing = tracing
        self._channels: dict[bool, grpc.aio.Channel] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        # One stream for each priority, so that urgent calls do not queue behind a flood on their way out.
        self._links: list[Link | None] = [None, None]
        self._link_tasks: set[asyncio.Task[None]] = set()
        self._is_closed = False

    async def close(self) -> None:
        self._is_closed = True
        self._links = [None, None]
        for task in self._link_tasks:
            task.cancel()
        await asyncio.gather(*self._link_tasks, return_exceptions=True)
        for channel in self._channels.values():
            await channel.close()
            # gRPC reports each cancelled operation to this loop a moment later, and logs an error if it has closed.
            await asyncio.sleep(_SETTLE_SECONDS)

    def _open_channel(self, by_shared_name: bool = False) -> grpc.aio.Channel:
        if self._is_closed:
            raise errors.cancelled("the client is closed")
        self._loop = self._loop or asyncio.get_running_loop()
        if self._loop is not asyncio.get_running_loop():
            problem = "this AsyncClient belongs to another event loop; make one for each loop, or use Client"
            raise BatchloomError(StatusCode.FAILED_PRECONDITION, problem)
        if by_shared_name not in self._channels:
            self._channels[by_shared_name] = open_channel(self._target, self._tls, by_shared_name=by_shared_name)
        return self._channels[by_shared_name]

    def _open_link(self, is_low: bool) -> Link:
        link = self._links[is_low] = Link(self._open_channel(), self._shared_memory)
        self._link_tasks.add(link.task)
        link.task.add_done_callback(self._link_tasks.discard)
        return link

    async def request(self, form: Form, arrays: Sequence[Array], timeout: float | None) -> Any:
        """The result of TopK, SegmentMax or a user's op."""
        if not self._stream:
            return await self._request_unary(form, arrays, timeout)
        deadline = None if timeout is None else _deadline_after(timeout)
        traceparent = _current_traceparent() if self._tracing else ""
        attempt = 0
        while True:
            link = self._links[form.is_low]
            if link is None or not link.is_open:
                link = self._open_link(form.is_low)
            call = Call(form, arrays, deadline, traceparent)
            try:
                return await link.start(call)
            except asyncio.CancelledError:
                link.cancel(call)
                raise
            except BatchloomError as error:
                failure = error.with_traceback(None)  # Otherwise a cycle through this frame keeps the inputs.
            await self._back_off(failure, attempt, deadline)
            attempt += 1

    async def _request_unary(self, form: Form, arrays: Sequence[Array], timeout: float | None) -> Any:
        check_fits_wire(arrays)
        calls = pb.Calls()
        calls.CopyFrom(form.template)
        form.fill(calls, [arrays])
        method, kind = _UNARY[form.kind]
        # Without a stream's Welcome, there is no knowing which ops have side effects.
        response = await self.unary(method, form.request_in(calls), kind, timeout, is_repeatable=form.kind != "call")
        fields = response.outputs if form.kind == "call" else {n: getattr(response, n) for n in form.result.__slots__}
        outputs = {name: tensors.decode_reply(tensor, 1) for name, tensor in fields.items()}
        return form.result.unpack(outputs, shared_of(response))[0]

    async def unary(
        self,
        method: str,
        request: Message,
        response_kind: type[M],
        timeout: float | None,
        *,
        is_repeatable: bool = False,
        shared_name: str = "",
    ) -> M:
        """Unless `is_repeatable`, tries again only when the request is known not to have been admitted."""
        deadline = None if timeout is None else _deadline_after(timeout)
        headers = {
            SHARED_NAME_HEADER: urllib.parse.quote(shared_name[:256], safe=""),
            "traceparent": _current_traceparent() if self._tracing else "",
        }
        metadata = tuple((name, value) for name, value in headers.items() if value)
        raw = request.SerializeToString()
        for attempt in itertools.count():
            channel, is_sent = self._open_channel(by_shared_name=bool(shared_name)), False
            try:
                if not is_repeatable and channel.get_state() is not grpc.ChannelConnectivity.READY:
                    # A call that does nothing finds out, harmlessly, whether the server can be reached.
                    await self._send(channel, "/grpc.health.v1.Health/Check", b"", deadline, metadata)
                is_sent = True
                return response_kind.FromString(
                    await self._send(channel, f"/{SERVICE}/{method}", raw, deadline, metadata)
                )
            except BatchloomError as error:
                may_have_run = is_sent and error.pushback_ms is None
                failure = NoRetry(*error.args) if may_have_run and not is_repeatable else error.with_traceback(None)
            await self._back_off(failure, attempt, deadline)
        raise AssertionError

    async def _send(
        self,
        channel: grpc.aio.Channel,
        path: str,
        raw: bytes,
        deadline: int | None,
        metadata: tuple[tuple[str, str], ...],
    ) -> bytes:
        left = None if deadline is None else (deadline - time.monotonic_ns()) / 1e9
        try:
            method: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(path)
            return await method(raw, timeout=left, metadata=metadata)
        except grpc.aio.AioRpcError as error:
            failure = from_rpc_error(error)
        except asyncio.CancelledError:
            if not self._is_closed or _is_being_cancelled():
                raise
            failure = errors.cancelled("the client was closed")
        # Nobody here cancelled it, so this is how a server that is stopping turned it away.
        is_turned_away = failure.code is StatusCode.CANCELLED and not self._is_closed
        # This is how a proxy says that it lost the server in the middle of a reply.
        is_cut_off = failure.code is StatusCode.INTERNAL and "RST_STREAM" in failure.message
        raise BatchloomError(StatusCode.UNAVAILABLE, failure.message) if is_turned_away or is_cut_off else failure

    async def _back_off(self, error: BatchloomError, attempt: int, deadline: int | None) -> None:
        """Wait until it is time to try again, or raise if that is not allowed or would come too late."""
        backoff = min(_FIRST_BACKOFF_SECONDS * 2 ** min(attempt, 30), _MAX_BACKOFF_SECONDS) * random.uniform(0.5, 1)
        wait = (error.pushback_ms or 0) / 1000 + backoff
        may_retry = error.code is StatusCode.UNAVAILABLE and not isinstance(error, NoRetry) and attempt < self._retries
        if not may_retry or (deadline is not None and time.monotonic_ns() + wait * 1e9 >= deadline):
            raise error.copy()
        await asyncio.sleep(wait)
