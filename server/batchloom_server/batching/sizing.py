"""Chooses the members and size of a self-sizing queue's batches.

The item whose turn it is always goes, so none starves. It goes with the rows, next to it in order of length, that give
the greatest speed-up.
"""

import bisect
import math

import numpy as np

from batchloom_server.batching.costs import STALE_BATCHES, Costs
from batchloom_server.batching.curve import Curve, rung_of
from batchloom_server.batching.lanes import Lane
from batchloom_server.batching.options import Options, alike, mixed
from batchloom_server.batching.queues import Departure, Item, Reason

_FIRST_SIZE = 8
_TOLERANCE = 0.01  # A smaller batch answers sooner, so it wins if its speed-up is this close to the best.
_FORGOTTEN = 500  # In batches.
_WINDOW = 256  # How many items are searched for rows of similar length.
_PLANNING = 1_000_000  # About what that search takes, in nanoseconds.
_TRIAL_SHARE = 0.015  # At most this share of compute is lost to measuring other sizes again.
_TRIAL_SHARE_AT_EASE = 0.001  # A better size is then not needed, and each delay is passed down the queue.
_TRIAL_GAP = 16  # In batches.
_WORTH_BATCHING = 1.05
_WORTH_A_WAIT = 1.2  # A batch keeps its first members waiting, which a small gain does not make up for.
_LONG_BACKLOG = 16  # Arrivals at random seldom leave this many rows waiting, unless they are more than can be served.
_WORTH_SHARING = 0.8
_WORTH_A_PAUSE = 1.02
_UNLIKE = 2


def _first_good(speedups: list[float]) -> int:
    if max(speedups) < _WORTH_BATCHING * speedups[0]:
        return 0
    enough = max(speedups) * (1 - _TOLERANCE)
    return next(index for index, speedup in enumerate(speedups) if speedup >= enough)


def target_size(curve: Curve, length: int, most: int) -> int:
    """The best size when there are plenty of rows of this length."""
    plenty = alike(curve, length, most)
    return plenty.sizes[_first_good(plenty.speedups)]


def _harmless[T: Item](options: Options, lane: Lane[T]) -> int:
    """How many of the options answer the first row no more slowly than the newest would be with no batching, or are
    short beside the backlog, which has to shrink somehow."""
    head_start = (lane.backlog.newest[0] - lane.first().arrived) / lane.costs.level
    unbatched = lane.backlog.rows * options.costs[0] / lane.backlog.queue.workers()
    return max(bisect.bisect(options.costs, max(unbatched - head_start, unbatched / 4)), 1)


def _optimism(costs: Costs, size: int) -> float:
    """The benefit of the doubt for a size that has not been measured well, or lately."""
    rung = costs.rungs.get(rung_of(size))
    samples = rung.measured if rung else 0
    if size == 1 and samples < 2:
        return math.inf  # Every speed-up is over this cost.
    doubt = 0.25 if size <= 4 else 0.08  # Being wrong about a large batch costs more.
    if rung is None or not samples:
        return 1 + doubt
    if size == 2 and costs.batches - rung.last_batch > _FORGOTTEN:
        return 1 + doubt  # Two callers never offer a pair to try unless there is a pause for it.
    return 1 + doubt / 2 if samples == 1 else 1.0


def _overdue_trial(options: Options, costs: Costs) -> int | None:
    """An option to try whatever it is predicted to cost, since a wrong prediction would keep it from being tried."""
    # Two rows can cost more than twice one, and eight hardly more than two. Small batches alone would never show it.
    if costs.boldest < options.sizes[-1] <= _FIRST_SIZE:
        costs.boldest = options.sizes[-1]
        return len(options.sizes) - 1
    # Learning often starts again because the machine has stalled, and its first measurements are then far too high.
    for index in range(len(options.sizes) - 1, 0, -1):
        if rung := costs.rungs.get(rung_of(options.sizes[index])):
            if rung.is_confirmed or costs.batches - rung.last_batch <= STALE_BATCHES:
                return None
            # Much longer rows than it was measured with would confirm nothing, and could take seconds.
            if options.costs[index] > _UNLIKE * max([cost for *_, cost in rung.samples], default=math.inf):
                return None
            rung.is_confirmed = True  # Now, since deadlines may cut the trial short every time.
            return index
    return None


