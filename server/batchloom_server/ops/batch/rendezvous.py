"""Where the slices of Unbatch and UnbatchGrad meet the callers who wait for them, in any order of arrival.

It is told the time, in nanoseconds.
"""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from grpc import StatusCode

from batchloom_proto.deadlines import Deadlines
from batchloom_proto.errors import BatchloomError, expired, invalid, too_large, unavailable
from batchloom_proto.tensors import Array, DType, Shape, dtype_name, memory_bytes
from batchloom_server.batching.budget import Budget

_ENTRY_BYTES = 512  # What an id costs to keep, beside its slice.

_Key = tuple[tuple[str, Hashable], int]
_Expected = tuple[DType, Shape]


class Slice(NamedTuple):
    array: Array
    is_listed: bool
    """Whether it was sent as a list of values. A caller who sent no elements is answered in the same form."""


Done = Callable[[Slice | BatchloomError], None]


@dataclass(slots=True, eq=False)
class Waiter:
    wants: dict[_Key, _Expected | None]
    missing: int
    done: Callable[[Sequence[Slice] | BatchloomError], None]
    timeout_message: str
    nbytes: int
    timer: int = 0


@dataclass(slots=True)
class _Stored:
    key: _Key
    slice: Slice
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
    """Holds slices and waiters for a limited time, in at most half of the byte budget, so that batches keep room.

    A call either raises, and changes nothing, or has its `done` called exactly once. It returns its waiter if it waits.
    """

    def __init__(self, budget: Budget, max_output_bytes: int) -> None:
        self._budget = budget
        self._max_output_bytes = max_output_bytes
        self._slices: dict[_Key, _Stored] = {}
        self._waiters: dict[_Key, Waiter] = {}
        self._timed: dict[int, _Stored | Waiter] = {}
        self._timer_keys = itertools.count(1)
        self._deadlines = Deadlines(self._timed)
        self.held_bytes = 0

    @property
    def is_awaited(self) -> bool:
        return bool(self._waiters)

    def next_expiry(self) -> int | None:
        return self._deadlines.earliest()

    def expire(self, now: int) -> None:
        for entry in self._deadlines.due(now):
            if isinstance(entry, Waiter):
                self.end(entry, expired(entry.timeout_message))
            elif entry.key not in self._waiters:  # A slice that is awaited goes when its waiter does.
                self._take(entry.key)

    def abandon(self, error: BatchloomError) -> None:
        for waiter in set(self._waiters.values()):
            self.end(waiter, error)

    def end(self, waiter: Waiter, error: BatchloomError | None) -> None:
        """Does nothing to a waiter that has ended."""
        if self._timed.pop(waiter.timer, None) is None:
            return
        self._charge(-waiter.nbytes)
        for key in waiter.wants:
            del self._waiters[key]
        slices = [self._take(key) for key in waiter.wants if key in self._slices]
        waiter.done(error or slices)

    def unbatch(
        self,
        scope: Hashable,
        batched: Slice,
        batch_index: Array,
        own_id: int,
        timeout_micros: int,
        now: int,
        done: Done,
    ) -> Waiter | None:
        """Hand out the slices that `batch_index` describes, if any, and wait for the caller's own."""
        place, (tensor, is_listed) = ("unbatch", scope), batched
        rows = _rows_of(tensor.shape, "batched_tensor")
        self._check_fits(len(batch_index) * _ENTRY_BYTES if batch_index.ndim else 0)
        ranges = _ranges(batch_index, rows, "batched_tensor")
        if (place, own_id) in self._waiters:
            raise BatchloomError(StatusCode.ALREADY_EXISTS, f"another caller is already waiting for id {own_id}")
        for request_id in ranges:
            if (place, request_id) in self._slices:
                raise BatchloomError(StatusCode.ALREADY_EXISTS, f"the slice for id {request_id} is already waiting")
        slices = {(place, id): Slice(tensor[start:end], is_listed) for id, (start, end) in ranges.items()}
        problem = f"the slice for id {own_id} did not arrive within timeout_micros={timeout_micros}"

        def take_own(found: Sequence[Slice] | BatchloomError) -> None:
            done(found if isinstance(found, BatchloomError) else found[0])

        return self._exchange(slices, {(place, own_id): None}, now + timeout_micros * 1000, problem, take_own)

    def unbatch_grad(
        self,
        scope: Hashable,
        input_shape: Shape,
        given: Slice,
        batch_index: Array,
        own_id: int,
        timeout_micros: int,
        now: int,
        done: Done,
    ) -> Waiter | None:
        """Hand in a gradient. The leader, who is whoever has index rows, waits for all of its batch's."""
        place, grad = ("grad", scope), given.array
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
                _check_shape(request_id, grad if request_id == own_id else self._slices[key].slice.array, wants[key])
        self._check_output(sum(end - start for start, end in ranges.values()) * grad[:1].nbytes)

        def join(found: Sequence[Slice] | BatchloomError) -> None:
            if isinstance(found, BatchloomError):
                return done(found)
            grads = [each.array for each in found]
            try:
                self._check_output(sum(map(memory_bytes, grads)))
            except BatchloomError as error:
                return done(error.copy())
            done(Slice(np.concatenate(grads) if grads else grad[:0], given.is_listed))

        problem = f"the batch's gradients did not all arrive within grad_timeout_micros={timeout_micros}"
        return self._exchange({(place, own_id): given}, wants, now + timeout_micros * 1000, problem, join)

    def _check_output(self, nbytes: int) -> None:
        if nbytes > self._max_output_bytes:
            raise too_large("batched_grad", nbytes, self._max_output_bytes, "--max-message-bytes")

    def _check_fits(self, nbytes: int) -> None:
        if nbytes > self._budget.max_bytes // 2:
            raise too_large("the rendezvous", nbytes, self._budget.max_bytes // 2, "half of --max-queued-bytes")

    def _exchange(
        self,
        slices: Mapping[_Key, Slice],
        wants: dict[_Key, _Expected | None],
        expires: int,
        problem: str,
        done: Callable[[Sequence[Slice] | BatchloomError], None],
    ) -> Waiter | None:
        """Leave `slices`, then wait for and take `wants`."""
        sizes = {key: memory_bytes(each.array) + _ENTRY_BYTES for key, each in slices.items()}
        absent = [key for key in wants if key not in self._slices and key not in slices]
        waiter_bytes = len(absent) * _ENTRY_BYTES
        needed = sum(sizes.values()) + waiter_bytes
        self._check_fits(needed)
        budget = self._budget
        if needed and needed > min(budget.max_bytes // 2 - self.held_bytes, budget.max_bytes - budget.held_bytes):
            full = f"unclaimed slices and requests fill their share of --max-queued-bytes={budget.max_bytes}"
            raise unavailable(full, budget.pushback_ms())

        for key, (array, is_listed) in slices.items():
            # A view would keep the whole batch, or the message that it came in, alive and uncounted.
            waiter = self._waiters.get(key)
            is_taken_now = (key in wants and not absent) or (waiter is not None and waiter.missing == 1)
            self._store(key, Slice(array if is_taken_now else array.copy(), is_listed), sizes[key], expires)
        if not absent:
            done([self._take(key) for key in wants])
            return None
        waiter = Waiter(wants, len(absent), done, problem, waiter_bytes)
        self._waiters |= dict.fromkeys(wants, waiter)
        waiter.timer = self._start_timer(waiter, expires)
        self._charge(waiter_bytes)
        return waiter

    def _charge(self, nbytes: int) -> None:
        self.held_bytes += nbytes
        self._budget.held_bytes += nbytes

    def _start_timer(self, entry: _Stored | Waiter, expires: int) -> int:
        timer = next(self._timer_keys)
        self._timed[timer] = entry
        self._deadlines.add(expires, timer)
        return timer

    def _store(self, key: _Key, piece: Slice, nbytes: int, expires: int) -> None:
        stored = self._slices[key] = _Stored(key, piece, nbytes, 0)
        stored.timer = self._start_timer(stored, expires)
        self._charge(nbytes)
        if waiter := self._waiters.get(key):
            waiter.missing -= 1
            if not waiter.missing:
                self.end(waiter, None)

    def _take(self, key: _Key) -> Slice:
        stored = self._slices.pop(key)
        del self._timed[stored.timer]
        self._charge(-stored.nbytes)
        return stored.slice
