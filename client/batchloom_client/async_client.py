"""The asyncio client."""

import asyncio
import os
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike

from batchloom_client.arguments import Priority, as_int64, as_names, as_priority, as_rows, as_text
from batchloom_client.channel import Tls
from batchloom_client.connection import Connections, Options, check_fits_wire
from batchloom_client.forms import form_of
from batchloom_client.on_loop import LoopConnection
from batchloom_client.results import BatchResult, CallResult, SegmentMaxResult, TopKResult, only, shared_of
from batchloom_proto import tensors
from batchloom_proto.errors import invalid
from batchloom_proto.tensors import Array, canonical
from batchloom_proto.v1 import batchloom_pb2 as pb
from batchloom_proto.wire import DEFAULT_ADDRESS


def _encode(fields: Mapping[str, tuple[pb.Tensor, ArrayLike]]) -> None:
    arrays = [canonical(value, name) for name, (_, value) in fields.items()]
    check_fits_wire(arrays)
    for (tensor, _), array in zip(fields.values(), arrays):
        tensors.encode(tensor, array)


def _integers(**given: SupportsIndex | None) -> dict[str, Any]:
    return {name: as_int64(value, name) for name, value in given.items() if value is not None}


def _scope(container: str, shared_name: str) -> dict[str, Any]:
    return {"container": as_text(container, "container"), "shared_name": as_text(shared_name, "shared_name")}


