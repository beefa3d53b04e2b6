"""Fits batches to their members' deadlines. Times are in nanoseconds."""

import itertools
import math
from collections.abc import Hashable, Sequence

from batchloom_server.batching.costs import Costs
from batchloom_server.batching.curve import rung_of
from batchloom_server.batching.lanes import Backlog, Lane, Line
from batchloom_server.batching.options import alike
from batchloom_server.batching.queues import Departure, Item, Queue
from batchloom_server.batching.sizing import target_size

_MIN_MARGIN = 2_000_000
_MAX_MARGIN = 250_000_000
_SAFETY = 1.15  # A batch may cost this much more than was predicted.
_NEARLY_FREE = 1.1
_NEVER = 2**63
_MOST_ROWS_OUT_OF_TURN = 128
_LANES_COUNTED = 32
_WORTH_PASSING = 1.1
_ITEMS_COMPARED = 64
# Pieces too small to fill batches cost about this much more in a queue that its gate keeps short.
_WITH_FEW_COMPANIONS = 2


def leave_by(costs: Costs, arrived: int, deadline: int) -> int:
    """When a batch that is waiting to fill must leave for this member's sake."""
    allowed = deadline - arrived
    if not costs.batches:
        return arrived + allowed // 2
    # Twice the cost, since a batch may have to wait for another. The margin is for the journeys here and back.
    return deadline - 2 * costs.peak - min(max(allowed // 5, _MIN_MARGIN), _MAX_MARGIN)


def is_hopeless(item: Item, rows: int, queue: Queue, costs: Costs, now: int) -> bool:
    """Whether `rows` of `item` would be late even if every worker began on them now."""
    if item.deadline is None:
        return False
    rounds = 1 if rows <= item.limit else -(-rows // (item.limit * queue.workers()))
    left = item.deadline - now
    return left < rounds * costs.peak and left < rounds * costs.least(item.length if queue.self_sizing else 0, now)


def _budget(item: Item, now: int) -> float:
    """The most that a batch may be predicted to cost if `item` is to be safe in it."""
    if item.deadline is None:
        return _NEVER
    margin = min(max((item.deadline - item.arrived) // 10, _MIN_MARGIN), _MAX_MARGIN)
    return (item.deadline - now - margin) / _SAFETY


def _time_for(costs: Costs, size: int, length: int, rows: int) -> float:
    """What `rows` will cost in batches of `size`."""
    return costs.predict(size, length, size * length) * rows / size


def _is_measured(costs: Costs, size: int) -> bool:
    rung = costs.rungs.get(rung_of(size))
    return rung is not None and rung.measured > 1


def strain[T: Item](pieces: Sequence[T], backlog: Backlog[T], signature: Hashable, now: int) -> float:
    """The share of its time that a request of several batches would take, or infinity if it needs more even alone."""
    first, queue, rows = pieces[0], backlog.queue, sum([piece.rows for piece in pieces])
    if first.deadline is None or queue.in_order or (len(pieces) == 1 and rows <= first.limit and not queue.self_sizing):
        return 0.0
    costs = queue.costs(signature, first.length)
    if (curve := costs.curve()) is None:
        return 0.0

    def best_size(length: int) -> int:
        return target_size(curve, length, min(first.limit, 2 * curve.most_rows)) if queue.self_sizing else first.limit

    # A function may truncate rows that are longer than any it has been given.
    length = sum([piece.rows * min(piece.length, curve.longest) for piece in pieces]) // rows
    size = best_size(length)
    if len(pieces) == 1 and rows <= size:
        return 0.0
    time_left = (first.deadline - now) * queue.workers()
    own = _time_for(costs, size, length, rows)
    a_row = _time_for(costs, best_size(curve.usual_length), curve.usual_length, 1)
    if own > _SAFETY * time_left and _is_measured(costs, size):
        return math.inf
    if rows < len(pieces) * size:
        own *= _WITH_FEW_COMPANIONS
    lines = backlog.turns.get(first.caller)
    callers = len(backlog.turns) + (not lines)
    in_turns = callers * (own + a_row * sum([line.rows for line in lines.values()]) if lines else own)
    return min(in_turns, own + a_row * backlog.rows) / time_left


def most_pressing[T: Item](lines: list[Line[T]]) -> Lane[T]:
    """Which of one caller's lanes goes next.

    Oldest first leaves each length as long as possible to gather rows. But when serving every lane would take longer
    than a timeout, some rows must be lost, and fewer are if the lane that gains most from a batch goes.
    """
    oldest = min(lines, key=lambda line: next(iter(line)).arrived)
    item, lane, backlog = next(iter(oldest)), oldest.lane, oldest.lane.backlog
    arrived, deadline = backlog.newest
    # Passing over a part of a request would waste its other parts.
    if item.deadline is None or deadline is None or oldest[item] or not item.is_whole:
        return lane
    allowed = max(item.deadline - item.arrived, deadline - arrived) * backlog.queue.workers()
    if backlog.rows * lane.costs.peak < allowed:
        return lane
    own = [line.lane for line in lines]
    speedups, needed = {}, 0.0
    for each in dict.fromkeys([*own, *itertools.islice(backlog.ready, _LANES_COUNTED)]):
        speedups[each], cost = _outlook(each)
        needed += cost
    best = max(own, key=speedups.__getitem__)
    return best if needed > allowed and speedups[best] > _WORTH_PASSING * speedups[lane] else lane


def _outlook[T: Item](lane: Lane[T]) -> tuple[float, float]:
    """The speed-up of a lane's next batch, and what all its rows will cost."""
    first, curve = lane.first(), lane.costs.curve()
    if curve is None:
        return 1.0, 0.0
    options = alike(curve, first.length, min(lane.rows, first.limit, 2 * curve.most_rows))
    speedup = max(options.speedups)
    return speedup, lane.costs.level * lane.rows * options.costs[0] / speedup


def _is_overloaded[T: Item](backlog: Backlog[T], row_cost: float, now: int) -> bool:
    """Whether the backlog would use up half of the time that its newest item has left."""
    _, deadline = backlog.newest
    return deadline is not None and 2 * backlog.rows * row_cost > (deadline - now) * backlog.queue.workers()


def lead_with_short_rows[T: Item](lane: Lane[T], now: int) -> None:
    """Under overload, give every other turn of a caller's to its short rows.

    Some of its rows must be lost, and many short ones fit in the time of one long one. The turns in between go to its
    oldest row, so that no length is shut out.
    """
    line = next(iter(lane.lines.values()))
    if not line.turns % 2 or not _is_overloaded(lane.backlog, lane.costs.row_cost, now):
        return
    oldest, curve = lane.first(), lane.costs.curve()
    if curve is None or not curve.minds_length or oldest.deadline is None or line[oldest] or not oldest.is_whole:
        return
    items = sorted(itertools.islice(line, _ITEMS_COMPARED), key=lambda item: item.length)
    short = items[len(items) // 4]  # The very shortest would have companions on one side only.
    if short.is_whole and short.length < oldest.length:
        line.move_to_end(short, last=False)


def keeps_its_turn[T: Item](batch: Departure[T], callers: int, now: int) -> bool:
    """Whether the batch's first item has a few rows left, which taking turns with the other callers would make late."""
    item = batch.items[0]
    rows = item.rows - batch.starts[0] - batch.sizes[0]
    if item.deadline is None or callers < 2 or not 0 < rows <= _MOST_ROWS_OUT_OF_TURN:
        return False
    size, length = min(batch.target_size or item.limit, rows), item.length if batch.queue.self_sizing else 0
    return _is_measured(batch.costs, size) and callers * _time_for(batch.costs, size, length, rows) > _budget(item, now)


def shape[T: Item](batch: Departure[T], backlog: Backlog[T], now: int) -> list[T]:
    """Cut `batch` to what its members can wait for, or return items to give up on, after which it is chosen anew."""
    queue, costs, items = batch.queue, batch.costs, batch.items
    soonest = min([item.deadline for item in items if item.deadline is not None], default=_NEVER)
    rows = sum(batch.sizes)
    if soonest - now > 4 * max(costs.peak, rows * costs.row_cost) + _MIN_MARGIN or queue.in_order:
        return []
    hopeless = [
        item for item, start in zip(items, batch.starts) if is_hopeless(item, item.rows - start, queue, costs, now)
    ]
    if hopeless:
        return hopeless
    budgets = [_budget(item, now) for item in items]
    whole = costs.predict(rows, *batch.lengths())
    if not whole or whole <= min(budgets):
        return []

    by_urgency = sorted(range(len(items)), key=budgets.__getitem__)
    kept, pace = _affordable(batch, budgets, by_urgency)
    # Under overload, the oldest items have the least time left. Small batches made for their sake would slow the
    # workers down, and make everyone else as late as they are.
    arrived, deadline = backlog.newest
    if deadline is not None and _is_overloaded(backlog, pace, now):
        overtaken = [
            item
            for item, budget in [(items[index], budgets[index]) for index in by_urgency]
            if item.deadline is not None
            and budget < whole
            and item.deadline - now < 0.9 * (deadline - now)
            and 2 * (item.deadline - item.arrived) > deadline - arrived  # A caller in a special hurry is spared.
        ]
        if overtaken:
            return overtaken[: 1 + len(items) // 4]
    batch.keep(kept)
    return []


def _affordable[T: Item](batch: Departure[T], budgets: list[float], by_urgency: list[int]) -> tuple[list[int], float]:
    """The first item and as many others as can go with it, the most urgent first, and what a row then costs."""
    lengths = [item.length if batch.queue.self_sizing else 0 for item in batch.items]
    rows, longest, total = batch.sizes[0], lengths[0], batch.sizes[0] * lengths[0]
    cost = alone = batch.costs.predict(rows, longest, total)
    kept, budget = [0], budgets[0]
    for index in by_urgency:
        size, length = batch.sizes[index], lengths[index]
        grown = batch.costs.predict(rows + size, max(longest, length), total + size * length)
        if index and grown <= max(min(budget, budgets[index]), _NEARLY_FREE * alone):
            kept.append(index)
            rows, longest, total = rows + size, max(longest, length), total + size * length
            cost, budget = grown, min(budget, budgets[index])
    return sorted(kept), cost / rows
