"""Remembers what one kind of batch has cost, and says what another would. Times are in nanoseconds."""

import math
from dataclasses import dataclass, field

from batchloom_server.batching.curve import Curve, fit, rung_of

HAND_OFF = 150_000
"""About what the trip to a worker and back adds to every batch."""
_SAMPLES_PER_RUNG = 16
_STALE_BATCHES = 48
_REFIT_AFTER = 400_000_000  # Of compute. A fit takes about a millisecond.
_LEVEL_GAIN = 0.15
_UPHEAVAL = math.log(2)
_REFUSALS_LAST = 2_000_000_000


@dataclass(slots=True)
class Rung:
    """The batches of about one size."""

    last_batch: int
    samples: list[tuple[int, int, int, float]] = field(default_factory=list)


class Costs:
    def __init__(self) -> None:
        self.peak = 0
        """A recent batch's cost, which rises at once and falls slowly."""
        self.row_cost = 0.0
        """What a row has recently cost."""
        self.batches = 0
        self.spent = 0
        self.rungs: dict[int, Rung] = {}
        self.level = 1.0
        """How much slower than the curve the function now runs. Without it, a busy moment would count against
        whichever size was in use."""
        self.trials_paid = 0.0
        """Kept for the sizing policy: the time that it has lost to trying other sizes."""
        self.last_trial = 0
        self._curve: Curve | None = None
        self._settled_level = 1.0
        self._refit_at = 0
        self._fits = 0
        self._recent: dict[int, tuple[int, int, int, int]] = {}  # By doubling of length: a time and three costs.

    def record(self, rows: int, longest: int, total: int, compute: int, now: int) -> None:
        self.peak = max(compute, (7 * self.peak + compute) // 8)
        self.row_cost += (compute / rows - self.row_cost) * (0.25 if self.batches > 1 else 1)
        self.batches += 1
        self.spent += compute + HAND_OFF
        _, _, second, third = self._recent.get(longest.bit_length(), (0, 0, 0, 0))
        self._recent[longest.bit_length()] = now, second, third, compute

        rung = self.rungs.get(rung_of(rows))
        if rung is None:  # A function's first call with a new shape is often far slower than the rest.
            self.rungs[rung_of(rows)] = Rung(self.batches)
            return
        samples, cost = rung.samples, compute + HAND_OFF
        if self.batches - rung.last_batch > _STALE_BATCHES:
            del samples[:-1]
        rung.last_batch = self.batches
        if len(samples) < 3:
            self._refit_at = 0
        elif self._curve is not None:
            self._follow(cost / self.level / self._curve.cost(rows, longest, total))
        samples.append((rows, longest, total, cost / self.level))
        del samples[:-_SAMPLES_PER_RUNG]

    def curve(self) -> Curve | None:
        """None until something has been measured. It is fitted when asked for, so most fixed queues never pay."""
        if self.spent >= self._refit_at:
            by_rung = {index: rung.samples for index, rung in self.rungs.items() if rung.samples}
            if by_rung:
                self._curve = fit(by_rung, self._cut_offs())
                self._refit_at = self.spent + min(_REFIT_AFTER, self.spent // 4)
        return self._curve

    def predict(self, rows: int, longest: int, total: int) -> float:
        """0 until something has been measured."""
        curve = self.curve()
        return self.level * curve.cost(rows, longest, total) if curve else 0.0

    def least(self, length: int, now: int) -> float:
        """What any batch with a row of this length is sure to cost.

        Requests are refused on this, and a refused request teaches nothing. So it takes three slow batches to raise
        it and one fast batch to lower it, and it lapses unless batches keep confirming it.
        """
        when, *recent = self._recent.get(length.bit_length(), (0, 0))
        if not min(recent) or now - when > _REFUSALS_LAST:
            return 0.0
        if rung_of(1) not in self.rungs or not self.rungs[rung_of(1)].samples:
            return min(*recent, self.row_cost, self.predict(1, length, length))
        return 0.9 * min(*recent, self.predict(1, length, length) - HAND_OFF)

    def _follow(self, surprise: float) -> None:
        self.level *= min(max(surprise, 0.5), 2.0) ** _LEVEL_GAIN
        if abs(math.log(self.level / self._settled_level)) > _UPHEAVAL:
            # So large a change may have moved the best size too. What is known stands until it is measured again.
            self._settled_level = self.level
            self.trials_paid = min(self.trials_paid, 0) - 4 * self.peak

    def _cut_offs(self) -> list[float]:
        """The cut-off in use, and another to try against it."""
        current = self._curve.cut_off if self._curve else math.inf
        longest = max([sample[1] for rung in self.rungs.values() for sample in rung.samples])
        if not longest:
            return [current]
        self._fits += 1
        others = [math.inf, min(current, longest) / 1.5, min(current * 1.5, longest / 1.2), longest / 4, longest / 16]
        return [current, others[self._fits % len(others)]]
