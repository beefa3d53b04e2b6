"""Decisions that rest on what batches have recently cost. Times are in nanoseconds."""

from collections.abc import Hashable

from batchloom_server.engine.tasks import Pack, Run, Task

_MAX_SIGNATURES = 4096
_URGENT_MEMORY = 10**9
_SHORTEST_LOW_BATCH = 500_000
_MIN_MARGIN = 2_000_000
_MAX_MARGIN = 250_000_000


class BatchCosts:
    def __init__(self) -> None:
        # By signature: a batch's cost, which rises at once and falls slowly, and the last batch's cost a row.
        self._costs: dict[Hashable, tuple[int, float]] = {}
        self._last_urgent: dict[Hashable, Run] = {}  # By pool of workers.

    def record(self, pack: Pack, run: Run) -> None:
        """`pack` is that of the batch's first member."""
        signature, cost = pack.route.signature, run.compute
        previous, _ = self._costs.pop(signature, (0, 0.0))
        self._costs[signature] = (max(cost, (7 * previous + cost) // 8), cost / run.padded_size)
        if not pack.low_priority:
            self._last_urgent[pack.route.workers] = run
        if len(self._costs) > _MAX_SIGNATURES:
            del self._costs[next(iter(self._costs))]

    def leave_by(self, signature: Hashable, arrived: int, deadline: int) -> int:
        """When a member's batch must leave for it to meet its deadline."""
        allowed = deadline - arrived
        if signature not in self._costs:
            return arrived + allowed // 2
        cost, _ = self._costs[signature]
        # Twice the cost, since a batch may have to wait for another. The margin is for the journeys here and back.
        return deadline - 2 * cost - min(max(allowed // 5, _MIN_MARGIN), _MAX_MARGIN)

    def low_priority_rows(self, first: Task, now: int) -> int:
        """The most rows for the low-priority batch that starts with `first`.

        A batch cannot be interrupted. So while urgent requests are about, one that takes the last free worker is
        kept as short as theirs are, which bounds how long the next of them waits.
        """
        route = first.pack.route
        slots, urgent = route.workers.slots, self._last_urgent.get(route.workers)
        if urgent is None or now - urgent.left_at - urgent.compute > _URGENT_MEMORY or slots.busy + 1 < slots.capacity:
            return first.limit
        _, row_cost = self._costs.get(route.signature, (0, 0.0))
        if not row_cost or route.plan.op.is_collective:
            return first.limit
        return route.queue.padded(min(max(round(max(urgent.compute, _SHORTEST_LOW_BATCH) / row_cost), 1), first.limit))
