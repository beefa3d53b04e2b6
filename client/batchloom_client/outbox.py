"""The calls that a stream has yet to send, and how they are packed into messages. It does no I/O, and has no lock."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

from batchloom_client import shared_memory
from batchloom_client.channel import Metadata
from batchloom_client.forms import Encoded, Form, elements_of
from batchloom_client.shared_memory import Region
from batchloom_proto import errors, tensors
from batchloom_proto.errors import BatchloomError
from batchloom_proto.tensors import Array, Ragged
from batchloom_proto.v1 import batchloom_pb2 as pb
from batchloom_proto.wire import field_header

_MESSAGE_BYTES = 2**19  # A message of this size is still in the cache each time gRPC copies it.
_SHARED_BYTES = 2**21  # Likewise, for what a message refers to in shared memory.
_MIN_CALLS, MAX_CALLS = 8, 256


class Call:
    __slots__ = ("arrays", "deadline", "form", "is_sent", "offset", "promise", "tag", "trace")
    tag: int

    def __init__(
        self, form: Form, arrays: Sequence[Array | Ragged], deadline: int | None, trace: Metadata, promise: Any
    ) -> None:
        self.form = form
        self.arrays: Sequence[Any] = arrays
        self.deadline = deadline
        self.trace = trace
        self.promise = promise
        self.is_sent = False
        self.offset: int | None = None
        """Where its inputs are in shared memory."""


class Outbox:
    """A call that leaves `pending` is not sent. `refuse` is told of one that can never be."""

    def __init__(self, pending: dict[int, Call], refuse: Callable[[Sequence[int], BatchloomError], None]) -> None:
        self.calls: deque[Call] = deque()
        self.notes: pb.StreamRequest | None = None
        """Cancellations and the like, for the next message."""
        self.max_message_bytes = 0
        self.region: Region | None = None
        self._pending = pending
        self._refuse = refuse

    def note(self) -> pb.StreamRequest:
        if self.notes is None:
            self.notes = pb.StreamRequest()
        return self.notes

    def fills_a_message(self) -> bool:
        return len(self.calls) >= MAX_CALLS or len(self.calls) * self.calls[0].form.nbytes >= _MESSAGE_BYTES

    def take_message(self, now: int) -> tuple[bytes, int]:
        """A StreamRequest, and one of its tags or 0."""
        pieces: list[bytes | Array] = []
        tag = 0
        for group in self._take_groups():
            first = group[0]
            tag = tag or first.tag
            calls = pb.Calls(tags=[call.tag for call in group])
            for name, value in first.trace:
                setattr(calls, name, value)
            timeouts = [0 if call.deadline is None else max((call.deadline - now) // 1000, 1) for call in group]
            if any(timeouts):
                calls.timeout_micros.extend(timeouts)
            if first.offset is None:
                size, request = first.form.encode(map(elements_of, zip(*[call.arrays for call in group])))
            else:
                size, request = first.form.encode(_offsets_of(group))
            head = calls.SerializeToString() + field_header(first.form.kind.field_in_calls, size)
            pieces += field_header(pb.StreamRequest.CALLS_FIELD_NUMBER, len(head) + size), head, *request
        if self.notes is not None:
            pieces.append(self.notes.SerializeToString())
            self.notes = None
        return b"".join(pieces), tag

    def _take_groups(self) -> list[list[Call]]:
        """The calls for one message, grouped by what they have in common."""
        groups: dict[object, list[Call]] = defaultdict(list)
        unsent, pending, region, limit = self.calls, self._pending, self.region, self.max_message_bytes
        # With half of the calls in each of two messages, the server works on one while this side works on the other.
        room = min(max(len(pending) + 1 >> 1, _MIN_CALLS), MAX_CALLS)
        byte_room = min(_MESSAGE_BYTES, limit)
        shared_room = min(_SHARED_BYTES, limit)
        while unsent and room:
            call = unsent.popleft()
            if call.tag not in pending:
                continue
            form = call.form
            nbytes = form.nbytes or sum(map(tensors.memory_bytes, call.arrays))
            if nbytes > limit:
                self._refuse([call.tag], errors.too_large("the request", nbytes, limit, "--max-message-bytes"))
                continue
            can_share = form.nbytes >= shared_memory.MIN_BYTES
            if region is not None and can_share and (nbytes <= shared_room or not groups):
                call.offset = region.write(call.tag, call.arrays, nbytes)
            if call.offset is not None:
                shared_room -= nbytes
            elif not groups or (nbytes <= byte_room and not (can_share and nbytes > shared_room)):
                byte_room -= nbytes
            else:
                unsent.appendleft(call)
                break
            call.is_sent = True
            room -= 1
            groups[call if form.is_ragged else (form, call.trace, call.offset is None)].append(call)
        return list(groups.values())


def _offsets_of(group: Sequence[Call]) -> list[Encoded]:
    encoded: list[Encoded] = []
    start = 0
    for array in group[0].arrays:
        raw = pb.Tensor(shared_offsets=[(call.offset or 0) + start for call in group]).SerializeToString()
        encoded.append((len(raw), (raw,)))
        start += array.nbytes
    return encoded
