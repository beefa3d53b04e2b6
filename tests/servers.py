"""Servers for tests, all reached through real gRPC on loopback."""

import asyncio
import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from pathlib import Path

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from batchloom_client import AsyncClient
from batchloom_server.app import running
from batchloom_server.engine.observer import Observer
from batchloom_server.settings.sources import flag, load_settings

ROOT = Path(__file__).parent.parent
BATCHLOOM = [sys.executable, "-m", "batchloom_server"]


def as_flags(settings):
    for name, value in settings.items():
        if isinstance(value, bool):
            yield flag(name if value else f"no_{name}")
        else:
            for each in value if isinstance(value, list) else [value]:
                yield from (flag(name), str(each))


def run_batchloom(*arguments, **options):
    command = [*BATCHLOOM, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=100, **{"cwd": ROOT} | options)


class ServerProcess:
    """`batchloom serve` in a process of its own, ready on return unless `wait` is False. A context manager."""

    def __init__(self, *, env=None, wait=True, **settings):
        self._log = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        flags = as_flags({"listen": "127.0.0.1:0"} | settings)
        with open(self._log.name, "a") as log:
            self.process = subprocess.Popen(
                [*BATCHLOOM, "serve", *flags], cwd=ROOT, env=os.environ | (env or {}), stdout=log, stderr=log
            )
        try:
            if wait:
                self.wait_until_ready()
        except BaseException:
            self.process.kill()
            raise

    def wait_until_ready(self):
        give_up = time.monotonic() + 100
        while not (
            ready := re.search(
                r"ready on ([^;\"\n]+)(?:; http on ([^;\"\n]+))?(?:; rest on ([^\"\n]+))?[\"\n]", self.log
            )
        ):
            if self.process.poll() is not None or time.monotonic() > give_up:
                raise AssertionError(f"the server did not start:\n{self.log}")
            time.sleep(0.01)
        self.targets = ready[1].split(", ")
        self.target, self.http, self.rest = self.targets[0], ready[2], ready[3]

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def json_log(self):
        return [json.loads(line) for line in self.log.splitlines()]

    def client(self, **options):
        return AsyncClient(self.target, **options)

    def metric(self, name, **labels):
        return read_metric(self.http, name, **labels)

    def stop(self):
        """SIGTERM, then the exit status."""
        self.process.terminate()
        try:
            return self.process.wait(30)
        finally:
            self.process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.stop()
        self._log.close()


async def health_of(target):
    """(ready, live)"""
    async with grpc.aio.insecure_channel(target) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        replies = [await check(health_pb2.HealthCheckRequest(service=name)) for name in ("", "liveness")]
    return tuple(reply.status == reply.SERVING for reply in replies)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def read_metric(http, name, **labels):
    """The sum of the samples that have these labels."""
    with urllib.request.urlopen(f"http://{http}/metrics", timeout=20) as response:
        families = text_string_to_metric_families(response.read().decode())
    samples = [sample for family in families for sample in family.samples if sample.name == f"batchloom_{name}"]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


class FakeClock:
    """Stands still until a test moves it."""

    def __init__(self):
        self._now = 10**12
        self._alarms = set()

    def now(self):
        return self._now

    def schedule(self, alarm):
        self._alarms.add(alarm)
        asyncio.get_running_loop().call_soon(self.advance, 0)

    def close(self):
        self._alarms.clear()

    def advance(self, micros):
        self._now += micros * 1000
        for alarm in [alarm for alarm in self._alarms if alarm.when <= self._now]:
            self._alarms.remove(alarm)
            alarm.ring()


class LocalServer(Observer):
    """A server on the test's own loop, for tests that wind its clock, hold its workers or look inside."""

    def __init__(self, server, client):
        self.target, self.http, self.service = server.addresses[0], server.http_address, server.service
        self.engine, self.clock, self.client = server.service.engine, server.service.engine.clock, client
        self.rendezvous, self.batchers = self.engine.meetings.rendezvous, self.engine.meetings.batchers
        self.rest = server.rest_address
        self._arrivals = 0
        self.engine.observers.append(self)

    def arrived(self, pack):
        self._arrivals += len(pack.callers)

    async def queue(self, call):
        """Start a call, and return its task once the server has admitted or answered it."""
        before = (self._arrivals, self.rendezvous.held_bytes)
        task = asyncio.ensure_future(call)
        await until(lambda: task.done() or (self._arrivals, self.rendezvous.held_bytes) != before)
        await asyncio.sleep(0)  # The engine looks for ready batches on the next turn of the loop.
        return task

    @contextlib.contextmanager
    def holding(self, op_name="top_k"):
        """Batches of this op stop on their worker until the block ends. Yields the list of those that got there."""
        op = self.engine.catalog.ops.get(op_name, self.engine.meetings.pool.op)
        released, batches = threading.Event(), []
        run, self.engine.dispatcher.inline_work = op.run, -1

        def held(batch, model):
            batches.append(batch)
            assert released.wait(60)
            return run(batch, model)

        op.run = held
        try:
            yield batches
        finally:
            released.set()

    async def metric(self, name, **labels):
        return await asyncio.to_thread(read_metric, self.http, name, **labels)

    @property
    def held_bytes(self):
        """Without replies on their way out: a client may have one before the server learns that it has left."""
        return self.engine.budget.held_bytes - self.service.traffic.unsent_bytes

    def is_at_rest(self):
        engine, pools = self.engine, self.engine.pools
        held = (engine.request_count, self.held_bytes, engine.scheduler.lane_count())
        return not any(held) and not any(pool.slots.busy for pool in pools)


@contextlib.asynccontextmanager
async def local_server(clock=None, *, retries=0, stream=True, wait=True, **settings):
    async with running(load_settings({"listen": "127.0.0.1:0", "drain_grace_seconds": 1} | settings), clock) as server:
        if wait:
            await server.warm
        async with AsyncClient(server.addresses[0], retries=retries, stream=stream) as client:
            yield LocalServer(server, client)


async def until(condition, seconds=30):
    """Wait for something that is on its way. Never proves that something does not happen."""
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.001)
