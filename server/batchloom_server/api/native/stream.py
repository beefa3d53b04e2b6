"""The Stream RPC: many tagged requests a message, answered in any order."""

import asyncio
import functools
import itertools
import logging
import random
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from batchloom_proto import errors, tensors
from batchloom_proto.errors import BatchloomError, invalid
from batchloom_proto.v1 import batchloom_pb2 as pb
from batchloom_proto.wire import MAX_TAGS, SERVICE, SHARED_MEMORY_HEADER
from batchloom_server.api.calls import Methods, Stream, Streaming
from batchloom_server.api.messages import Holes, Lifted, read_in_place
from batchloom_server.api.native import replies
from batchloom_server.api.native.messages import REQUEST_HOLES, OpRequest, op_of, read_request
from batchloom_server.api.native.shared_memory import Region, SharedRows
from batchloom_server.api.streams import RequestSession
from batchloom_server.engine.core import Engine
from batchloom_server.engine.execution import as_status
from batchloom_server.engine.requests import Answer, Caller, Pack

log = logging.getLogger(__name__)

_ENTRIES_PER_TURN = 256  # After this many, other streams get a turn.
_ENOUGH_FOR_A_BATCH = 8
_MAX_ENTRIES = 65536
_LARGE_BYTES = 2**16
_LEAST_LIFTED = 2**20  # Copying less than this is as quick as finding it.
_CLOSING = pb.StreamResponse(closing=True).SerializeToString()
_HOLES: Holes = {
    pb.StreamRequest.CALLS_FIELD_NUMBER: {
        pb.Calls.TOP_K_FIELD_NUMBER: REQUEST_HOLES[pb.TopKRequest],
        pb.Calls.SEGMENT_MAX_FIELD_NUMBER: REQUEST_HOLES[pb.SegmentMaxRequest],
        pb.Calls.CALL_FIELD_NUMBER: REQUEST_HOLES[pb.CallRequest],
    }
}


class _Caller(NamedTuple):
    session: Hashable
    headers: Mapping[str, str]

    def peer(self) -> Hashable:
        return self.session

    def header(self, name: str) -> str | None:
        return self.headers.get(name)


class _Refusal(NamedTuple):
    op: str
    error: BatchloomError
    tags: Sequence[int]


