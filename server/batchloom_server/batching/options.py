"""The batches that the row whose turn it is could go in, and what each would cost in nanoseconds, and gain."""

import functools
import itertools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from batchloom_server.batching.curve import SIZES, Curve, Floats, rung_of

Integers = NDArray[np.int64]
_HOPE = 0.2  # How far the cost of the rows that stay behind is taken to fall, towards their cost in ideal company.
_HOPE_IN_A_CROWD = 0.7  # A side that could fill a batch may have been cut short, with more rows beyond it.


@dataclass(frozen=True, slots=True)
class Options:
    """The best batch at each rung of sizes, beginning with the row alone."""

    sizes: list[int]
    costs: list[float]
    speedups: list[float]
    """What a batch's rows would cost one at a time, over what they cost together."""


def _rungs_up_to(most: int) -> list[int]:
    return [*SIZES[: rung_of(most)], most]


def alike(curve: Curve, length: int, most: int) -> Options:
    """For rows that are all of about one length. Its top three bits are near enough, and let answers be reused."""
    dropped = max(length.bit_length() - 3, 0)
    return _alike(curve, length >> dropped << dropped, most)


@functools.lru_cache(1024)
def _alike(curve: Curve, length: int, most: int) -> Options:
    sizes = _rungs_up_to(most)
    costs = [curve.cost(size, length, size * length) for size in sizes]
    return Options(sizes, costs, [size * costs[0] / cost for size, cost in zip(sizes, costs)])


@functools.lru_cache(256)
def _planned_sizes(most: int) -> tuple[Integers, list[int]]:
    """Every size to 16 and then eight to each doubling, so that planning stays cheap, and where each rung's begin."""
    fine = {step << power for step in range(1, 17) for power in range(most.bit_length())}
    sizes = np.array(sorted({size for size in fine if size < most} | {most}))
    return sizes, sizes.searchsorted([0, *_rungs_up_to(most)], "right").tolist()


def _cheapest(runs: Floats, sizes: Integers) -> Floats:
    """The least that the first 0, 1, 2 and more rows can cost. `runs[i, j]` is for `sizes[j]` rows ending at row i."""
    least = np.zeros(len(runs) + 1)
    begins = np.maximum(np.arange(1, len(least))[:, None] - sizes, 0)
    for end, (costs, earlier) in enumerate(zip(runs, begins), 1):
        totals = least[earlier] + costs
        least[end] = totals[totals.argmin()]
    return least


def mixed(curve: Curve, lengths: Integers, first: int, most: int) -> tuple[Options, list[int]]:
    """For runs of sorted `lengths` that hold row `first`. It also returns where each begins.

    The run that looks best by itself may take the only companions of the rows beside it. So a run is judged by the
    cheapest way of cutting all the rows into batches that has it as one of them.
    """
    count = len(lengths)
    sizes, rungs = _planned_sizes(min(most, count))
    # Each table has a line for each row at which a run may begin or end, and a column for each size.
    rows, columns = np.arange(count)[:, None], np.arange(len(sizes))
    totals = np.concatenate([[0], np.minimum(lengths, curve.cut_off).cumsum()])
    ends = np.minimum(rows + sizes, count)
    beginning = curve.costs(sizes, lengths[ends - 1], totals[ends] - totals[rows])
    beginning[rows + sizes > count] = np.inf
    ending = np.where(rows >= sizes - 1, beginning[rows + 1 - sizes, columns], np.inf)[:first]
    before, after = _cheapest(ending, sizes), _cheapest(beginning[:first:-1], sizes)

    # More rows will come. Without that hope, an odd few would leave now as readily as a full batch.
    company = np.array(_rungs_up_to(most))
    ideal = (curve.costs(company, lengths[rows], company * lengths[rows]) / company).min(axis=1)
    for least, side in ((before, ideal[:first]), (after, ideal[:first:-1])):
        hope = _HOPE_IN_A_CROWD if len(side) >= most - 1 else _HOPE
        least += hope * (np.concatenate([[0], side.cumsum()]) - least)

    ends = ends[: first + 1]
    plans = before[:, None] + beginning[: first + 1] + after[np.minimum(count - ends, len(after) - 1)]
    plans[ends <= first] = np.inf
    begins = first - plans[::-1].round().argmin(axis=0)  # Of equal runs, the last has the rows whose turn is soonest.
    plans, costs = plans[begins, columns], beginning[begins, columns]

    best = plans.argmin()
    best_speedup = beginning[begins[best] : begins[best] + sizes[best], 0].sum() / costs[best]
    speedups = best_speedup * costs / (costs + plans - plans[best])  # Less what each would cost the other rows.
    speedups[0] = 1.0
    kept = [low + plans[low:high].argmin() for low, high in itertools.pairwise(rungs)]
    # Far past what has been measured, the curve may have put down to the rows' content what their padding costs.
    padded = sizes * lengths[begins + sizes - 1]
    kept = [index for index in kept if index == 0 or padded[index] <= 2 * curve.most_padded]
    return Options(sizes[kept].tolist(), costs[kept].tolist(), speedups[kept].tolist()), begins[kept].tolist()