def _pick[T: Item](options: Options, lane: Lane[T]) -> int:
    """The best option, or now and then another, since only a measurement can show that it has become better."""
    if len(options.sizes) == 1:
        return 0
    costs, at_own_pace = lane.costs, not lane.backlog.queue.returns.are_reliable
    is_at_ease = at_own_pace and lane.backlog.rows < _LONG_BACKLOG  # Faster batches would answer no more requests.
    costs.savings += (_TRIAL_SHARE_AT_EASE if is_at_ease else _TRIAL_SHARE) * (costs.spent - costs.saved_up_to)
    costs.saved_up_to = costs.spent
    if not is_at_ease and (overdue := _overdue_trial(options, costs)) is not None:
        return overdue
    hopes = [gain * _optimism(costs, size) for size, gain in zip(options.sizes, options.speedups)]
    if at_own_pace and max(hopes) < _WORTH_A_WAIT * hopes[0]:
        del hopes[_harmless(options, lane) :]
    best = _first_good(hopes)
    # At ease, those in a queue of more than two are already the slowest to be answered, and are spared the trials.
    if costs.batches - costs.last_trial < _TRIAL_GAP or (is_at_ease and lane.backlog.rows > 2):
        return best
    top = max(options.speedups)
    # A trial loses compute if it is less efficient, and keeps its first members waiting if it is longer.
    losses = [
        costs.level * (cost * (1.05 - gain / top) + max(cost - options.costs[best], 0) / 2)
        for cost, gain in zip(options.costs, options.speedups)
    ]
    rungs = [costs.rungs.get(rung_of(size)) for size in options.sizes]
    ages = [costs.batches - (rung.last_batch if rung else 0) for rung in rungs]
    # Sizes near the best are the likeliest to overtake it.
    trial = max(range(len(ages)), key=lambda at: at != best and ages[at] / losses[at] / abs(at - best))
    # Savings are capped, or a long quiet spell would be followed by a long spell of trials.
    costs.savings = min(costs.savings, losses[trial] + 4 * costs.peak)
    if costs.savings < losses[trial]:
        costs.last_trial += _TRIAL_GAP // 4
        return best
    costs.owed = losses[trial]
    return trial


