"""The ways of putting load on a server. Each gives a Sample, or raises if any answer was an error or wrong."""

import asyncio
import functools
import re
import struct
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import numpy as np
import peer_drivers
from launchers import Mosec, Peer
from processes import Server
from results import Sample
from works import IN_FLIGHT, workload

from batchloom_client.load import Driver, NativeDriver, Report, checking, run_load
from batchloom_client.load.v2 import V2Driver, V2Reply, V2StreamDriver

MakeDriver = Callable[[Server, str], Driver]
WARM_UP_SECONDS = 0.15
_H2LOAD_CONNECTIONS = 4


class Route(NamedTuple):
    name: str
    measure: Callable[[Server, str, float], Awaitable[Sample]]
    """Of a server, the name of a workload, and seconds."""


def sample_of(report: Report, *, may_refuse: bool = False) -> Sample:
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
    name: str, make: MakeDriver, *, in_flight: int = IN_FLIGHT, rate: float | None = None, may_refuse: bool = False
) -> Route:
    """Through the load tester, on varied inputs."""

    async def measure(server: Server, work: str, seconds: float) -> Sample:
        async with make(server, work) as driver:
            report = await run_load(
                driver,
                workload(work),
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


def v2(server: Server, work: str, kind: type[V2Driver] = V2Driver) -> V2Driver:
    if isinstance(server.launcher, Peer):  # A peer's k is fixed, and it joins SegmentMax requests along a new axis.
        return kind(server.address, k_as="none", batch_axis=work == "segment")
    return kind(server.address)


def v2_stream(server: Server, work: str) -> V2Driver:
    return v2(server, work, V2StreamDriver)


def _triton_shared_memory(inner: Callable[[Server, str], V2Driver]) -> MakeDriver:
    return lambda server, work: peer_drivers.TritonSharedMemory(server.address, inner(server, work), workload(work))


def plain_driver(server: Server, work: str) -> Driver:
    return peer_drivers.MosecDriver(server.address) if isinstance(server.launcher, Mosec) else v2(server, work)


async def check_one(driver: Driver, work: str) -> int:
    """Send the workload's first request and check the answer. Returns the bytes of the reply's body."""
    load = workload(work)
    reply = await driver.prepare(load, load.requests[0])()
    outputs, expected = driver.outputs(reply), load.expected(0)
    assert expected is not None
    if fault := checking.fault(load, load.requests[0], outputs, expected, driver.breaks_ties_by_index):
        raise RuntimeError(fault)
    return 5 + reply.response.ByteSize() if isinstance(reply, V2Reply) else sum(x.nbytes for x in outputs.values())


async def _h2load(server: Server, work: str, seconds: float, per_stream: int = 1) -> Sample:
    """h2load replays one payload, and counts a gRPC error as a success.

    So a real client checks that payload's answer during the run, and the bytes that h2load received must be those of
    as many full replies as it counted: an error has no outputs. With `per_stream`, each call is a ModelStreamInfer of
    that many requests, and the latency is that of them all.
    """
    load, body, log = workload(work), server.place.directory / "body", server.place.directory / "h2load.tsv"
    log.unlink(missing_ok=True)
    async with (v2_stream if per_stream > 1 else plain_driver)(server, work) as driver:
        if isinstance(driver, V2Driver):
            message = driver.encode(load, load.requests[0])
            body.write_bytes((struct.pack(">BI", 0, len(message)) + message) * per_stream)
            method = driver.stream_method if isinstance(driver, V2StreamDriver) else driver.method
            calls = IN_FLIGHT // per_stream
            connections = min(calls, _H2LOAD_CONNECTIONS)
            flags = [f"-c{connections}", f"-m{calls // connections}", "-H", "te: trailers"]
            flags += ["-H", "content-type: application/grpc", f"http://{server.address}{method}"]
        else:
            body.write_bytes(b"".join(load.requests[0].values()))
            flags = ["--h1", f"-c{IN_FLIGHT}", f"http://{server.address}/inference"]
        # Its own warm-up would leave requests out of one count and not the other, so the log is cut instead.
        flags += [f"-D{(WARM_UP_SECONDS + seconds) * 1000 + 20:.0f}ms", f"--log-file={log}"]
        await check_one(driver, work)
        process = await asyncio.create_subprocess_exec("h2load", "-d", body, *flags, stdout=asyncio.subprocess.PIPE)
        try:
            await asyncio.sleep(WARM_UP_SECONDS + seconds / 2)
            reply_bytes = await check_one(driver, work)
            printed = (await asyncio.wait_for(process.communicate(), seconds + 10))[0].decode()
        finally:
            if process.returncode is None:
                process.kill()
    if not (found := re.search(r"(\d+) succeeded, (\d+) failed.*\((\d+)\) data", printed, re.DOTALL)):
        raise RuntimeError(f"h2load printed {printed[-500:]!r}")
    succeeded, failed, received = map(int, found.groups())
    # A receipt's size varies by a few bytes.
    if failed or not succeeded or received < 0.97 * succeeded * per_stream * reply_bytes:
        raise RuntimeError(f"h2load counted {succeeded} replies and {failed} failures, and got {received} bytes")
    began, took = np.loadtxt(log, usecols=(0, 2), ndmin=2, unpack=True)
    ended = (began - began.min() + took) / 1e6 - WARM_UP_SECONDS
    if not (in_window := (ended >= 0) & (ended < seconds)).any():
        raise RuntimeError(f"h2load had no reply in {seconds:g} s")
    p50, p99 = np.percentile(took[in_window], [50, 99]) / 1000
    return {"per_second": int(in_window.sum()) * per_stream / seconds, "p50_ms": float(p50), "p99_ms": float(p99)}


native = by_address(NativeDriver)
ASYNC_CLIENT = driven("AsyncClient", native)
H2LOAD = Route("h2load, one payload", _h2load)
H2LOAD_STREAMS = tuple(
    Route(f"h2load, one payload, {count} a stream", functools.partial(_h2load, per_stream=count)) for count in (16, 64)
)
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
