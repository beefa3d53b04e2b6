"""Overload: five times capacity, and waves of 5,000 unary calls. Run it on an otherwise idle machine."""

import asyncio
import contextlib
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import click
import grpc
import numpy as np
import psutil
import uvloop
from grpc_health.v1.health_pb2 import HealthCheckResponse

from batchloom_client.channel import from_rpc_error, open_channel
from batchloom_proto import errors
from batchloom_proto.v1 import batchloom_pb2 as pb
from batchloom_proto.wire import SERVICE, SHARED_MEMORY_HEADER
from tests.checks import scores
from tests.servers import ServerProcess, until

MIB = 2**20
BUDGET = 64 * MIB
EXPECTED = {"OK", "UNAVAILABLE with pushback"}
_SHARED_WIDTH = 250_000
_TO_SORT = scores(2**20)


def top_k_request(width, k):
    return pb.TopKRequest(input=pb.Tensor(dtype="FLOAT32", shape=[width], content=scores(width).tobytes()), k=k)


def outcome_of(code, has_pushback):
    return code.name + " with pushback" * has_pushback


async def unary_outcome(channel, raw, method="TopK"):
    """One call, without the client's retries and with no work but sending it."""
    try:
        await channel.unary_unary(f"/{SERVICE}/{method}")(raw, timeout=80)
    except grpc.aio.AioRpcError as error:
        return outcome_of(error.code(), from_rpc_error(error).pushback_ms is not None)
    return "OK"


async def wave_of(calls, channels, raw):
    return Counter(await asyncio.gather(*(unary_outcome(channels[n % len(channels)], raw) for n in range(calls))))


class Watch:
    """Probes the server's health and samples its memory, from threads that the load does not hold up."""

    def __init__(self, server):
        self._process = psutil.Process(server.process.pid)
        self._target = server.target
        self._is_over = threading.Event()
        self.idle_bytes = self.peak_bytes = self._process.memory_info().rss
        self.slowest_probe = 0.0

    def _sample(self):
        while not self._is_over.wait(0.01):
            self.peak_bytes = max(self.peak_bytes, self._process.memory_info().rss)

    def _probe(self):
        with grpc.insecure_channel(self._target) as channel:
            while not self._is_over.wait(0.02):
                began = time.monotonic()
                answer = channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=30)
                assert HealthCheckResponse.FromString(answer).status == HealthCheckResponse.SERVING
                self.slowest_probe = max(self.slowest_probe, time.monotonic() - began)

    @contextlib.asynccontextmanager
    async def running(self):
        threads = asyncio.gather(asyncio.to_thread(self._sample), asyncio.to_thread(self._probe))
        try:
            yield self
        finally:
            self._is_over.set()
            await threads

    def __str__(self):
        growth = (self.peak_bytes - self.idle_bytes) / MIB
        return f"memory {self.idle_bytes / MIB:.0f} + {growth:.0f} MiB, slowest probe {self.slowest_probe:.2f} s"


class UnaryLoad:
    def __init__(self, channel, calls):
        self.outcomes, self.sent = Counter(), 0
        self._channel, self._raw, self._calls = channel, calls.call.SerializeToString(), set()

    async def send(self):
        self.sent += 1
        call = asyncio.ensure_future(unary_outcome(self._channel, self._raw, "Call"))
        self._calls.add(call)
        call.add_done_callback(self._ended)

    def _ended(self, call):
        self._calls.remove(call)
        self.outcomes[call.result()] += 1

    async def close(self):
        await until(lambda: not self._calls, 90)


class StreamLoad:
    def __init__(self, channel, calls):
        self.outcomes, self.sent = Counter(), 0
        self._rpc = channel.stream_stream(f"/{SERVICE}/Stream")(metadata=((SHARED_MEMORY_HEADER, "1"),))
        self._message = pb.StreamRequest(calls=[calls])
        self._is_welcome = asyncio.Event()
        self._reader = asyncio.ensure_future(self._read())

    async def send(self):
        await self._is_welcome.wait()
        tags = self._message.calls[0].tags
        tags[:] = range(self.sent, self.sent + len(tags))
        self.sent += len(tags)
        await self._rpc.write(self._message.SerializeToString())

    async def _read(self):
        async for raw in self._rpc:
            response = pb.StreamResponse.FromString(raw)
            if response.HasField("welcome"):
                Path(response.welcome.region).write_bytes(scores(_SHARED_WIDTH))
                self._is_welcome.set()
            for replies in response.replies:
                code, has_pushback = errors.status_code(replies.error.code), replies.error.HasField("retry_pushback_ms")
                self.outcomes[outcome_of(code, has_pushback)] += len(replies.tags)

    async def close(self):
        await self._rpc.done_writing()
        await self._reader


