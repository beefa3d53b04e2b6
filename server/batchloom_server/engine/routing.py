"""Turns batching settings into queues, and works out how a request's rows may be batched under the limits."""

from dataclasses import dataclass

from batchloom_proto.errors import invalid, too_large
from batchloom_server.batching.scheduler import Queue, Slots
from batchloom_server.engine.workers import Pool
from batchloom_server.ops.base import Plan
from batchloom_server.settings.schema import DEFAULT_ENQUEUED_BATCHES, MIB, Batching, OpSettings, Settings

# Throughput is flat from about 2 MiB until a batch outgrows the cache. This is the least with which a lane's ten
# batches hold 1,000 rows of 50,257 float32s.
_DEFAULT_BATCH_BYTES = 20 * MIB
_BYTES_PER_PART = 512  # What the server keeps for each batch that a split request rides in.
_MAX_DEFAULT_PARTS = 16384  # A request that would ride in more batches of the default size gets larger ones.


@dataclass(slots=True, eq=False)
class Station:
    """A queue, with the workers that serve it and the settings that it was made from."""

    queue: Queue
    pool: Pool
    batching: Batching
    never_waits: bool
    """Whether it is a built-in op's, and a free worker would take whatever it holds at once."""
    waiting: int = 0
    last_ended: int = 0

    @classmethod
    def create(cls, name: str, batching: Batching, pool: Pool, share: Slots | None = None) -> Station:
        """`share` limits how many of the workers the queue may have at once."""
        traits = pool.op.traits
        queue = Queue(
            name,
            (pool.slots, share) if share else (pool.slots,),
            () if traits.has_side_effects else batching.allowed_batch_sizes,
            batching.batch_timeout_micros,
            batching.max_enqueued_batches or (DEFAULT_ENQUEUED_BATCHES if traits.is_builtin else None),
            batch_down=batching.batch_padding_policy == "BATCH_DOWN",
            self_sizing=isinstance(batching, OpSettings) and batching.sizes_itself,
            in_order=traits.is_collective,
            can_split=batching.enable_large_batch_splitting and not traits.is_collective,
        )
        holds_back = queue.batch_timeout_micros or queue.batch_down or queue.in_order
        return cls(queue, pool, batching, traits.is_builtin and not holds_back)


@dataclass(slots=True, eq=False)
class Route:
    """How requests with one plan are batched, and where they wait."""

    plan: Plan
    station: Station
    limit: int
    """The most rows of a batch that they ride in."""
    input_bytes: int
    """Of one request, without what only its elements tell."""
    is_uneven: bool
    """Whether it has strings or rows of different lengths, whose size only its elements tell."""


def route(plan: Plan, station: Station, settings: Settings, is_uneven: bool, row_bytes: int | None = None) -> Route:
    """Refuses a request that could never run here. `row_bytes` replaces the plan's in sizing batches."""
    input_bytes = plan.rows * plan.row_bytes
    if input_bytes > settings.max_message_bytes:
        raise too_large("the request", input_bytes, settings.max_message_bytes, "--max-message-bytes")
    limit = row_limit(plan, station, settings, row_bytes or plan.row_bytes) if plan.rows else 1
    return Route(plan, station, limit, input_bytes + plan.rows // (limit + 1) * _BYTES_PER_PART, is_uneven)


def row_limit(plan: Plan, station: Station, settings: Settings, row_bytes: int) -> int:
    traits, queue, fixed = plan.op.traits, station.queue, station.batching.row_limit
    most, row_bytes = fixed or traits.default_max_batch_size, max(row_bytes, 1)
    if plan.rows > most and not queue.can_split:
        raise invalid(f"the request has {plan.rows} rows, more than max_batch_size={most}, and may not be split")
    # The smallest batch that it could ride in. Batch sends that back, so there it must fit a message.
    smallest = queue.padded(1 if queue.can_split else plan.rows)
    room, flag = settings.max_queued_bytes, "--max-queued-bytes"
    if traits.is_collective:
        room, flag = settings.max_message_bytes, "--max-message-bytes"
    if smallest * row_bytes > room:
        raise too_large(f"a batch of {smallest} such rows", smallest * row_bytes, room, flag)

    batch_bytes = settings.max_message_bytes
    if fixed is None:
        most = max(most, -(-plan.rows // _MAX_DEFAULT_PARTS))
        batch_bytes = min(batch_bytes, _DEFAULT_BATCH_BYTES)
    fitting = max(smallest, min(most, batch_bytes // row_bytes))
    return max((size for size in queue.allowed_batch_sizes if size <= fitting), default=fitting)
