"""The queues that Batch callers create by naming them. It is told the time, in nanoseconds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from msgspec.structs import replace

from batchloom_proto.errors import invalid, quoted, unavailable
from batchloom_server.batching.scheduler import Slots
from batchloom_server.ops.batch.op import BatchOp
from batchloom_server.settings.schema import DEFAULT_ENQUEUED_BATCHES, Batching, Settings, SettingsError, inheriting
from batchloom_server.settings.sources import checked

IDLE_SECONDS = 60

Scope = tuple[str, str]
"""(container, shared_name)"""


class BatcherChoice(NamedTuple):
    scope: Scope
    attributes: tuple[tuple[str, Any], ...]
    """The batching settings that the call gives."""


class Usage(Protocol):
    waiting: int
    """Requests that it has admitted and not yet answered."""
    last_ended: int


@dataclass(slots=True)
class _Batcher[Q: Usage]:
    batching: Batching
    share: Slots
    """Its `num_batch_threads`, as a limit on the server's workers. It starts no threads."""
    queues: dict[str, Q] = field(default_factory=dict)
    used_at: int = 0

    def idle_since(self) -> int | None:
        queues = self.queues.values()
        return None if any(each.waiting for each in queues) else max(self.used_at, *(q.last_ended for q in queues))


class Batchers[Q: Usage]:
    """Holds at most `max_batchers` queues. A batcher goes when it has been idle a while, or when room is needed."""

    def __init__(self, settings: Settings, new_queue: Callable[[Batching, Slots], Q]) -> None:
        self.settings = settings
        """What a new batcher inherits from."""
        self._new_queue = new_queue
        self._batchers: dict[Scope, _Batcher[Q]] = {}  # In the order of `used_at`.
        self.queue_count = 0

    def grad_timeout_micros(self, scope: Scope) -> int:
        batcher = self._batchers.get(scope)
        return (batcher.batching if batcher else self.settings).grad_timeout_micros

    def enter[T](self, choice: BatcherChoice, queue_name: str, now: int, check: Callable[[Q], T]) -> T:
        """What `check` makes of the named queue. If it raises, the call was not valid, and has fixed no settings."""
        scope = choice.scope
        batcher = self._find(scope, dict(choice.attributes))
        queue = batcher.queues.get(queue_name) or self._new_queue(batcher.batching, batcher.share)
        result = check(queue)
        if queue_name not in batcher.queues:
            self._make_room(scope)
            batcher.queues[queue_name] = queue
            self.queue_count += 1
        self._touch(scope, batcher, now)
        return result

    def next_expiry(self) -> int | None:
        return next((batcher.used_at + IDLE_SECONDS * 10**9 for batcher in self._batchers.values()), None)

    def expire(self, now: int) -> None:
        while (due := self.next_expiry()) is not None and due <= now:
            scope, batcher = next(iter(self._batchers.items()))
            since = batcher.idle_since()
            if since is not None and since + IDLE_SECONDS * 10**9 <= now:
                self._drop(scope)
            else:
                self._touch(scope, batcher, now if since is None else since)

    def _touch(self, scope: Scope, batcher: _Batcher[Q], when: int) -> None:
        self._batchers.pop(scope, None)
        self._batchers[scope], batcher.used_at = batcher, when

    def _find(self, scope: Scope, attributes: Mapping[str, Any]) -> _Batcher[Q]:
        batcher = self._batchers.get(scope)
        if batcher is not None and all(getattr(batcher.batching, name) == given for name, given in attributes.items()):
            return batcher
        try:
            attributes = checked(Batching, attributes)
            if batcher is None:
                given = inheriting(Batching, self.settings, attributes)
                threads = given.num_batch_threads or self.settings.worker_count
                batching = replace(
                    given,
                    max_batch_size=given.row_limit or BatchOp.traits.default_max_batch_size,
                    max_enqueued_batches=given.max_enqueued_batches or DEFAULT_ENQUEUED_BATCHES,
                    num_batch_threads=threads,
                )
                return _Batcher(batching, Slots(threads))
        except SettingsError as error:
            raise invalid(str(error)) from None
        for name, value in attributes.items():
            if (fixed := getattr(batcher.batching, name)) != value:
                raise invalid(
                    f"{name}={quoted(value)} conflicts with {name}={quoted(fixed)}, "
                    f"which the first call to batcher {quoted(scope[1])} fixed"
                )
        return batcher

    def _make_room(self, keep: Scope) -> None:
        if self.queue_count < self.settings.max_batchers:
            return
        for scope, batcher in self._batchers.items():
            if scope != keep and batcher.idle_since() is not None:
                return self._drop(scope)
        raise unavailable(f"all --max-batchers={self.settings.max_batchers} Batch queues are in use", 100)

    def _drop(self, scope: Scope) -> None:
        self.queue_count -= len(self._batchers.pop(scope).queues)
