"""What the transports count, in plain numbers that the event loop writes and a scrape reads."""

import itertools
from bisect import bisect_left
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from prometheus_client import Metric

_BOUNDS = [round(step * 10.0**power, 5) for power in range(-4, 2) for step in (1, 2, 5)]


class Latencies:
    """A histogram that costs a tenth of what prometheus_client's does, since it needs no lock."""

    __slots__ = ("counts", "total_seconds")

    def __init__(self) -> None:
        self.counts = [0] * (len(_BOUNDS) + 1)
        self.total_seconds = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(_BOUNDS, seconds)] += 1
        self.total_seconds += seconds


class Traffic:
    """A Prometheus collector. Transports share one, so each adds to and subtracts from the gauges."""

    def __init__(self) -> None:
        self.shed_calls = 0
        self.expired_calls = 0
        self.unread_replies = 0
        self.unread_calls = 0
        self.open_streams = 0
        self.unsent_bytes = 0
        self._latencies: dict[str, Latencies] = {}

    def latencies(self, method: str) -> Latencies:
        """`method` becomes a label, so it must be a name of ours and never a caller's."""
        return self._latencies.setdefault(method, Latencies())

    def collect(self) -> Iterator[Metric]:
        # A server without metrics does not pay for this import.
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

        for kind, name, meaning in (
            (CounterMetricFamily, "shed_calls", "Calls refused with pushback before they were read."),
            (CounterMetricFamily, "expired_calls", "Calls whose deadline passed before they were read."),
            (CounterMetricFamily, "unread_replies", "Calls and streams ended because their client did not read."),
            (GaugeMetricFamily, "unread_calls", "Calls that wait for room to be read."),
            (GaugeMetricFamily, "open_streams", "Open streaming calls, of any method."),
            (GaugeMetricFamily, "unsent_bytes", "Bytes held for replies that have not left."),
        ):
            yield kind(f"batchloom_{name}", meaning, getattr(self, name))
        meaning = "Time from a unary call's arrival until its reply has left."
        histogram = HistogramMetricFamily("batchloom_request_seconds", meaning, labels=["method"])
        for method, latencies in list(self._latencies.items()):
            if any(latencies.counts):
                buckets = zip([*map(str, _BOUNDS), "+Inf"], itertools.accumulate(latencies.counts[:]))
                histogram.add_metric([method], list(buckets), latencies.total_seconds)
        yield histogram
