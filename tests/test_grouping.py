"""The planning of rows of mixed lengths into batches, against trying every way."""

import functools
import math
import random

import numpy as np
import pytest

from batchloom_server.batching import options
from batchloom_server.batching.curve import SIZES, Curve, rung_of


def random_curve(rng):
    """A call, a row, its content and its padding each cost something, and sizes have steps."""
    weights = [rng.uniform(1e6, 2e7), 0, rng.uniform(0, 1e6), 0, 0, rng.uniform(0, 1e4), rng.uniform(1e4, 2e5), 0, 0]
    steps = np.array([rng.uniform(0.9, 1.1) for _ in SIZES])
    return Curve(weights, steps, rng.choice([math.inf, 150]), 1e5, most_rows=64, most_padded=2**40)


@pytest.mark.parametrize("seed", range(40))
def test_each_option_is_the_run_of_its_rung_that_leaves_the_cheapest_plan(seed):
    rng = random.Random(seed)
    curve, lengths = random_curve(rng), sorted(rng.sample(range(1, 300), rng.randint(1, 24)))
    first, most = rng.randrange(len(lengths)), rng.randint(1, 16)

    def cost(begin, end):
        run = lengths[begin:end]
        return curve.cost(len(run), run[-1], sum(min(length, curve.cut_off) for length in run))

    @functools.cache
    def cheapest(begin, end):
        cuts = range(begin + 1, min(begin + most, end) + 1)
        return min((cost(begin, cut) + cheapest(cut, end) for cut in cuts), default=0)

    def rest(begin, end, rows_on_its_side):
        company = [size for size in SIZES if size < most] + [most]
        ideal = sum(min(curve.cost(n, length, n * length) / n for n in company) for length in lengths[begin:end])
        hope = options._HOPE_IN_A_CROWD if rows_on_its_side + 1 >= most else options._HOPE
        return hope * ideal + (1 - hope) * cheapest(begin, end)

    def plan(begin, size):
        end, count = begin + size, len(lengths)
        return rest(0, begin, first) + cost(begin, end) + rest(end, count, count - first - 1)

    best = {}
    for begin in range(first + 1):
        for size in range(first + 1 - begin, min(most, len(lengths) - begin) + 1):
            best[rung_of(size)] = min(best.get(rung_of(size), math.inf), plan(begin, size))

    found, begins = options.mixed(curve, np.array(lengths), first, most)
    runs = list(zip(begins, found.sizes))
    assert all(begin <= first < begin + size for begin, size in runs)
    assert [plan(*run) for run in runs] == pytest.approx([best[rung] for rung in sorted(best)])
    assert found.costs == pytest.approx([cost(begin, begin + size) for begin, size in runs])


def test_a_ceiling_of_thousands_has_an_option_at_every_rung():
    lengths = np.sort(np.random.default_rng(0).integers(1, 300, 4000))
    found, _ = options.mixed(random_curve(random.Random(0)), lengths, 2000, 2001)
    assert [rung_of(size) for size in found.sizes] == list(range(rung_of(2001) + 1))