class AsyncClient:
    """Calls made at the same time share a stream's messages, with no delay added to gather them.

    Every method takes `timeout`, in seconds, which covers its retries, and raises only BatchloomError.
    Cancelling a call takes it out of the server's queue. Leave an input unchanged until its call has returned.

    `retries` is how many times a call that meets UNAVAILABLE is tried again; the default rides out about 5 seconds.
    `stream=False` sends each request as a unary RPC. `shared_memory` is False to keep to the socket, or the path of
    the server's --shared-memory-dir if it is mounted elsewhere here. `tracing` sends the current OpenTelemetry context.
    """

    def __init__(
        self,
        target: str = DEFAULT_ADDRESS,
        *,
        tls: Tls | None = None,
        retries: int = 10,
        stream: bool = True,
        shared_memory: bool | str | os.PathLike[str] = True,
        tracing: bool = False,
    ) -> None:
        directory = shared_memory if isinstance(shared_memory, bool) else Path(shared_memory)
        self._connections = self._connect(Options(as_text(target, "target"), tls, retries, stream, directory, tracing))
        weakref.finalize(self, self._connections.close_soon).atexit = False

    @staticmethod
    def _connect(options: Options) -> Connections:
        return Connections(options, asyncio.get_running_loop, LoopConnection)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Calls still in flight end with CANCELLED."""
        await self._connections.close()

    @property
    def uses_shared_memory(self) -> bool:
        """Whether large inputs go through shared memory. This is False until a call has been answered."""
        return self._connections.uses_shared_memory

    async def top_k(
        self,
        input: ArrayLike,
        k: SupportsIndex,
        sorted: bool = True,
        *,
        timeout: float | None = None,
        batching_queue: str = "",
        priority: Priority = "high",
    ) -> TopKResult:
        """The k largest of the last axis, and their indices. They come sorted whatever `sorted` is."""
        x = canonical(input, "input")
        if type(k) is not int:
            k = as_int64(k, "k")
        form = form_of("top_k", "top_k", k, (), batching_queue, priority, "input", x.dtype, x.shape)
        result: TopKResult = await self._connections.here().request(form, (x,), timeout)
        return result

    async def segment_max(
        self,
        data: ArrayLike,
        segment_ids: ArrayLike,
        *,
        timeout: float | None = None,
        batching_queue: str = "",
        priority: Priority = "high",
    ) -> SegmentMaxResult:
        """The maximum of the rows that share each id. Ids are sorted, and a segment with no rows gives 0."""
        x, ids = canonical(data, "data"), canonical(segment_ids, "segment_ids")
        if not ids.size and isinstance(segment_ids, Sequence):
            ids = ids.astype(np.int64)  # numpy takes an empty list for floats.
        specs = ("data", x.dtype, x.shape, "segment_ids", ids.dtype, ids.shape)
        form = form_of("segment_max", "segment_max", None, (), batching_queue, priority, *specs)
        result: SegmentMaxResult = await self._connections.here().request(form, (x, ids), timeout)
        return result

    async def call(
        self,
        op: str,
        inputs: Mapping[str, ArrayLike | Sequence[ArrayLike]],
        *,
        k: SupportsIndex | None = None,
        segment_ids: ArrayLike | None = None,
        outputs: Sequence[str] = (),
        timeout: float | None = None,
        batching_queue: str = "",
        priority: Priority = "high",
    ) -> CallResult:
        """Run an op by name. `k` and `segment_ids` are for one that is followed by TopK or SegmentMax.

        A scalar input is a parameter for all of this call's rows. An input that the op pads may be a list of rows of
        different lengths. `outputs` names the function's outputs to return.
        """
        if not isinstance(inputs, Mapping):
            raise invalid(f"inputs is a {type(inputs).__name__}; it must map names to arrays")
        if segment_ids is not None:
            inputs = {**inputs, "segment_ids": segment_ids}
        arrays = [as_rows(value, name) for name, value in inputs.items()]
        specs = [part for name, x in zip(inputs, arrays) for part in (name, x.dtype, x.shape)]
        k = None if k is None else as_int64(k, "k")
        form = form_of("call", op, k, as_names(outputs, "outputs"), batching_queue, priority, *specs)
        result: CallResult = await self._connections.here().request(form, arrays, timeout)
        return result

    async def batch(
        self,
        in_tensors: Sequence[ArrayLike],
        *,
        shared_name: str = "",
        container: str = "",
        batching_queue: str = "",
        num_batch_threads: int | None = None,
        max_batch_size: int | None = None,
        max_enqueued_batches: int | None = None,
        batch_timeout_micros: int | None = None,
        allowed_batch_sizes: Sequence[int] | None = None,
        grad_timeout_micros: int | None = None,
        batch_padding_policy: Literal["PAD_UP", "BATCH_DOWN"] | None = None,
        priority: Priority = "high",
        timeout: float | None = None,
    ) -> BatchResult:
        """TensorFlow's Batch, among all callers with this `shared_name`, which must not be empty."""
        if not isinstance(in_tensors, list | tuple):
            raise invalid(f"in_tensors is a {type(in_tensors).__name__}; it must be a list of tensors, such as [x]")
        request = pb.BatchRequest(
            batching_queue=as_text(batching_queue, "batching_queue"),
            priority=as_priority(priority),
            **_scope(container, shared_name),
            **_integers(
                num_batch_threads=num_batch_threads,
                max_batch_size=max_batch_size,
                max_enqueued_batches=max_enqueued_batches,
                batch_timeout_micros=batch_timeout_micros,
                grad_timeout_micros=grad_timeout_micros,
            ),
        )
        if batch_padding_policy is not None:
            request.batch_padding_policy = as_text(batch_padding_policy, "batch_padding_policy")
        if allowed_batch_sizes is not None:
            request.allowed_batch_sizes.SetInParent()
            sizes = np.ravel(np.asarray(allowed_batch_sizes, object))
            request.allowed_batch_sizes.sizes.extend([as_int64(size, "allowed_batch_sizes") for size in sizes])
        _encode({f"in_tensors[{position}]": (request.in_tensors.add(), x) for position, x in enumerate(in_tensors)})
        response = pb.BatchResponse.FromString(await self._meet("Batch", request, timeout))
        return BatchResult([only(tensor) for tensor in response.batched_tensors], shared_of(response))

    async def unbatch(
        self,
        batched_tensor: ArrayLike,
        batch_index: ArrayLike,
        id: SupportsIndex,
        *,
        shared_name: str = "",
        container: str = "",
        timeout_micros: int | None = None,
        timeout: float | None = None,
    ) -> Array:
        """This caller's rows of the tensor that its batch's leader brings. Every member of the batch calls it."""
        request = pb.UnbatchRequest(
            id=as_int64(id, "id"), **_scope(container, shared_name), **_integers(timeout_micros=timeout_micros)
        )
        _encode(
            {
                "batched_tensor": (request.batched_tensor, batched_tensor),
                "batch_index": (request.batch_index, batch_index),
            }
        )
        return only(pb.UnbatchResponse.FromString(await self._meet("Unbatch", request, timeout)).unbatched_tensor)

    async def unbatch_grad(
        self,
        original_input: ArrayLike,
        batch_index: ArrayLike,
        grad: ArrayLike,
        id: SupportsIndex,
        *,
        shared_name: str = "",
        container: str = "",
        grad_timeout_micros: int | None = None,
        timeout: float | None = None,
    ) -> Array:
        """For the leader, every member's `grad` joined, without rows for the padding. For the others, no rows."""
        request = pb.UnbatchGradRequest(
            id=as_int64(id, "id"),
            **_scope(container, shared_name),
            **_integers(grad_timeout_micros=grad_timeout_micros),
        )
        original = canonical(original_input, "original_input")
        tensors.encode_layout(request.original_input, original.dtype, original.shape)
        _encode({"grad": (request.grad, grad), "batch_index": (request.batch_index, batch_index)})
        return only(pb.UnbatchGradResponse.FromString(await self._meet("UnbatchGrad", request, timeout)).batched_grad)

    async def _meet(
        self, method: str, request: pb.BatchRequest | pb.UnbatchRequest | pb.UnbatchGradRequest, timeout: float | None
    ) -> bytes:
        """A call that must reach the same replica as the others with its `shared_name`."""
        raw = request.SerializeToString()
        return await self._connections.here().unary(method, raw, timeout, shared_name=request.shared_name)
