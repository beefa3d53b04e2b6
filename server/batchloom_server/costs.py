"""Judges how early a batch must leave for a member to meet its deadline."""

from collections.abc import Hashable

_MAX_SIGNATURES = 4096
_MIN_MARGIN = 2_000_000
_MAX_MARGIN = 250_000_000


class BatchCosts:
    """The recent cost of a batch, in nanoseconds, for each signature. It rises at once and falls slowly."""

    def __init__(self) -> None:
        self._costs: dict[Hashable, int] = {}

    def record(self, signature: Hashable, cost: int) -> None:
        previous = self._costs.pop(signature, 0)
        self._costs[signature] = max(cost, (7 * previous + cost) // 8)
        if len(self._costs) > _MAX_SIGNATURES:
            del self._costs[next(iter(self._costs))]

    def leave_by(self, signature: Hashable, arrived: int, deadline: int) -> int:
        allowed = deadline - arrived
        cost = self._costs.get(signature)
        if cost is None:
            return arrived + allowed // 2
        # Twice the cost, since a batch may have to wait for another. The margin is for the journeys here and back.
        return deadline - 2 * cost - min(max(allowed // 5, _MIN_MARGIN), _MAX_MARGIN)
