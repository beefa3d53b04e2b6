"""Learns whether callers come straight back once they are answered.

Such callers split into two groups that take turns, one running while the other queues, unless the worker pauses for
those that it has just answered. Callers that arrive at their own pace are not worth a pause. Times are in nanoseconds.
"""

from collections.abc import Hashable

_PATIENCE = 0.4  # How long callers have to come back, as a share of what their batch cost.
_OVERDUE = 2.5  # A pause lasts at most this many times what they usually take.
_RELIABLE = 0.7
_ON_TRIAL = 0.8  # One failure then ends the pauses.
_FIRST_TRIAL = 4  # In batches. Each later one comes after twice as many.
_GAIN = 0.2
_LIKENESS_GAIN = 0.03


class Returns:
    __slots__ = (
        "_answered_at",
        "_given_up_at",
        "_reliability",
        "_rows_about",
        "_signature",
        "_steady_for",
        "awaited",
        "likeness",
        "turnaround",
        "until",
    )

    def __init__(self) -> None:
        self.awaited = 0
        """Rows that were answered and have not been replaced."""
        self.until = 0
        """When a pause for them would end."""
        self.turnaround = 0.0
        """How long they usually take, when they do come."""
        self.likeness = 1.0
        """How often one that comes could share a batch with the one before."""
        self._signature: Hashable = None
        self._answered_at = self._given_up_at = 0
        self._reliability = 0.0
        self._rows_about = self._steady_for = 0

    def answered(self, rows: int, others: int, compute: int, now: int) -> None:
        """`others` are the rows that are still waiting or running."""
        self._give_up(now)
        if rows + others != self._rows_about:
            self._rows_about, self._steady_for = rows + others, 0
        elif rows >= others > 0:
            # Callers that share the model's cores come back late for as long as it does not pause. They are known by
            # their number, which stays the same, and are given a pause in which to show it.
            self._steady_for += 1
            if self._steady_for >= _FIRST_TRIAL and self._steady_for.bit_count() == 1 and not self.are_reliable:
                self._reliability, self.turnaround = _ON_TRIAL, _PATIENCE * compute / _OVERDUE
        if not self.awaited:
            self._answered_at = now
            self._given_up_at = now + int(_PATIENCE * compute)
            self.until = min(self._given_up_at, now + int(_OVERDUE * self.turnaround))
        self.awaited += rows

    def arrived(self, rows: int, signature: Hashable, now: int) -> None:
        self.likeness += _LIKENESS_GAIN * ((signature == self._signature) - self.likeness)
        self._signature = signature
        self._give_up(now)
        if self.awaited > rows:
            self.awaited -= rows
        elif self.awaited:
            self.awaited = 0
            self._reliability += _GAIN * (1 - self._reliability)
            self.turnaround += _GAIN * (now - self._answered_at - self.turnaround)

    @property
    def are_reliable(self) -> bool:
        return self._reliability > _RELIABLE

    def expected(self, now: int) -> int:
        """How many rows are about to arrive."""
        return self.awaited if now < self.until and self.are_reliable else 0

    def still_to_wait(self, now: int) -> float:
        return max(self._answered_at + self.turnaround - now, self.turnaround / 4)

    def _give_up(self, now: int) -> None:
        if self.awaited and now >= self._given_up_at:
            self.awaited = 0
            self._reliability -= _GAIN * self._reliability
