"""A long mix of good, bad, cancelled, hurried and cut-off requests: no wrong answer, flat memory, nothing left."""

import asyncio
import contextlib
import gc
import os
import random
import re
import tempfile
import time
from collections import Counter

import click
import numpy as np
import psutil
import uvloop

from batchloom_client import AsyncClient, BatchloomError
from tests.servers import ServerProcess
from tests.stress.traffic import Case, mixed_cases

MIB = 2**20
_GAUGES = ["queued_requests", "queued_rows", "queued_bytes", "rendezvous_bytes", "lanes", "busy_workers"]
_GAUGES += ["open_streams", "unread_calls", "unsent_bytes"]
_BAD = [
    Case("top_k", (np.zeros((1, 100), np.float32), 101), {}),
    Case("segment_max", (np.zeros((4, 32), np.float32), np.array([0, 2, 1, 3])), {}),
    Case("segment_max", (np.zeros((300, 32), np.float32), np.arange(300) - 1), {}),
    Case("segment_max", (np.zeros((4, 32), np.float32), np.array([0, 1, 2, 2**60])), {}),
]
_ALLOWED = {
    "good": {"right"},
    "bad": {"INVALID_ARGUMENT", "RESOURCE_EXHAUSTED"},
    "cancelled": {"right", "cancelled"},
    "hurried": {"right", "DEADLINE_EXCEEDED"},
    "cut off": {"right", "UNAVAILABLE", "CANCELLED"},
    "unbatch": {"right", "DEADLINE_EXCEEDED"},
}


@contextlib.asynccontextmanager
async def unreliable_relay(target):
    """An address that passes bytes to and from `target`, and cuts each connection short at a random byte."""
    host, port = target.split(":")

    async def relay(reader, writer):
        server_reader, server_writer = await asyncio.open_connection(host, port)

        async def copy(source, sink):
            left = random.randrange(2 * MIB)
            with contextlib.suppress(OSError, RuntimeError):
                while left and (data := await source.read(left)):
                    sink.write(data)
                    left -= len(data)
            writer.transport.abort()
            server_writer.transport.abort()

        await asyncio.gather(copy(reader, server_writer), copy(server_reader, writer))

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"


class Soak:
    def __init__(self, requests):
        self.outcomes, self.sent = Counter(), 0
        self._requests, self._cases = requests, mixed_cases(large_every=20)

    async def _record(self, kind, call, is_right):
        self.sent += 1
        try:
            outcome = "right" if is_right(await call) else "WRONG"
        except BatchloomError as error:
            outcome = error.code.name if error.code.name in _ALLOWED[kind] else str(error)
        except asyncio.CancelledError:
            if asyncio.current_task().cancelling():
                raise
            outcome = "cancelled"
        self.outcomes[kind, outcome] += 1

    async def mixed(self, client):
        while self.sent < self._requests:
            (kind,) = random.choices(["good", "bad", "cancelled", "hurried"], [70, 10, 10, 10])
            case = random.choice(_BAD if kind == "bad" else self._cases)
            timeout = random.uniform(0.0001, 0.003) if kind == "hurried" else 60
            call = case.send(client, timeout=timeout, priority=random.choice(["high", "high", "low"]))
            if kind == "cancelled":
                call = asyncio.ensure_future(call)
                asyncio.get_running_loop().call_later(random.uniform(0, 0.01), call.cancel)
            await self._record(kind, call, lambda result: kind != "bad" and case.is_answered_by(result))  # noqa: B023

    async def cut_off(self, target, directory):
        """Short-lived clients, each closed with calls in flight."""
        while self.sent < self._requests:
            async with AsyncClient(target, retries=0, stream=random.random() < 0.7, shared_memory=directory) as client:
                cases = random.sample(self._cases, 50)
                calls = asyncio.gather(*(self._record("cut off", c.send(client), c.is_answered_by) for c in cases))
                await asyncio.wait([calls], timeout=random.uniform(0, 0.3))
            await calls

    async def unbatch(self, client):
        """Some members never come for their rows, and some leaders never bring them."""

        async def step(x):
            batch = await client.batch([x], shared_name="soak", max_batch_size=4, batch_timeout_micros=5000)
            if random.random() < 0.1:
                return x
            (joined,) = batch.batched_tensors
            return await client.unbatch(joined, batch.batch_index, batch.id, shared_name="soak", timeout_micros=50_000)

        while self.sent < self._requests:
            x = np.full((1, 8), random.random())
            await self._record("unbatch", step(x), lambda mine: np.array_equal(mine, x))  # noqa: B023


async def soak(server, directory, requests, callers_each):
    run, process, resident = Soak(requests), psutil.Process(server.process.pid), []
    tcp, unix = server.targets
    descriptors, began = process.num_fds(), time.monotonic()
    async with contextlib.AsyncExitStack() as stack:
        relay = await stack.enter_async_context(unreliable_relay(tcp))
        streamed, shared, unary = [
            await stack.enter_async_context(client)
            for client in (AsyncClient(tcp, shared_memory=False), AsyncClient(unix), AsyncClient(tcp, stream=False))
        ]
        callers = asyncio.gather(
            *(run.mixed(client) for client in [streamed, shared] * callers_each + [unary] * 4),
            *(run.cut_off(target, shared_memory) for target, shared_memory in ((relay, False), (unix, directory))),
            *(run.unbatch(unary) for _ in range(3)),
        )
        for tenth in range(1, 11):
            samples = [process.memory_info().rss]
            while run.sent < requests * tenth // 10 and not callers.done():
                await asyncio.sleep(0.1)
                samples.append(process.memory_info().rss)
            resident.append(np.median(samples) / MIB)
            print(f"{time.monotonic() - began:.0f} s: {run.sent} requests, {resident[-1]:.0f} MiB", flush=True)
        await callers
    for (kind, outcome), count in sorted(run.outcomes.items()):
        print(f"{count:9} {kind}: {outcome}")

    def left_over():
        held = {name: server.metric(name) for name in _GAUGES} | {"files": len(os.listdir(directory)) - 1}
        # The metrics request itself may still hold a descriptor or two.
        return {
            name: x for name, x in (held | {"descriptors": max(0, process.num_fds() - descriptors - 2)}).items() if x
        }

    gc.collect()  # gRPC keeps a closed channel's connection until this process has freed its calls.
    for _ in range(100):
        if not left_over():
            break
        await asyncio.sleep(0.1)
    assert not left_over(), left_over()
    assert all(outcome in _ALLOWED[kind] for kind, outcome in run.outcomes), "an outcome above is not allowed"
    assert resident[-1] <= 1.05 * max(resident[2:5]), "memory grew in the second half"
    assert server.stop() == 0 and not re.search("WARNING|ERROR|Traceback", server.log), server.log


@click.command(help=__doc__)
@click.option("--requests", default=1_000_000, show_default=True)
@click.option("--callers", default=500, show_default=True, help="On each stream. With few, deadlines fall mid-batch.")
def main(requests, callers):
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as directory,
        ServerProcess(
            listen=["127.0.0.1:0", f"unix:{directory}/socket"], http_listen="127.0.0.1:0", shared_memory_dir=directory
        ) as server,
    ):
        uvloop.run(soak(server, directory, requests, callers))


if __name__ == "__main__":
    main()
