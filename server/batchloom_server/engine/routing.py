"""Turns batching settings into queues, and works out how a request's rows may be batched under the limits."""

from dataclasses import dataclass

from batchloom_proto.errors import invalid, too_large
from batchloom_server.batching.scheduler import Queue, Slots
from batchloom_server.engine.tasks import Route
from batchloom_server.engine.workers import Workers
from batchloom_server.ops.base import Plan
from batchloom_server.settings.schema import MIB, Batching, Settings

# Throughput is flat from about 2 MiB until a batch outgrows the cache. This is the least with which a lane's ten
# batches hold 1,000 rows of 50,257 float32s.
_DEFAULT_BATCH_BYTES = 20 * MIB
_BYTES_PER_PART = 512  # What the server keeps for each batch that a split request rides in.


@dataclass(slots=True)
class Destination:
    """A queue, with the settings that it was made from and the workers that serve it."""

    queue: Queue
    batching: Batching
    workers: Workers

    @classmethod
    def create(cls, name: str, batching: Batching, workers: Workers, share: Slots | None = None) -> "Destination":
        """`share` limits how many of the workers the queue may have at once."""
        queue = Queue(
            name,
            (workers.slots, share) if share else (workers.slots,),
            batching.allowed_batch_sizes,
            batching.batch_timeout_micros,
            batching.max_enqueued_batches or 10,
            batching.batch_padding_policy == "BATCH_DOWN",
        )
        return cls(queue, batching, workers)

    def route(self, plan: Plan, settings: Settings, row_bytes: int) -> Route:
        """Refuses a request that could never run here. `row_bytes` is the size of one row of all its inputs."""
        input_bytes = plan.rows * row_bytes
        if input_bytes > settings.max_message_bytes:
            raise too_large("the request", input_bytes, settings.max_message_bytes, "--max-message-bytes")
        limit = self._row_limit(plan, settings, max(row_bytes, 1)) if plan.rows else 1
        input_bytes += plan.rows // (limit + 1) * _BYTES_PER_PART
        return Route(plan, plan.signature, self.queue, self.workers, limit, row_bytes, input_bytes)

    def _row_limit(self, plan: Plan, settings: Settings, row_bytes: int) -> int:
        op, batching = plan.op, self.batching
        most = batching.row_limit or op.default_max_batch_size
        can_split = batching.enable_large_batch_splitting and not op.is_collective
        if plan.rows > most and not can_split:
            raise invalid(f"the request has {plan.rows} rows, more than max_batch_size={most}, and may not be split")
        # The smallest batch that it could ride in. Batch sends that back, so there it must fit a message.
        smallest = self.queue.padded(1 if can_split else plan.rows)
        room, flag = settings.max_queued_bytes, "--max-queued-bytes"
        if op.is_collective:
            room, flag = settings.max_message_bytes, "--max-message-bytes"
        if smallest * row_bytes > room:
            raise too_large(f"a batch of {smallest} such rows", smallest * row_bytes, room, flag)

        batch_bytes = settings.max_message_bytes
        if batching.row_limit is None:
            batch_bytes = min(batch_bytes, _DEFAULT_BATCH_BYTES)
        fitting = max(smallest, min(most, batch_bytes // row_bytes))
        return max((size for size in batching.allowed_batch_sizes if size <= fitting), default=fitting)
