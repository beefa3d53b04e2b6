"""Remembers what one kind of batch has cost, and says what another would. Times are in nanoseconds."""

import math
from dataclasses import dataclass, field

from batchloom_server.batching.curve import Curve, fit, rung_of

_FLOOR = 150_000  # The server's own work on any batch. It also keeps the jitter of a trivial function from mattering.
_LONGEST_TRIP = 5_000_000
_SAMPLES_PER_RUNG = 16
STALE_BATCHES = 48
# In compute. A fit holds up the next batch for a millisecond or two, so a curve that predicts well is kept longer.
_REFIT_AFTER, _REFIT_AFTER_SURPRISE = 3_000_000_000, 400_000_000
_SURPRISING = 1.15
_COLD = 1.5
_LEVEL_GAIN = 0.15
_UPHEAVAL = math.log(2)
_SHOCKS = 3
_SHORTEST_MEMORY = 2_000_000_000
_REFUSALS_LAST = 2_000_000_000


@dataclass(slots=True)
class Rung:
    """The batches of about one size."""

    last_batch: int
    measured: int = 0
    is_confirmed: bool = False
    """Whether it has been tried again after a while out of use."""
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
        self.savings = 0.0
        """Kept for the sizing policy: the time that it may lose to trying other sizes."""
        self.owed = 0.0
        """What the batch just chosen will lose if it is a trial. Deadlines may yet have it chosen anew."""
        self.boldest = 0
        """The largest size that has been tried."""
        self.saved_up_to = self.last_trial = 0
        self._curve: Curve | None = None
        self._began = 0  # What had been spent when the oldest sample was taken.
        self._trip = 0.0
        self._refit_at = self._fitted_at = 0
        self._fits = 0
        self._shocks = 0  # How many batches in a row have cost under half or over twice what was predicted.
        self._recent: dict[int, tuple[int, int, int, int]] = {}  # By doubling of length: a time and three costs.

    def pay_for_trial(self) -> None:
        self.savings, self.owed, self.last_trial = self.savings - self.owed, 0.0, self.batches

    def record(self, rows: int, longest: int, total: int, compute: int, elapsed: int, now: int) -> None:
        """`compute` is the worker's time, and `elapsed` includes the trip there and back."""
        self._trip += (min(max(elapsed - compute, 0), _LONGEST_TRIP) - self._trip) / min(self.batches + 1, 16)
        self.peak = max(compute, (7 * self.peak + compute) // 8)
        self.row_cost += (compute / rows - self.row_cost) * (0.25 if self.batches > 1 else 1)
        self.batches += 1
        self.spent += compute + _FLOOR
        _, _, second, third = self._recent.get(longest.bit_length(), (0, 0, 0, 0))
        self._recent[longest.bit_length()] = now, second, third, compute

        rung = self.rungs.get(rung_of(rows))
        cost = compute + _FLOOR
        if rung is None:
            rung = self.rungs[rung_of(rows)] = Rung(self.batches)
            # A function's first call with a new shape is often far slower than the rest.
            if self._curve is None or cost > _COLD * self.level * self._curve.work(rows, longest, total):
                return
        samples = rung.samples
        surprise = cost / self.level / self._curve.work(rows, longest, total) if self._curve else 1.0
        if not 1 / _SURPRISING < surprise < _SURPRISING:
            self._refit_at = min(self._refit_at, self._fitted_at + _REFIT_AFTER_SURPRISE)
        if rung.measured < 3:
            self._refit_at = 0
        elif self.batches - rung.last_batch > STALE_BATCHES:
            del samples[:-1]
        elif len(samples) > 2 and self._curve is not None:
            self._follow(surprise)
        self.boldest = max(self.boldest, rows)
        rung.last_batch = self.batches
        rung.measured += 1
        samples.append((rows, longest, total, cost / self.level))
        del samples[:-_SAMPLES_PER_RUNG]

    def curve(self) -> Curve | None:
        """None until something has been measured. It is fitted when asked for, so most fixed queues never pay."""
        if self.spent >= self._refit_at:
            by_rung = {index: rung.samples for index, rung in self.rungs.items() if rung.samples}
            if by_rung:
                self._curve = fit(by_rung, self._cut_offs(), self._trip / self.level)
                self._fitted_at = self.spent
                self._refit_at = self.spent + min(_REFIT_AFTER, (self.spent - self._began) // 4)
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
        return 0.9 * min(*recent, self.predict(1, length, length) - _FLOOR - self._trip)

    def _follow(self, surprise: float) -> None:
        self.level *= min(max(surprise, 0.5), 2.0) ** _LEVEL_GAIN
        self._shocks = self._shocks + 1 if abs(math.log(surprise)) > _UPHEAVAL else 0
        has_changed = self._shocks >= _SHOCKS or abs(math.log(self.level)) > _UPHEAVAL
        # What length costs takes many batches to learn, and without it the backlog from a stall would go unsorted.
        minds_length = self._curve is not None and self._curve.minds_length
        if has_changed and not minds_length and self.spent - self._began > _SHORTEST_MEMORY:
            # So large a change may have moved the best size too, so learning starts again.
            self.rungs, self._curve, self.level, self._began, self.boldest = {}, None, 1.0, self.spent, 0

    def _cut_offs(self) -> list[float]:
        """The cut-off in use, and others to try against it."""
        current = self._curve.cut_off if self._curve else math.inf
        longest = max([sample[1] for rung in self.rungs.values() for sample in rung.samples])
        if not longest:
            return [current]
        self._fits += 1
        near = min(current, longest) * (0.8, 1.25, 0.6, 1.6)[self._fits % 4]
        return [current, near if near < longest else math.inf, longest / 2 ** (1 + self._fits % 5)]
