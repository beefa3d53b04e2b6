"""Our server alone, on a load that keeps its kernels busy: more workers, overload, deadlines and priorities."""

import asyncio
import dataclasses
import sys

import h2load
import msgspec
import processes
import routes
from bench import Bench, Entry
from launchers import Batchloom
from processes import Server
from results import Sample
from works import COSTLY, KERNEL_BOUND, workload

from batchloom_client.load import Report
from batchloom_client.load.v2 import V2Driver

# As an operator would size it: a batch takes a few milliseconds, and the queue holds ten of them.
SIZED = Batchloom("--max-batch-size 8", own_op="features")
UNBATCHED = Batchloom("--max-batch-size 1 --max-enqueued-batches 80", own_op="features")
DEADLINE_MS = 100
OVERLOAD, UNARY_OVERLOAD, FLOOD, URGENT = 5, 3, 2, 0.1
"""Multiples of the server's capacity."""


async def workers(bench: Bench) -> None:
    processes.pin_this_process({processes.SERVER_CORE, processes.LOAD_CORE})
    entries = {}
    for count in (1, 2):
        launcher = dataclasses.replace(SIZED, op_settings=f"num_batch_threads={count}", pinned=False)
        entries[str(count)] = Entry(launcher, routes.ASYNC_CLIENT)
    await bench.compare("workers", KERNEL_BOUND, entries)


async def _capacity(bench: Bench) -> float:
    return (await bench.measure(Entry(SIZED, routes.ASYNC_CLIENT), KERNEL_BOUND, 1))["per_second"]


def _open_loop(rate: float, may_refuse: bool = False) -> routes.Route:
    return routes.driven(f"AsyncClient, {rate:,.0f} arrivals a second", routes.native, rate=rate, may_refuse=may_refuse)


async def overload(bench: Bench) -> None:
    flood = _open_loop(OVERLOAD * await _capacity(bench), may_refuse=True)
    entries = {"peak": Entry(SIZED, routes.ASYNC_CLIENT), "overloaded": Entry(SIZED, flood)}
    await bench.compare("overload", KERNEL_BOUND, entries, seconds=1.5)


async def deadlines(bench: Bench) -> None:
    """Unary calls with default settings. Only h2load can send the small ones fast enough."""

    def from_python(rate: float) -> routes.Route:
        name = f"ModelInfer, {rate:,.0f} arrivals a second, deadlines of {DEADLINE_MS} ms"
        return routes.driven(
            name, lambda server, work: V2Driver(server.address, timeout=DEADLINE_MS / 1000), rate=rate, may_refuse=True
        )

    for work, peak, flood in [
        (COSTLY, Entry(Batchloom(own_op="features"), routes.V2_UNARY), from_python),
        ("small", Entry(Batchloom(), h2load.MODEL_INFER), lambda rate: h2load.flood(rate, DEADLINE_MS)),
    ]:
        with bench.attempt(f"deadlines/{work}"):
            rate = UNARY_OVERLOAD * (await bench.measure(peak, work, 1))["per_second"]
            entries = {"peak": peak, "overloaded": peak._replace(route=flood(rate))}
            await bench.compare("deadlines", work, entries, seconds=1.5)


def _beside_flood(urgent: routes.Route, rate: float) -> routes.Route:
    """The flood comes from another process, which gives way on the load's core so as not to delay the urgent calls."""

    async def measure(server: Server, work: str, seconds: float) -> Sample:
        load = workload(work)
        shape = ",".join(map(str, load.requests[0]["x"].shape))
        flags = f"--target {server.address} --op {load.op} --input x=float32:{shape} --priority low"
        flags += f" --rate {rate:.0f} --json --warm-up 0 --duration {seconds + 1}"
        before = server.cpu_seconds()
        command = ["nice", "-n", "19", sys.executable, "-m", "batchloom_server", "load", *flags.split()]
        flood = await asyncio.create_subprocess_exec(
            *command, stdout=asyncio.subprocess.PIPE, stderr=asyncio.subprocess.PIPE
        )
        try:
            async with asyncio.timeout(seconds + 30):
                while server.cpu_seconds() - before < 0.2 and flood.returncode is None:  # Until the flood has begun.
                    await asyncio.sleep(0.05)
                sample, cpu = await asyncio.gather(urgent.measure(server, work, seconds), server.cpu_share(0, seconds))
                printed, complaint = await flood.communicate()
        finally:
            if flood.returncode is None:
                flood.kill()
        if flood.returncode:
            raise RuntimeError(f"the flood failed: {complaint.decode()[-300:]}")
        report = msgspec.json.decode(printed, type=Report)
        sent = report.ok + sum(count for status, count in report.errors.items() if status != "NOT_SENT")
        return sample | {"flood_sent": sent / report.seconds, "flood_answered": report.throughput, "server_cpu": cpu}

    return routes.Route(f"{urgent.name}, beside {rate:,.0f} of low priority", measure)


async def priority(bench: Bench) -> None:
    capacity = await _capacity(bench)
    urgent = _open_loop(URGENT * capacity)
    flooded = _beside_flood(urgent, FLOOD * capacity)
    entries = {"alone": Entry(SIZED, urgent), "flooded": Entry(SIZED, flooded)}
    # A batch that has started is never interrupted, so the flood's batch size sets the wait.
    entries["flooded, batches of 1"] = Entry(UNBATCHED, flooded)
    await bench.compare("priority", KERNEL_BOUND, entries, seconds=2)
