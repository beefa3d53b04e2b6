"""What benchmarks/models.py found, in the form that run.py reads."""

import json
from pathlib import Path
from typing import Any

from models_load import Tally
from rich.console import Console
from rich.table import Table


class Report:
    """Written out after each addition, so that a failure loses nothing."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self.rows: list[dict[str, Any]] = []
        self.targets: list[dict[str, Any]] = []
        self.failures: dict[str, str] = {}

    def row(self, model: str, load: str, server: str, how: str, tally: Tally, headline: bool = False) -> None:
        tally.check(f"{server} ({how})")
        self.figure(model, load, server, how, tally.rate, tally.p99_ms, headline)

    def figure(
        self, model: str, load: str, server: str, how: str, rate: float, p99_ms: float | None, headline: bool
    ) -> None:
        measured = {"per_second": round(rate, 1), "p99_ms": p99_ms and round(p99_ms, 1), "headline": headline}
        self.rows.append({"model": model, "load": load, "server": server, "how": how} | measured)
        self.save()

    def target(
        self,
        work: str,
        against: str,
        ours: float | None,
        theirs: float | None,
        goal: float,
        unit: str = "/s",
        is_peer: bool = False,
    ) -> None:
        """`goal` is the least that ours over theirs may be for a rate, and the most for anything else."""
        figures = {"ours": ours and round(ours, 1), "theirs": theirs and round(theirs, 1), "goal": goal}
        self.targets.append({"work": work, "against": against, **figures, "unit": unit, "is_peer": is_peer})
        self.save()

    def save(self) -> None:
        if self._path:
            found = {"rows": self.rows, "targets": self.targets, "failures": self.failures}
            self._path.write_text(json.dumps(found, indent=2) + "\n")

    def show(self) -> None:
        rows = Table("Model", "Load", "Server", "How", "Requests/s", "p99, ms", box=None)
        for row in self.rows:
            rows.add_row(*(str(row[key] or "") for key in ("model", "load", "server", "how", "per_second", "p99_ms")))
        targets = Table("Work", "Against", "Ours", "Theirs", "Ratio", "Goal", "", box=None)
        for target in self.targets:
            ours, theirs, goal, unit = (target[key] for key in ("ours", "theirs", "goal", "unit"))
            ratio = ours / theirs if ours is not None and theirs else float("nan")
            verdict = "met" if (ratio >= goal if unit == "/s" else ratio <= goal) else "missed"
            figures = f"{ours}{unit}", f"{theirs}{unit}", f"{ratio:.2f}", str(goal)
            targets.add_row(target["work"], target["against"], *figures, verdict)
        Console(width=160).print(rows, "", targets, *(f"{what} failed: {why}" for what, why in self.failures.items()))
