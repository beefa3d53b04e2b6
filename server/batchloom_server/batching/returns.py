"""Learns whether callers come straight back once they are answered.

Such callers split into two groups that take turns, one running while the other queues, unless the worker pauses for
those that it has just answered. Callers that arrive at their own pace are not worth a pause. Times are in nanoseconds.
"""

_PATIENCE = 0.4  # How long callers have to come back, as a share of what their batch cost.
_RELIABLE = 0.7
_GAIN = 0.2


class Returns:
    __slots__ = ("_answered_at", "_reliability", "awaited", "turnaround", "until")

    def __init__(self) -> None:
        self.awaited = 0
        """Rows that were answered and have not been replaced."""
        self.until = 0
        """When they stop being expected."""
        self.turnaround = 0.0
        """How long they usually take, when they do come."""
        self._answered_at = 0
        self._reliability = 0.0

    def answered(self, rows: int, compute: int, now: int) -> None:
        self._give_up(now)
        if not self.awaited:
            self._answered_at = now
            self.until = now + int(_PATIENCE * compute)
        self.awaited += rows

    def arrived(self, rows: int, now: int) -> None:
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
        if self.awaited and now >= self.until:
            self.awaited = 0
            self._reliability -= _GAIN * self._reliability
