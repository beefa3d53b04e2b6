"""Runs one section in this process, adding its rows to a results file. run.py starts it in the harness environment."""

import argparse
import asyncio
import pkgutil
import signal
from pathlib import Path

import processes
import uvloop
from bench import Bench
from sections import SECTIONS

from batchloom_proto.tuning import tune


async def _run(section: str, bench: Bench) -> None:
    task = asyncio.current_task()
    assert task is not None
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    try:
        with bench.attempt(section):
            await pkgutil.resolve_name(SECTIONS[section])(bench)
    finally:
        bench.stop_servers()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=SECTIONS)
    parser.add_argument("results", type=Path)
    parser.add_argument("works", nargs="+")
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    processes.pin_this_process({processes.LOAD_CORE})
    # These time the calls of an ordinary program. Under SCHED_BATCH it would also wait its turn behind the flood.
    if arguments.section not in ("lone", "priority"):
        tune()
    uvloop.run(_run(arguments.section, Bench(arguments.results, arguments.quick, arguments.works)))


if __name__ == "__main__":
    main()
