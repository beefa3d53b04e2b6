"""The ways of putting load on a server. Each gives a Sample, or raises if any answer was an error or wrong."""

import asyncio
import json
import sys
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

import environments
import peer_drivers
from launchers import Batchloom, Mosec, Peer
from processes import Server
from results import Sample
from works import IN_FLIGHT, workload, workloads

from batchloom_client.load import Driver, NativeDriver, Report, Workload, checking, run_load
from batchloom_client.load.drivers import Reply
from batchloom_client.load.rest import RestDriver
from batchloom_client.load.v2 import V2Driver, V2StreamDriver
from batchloom_client.load.v2_model import ModelOptions

MakeDriver = Callable[[Server, str], Driver]
WARM_UP_SECONDS = 0.15


class Route(NamedTuple):
    name: str
    measure: Callable[[Server, str, float], Awaitable[Sample]]
    """Of a server, the name of a workload, and seconds."""


def sample_of(report: Report, *, may_refuse: bool = False) -> Sample:
    if may_refuse and not report.ok:
        return {"per_second": 0}
    if failures := report.failures(max_error_rate=None if may_refuse else 0):
        raise RuntimeError(f"{'; '.join(failures)} {report.error_examples or ''}")
    if not report.checked:
        raise RuntimeError("no answer was checked")
    assert report.latency_ms is not None
    sample = {"per_second": report.throughput, "p50_ms": report.latency_ms.p50, "p99_ms": report.latency_ms.p99}
    sample["load_cpu"] = report.generator.busy
    if report.batches is not None:
        sample["batch_rows"] = report.batches.rows.mean
        sample["kernel_share"] = report.batches.count * report.batches.compute_ms.mean / 1000 / report.seconds
    if report.generator.late_ms is not None:
        sample["late_p99_ms"] = report.generator.late_ms.p99
    return sample | {f"{status} a second": count / report.seconds for status, count in report.errors.items()}


def driven(
    name: str,
    make: MakeDriver,
    *,
    in_flight: int = IN_FLIGHT,
    rate: float | None = None,
    may_refuse: bool = False,
    instead: Sequence[Workload] = (),
) -> Route:
    """Through the load tester, on varied inputs. `instead` is sent in place of the named workload."""

    async def measure(server: Server, work: str, seconds: float) -> Sample:
        async with make(server, work) as driver:
            report = await run_load(
                driver,
                instead or workloads(work),
                concurrency=None if rate else in_flight,
                rate=rate,
                duration=seconds,
                warm_up=WARM_UP_SECONDS,
                patience=10,
            )
        return sample_of(report, may_refuse=may_refuse)

    return Route(name, measure)


def by_address(kind: Callable[[str], Driver]) -> MakeDriver:
    return lambda server, work: kind(server.address)


def _model_options(server: Server, work: str) -> ModelOptions:
    """A peer's k is fixed, and it joins SegmentMax requests along a new axis."""
    return {"k_as": "none", "batch_axis": work == "segment"} if isinstance(server.launcher, Peer) else {}


def v2(server: Server, work: str, kind: type[V2Driver] = V2Driver) -> V2Driver:
    return kind(server.address, **_model_options(server, work))


def rest(*, binary: bool) -> MakeDriver:
    return lambda server, work: RestDriver(server.http_address, binary=binary, **_model_options(server, work))


def tritonclient(kind: type[peer_drivers.TritonClient]) -> MakeDriver:
    def make(server: Server, work: str) -> Driver:
        driver = kind(server.address)
        if not isinstance(server.launcher, Peer):
            driver.parameters = {"k": workload(work).k or 0}
        return driver

    return make


def v2_stream(server: Server, work: str) -> V2Driver:
    return v2(server, work, V2StreamDriver)


def _triton_shared_memory(inner: Callable[[Server, str], V2Driver]) -> MakeDriver:
    return lambda server, work: peer_drivers.TritonSharedMemory(server.address, inner(server, work), workload(work))


def plain_driver(server: Server, work: str) -> Driver:
    return peer_drivers.MosecDriver(server.address) if isinstance(server.launcher, Mosec) else v2(server, work)


async def check_one(driver: Driver, work: str) -> Reply:
    """Send the workload's first request and check the answer."""
    load = workload(work)
    reply = await driver.prepare(load, load.requests[0])()
    outputs, expected = driver.outputs(reply), load.expected(0)
    assert expected is not None
    if fault := checking.fault(load, load.requests[0], outputs, expected, driver.breaks_ties_by_index):
        raise RuntimeError(fault)
    return reply


def _apart(name: str, command: Callable[[Server], list[str]]) -> Route:
    """Callers in a process of their own, which runs as an ordinary program unless it tunes itself."""

    async def measure(server: Server, work: str, seconds: float) -> Sample:
        whole = ["chrt", "--other", "0", *command(server), server.address, work, str(seconds)]
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(*whole, cwd=environments.HERE, stdout=pipe, stderr=pipe)
        try:
            assert process.stdout is not None
            await process.stdout.readline()
            cpu = await server.cpu_share(0.2, 0.9 * seconds)
            printed, complaint = await process.communicate()
        finally:
            if process.returncode is None:
                process.kill()
        if process.returncode:
            raise RuntimeError(f"the callers exited with {process.returncode}: {complaint.decode()[-300:]}")
        return {"server_cpu": cpu, **json.loads(printed)}

    return Route(name, measure)


def _python_callers(name: str, arguments: str) -> Route:
    def command(server: Server) -> list[str]:
        is_release = isinstance(server.launcher, Batchloom) and server.launcher.release
        return [str(environments.python("release")) if is_release else sys.executable, *arguments.split()]

    return _apart(name, command)


native = by_address(NativeDriver)
ASYNC_CLIENT = driven("AsyncClient", native)
TASKS = _python_callers("tasks on one AsyncClient", "callers.py tasks --tuned")
THREADS = _python_callers("threads on one Client", "callers.py threads")
GREENLETS = _python_callers("greenlets on one Client", "-m gevent.monkey callers.py threads")
STOCK_TASKS = _python_callers("tasks on one grpc.aio stub", "callers.py tasks --stock")
STOCK_THREADS = _python_callers("threads on one grpc stub", "callers.py threads --stock")
NODE = _apart("grpc-js", lambda server: ["node", "callers.mjs"])
V2_UNARY = driven("ModelInfer", v2)
V2_STREAM = driven("ModelStreamInfer", v2_stream)
HTTP = driven("HTTP/1.1", plain_driver)
TRITON_CLIENTS = (
    driven("tritonclient aio", by_address(peer_drivers.TritonClient)),
    driven("tritonclient aio stream", by_address(peer_drivers.TritonStreamClient)),
)
TRITON_SHARED_MEMORY = (
    driven("ModelInfer", _triton_shared_memory(v2)),
    driven("ModelStreamInfer", _triton_shared_memory(v2_stream)),
)
