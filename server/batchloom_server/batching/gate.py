"""Keeps a queue short enough to finish the requests that it begins. Times are in nanoseconds.

A request that takes several batches and then misses its deadline has wasted them, and under overload nearly all would.
Such a request's *strain* is the share of its timeout that it is expected to take. That is only an estimate, so a gate
stays open until a request is lost. It then admits only lower strains, for as long as there are higher ones to refuse.
"""

import copy
import math
from collections.abc import Hashable

_NARROWING = 0.85
_NARROWEST = 0.25
_WIDENING = 0.02  # In each timeout.
_MEMORY = 3  # In timeouts.


class _Opening:
    __slots__ = ("_lost_at", "_needed_at", "_timeout", "_width")

    def __init__(self, timeout: int) -> None:
        self._timeout = timeout
        self._width = math.inf
        self._lost_at = self._needed_at = 0

    def admits(self, strain: float, now: int) -> bool:
        if strain < self.width_at(now):
            return True
        self._needed_at = now
        return False

    def narrow(self, strain: float, now: int) -> None:
        width = self.width_at(now)
        # One unlucky request narrows it by only a step, and one that came before the last narrowing, by no more.
        self._width = max(min(width, _NARROWING * max(strain, min(width, 1))), _NARROWEST)
        self._lost_at = self._needed_at = now

    def width_at(self, now: int) -> float:
        if now - self._needed_at > _MEMORY * self._timeout:
            self._width = math.inf
        return self._width * (1 + _WIDENING * (now - self._lost_at) / self._timeout)


class Gate:
    """For requests of one priority and about one timeout, since their losses say little about the others.

    One caller's losses may be its own fault, so they narrow the gate for everyone only when they follow another's.
    """

    __slots__ = ("_for_all", "_for_loser", "_loser")

    def __init__(self, timeout: int) -> None:
        self._for_all, self._for_loser = _Opening(timeout), _Opening(timeout)
        self._loser: int | None = None  # Its hash, so that a closed connection is not kept alive.

    def admits(self, caller: Hashable, strain: float, now: int) -> bool:
        if not self._for_all.admits(strain, now):
            return False
        return hash(caller) != self._loser or self._for_loser.admits(strain, now)

    def lost(self, caller: Hashable, strain: float, now: int) -> None:
        """A request that had begun, and was admitted with this strain, has run out of time."""
        if hash(caller) != self._loser:
            follows_another = min(self._for_all.width_at(now), self._for_loser.width_at(now)) < math.inf
            self._loser, self._for_loser = hash(caller), copy.copy(self._for_all)
            if follows_another:
                self._for_all.narrow(strain, now)
        self._for_loser.narrow(strain, now)
