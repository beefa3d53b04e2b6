import asyncio
import contextlib
import os
import sys
from pathlib import Path

import grpc
import numpy as np
import pytest

from batchloom_client import shared_memory
from batchloom_proto import tensors
from batchloom_proto.v1 import batchloom_pb2 as pb
from batchloom_proto.v1.batchloom_pb2_grpc import BatchloomStub
from tests.checks import DTYPES, assert_segment_max, assert_top_k, awkward, scores
from tests.servers import local_server, until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the clients use shared memory on Linux only")
WIDE = scores(3, 20_000)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("regions")


@pytest.fixture(scope="module")
def server(launch, directory):
    with launch(shared_memory_dir=directory, allowed_batch_sizes="2,5", max_enqueued_batches=1000) as server:
        yield server


@pytest.fixture
def writes(monkeypatch):
    """The offsets of the blocks that clients have written to shared memory."""
    blocks, write = [], shared_memory.Region.write
    monkeypatch.setattr(shared_memory.Region, "write", lambda *args: blocks.append(write(*args)) or blocks[-1])
    return blocks


def open_regions(pid, directory):
    links = []
    for entry in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            links.append(os.readlink(entry))
    return [link for link in links if link.startswith(str(directory))]


async def test_large_inputs_go_through_shared_memory_and_nothing_is_left(server, directory, writes):
    rng = np.random.default_rng(0)
    inputs = [awkward(rng, dtype, (rows, 17_001)) for dtype in DTYPES for rows in (1, 1, 7)]
    ids = [np.arange(len(x)) // 3 for x in inputs]
    async with server.client() as client:
        for x, result in zip(inputs, await asyncio.gather(*(client.top_k(x, 9) for x in inputs))):
            assert_top_k(result, x, 9)
        for x, own, result in zip(inputs, ids, await asyncio.gather(*map(client.segment_max, inputs, ids))):
            assert_segment_max(result, x, own)
        await client.top_k(scores(1, 100), 1)
        assert client.uses_shared_memory and len(writes) == 2 * len(inputs) and None not in writes
        assert not list(directory.iterdir()) and open_regions(os.getpid(), directory)
    await until(lambda: not open_regions(os.getpid(), directory))


async def test_a_region_is_freed_with_its_stream(tmp_path):
    async with local_server(shared_memory_dir=str(tmp_path)) as server:
        await server.client.top_k(WIDE, 1)
        await server.client.close()
        await until(lambda: not open_regions(os.getpid(), tmp_path))


async def test_the_socket_serves_when_the_directory_is_out_of_reach(server, directory, tmp_path, writes):
    async with server.client(shared_memory=tmp_path) as client:
        assert_top_k(await client.top_k(WIDE, 5), WIDE, 5)
        assert not writes and not client.uses_shared_memory and not list(directory.iterdir())


async def test_the_socket_serves_when_the_directory_is_full(server, monkeypatch, writes):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", full)
    async with server.client() as client:
        for result in await asyncio.gather(*(client.top_k(WIDE, 5) for _ in range(20))):
            assert_top_k(result, WIDE, 5)
    assert set(writes) == {None}


async def open_stream(channel):
    rpc = BatchloomStub(channel).Stream(metadata=[("batchloom-shared-memory", "1")])
    return rpc, Path((await rpc.read()).welcome.region)


def shared(dtype, shape, *offsets):
    return pb.Tensor(dtype=dtype, shape=shape, shared_offsets=offsets)


async def test_an_abandoned_region_is_removed(server):
    async with grpc.aio.insecure_channel(server.target) as channel:
        _, region = await open_stream(channel)
        assert region.stat().st_mode & 0o777 == 0o660
    await until(lambda: not region.exists())


@pytest.mark.parametrize(
    ("tensor", "code"),
    [
        (shared(pb.INT8, [4], 2**64 - 1), 3),
        (shared(pb.INT8, [4], 0, 0), 3),
        (shared(pb.STRING, [4], 0), 3),
        (shared(pb.INT8, [2**40], 0), 8),
    ],
)
async def test_a_bad_reference_is_refused(server, tensor, code):
    async with grpc.aio.insecure_channel(server.target) as channel:
        rpc, region = await open_stream(channel)
        region.write_bytes(bytes(4))
        await rpc.write(pb.StreamRequest(calls=[pb.Calls(tags=[1], top_k=pb.TopKRequest(input=tensor, k=1))]))
        assert (await rpc.read()).replies[0].error.code == code


@pytest.mark.parametrize("bad", [40, 2**63 - 1, 2**64 - 1])
async def test_a_bad_offset_among_good_ones_fails_alone(server, bad):
    x = scores(3, 4)
    request = pb.TopKRequest(input=shared(pb.FLOAT32, [4], 32, 0, bad, 16, 0), k=1)
    outcomes = {}
    async with grpc.aio.insecure_channel(server.target) as channel:
        rpc, region = await open_stream(channel)
        region.write_bytes(x.tobytes())
        await rpc.write(pb.StreamRequest(calls=[pb.Calls(tags=range(5), top_k=request)]))
        while len(outcomes) < 5:
            for replies in (await rpc.read()).replies:
                if replies.HasField("error"):
                    outcomes |= dict.fromkeys(replies.tags, "past the end" in replies.error.message)
                else:
                    outcomes |= zip(replies.tags, np.frombuffer(replies.outputs["values"].content, np.float32))
    assert outcomes == {0: x[2].max(), 1: x[0].max(), 2: True, 3: x[1].max(), 4: x[0].max()}


async def test_tampering_with_a_queued_request_harms_only_that_request(tmp_path):
    data, ids = scores(4, 3), np.array([0, 0, 1, 1], np.int64)
    request = pb.SegmentMaxRequest(segment_ids=shared(pb.INT64, [4], 0), data=shared(pb.FLOAT32, [4, 3], 32))
    settings = {"shared_memory_dir": str(tmp_path), "max_batch_size": 12, "batch_timeout_micros": 10**9}
    async with local_server(**settings) as server, grpc.aio.insecure_channel(server.target) as channel:
        (truncator, truncated), (rewriter, rewritten) = streams = [await open_stream(channel) for _ in range(2)]
        for rpc, region in streams:
            region.write_bytes(ids.tobytes() + data.tobytes())
            await rpc.write(pb.StreamRequest(calls=[pb.Calls(tags=[1], segment_max=request)]))
        await until(lambda: server.engine.request_count == 2)
        os.truncate(truncated, 40)
        rewritten.write_bytes((2**50 - ids).tobytes() + data.tobytes())

        neighbour = await server.client.segment_max(-data, ids)
        assert_segment_max(neighbour, -data, ids)
        assert neighbour.receipts[0].reason == "full"  # So it left with both of them.
        assert "past the end" in (await truncator.read()).replies[0].error.message
        output = tensors.decode((await rewriter.read()).replies[0].outputs["output"], "output")
        assert output.tolist() == data.reshape(2, 2, 3).max(1).tolist()  # By the ids that were validated.
