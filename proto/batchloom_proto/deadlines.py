"""Deadlines for things that usually finish first, without the cost of a timer for each."""

import heapq
from collections.abc import Iterator, Mapping


class Deadlines[T]:
    """Times, in nanoseconds, for the entries of `live`. Taking an entry out of `live` cancels its deadlines."""

    def __init__(self, live: Mapping[int, T]) -> None:
        self._live = live
        self._heap: list[tuple[int, int]] = []
        self._compact_at = 1024

    def add(self, when: int, key: int) -> None:
        heapq.heappush(self._heap, (when, key))
        if len(self._heap) > self._compact_at:
            self._heap[:] = [entry for entry in self._heap if entry[1] in self._live]
            heapq.heapify(self._heap)
            self._compact_at = 1024 + 2 * len(self._heap)

    def earliest(self) -> int | None:
        heap = self._heap
        while heap and heap[0][1] not in self._live:
            heapq.heappop(heap)
        return heap[0][0] if heap else None

    def due(self, now: int) -> Iterator[T]:
        heap = self._heap
        while heap and heap[0][0] <= now:
            key = heapq.heappop(heap)[1]
            if key in self._live:
                yield self._live[key]
