"""A batch's cost as a function of its rows and their lengths, fitted to measurements."""

import bisect
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

SIZES = sorted({size for power in range(31) for size in (2**power, 3 * 2**power)})
"""1, 2, 3, 4, 6, 8, 12 and so on. Each is a rung, which also stands for the sizes between it and the one below."""
_SIZES = np.array(SIZES)
# How little each of `_terms` is favoured where the samples cannot tell them apart. The guess errs towards batching.
_RIDGE = np.array([1, 40, 4, 20, 20, 8, 2, 20, 20]) * 1e-4
_MATTERS = 1.25
_OUTLIER = 0.25  # A measurement this far from the curve, as a logarithm, counts half.


def rung_of(rows: int) -> int:
    return bisect.bisect_left(SIZES, rows)


def _terms(rows: Any, longest: Any, total: Any) -> tuple[Any, ...]:
    """What a function may spend time on: the call, a slower routine for more than one row, each row, its content, its
    padding, attention, and spilt caches."""
    padded = rows * longest
    return 1.0, rows > 1, rows, rows * rows, longest, total, padded, padded * longest, padded * padded


@dataclass(frozen=True, slots=True, eq=False)
class Curve:
    weights: list[float]
    steps: Floats
    """A factor for each rung, since real functions have steps that no smooth curve follows."""
    cut_off: float
    """The length past which a row costs no more, as when a tokenizer truncates."""
    trip: float
    """What getting to a worker and back adds. It varies with the load and not the batch, so it is not fitted."""
    most_rows: int
    """The top of the largest rung that has been measured."""
    most_padded: int
    """The most that the rows of a measured batch have come to, if each is counted as long as the longest."""
    longest: int = 0
    """The greatest length that is known to matter."""
    usual_length: int = 0
    minds_length: bool = False
    """Whether the lengths that have been seen make enough difference to sort by."""

    def smooth(self, rows: Any, longest: Any, total: Any) -> Any:
        """Takes numbers or arrays, with lengths that are already cut off."""
        return sum([weight * term for weight, term in zip(self.weights, _terms(rows, longest, total)) if weight])

    def cost(self, rows: int, longest: int, total: int) -> float:
        return self.work(rows, longest, total) + self.trip

    def work(self, rows: int, longest: int, total: int) -> float:
        capped = min(longest, self.cut_off)
        return float(self.smooth(rows, capped, min(total, rows * capped)) * self.steps[rung_of(rows)])

    def costs(self, rows: Any, longest: Any, total: Any) -> Floats:
        capped = np.minimum(longest, self.cut_off)
        smooth = self.smooth(rows, capped, np.minimum(total, rows * capped))
        return np.asarray(smooth * self.steps[_SIZES.searchsorted(rows)] + self.trip)


def _non_negative(terms: Floats, trust: Floats) -> Floats:
    """The weights, none below zero, that bring each row of `terms` closest to 1."""
    scaled = terms * trust[:, None]
    gram, target = scaled.T @ terms, scaled.sum(axis=0)
    used = np.flatnonzero(target)
    gram[used, used] *= 1 + _RIDGE[used]
    while True:
        solved = np.linalg.solve(gram[used][:, used], target[used])
        if solved.min() >= 0:
            weights = np.zeros(len(target))
            weights[used] = solved
            return weights
        used = np.delete(used, (solved * target[used]).argmin())


def _regress(samples: Floats, cut_off: float) -> tuple[Floats, Floats]:
    """The terms' weights, and the logarithm of each sample's cost over the cost that they give."""
    rows, longest, total, cost = samples.T
    longest = np.minimum(longest, cut_off)
    terms = np.stack(np.broadcast_arrays(*_terms(rows, longest, np.minimum(total, rows * longest))), 1) / cost[:, None]
    scale = np.maximum(terms.max(axis=0), 1e-300)
    terms /= scale
    trust = np.ones(len(cost))
    for _ in range(3):
        weights = _non_negative(terms, trust)
        errors = -np.log(np.maximum(terms @ weights, 1e-9))
        trust = 1 / (1 + (errors / _OUTLIER) ** 2)
    weights /= scale
    weights[0] = max(weights[0], 1.0)  # Nothing is free, not even an empty string.
    return weights, errors


def fit(by_rung: dict[int, list[tuple[int, int, int, float]]], cut_offs: list[float], trip: float) -> Curve:
    """From samples of (rows, longest, total, cost), with whichever of `cut_offs` suits them, the first if in doubt."""
    samples = np.array([sample for own in by_rung.values() for sample in own], np.float64)
    fits = [_regress(samples, cut_off) for cut_off in cut_offs]
    misfits = [np.log1p((errors / _OUTLIER) ** 2).sum() + (0.5 if i else 0) for i, (_, errors) in enumerate(fits)]
    best = int(np.argmin(misfits))
    weights, errors = fits[best]

    remaining, middles, spread = errors.tolist(), {}, []
    for rung, own in by_rung.items():
        ordered = sorted(remaining[: len(own)])
        del remaining[: len(own)]
        middles[rung] = ordered[(len(own) - 1) // 2]  # The lower median, since delays only ever add.
        spread += [abs(error - middles[rung]) for error in ordered] if len(own) > 2 else []
    noise = 2.5 * sorted(spread)[len(spread) // 2] if spread else 0.1
    rungs = sorted(middles)
    # Only what stands out from the noise is a step.
    seen = [middles[i] ** 3 / (middles[i] ** 2 + 2 * noise**2 / len(by_rung[i]) + 1e-12) for i in rungs]
    steps = np.interp(np.arange(len(SIZES)), rungs, seen)
    most_padded = int((samples[:, 0] * samples[:, 1]).max())
    curve = Curve(weights.tolist(), np.exp(steps), cut_offs[best], trip, SIZES[rungs[-1]], most_padded)
    rows, longest = int(samples[:, 0].max()), int(samples[:, 1].max())
    minds_length = curve.cost(rows, longest, rows * longest) > _MATTERS * curve.cost(rows, 0, 0)
    usual_length = int(samples[:, 2].sum() / samples[:, 0].sum())
    return replace(
        curve, longest=int(min(longest, curve.cut_off)), usual_length=usual_length, minds_length=minds_length
    )
