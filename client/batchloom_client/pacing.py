"""When a stream should let its next small message grow, because sending it now would gain nothing.

The server spends more on a message than a client does, whatever is in it. Without pacing, a steady flow of single
calls builds a backlog there, and under overload the refusals crowd out the work.
"""

from collections.abc import Container

from batchloom_client.forms import Form

RECHECK_SECONDS = 0.001
_UNANSWERED_NANOS = 1_000_000


class Pacer:
    """Times are in nanoseconds. `pending` holds the tags of the calls that have not ended."""

    def __init__(self, pending: Container[int]) -> None:
        self._pending = pending
        self._previous = self._latest = (0, 0)  # When a message left, and a tag in it.
        self.refused_form: Form | None = None
        """Set this to None when a call of another form is made, since that one may well be admitted."""
        self._refused_until = 0
        self._in_flight_when_refused = 0

    def sent(self, tag: int, now: int) -> None:
        self._previous, self._latest = self._latest, (now, tag)

    def refused(self, form: Form, pushback_ms: int, in_flight: int, now: int) -> None:
        self.refused_form = form
        self._refused_until = now + pushback_ms * 1_000_000
        self._in_flight_when_refused = in_flight

    def should_wait(self, in_flight: int, now: int) -> bool:
        # The queue that was full is still busy, unless half of our calls in it have been answered.
        if self.refused_form and now < self._refused_until and 2 * in_flight >= self._in_flight_when_refused:
            return True
        # Two messages have only just left, and a third would wait behind them.
        sent_at, tag = self._previous
        return now - sent_at < _UNANSWERED_NANOS and tag in self._pending and self._latest[1] in self._pending
