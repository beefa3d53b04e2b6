"""Each target, and whether a run met it. A peer is always represented by its best row."""

import operator
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from results import Results
from works import COSTLY, GREENLETS, HEADLINE, KERNEL_BOUND, MIXED_K, MIXED_WIDTHS, ROUND_TRIP, THREADS

MET, MISSED, LOST, UNMEASURED = "met", "missed", "lost", "not measured"
OURS, ONE_READ = "batchloom", "one read"


class Target(NamedTuple):
    work: str
    against: str
    ours: float | None
    theirs: float | None
    goal: float
    unit: str = "/s"
    """For a rate or a batch's size, the goal is the least ratio of ours to theirs. For a time, it is the most."""
    is_peer: bool = True

    @property
    def more_is_better(self) -> bool:
        return self.unit in ("/s", " a batch")

    @property
    def ratio(self) -> float | None:
        return None if self.ours is None or not self.theirs else self.ours / self.theirs

    @property
    def verdict(self) -> str:
        """Lost is slower than the peer. Missed is any other shortfall."""
        if self.ratio is None:
            return UNMEASURED
        reaches = operator.ge if self.more_is_better else operator.le
        if reaches(self.ratio, self.goal):
            return MET
        return LOST if self.is_peer and not reaches(self.ratio, 1) else MISSED


def rows_under(results: Results, prefix: str) -> list[str]:
    return [key for key in results.rows if key.startswith(prefix)]


def best(results: Results, prefix: str, name: str = "per_second") -> float | None:
    """None if any of the rows failed, since that one might have been the best."""
    if any(key.startswith(prefix) for key in results.failures):
        return None
    figures = [results.rows[key].figures[name] for key in rows_under(results, prefix)]
    return (max if name == "per_second" else min)(figures, default=None)


def triton_on_a_socket(results: Results, work: str) -> float | None:
    found = [
        results.figure(f"throughput/{work}/Triton, {how}") for how in ("one payload", "varied", "its Python client")
    ]
    return None if None in found else max(filter(None, found))


def _stock_clients(results: Results) -> Iterator[Target]:
    figure = results.figure
    for work in HEADLINE:
        for call in ("ModelInfer", "native", "Predict"):
            rates = figure(f"unary/{work}/{call}"), figure(f"unary/{work}/Triton")
            yield Target(f"{work}, unary {call}", "Triton's ModelInfer", *rates, 1.5 if work == "segment" else 2)
    for driver, goal in {"h2load": 1.5, "Python": 1}.items():
        rates = figure(f"streams/small/batchloom, from {driver}"), figure(f"streams/small/Triton, from {driver}")
        yield Target(f"small, ModelStreamInfer from {driver}", "Triton's", *rates, goal)
    rates = figure("rest/small/batchloom, binary"), figure("rest/small/Triton, binary")
    yield Target("small, binary REST", "Triton's", *rates, 1)
    for callers in ("Python tasks", "Python threads", "Node"):
        size = figure(f"stock-callers/small/{callers}", "batch_rows")
        yield Target(f"64 stock callers, {callers}", "the least", size, 8, 1, " a batch", is_peer=False)


def _our_clients(results: Results) -> Iterator[Target]:
    figure = results.figure
    small, triton = figure("throughput/small/batchloom"), best(results, "throughput/small/Triton")
    yield Target("small, `AsyncClient`", "Triton's best", small, triton, 6)
    yield Target("small, `AsyncClient`", "mosec's best", small, best(results, "throughput/small/mosec"), 2)
    for mix in (MIXED_K, MIXED_WIDTHS):
        yield Target(
            f"{mix}, `AsyncClient`", "Triton on small", figure(f"throughput/small/batchloom, {mix}"), triton, 2
        )
    for work in HEADLINE[1:]:
        at = f"throughput/{work}/"
        shared, name = figure(f"{at}batchloom, shared memory"), f"{work}, shared memory"
        yield Target(name, "Triton's best on a socket", shared, triton_on_a_socket(results, work), 2)
        yield Target(name, "Triton with shared memory", shared, figure(f"{at}Triton, shared memory"), 1)
        rates = figure(f"{at}batchloom"), figure(f"{at}Triton, its Python client")
        yield Target(f"{work}, `AsyncClient`", "Triton through its Python client", *rates, 1)
    lone = best(results, "lone/small/Triton", "p50_ms")
    for client in ("Client", "AsyncClient"):
        ours = figure(f"lone/small/batchloom, {client}", "p50_ms")
        yield Target(f"lone small request, p50, `{client}`", "Triton's fastest Python client", ours, lone, 0.7, " ms")


