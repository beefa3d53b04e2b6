"""Where the slices of Unbatch and UnbatchGrad meet the callers who wait for them, in any order of arrival."""

import asyncio
import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from grpc import StatusCode

from batchloom_proto.deadlines import Deadlines
from batchloom_proto.errors import BatchloomError, expired, invalid, too_large, unavailable
from batchloom_proto.tensors import Array, DType, Shape, dtype_name, memory_bytes
from batchloom_server.batching.budget import Budget
from batchloom_server.engine.clock import Alarm, Clock

_ENTRY_BYTES = 512  # What an id costs to keep, beside its slice.

_Key = tuple[tuple[str, Hashable], int]
_Expected = tuple[DType, Shape]


@dataclass(slots=True, eq=False)
class _Waiter:
    wants: dict[_Key, _Expected | None]
    missing: int
    woken: asyncio.Future[BatchloomError | None]
    timeout_message: str


@dataclass(slots=True)
class _Slice:
    key: _Key
    array: Array
    nbytes: int
    timer: int


def _ranges(batch_index: Array, rows: int, field: str) -> dict[int, tuple[int, int]]:
    """The rows of each id. TensorFlow reads only their lengths; we insist that they are contiguous from 0."""
    if batch_index.dtype != np.int64 or batch_index.ndim != 2 or batch_index.shape[1] != 3:
        shown = f"{dtype_name(batch_index.dtype)} {list(batch_index.shape)}"
        raise invalid(f"batch_index is {shown}; it must be int64 [n, 3]")
    if len(batch_index) > rows:
        raise invalid(f"batch_index has {len(batch_index)} rows, but {field} has only {rows}")
    ranges, position = {}, 0
    for request_id, start, end in batch_index.tolist():
        if start != position or end < start:
            raise invalid(f"batch_index has the range {start} to {end} after {position}; ranges must run on from 0")
        if request_id in ranges:
            raise invalid(f"batch_index names id {request_id} twice")
        ranges[request_id] = (start, end)
        position = end
    if position > rows:
        raise invalid(f"batch_index ends at row {position}, but {field} has only {rows} rows")
    return ranges


def _rows_of(shape: Shape, field: str) -> int:
    if not shape:
        raise invalid(f"{field} is a scalar; it must have rank 1 or more")
    return shape[0]


def _check_shape(request_id: int, grad: Array, expected: _Expected | None) -> None:
    if expected is not None and (grad.dtype, grad.shape) != expected:
        raise invalid(
            f"grad for id {request_id} is {dtype_name(grad.dtype)} {list(grad.shape)}, "
            f"but its batch needs {dtype_name(expected[0])} {list(expected[1])}"
        )