class _Session(RequestSession):
    def __init__(self, stream: Stream, sessions: set[RequestSession], engine: Engine, region: Region | None) -> None:
        super().__init__(stream, sessions)
        self._engine = engine
        self._region = region
        self._loop = asyncio.get_running_loop()
        # All callers on a Unix socket have one name, so there each stream is a caller.
        self._caller = _Caller(id(self) if stream.peer().startswith("unix") else stream.peer(), {})
        self._open: dict[Pack, int] = {}
        """How many of each pack's requests are unanswered."""
        self._by_tag: dict[int, tuple[Pack, int]] = {}
        self._unindexed: dict[Pack, None] = {}
        """Open packs that are not in `_by_tag`. Most are answered before anything is cancelled."""
        self._backlog: deque[Iterator[None]] = deque()
        settings = engine.settings
        welcome = pb.Welcome(
            max_message_bytes=settings.max_message_bytes,
            ops_with_side_effects=[name for name, op in engine.catalog.ops.items() if op.traits.has_side_effects],
            region=str(region.path) if region else "",
        )
        stream.send(pb.StreamResponse(welcome=welcome).SerializeToString())
        self._aging = None
        if age := settings.max_connection_age_seconds:
            self._aging = self._loop.call_later(age * random.uniform(0.9, 1.1), self.ask_to_reopen)

    def ask_to_reopen(self) -> None:
        self.stream.send(_CLOSING)

    def is_owing(self) -> bool:
        return bool(self._open or self._backlog)

    def closed(self) -> None:
        super().closed()
        if self._aging:
            self._aging.cancel()
        if self._region:
            self._region.unlink()
        self._region = None
        self._backlog.clear()
        self._by_tag.clear()
        self._unindexed.clear()
        unanswered, self._open = self._open, {}
        for pack in unanswered:
            for position in range(len(pack.callers)):
                self._engine.cancel(pack, position)

    def receive(self, messages: list[bytes]) -> None:
        is_working = bool(self._backlog)
        self._backlog.extend(map(self._take, messages))
        if not is_working:
            self._work()

    def _work(self) -> None:
        try:
            while self._backlog:
                for _ in self._backlog[0]:
                    self.stream.set_reading(False)
                    self._loop.call_soon(self._work)
                    return
                self._backlog.popleft()
            self.stream.set_reading(True)
        except Exception as failure:
            self._backlog.clear()
            self.stream.set_reading(False)
            self.end(as_status(failure, "Stream"))
        self.settle()

    def _take(self, raw: bytes) -> Iterator[None]:
        """Submit a message's calls, yielding whenever it has had its turn."""
        (message, entries), _ = read_in_place(pb.StreamRequest, raw, _HOLES, _LEAST_LIFTED, self._read)
        is_large = len(raw) >= _LARGE_BYTES
        del raw
        if message.region_opened and self._region:
            self._region.unlink()
        calls = 0
        for share in itertools.batched(entries, _ENTRIES_PER_TURN, strict=False):
            for entry in share:
                if isinstance(entry, _Refusal):
                    if not entry.tags:  # There is nobody to answer, so the stream itself ends.
                        raise entry.error
                    self._engine.count_refusal(entry.op, entry.error, len(entry.tags))
                    self.stream.send(replies.stream_error(entry.error, entry.tags))
                else:
                    self._open[entry] = len(entry.callers)
                    self._unindexed[entry] = None
                    calls += len(entry.callers)
                    self._engine.submit(entry)
            if len(share) == _ENTRIES_PER_TURN:
                yield
        if message.cancel:
            self._cancel(message.cancel)
        # A client that keeps two messages in flight works on the answer to one while we work on the other.
        if len(self._backlog) > 1 and (calls >= _ENOUGH_FOR_A_BATCH or is_large):
            yield

    def _cancel(self, tags: Iterable[int]) -> None:
        for pack in self._unindexed:
            self._by_tag |= {tag: (pack, position) for position, tag in enumerate(pack.context)}
        self._unindexed.clear()
        for tag in tags:
            if found := self._by_tag.get(tag):
                self._engine.cancel(*found)

    def _send_answers(self, answers: list[Answer]) -> None:
        answers = [answer for answer in answers if answer.pack in self._open]
        for answer in answers:
            pack = answer.pack
            if left := self._open.pop(pack) - answer.count:
                self._open[pack] = left
            elif pack in self._unindexed:
                del self._unindexed[pack]
            else:
                for tag in pack.context:
                    if self._by_tag.get(tag, (None,))[0] is pack:  # The client may have used it again.
                        del self._by_tag[tag]
        try:
            for message in replies.stream_messages(answers) if answers else ():
                self.stream.send(message)
        except Exception as failure:
            self.stream.finish(as_status(failure, "writing a reply"))
        self.settle()

    def _read(self, message: pb.StreamRequest, lifted: Lifted) -> tuple[pb.StreamRequest, Iterable[Pack | _Refusal]]:
        if len(message.calls) > _MAX_ENTRIES:
            raise invalid(f"calls has {len(message.calls)} entries; the most in one message is {_MAX_ENTRIES}")
        entries = (self._entry(calls, lifted) for calls in message.calls[:])
        if not lifted.unclaimed:
            return message, entries
        # A refusal may be about a token, and only a message that is known to be usual may have effects.
        packs = [entry for entry in itertools.islice(entries, _ENTRIES_PER_TURN) if isinstance(entry, Pack)]
        if len(packs) != len(message.calls):
            raise invalid("the message is to be read again as it came")
        return message, packs

    def _entry(self, calls: pb.Calls, lifted: Lifted) -> Pack | _Refusal:
        tags, micros, kind = calls.tags[:], calls.timeout_micros[:], calls.WhichOneof("request")
        if not 0 < len(tags) <= MAX_TAGS:
            return _Refusal("", invalid(f"calls.tags has {len(tags)} entries; it needs from 1 to {MAX_TAGS}"), ())
        if kind is None:
            return _Refusal("", invalid("calls has no request; set top_k, segment_max or call"), tags)
        request: OpRequest = getattr(calls, kind)
        try:
            if micros and len(micros) != len(tags):
                raise invalid(f"timeout_micros has {len(micros)} entries for {len(tags)} tags; give one each or none")
            shared = functools.partial(self._shared_rows, len(tags)) if self._region else None
            ask, inputs = read_request(request, len(tags), lifted, shared)
        except BatchloomError as error:
            return _Refusal(op_of(request), error.copy(), tags)
        caller: Caller = self._caller
        if self._engine.settings.tracing:
            caller = self._caller._replace(
                headers={"traceparent": calls.traceparent[:128], "tracestate": calls.tracestate[:512]}
            )
        timeouts = [each * 1000 or None for each in micros]
        return Pack(ask, inputs, [caller] * len(tags), timeouts, self._send_answers, tags)

    def _shared_rows(self, count: int, name: str, tensor: pb.Tensor) -> SharedRows:
        assert self._region is not None
        dtype, shape, size = tensors.layout(tensor, name)
        if dtype.hasobject or tensor.content or tensor.row_lengths or tensors.lists_used(tensor):
            raise invalid(f"{name} has shared_offsets, so it must hold numbers and have no other elements")
        if len(tensor.shared_offsets) != count:
            raise invalid(f"{name} has {len(tensor.shared_offsets)} shared_offsets for {count} tags; give one each")
        limit = self._engine.settings.max_message_bytes
        if count * size * dtype.itemsize > limit:
            raise errors.too_large(name, count * size * dtype.itemsize, limit, "--max-message-bytes")
        return SharedRows(self._region, name, tensor.shared_offsets[:], dtype, (count, *shape))


def stream_methods(engine: Engine, sessions: set[RequestSession]) -> Methods:
    def open_stream(stream: Stream) -> _Session:
        settings, region = engine.settings, None
        if engine.refusal is not None:
            raise engine.refusal.copy()
        if settings.shared_memory_dir and stream.header(SHARED_MEMORY_HEADER):
            try:
                region = Region(settings.shared_memory_dir, int(settings.socket_mode, 8))
            except OSError as error:
                log.warning("a stream goes without shared memory: %s", error)
        return _Session(stream, sessions, engine, region)

    return {f"/{SERVICE}/Stream": Streaming(open_stream)}
