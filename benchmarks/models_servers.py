"""The servers that benchmarks/models.py compares, each started on one core and reached by a client of its own."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

import aiohttp
import msgspec
import numpy as np
from models_workloads import Outputs, Request, Workload

from batchloom_client import AsyncClient

Send = Callable[[Request], Awaitable[Outputs]]
HOST = "127.0.0.1"
TIMEOUT_SECONDS = 300  # A first request waits for the model to load, and perhaps for the kernels to compile.


@contextlib.asynccontextmanager
async def _listening(command: Callable[[int], list[str]], cwd: Path, core: int, **env: str) -> AsyncIterator[int]:
    """Runs `command(port)` until the block ends, and yields the port once it accepts connections."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    arguments = ["taskset", "-c", str(core), sys.executable, *command(port)]
    with subprocess.Popen(arguments, cwd=cwd, env=os.environ | env) as process:
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                while not _accepts(port):
                    if process.poll() is not None:
                        raise RuntimeError(f"{arguments} ended with status {process.returncode}")
                    await asyncio.sleep(0.05)
            yield port
        finally:
            process.terminate()


def _accepts(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


@contextlib.asynccontextmanager
async def batchloom(workload: Workload, core: int, **overrides: int) -> AsyncIterator[Send]:
    """With the example's own settings, apart from `overrides`."""
    settings = workload.op | overrides
    op = ",".join([f"example={settings.pop('function')}", *(f"{key}={value}" for key, value in settings.items())])

    def command(port: int) -> list[str]:
        return ["-m", "batchloom_server", "serve", "--listen", f"{HOST}:{port}", "--log-level", "warning", "--op", op]

    # With no retries, a refusal ends the run instead of hiding in the latencies.
    async with _listening(command, workload.example, core) as port, AsyncClient(f"{HOST}:{port}", retries=0) as client:

        async def send(request: Request) -> Outputs:
            result = await client.call(
                "example", request.inputs, k=request.k, segment_ids=request.segment_ids, timeout=TIMEOUT_SECONDS
            )
            return result.outputs

        yield send


@contextlib.asynccontextmanager
async def mosec(workload: Workload, core: int, batch_size: int) -> AsyncIterator[Send]:
    def command(port: int) -> list[str]:
        script = Path(__file__).resolve().with_name("models_mosec.py")
        flags = f"--address {HOST} --port {port} --timeout {TIMEOUT_SECONDS * 1000} --log-level error"
        return [str(script), *flags.split()]

    env = {
        "EXAMPLE_OP": json.dumps(workload.op),
        "MAX_BATCH_SIZE": str(batch_size),
        # batchloom tunes glibc's allocator for itself, so mosec gets the same.
        "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
        "MALLOC_TRIM_THRESHOLD_": str(64 * 2**20),
    }
    async with (
        _listening(command, workload.example, core, **env) as port,
        aiohttp.ClientSession(f"http://{HOST}:{port}", raise_for_status=True) as session,
    ):

        async def send(request: Request) -> Outputs:
            body = {"inputs": request.inputs, "k": request.k, "segment_ids": request.segment_ids}
            async with session.post("/inference", data=msgspec.msgpack.encode(body)) as response:
                reply = msgspec.msgpack.decode(await response.read())
            return {name: np.frombuffer(data, dtype).reshape(shape) for name, (dtype, shape, data) in reply.items()}

        yield send
