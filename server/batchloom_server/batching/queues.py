"""What goes into the scheduler and what comes out. Times are in nanoseconds."""

import bisect
import enum
import operator
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Protocol

from batchloom_server.batching.costs import Costs
from batchloom_server.batching.gate import Gate
from batchloom_server.batching.returns import Returns

_MAX_SIGNATURES = 1024


class Reason(enum.IntEnum):
    """Why a batch was ready. The numbers are those of Receipt.Reason."""

    FULL = 1
    OVERFLOW = 2
    TIMEOUT = 3
    DEADLINE = 4
    DRAIN = 5


class Refusal(enum.Enum):
    FULL = enum.auto()
    """The lane holds `max_enqueued_batches` batches."""
    TOO_LATE = enum.auto()
    """Even a batch of its own, started now, would end after its deadline."""


@dataclass(slots=True)
class Slots:
    """How many batches may run at once. Queues that share workers share one of these."""

    capacity: int
    busy: int = 0
    last_urgent: tuple[int, int] | None = None
    """When the last high-priority batch ended, and what it cost."""


@dataclass(slots=True, eq=False)
class Queue:
    """A queue's settings, and what has been learnt about it."""

    name: str
    slots: tuple[Slots, ...]
    """A batch needs a free one of each: the workers', then any tighter limit."""
    allowed_batch_sizes: tuple[int, ...] = ()
    batch_timeout_micros: int = 0
    max_enqueued_batches: int | None = None
    batch_down: bool = False
    self_sizing: bool = False
    in_order: bool = False
    """As in TensorFlow: requests leave in the order in which they came, whoever sent them."""
    can_split: bool = True

    running_rows: int = field(default=0, init=False)
    row_cost: float = field(default=0.0, init=False)
    returns: Returns = field(default_factory=Returns, init=False)
    _gates: dict[tuple[bool, int], Gate] = field(default_factory=dict, init=False)
    _costs: dict[Hashable, Costs] = field(default_factory=dict, init=False)

    def padded(self, rows: int) -> int:
        sizes = self.allowed_batch_sizes
        return sizes[bisect.bisect_left(sizes, rows)] if sizes else rows

    def can_run(self) -> bool:
        for slots in self.slots:  # noqa: SIM110 (a generator would treble the cost)
            if slots.busy >= slots.capacity:
                return False
        return True

    def workers(self) -> int:
        return max(min([slots.capacity for slots in self.slots]), 1)

    def gate(self, item: Item, low: bool) -> Gate:
        assert item.deadline is not None
        timeout = item.deadline - item.arrived
        return self._gates.setdefault((low, timeout.bit_length()), Gate(timeout))

    def costs(self, signature: Hashable, length: int) -> Costs:
        """Signatures whose rows have lengths are taken to differ only in those, and learn together."""
        key = None if length and self.self_sizing else signature
        costs = self._costs.get(key)
        if costs is None:
            if len(self._costs) >= _MAX_SIGNATURES:
                del self._costs[next(iter(self._costs))]
            costs = self._costs[key] = Costs()
        return costs


class Item(Protocol):
    rows: int
    arrived: int
    deadline: int | None
    limit: int
    """The most rows of any batch that it rides in. An item with more rows than this is split."""
    caller: Hashable
    length: int
    """Of its longest row, or 0 if rows have no lengths."""
    is_whole: bool
    """Whether it is all of its request."""
    place: Any
    """The scheduler's own record of where it waits; None when it does not."""


@dataclass(slots=True)
class Departure[T: Item]:
    """A batch on its way to a worker. Item i gives `sizes[i]` rows, from its row `starts[i]`."""

    queue: Queue
    signature: Hashable
    low: bool
    costs: Costs
    reason: Reason
    items: list[T]
    starts: list[int]
    sizes: list[int]
    target_size: int = 0
    """The size that a self-sizing queue aims for with rows of this length, or 0 where sizes are fixed."""
    left_at: int = 0
    rows: int = 0
    longest: int = 0
    total_length: int = 0
    """These four are set as it leaves. Lengths are 0 where sizes are fixed."""

    def keep(self, positions: list[int]) -> None:
        self.items = [self.items[position] for position in positions]
        self.starts = [self.starts[position] for position in positions]
        self.sizes = [self.sizes[position] for position in positions]

    def lengths(self) -> tuple[int, int]:
        """The length of the longest row, and of all the rows together."""
        if not self.queue.self_sizing:
            return 0, 0
        lengths = [item.length for item in self.items]
        longest = max(lengths)
        return longest, longest and sum(map(operator.mul, lengths, self.sizes))
