"""SIGTERM under streamed, shared-memory and unary load: every admitted request's answer reaches its caller."""

import asyncio
import json
import os
import random
import re
import sys
import tempfile
import time
from collections import Counter
from unittest import mock

import click

from batchloom_client import AsyncClient
from tests.servers import ServerProcess
from tests.stress.traffic import mixed_cases, traffic


async def terminate_under_load(cases, batch_timeout_micros):
    """One round. Returns a line about it, or raises AssertionError."""
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch("tests.servers.BATCHLOOM", [sys.executable, "-m", "tests.stress.counting_server"]),
        ServerProcess(
            listen=["127.0.0.1:0", f"unix:{directory}/socket"],
            shared_memory_dir=directory,
            batch_timeout_micros=batch_timeout_micros,
        ) as server,
    ):
        # Without retries, which would hide a loss.
        clients = [
            AsyncClient(target, retries=0, stream=stream, shared_memory=target.startswith("unix:"))
            for target in server.targets
            for stream in (True, False)
        ]
        async with traffic(clients, cases, callers_each=64) as tally:
            await tally.progress(random.randrange(1000, 3000))
            assert not tally.errors, tally
            began = time.monotonic()
            status = await asyncio.to_thread(server.stop)
            seconds = time.monotonic() - began
        assert status == 0, server.log
        ends = Counter(json.loads(re.search("ends: (.*)", server.log)[1]))
        assert ends["never"] == 0, ends
        admitted = ends.total() - ends["refused"]
        assert (tally.right, tally.wrong) == (admitted, 0), f"the server saw {dict(ends)}; its callers, {tally}"
        assert {code for code, _, _ in tally.errors} == {"UNAVAILABLE"}, tally
        assert not re.search("WARNING|ERROR|Traceback", server.log), server.log
        assert os.listdir(directory) == []
    return f"{admitted} admitted and answered, {ends['refused']} refused, exit 0 after {seconds:.2f} s"


@click.command(help=__doc__)
@click.option("--rounds", default=20, show_default=True)
def main(rounds):
    async def run():
        cases = mixed_cases()
        for number in range(1, rounds + 1):
            print(f"round {number}:", await terminate_under_load(cases, 20_000 * (number % 2)), flush=True)

    asyncio.run(run())


if __name__ == "__main__":
    main()