def model(x):
    """A user's op that keeps a core busy for some milliseconds a row, without the GIL."""
    for _ in x:
        np.sort(_TO_SORT)
    return {"y": x}


def model_calls(count):
    x = pb.Tensor(dtype="FLOAT32", shape=[1, 256], content=scores(count, 256).tobytes())
    return pb.Calls(tags=range(count), call=pb.CallRequest(op="model", inputs={"x": x}))


def shared_top_k_calls(count):
    x = pb.Tensor(dtype="FLOAT32", shape=[_SHARED_WIDTH], shared_offsets=[0] * count)
    return pb.Calls(tags=range(count), top_k=pb.TopKRequest(input=x, k=100))


# On the socket, TopK costs the server less than sending it costs this process, which could never offer five times that.
WORKLOADS = {
    "top-k": (StreamLoad, shared_top_k_calls(16)),
    "model-stream": (StreamLoad, model_calls(4)),
    "model-unary": (UnaryLoad, model_calls(1)),
}


async def offer(load, seconds, may_send):
    """Calls offered and answered a second, after a first second in which the queues fill."""
    began, marks = time.monotonic(), []
    for until_second in (1, 1 + seconds):
        while (elapsed := time.monotonic() - began) < until_second:
            if may_send(elapsed):
                await load.send()
            else:
                await asyncio.sleep(0.001)
        marks.append(np.array([elapsed, load.sent, load.outcomes["OK"]]))
    await load.close()
    assert set(load.outcomes) <= EXPECTED and load.outcomes.total() == load.sent, (load.sent, load.outcomes)
    elapsed, sent, answered = marks[1] - marks[0]
    return sent / elapsed, answered / elapsed


@click.group(help=__doc__)
def main():
    pass


@main.command()
@click.argument("workload", type=click.Choice(list(WORKLOADS)))
@click.option("--seconds", default=4, show_default=True, help="Of each of three runs.")
def sustained(workload, seconds):
    """Find the peak goodput with one worker, then offer five times that."""
    kind, calls = WORKLOADS[workload]

    async def closed_loop(channel, in_flight):
        load = kind(channel, calls)
        _, goodput = await offer(load, seconds, lambda _: load.sent - load.outcomes.total() < in_flight)
        print(f"{goodput:.0f}/s with {in_flight} in flight")
        return goodput

    async def run(server):
        async with open_channel(server.target, None) as channel, Watch(server).running() as watch:
            peak = max([await closed_loop(channel, in_flight) for in_flight in (16, 48)])
            load = kind(channel, calls)
            offered, goodput = await offer(load, seconds, lambda elapsed: load.sent < 5 * peak * elapsed)
        print(f"peak {peak:.0f}/s; offered {offered / peak:.1f} times that; goodput {goodput / peak:.0%} of it")
        print(f"{dict(load.outcomes)}; {watch}")
        assert offered >= 4.5 * peak, "the load fell short of five times capacity"
        assert goodput >= 0.8 * peak

    op = f"model={__spec__.name}:model,max_batch_size=8"
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as directory,
        ServerProcess(num_batch_threads=1, max_queued_bytes=BUDGET, shared_memory_dir=directory, op=op) as server,
    ):
        uvloop.run(run(server))


@main.command()
@click.option("--request-bytes", default=4096, show_default=True)
@click.option("--connections", default=1, show_default=True)
@click.option("--waves", default=5, show_default=True)
@click.option("--calls", default=5000, show_default=True)
def burst(request_bytes, connections, waves, calls):
    """Waves of unary calls, all at once. This process holds a copy of every request."""
    allowed = 3 * BUDGET + 64 * MIB + calls * 32 * 1024  # The last is what gRPC holds for a call itself.

    async def run(server):
        raw = top_k_request(request_bytes // 4, min(request_bytes // 16, 4096)).SerializeToString()
        channels = [open_channel(server.target, None) for _ in range(connections)]
        async with Watch(server).running() as watch:
            for wave in range(1, waves + 1):
                began = time.monotonic()
                outcomes = await wave_of(calls, channels, raw)
                print(f"wave {wave}: {dict(outcomes)} in {time.monotonic() - began:.1f} s; {watch}", flush=True)
                assert set(outcomes) <= EXPECTED and outcomes["OK"]
        await asyncio.gather(*(channel.close() for channel in channels))
        assert watch.peak_bytes - watch.idle_bytes <= allowed, f"memory grew by more than {allowed / MIB:.0f} MiB"

    with ServerProcess(num_batch_threads=1, max_queued_bytes=BUDGET) as server:
        uvloop.run(run(server))


if __name__ == "__main__":
    main()
