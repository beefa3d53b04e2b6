"""Load from h2load, which costs the least, and so stands for a stock client in a compiled language.

It replays one payload, and counts a gRPC error as a success. So a real client checks that payload's answer before and
during the run, and the bytes that h2load received must be those of as many full replies as it counted: an error has no
outputs.
"""

import asyncio
import re
import struct
from typing import NamedTuple

import numpy as np
import own_drivers
import routes
from processes import Server
from results import Sample
from routes import WARM_UP_SECONDS, MakeDriver, Route
from works import IN_FLIGHT, workload

from batchloom_client.load import Driver
from batchloom_client.load.drivers import UnaryDriver
from batchloom_client.load.rest import Post, RestDriver, RestReply
from batchloom_client.load.v2 import V2Reply, V2StreamDriver
from batchloom_proto.tensors import Array

_CONNECTIONS = 4
_FLOOD_CONNECTIONS, _FLOOD_STREAMS = 16, 1000
_RECOVERY_SECONDS = 2  # For the server to clear the calls that a flood has left in its sockets.
_GRPC_HEADERS = {"te": "trailers", "content-type": "application/grpc"}
_GRPC_PREFIX = struct.Struct(">BI")


class _Outcome(NamedTuple):
    full_replies: float
    """As many as the bytes received would make."""
    took_ms: Array
    """Of every call that ended."""
    in_window: Array


def _post(server: Server, driver: Driver, work: str, per_stream: int) -> Post:
    load = workload(work)
    if isinstance(driver, RestDriver):
        return driver.encode(load, load.requests[0])
    if not isinstance(driver, UnaryDriver):
        return Post(f"http://{server.address}/inference", {}, b"".join(load.requests[0].values()))
    message = driver.encode(load, load.requests[0])
    method = driver.stream_method if isinstance(driver, V2StreamDriver) else driver.method
    body = (_GRPC_PREFIX.pack(0, len(message)) + message) * per_stream
    return Post(f"http://{server.address}{method}", _GRPC_HEADERS, body)


async def _checked_reply_bytes(driver: Driver, work: str) -> int:
    match reply := await routes.check_one(driver, work):
        case V2Reply():
            return _GRPC_PREFIX.size + reply.response.ByteSize()
        case own_drivers.Unread():
            return _GRPC_PREFIX.size + len(reply.raw)
        case RestReply():
            return len(reply.body)
    return sum(x.nbytes for x in driver.outputs(reply).values())


async def _run(
    server: Server, driver: Driver, work: str, seconds: float, flags: list[str], per_stream: int, is_flood: bool
) -> _Outcome:
    post = _post(server, driver, work, per_stream)
    body, log = server.place.directory / "body", server.place.directory / "h2load.tsv"
    body.write_bytes(post.body)
    log.unlink(missing_ok=True)
    flags = [*flags, *(f"--header={name}: {value}" for name, value in post.headers.items()), f"--log-file={log}"]
    # Its own warm-up would leave requests out of one count and not the other, so the log is cut instead.
    flags += [f"-D{(WARM_UP_SECONDS + seconds) * 1000 + 20:.0f}ms", post.url]
    # A receipt's size varies by a few bytes.
    reply_bytes = await _checked_reply_bytes(driver, work)
    process = await asyncio.create_subprocess_exec("h2load", "-d", body, *flags, stdout=asyncio.subprocess.PIPE)
    try:
        if not is_flood:
            await asyncio.sleep(WARM_UP_SECONDS + seconds / 2)
            reply_bytes = min(reply_bytes, await _checked_reply_bytes(driver, work))
        printed = (await process.communicate())[0].decode()
    finally:
        if process.returncode is None:
            process.kill()
    if is_flood:
        await asyncio.sleep(_RECOVERY_SECONDS)
        reply_bytes = max(reply_bytes, await _checked_reply_bytes(driver, work))
    if not (found := re.search(r"(\d+) succeeded, (\d+) failed.*\((\d+)\) data", printed, re.DOTALL)):
        raise RuntimeError(f"h2load printed {printed[-500:]!r}")
    succeeded, failed, received = map(int, found.groups())
    full_replies = received / reply_bytes / per_stream
    if not succeeded or (not is_flood and (failed or full_replies < 0.97 * succeeded)):
        raise RuntimeError(f"h2load counted {succeeded} replies and {failed} failures, but got {full_replies:.0f}")
    began, took = np.loadtxt(log, usecols=(0, 2), ndmin=2, unpack=True)
    ended = (began - began.min() + took) / 1e6 - WARM_UP_SECONDS
    if not (in_window := (ended >= 0) & (ended < seconds)).any():
        raise RuntimeError(f"h2load had no reply in {seconds:g} s")
    return _Outcome(full_replies, took / 1000, in_window)


def closed_loop(name: str, make: MakeDriver, per_stream: int = 1) -> Route:
    """With `per_stream`, each call is a ModelStreamInfer of that many requests, and its latency is that of them all."""

    async def measure(server: Server, work: str, seconds: float) -> Sample:
        calls = IN_FLIGHT // per_stream
        connections = min(calls, _CONNECTIONS)
        async with make(server, work) as driver:
            is_grpc = isinstance(driver, UnaryDriver)
            flags = [f"-c{connections}", f"-m{calls // connections}"] if is_grpc else ["--h1", f"-c{calls}"]
            outcome = await _run(server, driver, work, seconds, flags, per_stream, is_flood=False)
        p50, p99 = np.percentile(took := outcome.took_ms[outcome.in_window], [50, 99])
        return {"per_second": len(took) * per_stream / seconds, "p50_ms": float(p50), "p99_ms": float(p99)}

    return Route(f"{name} from h2load", measure)


def flood(rate: float, deadline_ms: int) -> Route:
    """ModelInfer at a fixed rate. The log has no statuses, so any call that ended late counts as an answer lost."""

    async def measure(server: Server, work: str, seconds: float) -> Sample:
        flags = [f"-c{_FLOOD_CONNECTIONS}", f"-m{_FLOOD_STREAMS}", f"--rps={rate / _FLOOD_CONNECTIONS:.0f}"]
        flags.append(f"--header=grpc-timeout: {deadline_ms}m")
        async with routes.v2(server, work) as driver:
            outcome = await _run(server, driver, work, seconds, flags, 1, is_flood=True)
        late, elapsed = int((outcome.took_ms > deadline_ms).sum()), WARM_UP_SECONDS + seconds + 0.02
        counts = {"per_second": max(outcome.full_replies - late, 0), "answered": outcome.full_replies}
        return {name: count / elapsed for name, count in (counts | {"ended": len(outcome.took_ms)}).items()}

    return Route(f"ModelInfer from h2load, {rate:,.0f} arrivals a second, deadlines of {deadline_ms} ms", measure)


def _native(server: Server, work: str) -> Driver:
    return (own_drivers.NativeSegmentMax if work == "segment" else own_drivers.NativeTopK)(server.address)


MODEL_INFER = closed_loop("ModelInfer", routes.v2)
NATIVE = closed_loop("native unary", _native)
PREDICT = closed_loop("Predict", routes.by_address(own_drivers.Predict))
STREAMS = tuple(closed_loop(f"ModelStreamInfer, {count} a stream,", routes.v2_stream, count) for count in (16, 64))
REST_BINARY = closed_loop("binary REST", routes.rest(binary=True))
REST_JSON = closed_loop("JSON REST", routes.rest(binary=False))
BARE_HTTP = closed_loop("HTTP/1.1", routes.plain_driver)
