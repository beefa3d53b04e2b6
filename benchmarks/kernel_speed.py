"""Measures the kernels beside TensorFlow, PyTorch, ONNX Runtime, numpy and one read of the input.

Run it in an environment with batchloom and requirements/kernels.txt installed. All contenders take turns on the same
rotating inputs, so that none trains the branch predictor and all meet the same noise. A library's figure is that of
its fastest method, in its fastest round.
"""

import argparse
import json
import math
import os
import time
from pathlib import Path
from typing import Any, TypedDict

import kernel_peers as peers
import numpy as np
from kernel_workloads import WORKLOADS, TopK, Work
from rich.console import Console
from rich.table import Table

OURS, ONE_READ = "batchloom", "one read"
INPUTS_IN_ROTATION = 4
ROUNDS, HEADLINE_ROUNDS = 5, 15
ROUND_SECONDS = 0.004
# A method this many times slower than the fastest peer cannot change a verdict, so one round of it is enough.
HOPELESS = 3


class Row(TypedDict):
    work: str
    headline: bool
    micros: dict[str, float]


def measure(work: Work) -> Row:
    rng = np.random.default_rng(0)
    inputs = [work.inputs(rng) for _ in range(INPUTS_IN_ROTATION)]
    methods = _checked_methods(work, inputs)
    reads = [peers.one_read(*(part for part in one if isinstance(part, np.ndarray))) for one in inputs]
    methods.append((ONE_READ, reads))
    best = [math.inf] * len(methods)
    for _ in range(HEADLINE_ROUNDS if work.headline else ROUNDS):
        fastest_peer = min(micros for micros, (name, _) in zip(best, methods) if name not in (OURS, ONE_READ))
        for number, (name, calls) in enumerate(methods):
            if name == OURS or best[number] <= HOPELESS * fastest_peer:
                best[number] = min(best[number], _micros_per_call(calls))
    figures: dict[str, float] = {}
    for (name, _), micros in zip(methods, best):
        figures[name] = round(min(micros, figures.get(name, math.inf)), 2)
    return {"work": str(work), "headline": work.headline, "micros": figures}


def _checked_methods(work: Work, inputs: list[tuple[Any, ...]]) -> list[tuple[str, list[peers.Call]]]:
    """Each method that supports this work, as a call for each input. A wrong answer ends the run."""
    expected = work.expected(*inputs[0])
    methods = []
    for name, contenders in (peers.TOP_K if isinstance(work, TopK) else peers.SEGMENT_MAX).items():
        for contender in contenders:
            try:
                calls = [contender(*one) for one in inputs]
                result = calls[0]()
            except peers.UNSUPPORTED:
                continue
            answer: Any = list(map(peers.to_numpy, result)) if isinstance(work, TopK) else peers.to_numpy(result)
            if not work.is_right(answer, expected, *inputs[0]):
                raise SystemExit(f"{name} gave a wrong answer to {work}")
            methods.append((name, calls))
    return methods


def _micros_per_call(calls: list[peers.Call]) -> float:
    """The mean over the fastest of several passes through the inputs."""
    fastest, deadline = math.inf, time.perf_counter() + ROUND_SECONDS
    while True:
        start = time.perf_counter()
        for call in calls:
            call()
        end = time.perf_counter()
        fastest = min(fastest, end - start)
        if end > deadline:
            return fastest / len(calls) * 1e6


def verdict(row: Row) -> str:
    """A headline row aims at twice the fastest peer's speed, or 1.5 times one read. Any other must not be slower."""
    micros = row["micros"]
    speedup = min(value for name, value in micros.items() if name not in (OURS, ONE_READ)) / micros[OURS]
    if speedup < 1:
        return f"{speedup:.2f}x LOST"
    if row["headline"] and speedup < 2 and micros[OURS] > 1.5 * micros[ONE_READ]:
        return f"{speedup:.2f}x SHORT OF TARGET"
    return f"{speedup:.2f}x"


def print_table(rows: list[Row]) -> None:
    names = [*peers.TOP_K, ONE_READ]
    table = Table("work (* headline)", *names, "against the fastest peer", title="Microseconds a call", box=None)
    for row in rows:
        figures = [f"{row['micros'][name]:,.1f}" if name in row["micros"] else "-" for name in names]
        table.add_row(row["work"].replace("[", r"\[") + "*" * row["headline"], *figures, verdict(row))
    Console(width=160).print(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="OUT", help="also write the rows to this file")
    parser.add_argument("--only", default="", metavar="TEXT", help="measure only the work whose name contains this")
    arguments = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    rows = [measure(work) for work in WORKLOADS if arguments.only in str(work)]
    print_table(rows)
    if arguments.json:
        arguments.json.write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
