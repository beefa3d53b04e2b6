"""The servers that benchmarks/models.py compares, each reached by a client of its own."""

import asyncio
import base64
import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

import aiohttp
import environments
import grpc
import msgspec
import numpy as np
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from models_ops import Arrays
from models_workloads import ROOT, Request, Workload

from batchloom_client import AsyncClient

Send = Callable[[Request], Awaitable[Arrays]]
HERE = Path(__file__).resolve().parent
HOST = "127.0.0.1"
TIMEOUT_SECONDS = 120
_ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join([str(ROOT), str(HERE)]),
    "HF_HUB_OFFLINE": "1",  # The workload has already fetched the model.
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "DO_NOT_TRACK": "1",
    # batchloom tunes glibc's allocator for itself, so its peers get the same.
    "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(64 * 2**20),
}


@contextlib.asynccontextmanager
async def _listening(command: Callable[[int], list[str]], **env: str) -> AsyncIterator[int]:
    """Runs `command(port)` until the block ends, and yields the port once it accepts connections."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    with (
        tempfile.TemporaryDirectory() as directory,
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            command(port), cwd=directory, env=os.environ | _ENVIRONMENT | env, stdout=log, stderr=log
        ) as process,
    ):
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                while not _accepts(port):
                    if process.poll() is not None:
                        log.seek(0)
                        raise RuntimeError(f"{command(port)} ended:\n{log.read()[-2000:]}")
                    await asyncio.sleep(0.05)
            yield port
        finally:
            process.terminate()
            await asyncio.to_thread(process.wait)


def _accepts(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_toml(each)}" for key, each in value.items()) + "}"
    return json.dumps(value)


@contextlib.asynccontextmanager
async def batchloom(ops: dict[str, dict[str, Any]]) -> AsyncIterator[str]:
    """Yields the address of a ready server with these ops, and no other settings."""
    with tempfile.NamedTemporaryFile("w", suffix=".toml") as config:
        print("ops =", _toml(ops), file=config, flush=True)

        def command(port: int) -> list[str]:
            return [sys.executable, "-m", "batchloom_server", "serve", "--listen", f"{HOST}:{port}", *flags]

        flags = ["--config", config.name]
        async with _listening(command) as port:
            async with grpc.aio.insecure_channel(f"{HOST}:{port}") as channel:
                health: Any = HealthStub(channel)
                async with asyncio.timeout(TIMEOUT_SECONDS):
                    while (await health.Check(HealthCheckRequest())).status != HealthCheckResponse.SERVING:
                        await asyncio.sleep(0.05)
            yield f"{HOST}:{port}"


def connect(target: str) -> AsyncClient:
    """With no retries, a refusal cannot hide in the latencies."""
    return AsyncClient(target, retries=0)


def sender(client: AsyncClient, op: str, timeout: float = TIMEOUT_SECONDS) -> Send:
    async def send(request: Request) -> Arrays:
        return (await client.call(op, request.inputs, k=request.k, timeout=timeout)).outputs

    return send


@contextlib.asynccontextmanager
async def mosec(workload: Workload, batch_size: int) -> AsyncIterator[Send]:
    """`batch_size` is in requests."""

    def command(port: int) -> list[str]:
        flags = f"--address {HOST} --port {port} --timeout {TIMEOUT_SECONDS * 1000} --log-level error"
        return [sys.executable, str(HERE / "models_mosec.py"), *flags.split()]

    async with (
        _listening(command, MODEL_CLASS=workload.model, MAX_BATCH_SIZE=str(batch_size)) as port,
        aiohttp.ClientSession(f"http://{HOST}:{port}", raise_for_status=True) as session,
    ):

        async def send(request: Request) -> Arrays:
            body = msgspec.msgpack.encode({"inputs": request.inputs, "k": request.k})
            async with session.post("/inference", data=body) as response:
                reply = msgspec.msgpack.decode(await response.read())
            return {name: np.frombuffer(data, dtype).reshape(shape) for name, (dtype, shape, data) in reply.items()}

        yield send


@contextlib.asynccontextmanager
async def infinity(workload: Workload, batch_size: int) -> AsyncIterator[Send]:
    """`batch_size` is in rows."""

    def command(port: int) -> list[str]:
        flags = (
            f"v2 --model-id {workload.hub_name} --host {HOST} --port {port} --batch-size {batch_size} --engine torch"
            " --device cpu --dtype float32 --no-bettertransformer --no-model-warmup --log-level error"
        )
        return [str(environments.python("infinity").with_name("infinity_emb")), *flags.split()]

    async with (
        _listening(command, HF_HUB_OFFLINE="0") as port,
        aiohttp.ClientSession(f"http://{HOST}:{port}", raise_for_status=True) as session,
    ):

        async def embed(request: Request) -> Arrays:
            body = {"input": request.inputs["passage"], "encoding_format": "base64"}
            async with session.post("/embeddings", json=body) as response:
                rows = [base64.b64decode(row["embedding"]) for row in (await response.json())["data"]]
            return {"embedding": np.array([np.frombuffer(row, np.float32) for row in rows])}

        async def rerank(request: Request) -> Arrays:
            body = {"query": request.inputs["query"], "documents": request.inputs["passage"], "top_n": request.k}
            async with session.post("/rerank", json=body | {"raw_scores": True}) as response:
                return {"indices": np.array([result["index"] for result in (await response.json())["results"]])}

        yield rerank if "query" in workload.requests[0].inputs else embed
