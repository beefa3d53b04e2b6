"""What a run leaves behind, as JSON."""

from pathlib import Path
from typing import Any, Self

import msgspec

Sample = dict[str, float]
"""One measurement's figures, such as per_second and p99_ms."""


class Row(msgspec.Struct):
    how: str
    figures: Sample
    """The median of the rounds."""
    rounds: list[Sample] = []


class Results(msgspec.Struct):
    about: dict[str, str] = {}
    rows: dict[str, Row] = {}
    """By "section/workload/contender"."""
    failures: dict[str, str] = {}
    """By row, or by section."""
    trials: list[tuple[str, str, float]] = []
    """Every setting that was tried for a peer: the peer and workload, how, and its figure."""
    peer_settings: dict[str, dict[str, Any]] = {}
    """The fastest, by "peer/workload"."""
    kernels: list[dict[str, Any]] = []
    models: dict[str, Any] = {}
    """As models.py wrote it: "rows", "targets" and "failures"."""
    seconds: dict[str, float] = {}

    @classmethod
    def read(cls, path: Path) -> Self:
        return msgspec.json.decode(path.read_bytes(), type=cls)

    def write(self, path: Path) -> None:
        draft = path.with_name(f"{path.name}.draft")
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(self), indent=1) + b"\n")
        draft.replace(path)

    def figure(self, key: str, name: str = "per_second") -> float | None:
        return self.rows[key].figures.get(name) if key in self.rows else None
