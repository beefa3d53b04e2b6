"""The picture in the README and docs/performance.md: real models above, and cheap requests below."""

from pathlib import Path
from typing import Any

import headline
import matplotlib
from headline import OURS, UNBATCHED, Comparison
from matplotlib.figure import Figure
from results import Results
from tables import number

_COLOURS = {OURS: "#1f6fb2", UNBATCHED: "#a9cbe8"}
_PEER_COLOUR, _NOTE_COLOUR = "#9aa3ad", "#4a5560"
_MODELS = "Real models: batchloom with no batching settings, and the others at their best"
_CHEAP = "Cheap requests, where the server is the cost: Triton and mosec run numpy, at their best settings"


def _panel(axes: Any, comparison: Comparison, slots: int) -> None:
    names = [name for name in (OURS, UNBATCHED, *headline.PEERS) if name in comparison.rates]
    rates = [comparison.rates[name] for name in names]
    bars = axes.barh(names, rates, color=[_COLOURS.get(name, _PEER_COLOUR) for name in names], height=0.68)
    axes.bar_label(bars, list(map(number, rates)), padding=3)
    axes.set(xticks=[], xlim=(0, 1.5 * max(rates, default=1)), ylim=(slots - 0.4, -0.6))
    title = (
        comparison.work.replace(", ", ",\n") if comparison.is_model else f"{comparison.work},\nfrom {comparison.client}"
    )
    axes.set_title(title, loc="left", size=10)
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(results: Results, path: Path) -> None:
    drawn = [each for each in headline.comparisons(results) if each.is_drawn]
    rows = {_MODELS: [each for each in drawn if each.is_model], _CHEAP: [each for each in drawn if not each.is_model]}
    rows = {title: row for title, row in rows.items() if row}
    figure = Figure(figsize=(10.5, 0.4 + 2.1 * len(rows)), layout="constrained", facecolor="white")
    for part, (title, row) in zip(figure.subfigures(len(rows), squeeze=False, hspace=0.06).flat, rows.items()):
        part.suptitle(title, x=0.005, ha="left", size=11.5, weight="bold")
        for axes, comparison in zip(part.subplots(1, len(row), squeeze=False).flat, row):
            _panel(axes, comparison, max(len(each.rates) for each in row))
    note = "Requests a second, so longer is better. Each panel has its own scale. mosec is always called over HTTP."
    figure.supxlabel(note, x=0.005, ha="left", size=9.5, color=_NOTE_COLOUR)
    # Without a date or random ids, the same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "batchloom"}):
        figure.savefig(path, metadata={"Date": None})
