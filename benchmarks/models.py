"""Measures the two example models on batchloom, with batching on and off, and on mosec.

Run it on Linux, in an environment with batchloom and requirements/models.txt installed. A model's three servers take
turns on one core, while 64 callers on another send each the same requests, one at a time per caller. Every answer is
checked against the unbatched model once the clock has stopped, and a wrong or refused one ends the run.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict

import models_servers as servers
import numpy as np
import torch
from models_workloads import WORKLOADS, Outputs, Request, Workload
from rich.console import Console
from rich.table import Table

CALLERS = 64
WARM_UP_REQUESTS = 16
ROUNDS, ROUND_SECONDS = 2, 4.0
QUICK_ROUNDS, QUICK_ROUND_SECONDS = 1, 1.0


class Row(TypedDict):
    model: str
    server: str
    requests_per_second: float
    p99_ms: float


@dataclass
class Contender:
    name: str
    send: servers.Send
    requests: Iterator[Request]
    latencies: list[float] = field(default_factory=list)
    seconds: float = 0

    async def warm_up(self) -> None:
        await asyncio.gather(*map(self.send, itertools.islice(self.requests, WARM_UP_REQUESTS)))

    async def run_round(self, seconds: float) -> None:
        """Callers start requests for `seconds`, and the clock runs until the last is answered."""
        answers: list[tuple[Request, Outputs]] = []

        async def caller() -> None:
            while (sent := time.perf_counter()) < start + seconds:
                request = next(self.requests)
                answers.append((request, await self.send(request)))
                self.latencies.append(time.perf_counter() - sent)

        start = time.perf_counter()
        await asyncio.gather(*(caller() for _ in range(CALLERS)))
        self.seconds += time.perf_counter() - start
        for request, outputs in answers:
            if not request.is_right(outputs):
                raise RuntimeError(f"{self.name} gave a wrong answer to {request.inputs}")

    def row(self, model: str) -> Row:
        rate, p99 = len(self.latencies) / self.seconds, float(np.percentile(self.latencies, 99))
        return {"model": model, "server": self.name, "requests_per_second": round(rate, 1), "p99_ms": round(p99 * 1000)}


async def measure(workload: Workload, core: int, quick: bool, mosec_batch_size: int | None) -> list[Row]:
    next(workload.requests())  # Downloads the model if need be, and works out the expected answers.
    launchers = {
        "batchloom": servers.batchloom(workload, core),
        "batchloom, batching off": servers.batchloom(
            workload, core, max_batch_size=workload.rows, max_enqueued_batches=CALLERS
        ),
        "mosec": servers.mosec(workload, core, mosec_batch_size or workload.mosec_batch_size),
    }
    rounds, seconds = (QUICK_ROUNDS, QUICK_ROUND_SECONDS) if quick else (ROUNDS, ROUND_SECONDS)
    async with contextlib.AsyncExitStack() as stack:
        contenders = []
        for name, launcher in launchers.items():
            contenders.append(Contender(name, await stack.enter_async_context(launcher), workload.requests()))
            await contenders[-1].warm_up()
        for contender in contenders * rounds:
            await contender.run_round(seconds)
    return [contender.row(workload.model) for contender in contenders]


def show(rows: list[Row]) -> None:
    table = Table("Model", "Server", title=f"{CALLERS} callers, server on one core")
    for heading in ("Requests/s", "p99, ms"):
        table.add_column(heading, justify="right")
    for row in rows:
        table.add_row(row["model"], row["server"], f"{row['requests_per_second']:,.1f}", f"{row['p99_ms']:,.0f}")
    Console().print(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="OUT", help="write the rows here too")
    parser.add_argument("--only", choices=[workload.model for workload in WORKLOADS], help="measure one model")
    parser.add_argument("--quick", action="store_true", help="one short round, for a trial")
    parser.add_argument("--mosec-batch-size", type=int, metavar="REQUESTS", help="try another size, of 2 or more")
    options = parser.parse_args()

    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise SystemExit("this needs two cores: one for the server and one for the load")
    os.sched_setaffinity(0, {cores[-1]})
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # For the servers.

    rows = []
    for workload in WORKLOADS:
        if options.only in (None, workload.model):
            rows += asyncio.run(measure(workload, cores[0], options.quick, options.mosec_batch_size))
    show(rows)
    if options.json:
        options.json.write_text(json.dumps(rows, indent=2) + "\n")


if __name__ == "__main__":
    main()