def _against_ourselves(results: Results) -> Iterator[Target]:
    def pair(work: str, against: str, at: str, ours: str, theirs: str, goal: float, name: str = "per_second") -> Target:
        figures = results.figure(f"{at}/{ours}", name), results.figure(f"{at}/{theirs}", name)
        return Target(work, against, *figures, goal, "/s" if name == "per_second" else " ms", is_peer=False)

    p99 = results.figure("open-loop/small/batchloom", "p99_ms")
    yield Target("p99 in an open loop at Triton's peak rate", "the limit", p99, 5, 1, " ms", is_peer=False)
    for work in HEADLINE[:2]:
        for method in ("ModelInfer", "Predict"):
            yield pair(f"{work}, unary {method}", "native unary", f"unary/{work}", method, "native", 0.85)
    yield pair("small, with metrics", "without", "metrics/small", "on", "off", 0.95)
    yield pair("goodput at five times capacity", "the peak", f"overload/{KERNEL_BOUND}", "overloaded", "peak", 0.8)
    for work in (COSTLY, "small"):
        name = f"{work}, unary goodput at three times capacity"
        yield pair(name, "the peak", f"deadlines/{work}", "overloaded", "peak", 0.8)
    yield pair("high-priority p99 in a flood", "no flood", f"priority/{KERNEL_BOUND}", "flooded", "alone", 2, "p99_ms")

    goals = {("small", "defaults"): 1, ("small", THREADS): 1, (ROUND_TRIP, "defaults"): 2}
    for key in dict.fromkeys([*results.rows, *results.failures]):
        if key.startswith("release/") and key.endswith(", after"):
            _, work, case = key.removesuffix(", after").split("/")
            sides, goal = (f"{case}, after", f"{case}, before"), goals.get((work, case), 0.95)
            yield pair(f"{work}, {case}", "the last release", f"release/{work}", *sides, goal)
    yield pair(
        f"small, {GREENLETS}", "threads in the last release", "release/small", GREENLETS, f"{THREADS}, before", 0.5
    )


def _kernels(results: Results) -> Iterator[Target]:
    """Twice the fastest library's speed, or else near the time of one read of the input."""
    for row in (row for row in results.kernels if row["headline"]):
        micros, library = row["micros"], fastest_library(row["micros"])
        if 1 <= kernel_speed_up(row) < 2 and micros[OURS] <= 1.5 * micros[ONE_READ]:
            yield Target(row["work"], "one read of the input", micros[OURS], micros[ONE_READ], 1.5, " µs", False)
        else:
            yield Target(row["work"], library, micros[OURS], micros[library], 0.5, " µs")


def every_target(results: Results) -> list[Target]:
    listed = [Target(**target) for target in results.models.get("targets", ())]
    return [*listed, *_stock_clients(results), *_our_clients(results), *_against_ourselves(results), *_kernels(results)]


def fastest_library(micros: Mapping[str, float]) -> str:
    return min((name for name in micros if name not in (OURS, ONE_READ)), key=micros.__getitem__)


def kernel_speed_up(row: Mapping[str, Any]) -> float:
    return float(row["micros"][fastest_library(row["micros"])] / row["micros"][OURS])