def _ceiling[T: Item](lane: Lane[T], curve: Curve, first: T, coming: int = 0) -> int:
    """The largest size to consider: not far past what has been measured, and not so large as to idle other workers."""
    queue = lane.backlog.queue
    most = min(first.limit, max(2 * curve.most_rows, _FIRST_SIZE))
    workers, waiting = queue.workers(), lane.backlog.rows + coming
    share = -(-(waiting + queue.running_rows) // workers)
    if share < min(most, waiting):
        part, whole = (curve.cost(rows, first.length, rows * first.length) for rows in (share, min(most, waiting)))
        if part < _WORTH_SHARING * whole:
            return share
    return most


def choose[T: Item](lane: Lane[T], most: int) -> Departure[T]:
    """A batch of at most `most` rows, unless its first item is larger and cannot be split."""
    first, curve, queue = lane.first(), lane.costs.curve(), lane.backlog.queue
    lane.costs.owed = 0.0
    if curve is None:
        target = size = min(most, _FIRST_SIZE)
        offers = _in_turn(lane, size)
    else:
        most = min(most, _ceiling(lane, curve, first))
        length = first.length if curve.minds_length else curve.usual_length
        target = target_size(curve, length, most)
        offers = _in_turn(lane, most) if curve.minds_length else []
        if len(offers) > 1 and _cost_of_mixing(curve, offers) > _PLANNING:
            size, offers = _by_length(lane, curve, lane.in_turn(min(_WINDOW, 64 * target)), most)
        else:
            options = alike(curve, length, min(most, lane.rows))
            size = options.sizes[_pick(options, lane)]
            if not offers or size < options.sizes[-1]:
                offers = _in_turn(lane, size)

    batch: Departure[T] = lane.departure(Reason.TIMEOUT, [], [], [])
    room = size
    for item, rows in offers:
        start = item.place[item]
        if rows < item.rows - start and not (queue.can_split and item.rows > size):
            # An item that one batch can hold is not worth splitting and putting together again.
            if batch.items:
                continue
            rows = min(item.rows - start, item.limit)
        if batch.items and (rows > room or item.limit < size):
            continue
        room -= rows
        batch.items.append(item)
        batch.starts.append(start)
        batch.sizes.append(rows)
    batch.target_size = target
    if size - room >= target:
        batch.reason = Reason.FULL
    return batch


def _in_turn[T: Item](lane: Lane[T], size: int) -> list[tuple[T, int]]:
    """The next `size` rows, as items and how many rows each gives."""
    offers: list[tuple[T, int]] = []
    for item in lane.in_turn(size):
        rows = item.rows - item.place[item]
        if rows >= size:
            return [*offers, (item, size)]
        offers.append((item, rows))
        size -= rows
    return offers


def _cost_of_mixing[T: Item](curve: Curve, offers: list[tuple[T, int]]) -> float:
    """How much more these rows cost together than as many of their average length would."""
    sizes, lengths = [size for _, size in offers], [int(min(item.length, curve.cut_off)) for item, _ in offers]
    rows, total = sum(sizes), int(math.sumprod(sizes, lengths))
    return curve.cost(rows, max(lengths), total) - curve.cost(rows, total // rows, total)


def _by_length[T: Item](lane: Lane[T], curve: Curve, items: list[T], most: int) -> tuple[int, list[tuple[T, int]]]:
    """The best size for `items[0]` to go in, and its companions in turn order."""
    lengths = np.array([item.length for item in items])
    # The sort is stable, so among rows of one length those whose turn is sooner come first.
    order = lengths.argsort(kind="stable")
    owners = order.repeat(np.minimum([item.rows - item.place[item] for item in items], most)[order])
    first = int(owners.argmin())
    near = owners[max(first + 1 - most, 0) : first + most]
    options, begins = mixed(curve, lengths[near], min(first, most - 1), most)
    index = _pick(options, lane)
    size = options.sizes[index]
    given = np.bincount(near[begins[index] : begins[index] + size]).tolist()
    return size, [(item, rows) for item, rows in zip(items, given) if rows]


def is_worth_a_pause[T: Item](lane: Lane[T], now: int) -> bool:
    """Whether to wait for callers that were just answered and are about to come back."""
    returns, curve, first = lane.backlog.queue.returns, lane.costs.curve(), lane.first()
    coming, waiting = returns.expected(now), lane.rows
    if not coming or curve is None:
        return False
    if first.deadline is not None and first.deadline < returns.until + 4 * lane.costs.peak:
        return False
    everyone = min(waiting + coming, _ceiling(lane, curve, first, coming))
    # Without pauses the callers settle into two groups, so half of them is what the pause has to beat.
    without = max(waiting, (waiting + coming) // 2)
    if without >= everyone:
        return False
    length = first.length if curve.minds_length else curve.usual_length
    paused = alike(curve, length, everyone)
    cost = paused.costs[-1] * lane.costs.level
    unpaused = max(alike(curve, length, without).speedups)
    gain = returns.likeness * (_optimism(lane.costs, everyone) * paused.speedups[-1] - unpaused)
    return (unpaused + gain) * cost / (cost + returns.still_to_wait(now)) > _WORTH_A_PAUSE * unpaused
