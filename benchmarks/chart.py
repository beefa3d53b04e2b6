"""The chart of docs/performance.md: each server's best throughput on each workload."""

from pathlib import Path

import matplotlib
import targets
from matplotlib.figure import Figure
from results import Results
from tables import number
from works import HEADLINE, IN_FLIGHT

_OURS, _OURS_OTHERWISE, _PEER = "#1f6fb2", "#8fbbe0", "#9aa3ad"


def _bars(results: Results, work: str) -> list[tuple[str, float | None, str]]:
    at = f"throughput/{work}/"
    on_socket = [key for key in targets.rows_under(results, f"{at}Triton") if "shared memory" not in key]
    return [
        ("batchloom, socket", results.figure(f"{at}batchloom"), _OURS),
        ("batchloom, shared memory", results.figure(f"{at}batchloom, shared memory"), _OURS),
        ("the faster, with batching off", results.figure(f"{at}batchloom, batching off"), _OURS_OTHERWISE),
        ("Triton, shared memory", results.figure(f"{at}Triton, shared memory"), _PEER),
        ("Triton, socket", max((results.figure(key) or 0 for key in on_socket), default=None), _PEER),
        ("mosec", targets.best(results, f"{at}mosec"), _PEER),
        ("MLServer", targets.best(results, f"{at}MLServer"), _PEER),
    ]


def draw(results: Results, path: Path) -> None:
    figure = Figure(figsize=(10, 3.2), layout="constrained", facecolor="white")
    for axes, work in zip(figure.subplots(1, len(HEADLINE), sharey=True), HEADLINE):
        names, values, colours = zip(*_bars(results, work))
        bars = axes.barh(names, [value or 0 for value in values], color=colours, height=0.7)
        axes.bar_label(bars, [number(value) for value in values], padding=3)
        axes.set(xticks=[], xlim=(0, 1.25 * max(value or 1 for value in values)), ylim=(len(names) - 0.4, -0.6))
        axes.set_title(work, loc="left", fontweight="bold")
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel(
        f"Requests a second, {IN_FLIGHT} in flight, server on one core. Each panel has its own scale.", size=10
    )
    # Without a date or random ids, the same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "batchloom"}):
        figure.savefig(path, metadata={"Date": None})
