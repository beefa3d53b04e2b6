"""What a run measured, and the thresholds that it is held to."""

from msgspec import Struct


class Spread(Struct, frozen=True):
    """Percentiles are within 1%."""

    mean: float
    p50: float
    p90: float
    p99: float
    p999: float
    max: float


class Batches(Struct, frozen=True):
    """From the receipts. `queue_ms` counts each request, and the rest count each batch."""

    count: int
    rows: Spread
    padding: float
    """The share of the rows that ran which were padding."""
    queue_ms: Spread
    compute_ms: Spread
    reasons: dict[str, int]


class Generator(Struct, frozen=True):
    was_the_limit: bool
    busy: float
    """The share of its time that it spent on the CPU."""
    late_ms: Spread | None
    """In an open loop, how long after its intended time each request was sent. Latency includes this."""


class Kind(Struct, frozen=True):
    """The requests of a mix that agree in dtypes, shapes and k."""

    workload: str
    ok: int
    latency_ms: Spread | None


class Report(Struct, frozen=True):
    server: str
    interface: str
    """The protocol and call that were measured. The others can be several times faster or slower."""
    workload: str
    concurrency: int | None
    rate: float | None
    seconds: float
    throughput: float
    """Successful replies a second."""
    ok: int
    errors: dict[str, int]
    """By gRPC status, or NOT_SENT, or UNANSWERED."""
    error_rate: float
    error_examples: dict[str, str]
    latency_ms: Spread | None
    """Of successful requests."""
    kinds: list[Kind]
    """Empty unless the workload is a mix of 16 kinds or fewer."""
    batches: Batches | None
    checked: int
    wrong: int
    wrong_example: str | None
    generator: Generator

    @property
    def load(self) -> str:
        return f"{self.concurrency:,} in flight" if self.rate is None else f"{self.rate:,.10g} a second"

    def failures(
        self,
        *,
        min_throughput: float | None = None,
        max_p50_ms: float | None = None,
        max_p99_ms: float | None = None,
        max_error_rate: float | None = None,
    ) -> list[str]:
        """Each threshold that was missed. A wrong answer, or no answer at all, is a failure whatever is asked."""
        found = []
        if self.wrong:
            found.append(f"{self.wrong} of {self.checked} checked answers were wrong: {self.wrong_example}")
        if min_throughput is not None and self.throughput < min_throughput:
            found.append(f"throughput {self.throughput:,.1f} a second is under {min_throughput:,.10g}")
        if max_error_rate is not None and self.error_rate > max_error_rate:
            found.append(f"error rate {self.error_rate:.3g} is over {max_error_rate:g}")
        if self.latency_ms is None:
            return [*found, "no request was answered"]
        for name, got, limit in (("p50", self.latency_ms.p50, max_p50_ms), ("p99", self.latency_ms.p99, max_p99_ms)):
            if limit is not None and got > limit:
                found.append(f"{name} {got:.3f} ms is over {limit:g} ms")
        return found
