"""Where items wait, and whose turn it is.

A backlog is all that waits in one queue at one priority. It has a lane for each signature, and a lane has a line for
each caller. Each exists only while it holds something.
"""

from collections import OrderedDict, deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from batchloom_server.batching.costs import Costs
from batchloom_server.batching.queues import Departure, Item, Queue, Reason


class Line[T: Item](OrderedDict[T, int]):
    """One caller's items, oldest first, each with how many of its rows have left."""

    __slots__ = ("caller", "lane", "rows", "turns")
    caller: Hashable
    lane: Lane[T]
    rows: int
    turns: int


@dataclass(slots=True, eq=False)
class Backlog[T: Item]:
    queue: Queue
    low: bool
    lanes: dict[Hashable, Lane[T]] = field(default_factory=dict)
    ready: OrderedDict[Lane[T], None] = field(default_factory=OrderedDict)
    turns: OrderedDict[Hashable, OrderedDict[Lane[T], Line[T]]] = field(default_factory=OrderedDict)
    """Each caller's lines, with the caller whose turn it is first."""
    rows: int = 0
    newest: tuple[int, int | None] = (0, None)
    """When the last item arrived, and its deadline."""

    def newest_of(self, caller: Hashable) -> T:
        return next(reversed(next(reversed(self.turns[caller].values()))))

    def pass_turn(self, served: Line[T]) -> None:
        served.turns += 1
        lines = self.turns.get(served.caller)
        if lines is not None:
            self.turns.move_to_end(served.caller)
            if served:
                lines.move_to_end(served.lane)


class Places:
    """Counts the batches that a lane's rows would make in order of arrival, for `max_enqueued_batches`."""

    __slots__ = ("_batches", "_most")

    def __init__(self, most: int) -> None:
        self._most = most
        self._batches: deque[int] = deque()

    def claim(self, rows: int, limit: int) -> bool:
        batches = self._batches
        if batches and batches[-1] + rows <= limit:
            batches[-1] += rows
        elif len(batches) < self._most:
            batches.append(rows)  # An item that needs splitting takes one place too.
        else:
            return False
        return True

    def free(self, rows: int) -> None:
        batches = self._batches
        while rows and rows >= batches[0]:
            rows -= batches.popleft()
        if rows:
            batches[0] -= rows


@dataclass(slots=True, eq=False)
class Lane[T: Item]:
    backlog: Backlog[T]
    signature: Hashable
    costs: Costs
    limit: int
    """It is full with this many rows."""
    places: Places | None
    lines: OrderedDict[Hashable, Line[T]] = field(default_factory=OrderedDict)
    rows: int = 0
    timeout_at: int = 0
    ready_at: int = 0
    timer: int = 0  # Its key among the waiting lanes, or 0.

    def open_line(self, caller: Hashable) -> Line[T]:
        line: Line[T] = Line()
        line.caller, line.lane, line.rows, line.turns = caller, self, 0, 0
        self.lines[caller] = line
        self.backlog.turns.setdefault(caller, OrderedDict())[self] = line
        return line

    def close_line(self, line: Line[T]) -> None:
        turns = self.backlog.turns
        del self.lines[line.caller], turns[line.caller][self]
        if not turns[line.caller]:
            del turns[line.caller]

    def shrink(self, rows: int) -> None:
        self.rows -= rows
        self.backlog.rows -= rows
        if self.places is not None:
            self.places.free(rows)

    def first(self) -> T:
        return next(iter(next(iter(self.lines.values()))))

    def departure(self, reason: Reason, items: list[T], starts: list[int], sizes: list[int]) -> Departure[T]:
        return Departure(self.backlog.queue, self.signature, self.backlog.low, self.costs, reason, items, starts, sizes)

    def in_turn(self, most: int) -> list[T]:
        """Up to `most` items: every caller's first, then every caller's second, and so on."""
        lines: list[Iterator[T]] = [iter(line) for line in islice(self.lines.values(), most)]
        items: list[T] = []
        while len(lines) > 1 and len(items) < most:
            round_ = [next(line, None) for line in lines]
            items += [item for item in round_ if item is not None]
            lines = [line for line, item in zip(lines, round_) if item is not None]
        if len(lines) == 1 and len(items) < most:
            items += islice(lines[0], most - len(items))
        return items[:most]

    def fill(self, most: int) -> Departure[T]:
        """The next batch of whole items.

        Callers add an item each in turn, until their next would take the batch past `most` rows. The first item always
        goes, and one that is larger than its own limit goes alone, a batch at a time.
        """
        items: list[T] = []
        starts: list[int] = []
        sizes: list[int] = []
        rows, limit = 0, most
        lines = deque([iter(line.items()) for line in islice(self.lines.values(), most)])
        while lines and rows < limit:
            line = lines.popleft()
            for item, start in line:
                size = item.rows - start
                if rows + size > limit or rows + size > item.limit:
                    if items:
                        break
                    size = min(size, item.limit)
                if item.limit < limit:
                    limit = item.limit
                rows += size
                items.append(item)
                starts.append(start)
                sizes.append(size)
                if lines:
                    lines.append(line)
                    break
        reason = Reason.FULL if rows >= limit else Reason.OVERFLOW if rows < self.rows else Reason.TIMEOUT
        return self.departure(reason, items, starts, sizes)
