"""Each target, and whether a run met it. A peer is always represented by its best row."""

import operator
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from results import Results
from works import HEADLINE, KERNEL_BOUND, TRANSPORTS

MET, MISSED, LOST, UNMEASURED = "met", "missed", "lost", "not measured"
OURS, ONE_READ = "batchloom", "one read"


class Target(NamedTuple):
    work: str
    against: str
    ours: float | None
    theirs: float | None
    goal: float
    unit: str = "/s"
    """For a rate, the goal is the least ratio of ours to theirs. For a time, it is the most."""
    is_peer: bool = True

    @property
    def is_rate(self) -> bool:
        return self.unit == "/s"

    @property
    def ratio(self) -> float | None:
        return None if self.ours is None or not self.theirs else self.ours / self.theirs

    @property
    def verdict(self) -> str:
        """Lost is slower than the peer. Missed is any other shortfall."""
        if self.ratio is None:
            return UNMEASURED
        reaches = operator.ge if self.is_rate else operator.le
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


def against_peers(results: Results) -> Iterator[Target]:
    figure = results.figure
    small = figure("throughput/small/batchloom")
    yield Target("small, `AsyncClient`", "Triton's best", small, best(results, "throughput/small/Triton"), 6)
    yield Target("small, `AsyncClient`", "mosec's best", small, best(results, "throughput/small/mosec"), 2)
    for work in HEADLINE[1:]:
        at = f"throughput/{work}/"
        on_socket = [figure(f"{at}Triton, {how}") for how in ("one payload", "varied", "its Python client")]
        fastest = None if None in on_socket else max(filter(None, on_socket))
        shared, name = figure(f"{at}batchloom, shared memory"), f"{work}, shared memory"
        yield Target(name, "Triton's best on a socket", shared, fastest, 2)
        yield Target(name, "Triton with shared memory", shared, figure(f"{at}Triton, shared memory"), 1)
        yield Target(f"{work}, socket", "Triton through its Python client", figure(f"{at}batchloom"), on_socket[2], 1)
    lone = best(results, "lone/small/Triton", "p50_ms")
    for client in ("Client", "AsyncClient"):
        ours = figure(f"lone/small/batchloom, {client}", "p50_ms")
        yield Target(f"lone small request, p50, `{client}`", "Triton's fastest Python client", ours, lone, 1, " ms")
    for transport in TRANSPORTS:
        for driver in ("Python", "h2load"):
            ours, theirs = (figure(f"streams/small/{server}, from {driver}") for server in (transport, "Triton"))
            yield Target(f"small, `ModelStreamInfer` from {driver}, {transport}", "Triton's", ours, theirs, 1)
        for work in HEADLINE:
            ours, theirs = figure(f"transports/{work}/{transport}"), figure(f"transports/{work}/Triton")
            yield Target(
                f"{work}, unary `ModelInfer`, {transport}", "Triton", ours, theirs, 2 if work == "small" else 1
            )


def against_ourselves(results: Results) -> Iterator[Target]:
    def pair(work: str, against: str, at: str, ours: str, theirs: str, goal: float, name: str = "per_second") -> Target:
        figures = results.figure(f"{at}/{ours}", name), results.figure(f"{at}/{theirs}", name)
        return Target(work, against, *figures, goal, "/s" if name == "per_second" else " ms", is_peer=False)

    p99 = results.figure("open-loop/small/batchloom", "p99_ms")
    yield Target("p99 in an open loop at Triton's peak rate", "the limit", p99, 5, 1, " ms", is_peer=False)
    for work in HEADLINE[:2]:
        for method in ("ModelInfer", "Predict"):
            yield pair(f"{work}, `{method}`", "native unary", f"protocols/{work}", method, "native unary", 0.85)
    yield pair("small, with metrics", "without", "metrics/small", "on", "off", 0.95)
    yield pair("goodput at five times capacity", "the peak", f"overload/{KERNEL_BOUND}", "overloaded", "peak", 0.8)
    yield pair("high-priority p99 in a flood", "no flood", f"priority/{KERNEL_BOUND}", "flooded", "alone", 2, "p99_ms")


def fastest_library(micros: Mapping[str, float]) -> str:
    return min((name for name in micros if name not in (OURS, ONE_READ)), key=micros.__getitem__)


def kernel_speed_up(row: Mapping[str, Any]) -> float:
    return float(row["micros"][fastest_library(row["micros"])] / row["micros"][OURS])


def kernel_verdict(row: Mapping[str, Any]) -> str:
    if (speed_up := kernel_speed_up(row)) < 1:
        return LOST
    is_near_the_limit = row["micros"][OURS] <= 1.5 * row["micros"][ONE_READ]
    return MET if not row["headline"] or speed_up >= 2 or is_near_the_limit else MISSED