class Rendezvous:
    """Holds slices and waiters for a limited time, in at most half of the byte budget, so that batches keep room."""

    def __init__(self, clock: Clock, budget: Budget, max_output_bytes: int) -> None:
        self._clock = clock
        self._budget = budget
        self._max_output_bytes = max_output_bytes
        self._slices: dict[_Key, _Slice] = {}
        self._waiters: dict[_Key, _Waiter] = {}
        self._timed: dict[int, _Slice | _Waiter] = {}
        self._timer_keys = itertools.count()
        self._deadlines = Deadlines(self._timed)
        self._alarm = Alarm(clock, self._expire)
        self.held_bytes = 0

    @property
    def is_awaited(self) -> bool:
        return bool(self._waiters)

    def abandon(self, error: BatchloomError) -> None:
        for waiter in set(self._waiters.values()):
            self._wake(waiter, error)

    async def unbatch(
        self, scope: Hashable, batched_tensor: Array, batch_index: Array, own_id: int, timeout_micros: int
    ) -> Array:
        """Hand out the slices that `batch_index` describes, if any, and wait for the caller's own."""
        place = ("unbatch", scope)
        rows = _rows_of(batched_tensor.shape, "batched_tensor")
        self._check_fits(len(batch_index) * _ENTRY_BYTES if batch_index.ndim else 0)
        ranges = _ranges(batch_index, rows, "batched_tensor")
        if (place, own_id) in self._waiters:
            raise BatchloomError(StatusCode.ALREADY_EXISTS, f"another caller is already waiting for id {own_id}")
        for request_id in ranges:
            if (place, request_id) in self._slices:
                raise BatchloomError(StatusCode.ALREADY_EXISTS, f"the slice for id {request_id} is already waiting")
        slices = {(place, request_id): batched_tensor[start:end] for request_id, (start, end) in ranges.items()}
        problem = f"the slice for id {own_id} did not arrive within timeout_micros={timeout_micros}"
        (own,) = await self._exchange(slices, {(place, own_id): None}, timeout_micros, problem)
        return own

    async def unbatch_grad(
        self, scope: Hashable, input_shape: Shape, batch_index: Array, grad: Array, own_id: int, timeout_micros: int
    ) -> Array:
        """Hand in a gradient. The leader, who is whoever has index rows, waits for all of its batch's."""
        place = ("grad", scope)
        rows = _rows_of(input_shape, "original_input")
        _rows_of(grad.shape, "grad")
        self._check_fits(len(batch_index) * _ENTRY_BYTES if batch_index.ndim else 0)
        ranges = _ranges(batch_index, rows, "original_input")
        if rows and not ranges:
            raise invalid(f"batch_index is empty, but original_input has {rows} rows; a leader needs its index")
        if (place, own_id) in self._slices:
            raise invalid(f"a gradient for id {own_id} has already been given")
        if waiter := self._waiters.get((place, own_id)):
            _check_shape(own_id, grad, waiter.wants[place, own_id])

        wants: dict[_Key, _Expected | None] = {}
        for request_id, (start, end) in ranges.items():
            key = (place, request_id)
            if key in self._waiters:
                raise invalid(f"another leader is already waiting for the gradient of id {request_id}")
            wants[key] = (grad.dtype, (end - start, *grad.shape[1:]))
            if request_id == own_id or key in self._slices:
                _check_shape(request_id, grad if request_id == own_id else self._slices[key].array, wants[key])
        self._check_output(sum(end - start for start, end in ranges.values()) * grad[:1].nbytes)

        problem = f"the batch's gradients did not all arrive within grad_timeout_micros={timeout_micros}"
        grads = await self._exchange({(place, own_id): grad}, wants, timeout_micros, problem)
        self._check_output(sum(map(memory_bytes, grads)))
        return np.concatenate(grads) if grads else grad[:0]

    def _check_output(self, nbytes: int) -> None:
        if nbytes > self._max_output_bytes:
            raise too_large("batched_grad", nbytes, self._max_output_bytes, "--max-message-bytes")

    def _check_fits(self, nbytes: int) -> None:
        if nbytes > self._budget.max_bytes // 2:
            raise too_large("the rendezvous", nbytes, self._budget.max_bytes // 2, "half of --max-queued-bytes")

    async def _exchange(
        self, slices: Mapping[_Key, Array], wants: dict[_Key, _Expected | None], timeout_micros: int, problem: str
    ) -> Sequence[Array]:
        """Leave `slices`, then wait for and take `wants`. If there is no room, nothing changes."""
        sizes = {key: memory_bytes(array) + _ENTRY_BYTES for key, array in slices.items()}
        absent = [key for key in wants if key not in self._slices and key not in slices]
        waiter_bytes = len(absent) * _ENTRY_BYTES
        needed = sum(sizes.values()) + waiter_bytes
        self._check_fits(needed)
        budget = self._budget
        if needed and needed > min(budget.max_bytes // 2 - self.held_bytes, budget.max_bytes - budget.held_bytes):
            raise unavailable(
                f"unclaimed slices and requests fill their share of --max-queued-bytes={budget.max_bytes}"
            )

        expires = self._clock.now() + timeout_micros * 1000
        for key, array in slices.items():
            # A view would keep the whole batch alive, uncounted, for the sake of one slice.
            is_taken_now = len(slices) == 1 and key in wants and not absent
            self._store(key, array if is_taken_now else array.copy(), sizes[key], expires)
        if not absent:
            return [self._take(key) for key in wants]

        waiter = _Waiter(wants, len(absent), asyncio.get_running_loop().create_future(), problem)
        self._waiters |= dict.fromkeys(wants, waiter)
        timer = self._start_timer(waiter, expires)
        self._charge(waiter_bytes)
        try:
            error = await waiter.woken
        finally:
            self._charge(-waiter_bytes)
            del self._timed[timer]
            for key in wants:
                del self._waiters[key]
            arrays = [self._take(key) for key in wants if key in self._slices]
        if error is not None:
            raise error.copy()
        return arrays

    def _charge(self, nbytes: int) -> None:
        self.held_bytes += nbytes
        self._budget.held_bytes += nbytes

    def _start_timer(self, entry: _Slice | _Waiter, expires: int) -> int:
        timer = next(self._timer_keys)
        self._timed[timer] = entry
        self._deadlines.add(expires, timer)
        self._alarm.set(expires)
        return timer

    def _store(self, key: _Key, array: Array, nbytes: int, expires: int) -> None:
        stored = self._slices[key] = _Slice(key, array, nbytes, 0)
        stored.timer = self._start_timer(stored, expires)
        self._charge(nbytes)
        if waiter := self._waiters.get(key):
            waiter.missing -= 1
            if not waiter.missing:
                self._wake(waiter, None)

    def _take(self, key: _Key) -> Array:
        stored = self._slices.pop(key)
        del self._timed[stored.timer]
        self._charge(-stored.nbytes)
        return stored.array

    def _wake(self, waiter: _Waiter, error: BatchloomError | None) -> None:
        if not waiter.woken.done():
            waiter.woken.set_result(error)

    def _expire(self) -> None:
        for entry in self._deadlines.due(self._clock.now()):
            if isinstance(entry, _Waiter):
                self._wake(entry, expired(entry.timeout_message))
            elif entry.key not in self._waiters:  # A slice that is awaited goes when its waiter does.
                self._take(entry.key)
        self._alarm.set(self._deadlines.earliest())
