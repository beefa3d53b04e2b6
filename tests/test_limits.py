"""Large requests are answered, and malformed or oversized ones refused, by a server that carries on."""

import asyncio

import grpc
import numpy as np
import pytest

from batchloom_proto.v1 import batchloom_pb2 as pb
from batchloom_proto.v1.batchloom_pb2_grpc import BatchloomStub
from tests.checks import assert_segment_max, assert_top_k, refused, scores
from tests.servers import local_server

X = scores(2, 8)
MIB = 2**20


@pytest.fixture
async def channel(default_server):
    async with grpc.aio.insecure_channel(default_server.target) as channel:
        yield channel


@pytest.mark.parametrize("stream", [True, False])
async def test_large_requests_need_no_settings(default_server, stream):
    tall, data = scores(100_000, 16), scores(1_000_000, 8)
    ids = np.sort(np.random.default_rng(0).integers(0, 5000, len(data)))
    wide = np.arange(16 * MIB, dtype=np.int32)
    async with default_server.client(stream=stream, retries=0) as client:
        assert_top_k(await client.top_k(tall, 3), tall, 3)
        assert_segment_max(await client.segment_max(data, ids), data, ids)
        assert (await client.top_k(wide, 2)).indices.tolist() == [16 * MIB - 1, 16 * MIB - 2]
        echoed = await client.segment_max(wide[: 4 * MIB].reshape(4, -1), [0, 1, 2, 3])
        assert echoed.output.tobytes() == wide[: 4 * MIB].tobytes()


@pytest.mark.parametrize("shape", [(1, 1000), (1, 50257), (256, 64)], ids=["small", "large", "segment"])
async def test_the_defaults_hold_a_thousand_waiting_calls(shape):
    x, op = scores(*shape), "segment_max" if shape[0] > 1 else "top_k"
    async with local_server() as server:
        with server.holding(op):
            argument = np.arange(256) // 16 if op == "segment_max" else 50
            calls = [asyncio.ensure_future(getattr(server.client, op)(x, argument)) for _ in range(1000)]
            while server.engine.request_count < 1000 and not any(call.done() for call in calls):
                await asyncio.sleep(0.01)
        assert len(await asyncio.gather(*calls)) == 1000


@pytest.mark.parametrize("last_id", [2**40, 2**60, 2**63 - 1])
@pytest.mark.parametrize("width", [8, 0])
async def test_a_huge_segment_id_is_refused(client, last_id, width):
    with refused("RESOURCE_EXHAUSTED", "--max-message-bytes"):
        await client.segment_max(X[:, :width], [0, last_id])
    with refused("INVALID_ARGUMENT", "must not decrease"):
        await client.segment_max(X[:, :width], [last_id, 0])


def tensor(dtype=pb.FLOAT32, shape=(2,), **elements):
    return pb.Tensor(dtype=dtype, shape=shape, **elements)


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (tensor(shape=[2, 8], content=bytes(63)), "has 63 bytes, but float32 [2, 8] needs 64"),
        (tensor(shape=[2**20, 2**20], content=bytes(4)), "has 4 bytes"),
        (tensor(shape=[2**40, 2**40, 0]), "multiply to less than"),
        (tensor(shape=[-1, -4], content=bytes(16)), "must not be negative"),
        (tensor(shape=[1] * 40, content=bytes(4)), "rank 40"),
        (pb.Tensor(), "is missing or has no dtype"),
        (tensor(dtype=99), "has dtype 99"),
        (tensor(pb.BOOL, content=bytes(2)), "is bool"),
        (tensor(float_values=[1, 2, 3]), "has 3 float_values"),
        (tensor(float_values=[1, 2], content=bytes(8)), "sets content and float_values"),
        (tensor(pb.INT8, int_values=[1, 128]), "128, which does not fit int8"),
        (tensor(pb.UINT8, int_values=[1, -1]), "-1, which does not fit uint8"),
        (tensor(pb.INT32, float_values=[1, 2]), "set only int_values"),
        (tensor(shared_offsets=[0]), "shared-memory region"),
    ],
)
async def test_a_malformed_tensor_is_named(channel, client, bad, words):
    with pytest.raises(grpc.aio.AioRpcError) as raised:
        await BatchloomStub(channel).TopK(pb.TopKRequest(input=bad, k=1))
    assert raised.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert raised.value.details().startswith("input ") and words in raised.value.details()
    assert_top_k(await client.top_k(X, 1), X, 1)


@pytest.mark.parametrize("method", ["TopK", "SegmentMax", "Call", "Batch", "Unbatch", "UnbatchGrad"])
async def test_bytes_that_are_no_message_are_refused(channel, method):
    with pytest.raises(grpc.aio.AioRpcError, match=f"not a valid batchloom.v1.{method}Request") as raised:
        await channel.unary_unary(f"/batchloom.v1.Batchloom/{method}")(b"\xff" * 20)
    assert raised.value.code() is grpc.StatusCode.INVALID_ARGUMENT


async def test_k_is_required(channel):
    with pytest.raises(grpc.aio.AioRpcError, match="k is missing"):
        await BatchloomStub(channel).TopK(pb.TopKRequest(input=tensor(float_values=[1, 2])))


async def test_typed_values_are_answered_with_typed_values(channel):
    request = pb.TopKRequest(input=tensor(pb.BFLOAT16, [4], float_values=[1, 4, 2.5, 3]), k=2)
    response = await BatchloomStub(channel).TopK(request)
    assert (response.values.float_values, response.indices.int_values) == ([4, 3], [1, 3])
    assert response.batch_index.int_values == [response.id, 0, 1]


@pytest.mark.parametrize("stream", [True, False])
async def test_limits_name_their_flag_and_spare_the_neighbours(launch, stream):
    with launch(max_message_bytes=MIB, max_queued_bytes=3 * MIB // 2) as server:
        async with server.client(stream=stream) as client:
            at_limit = np.zeros(MIB, np.int8)
            neighbour, *errors = await asyncio.gather(
                client.top_k(at_limit, 1),
                client.top_k(np.zeros(MIB + 1, np.int8), 1),
                client.top_k(np.zeros(5 * MIB, np.int8), 1),
                client.top_k(at_limit, MIB // 2),
                client.top_k(at_limit, MIB // 6),
                return_exceptions=True,
            )
    assert neighbour.indices.tolist() == [0]
    for error, flag in zip(errors, ["--max-message-bytes"] * 3 + ["--max-queued-bytes"], strict=True):
        assert error.code.name == "RESOURCE_EXHAUSTED" and flag in error.message


async def test_padding_cannot_blow_up_a_batch():
    async with local_server(allowed_batch_sizes=[4, 10**6], max_message_bytes=MIB, max_queued_bytes=2 * MIB) as server:
        x = scores(9, 1000)
        result = await server.client.top_k(x, 1)
        assert [receipt.padded_size for receipt in result.receipts] == [4, 4, 4]
        assert_top_k(result, x, 1)
        with refused("RESOURCE_EXHAUSTED", "a batch of 4 such rows", "--max-queued-bytes"):
            await server.client.top_k(np.zeros(MIB, np.int8), 1)


@pytest.mark.parametrize(
    ("setting", "flag"),
    [({"max_queued_requests": 2}, "--max-queued-requests"), ({"max_queued_bytes": 200}, "--max-queued-bytes")],
)
async def test_a_full_server_pushes_back_and_recovers(setting, flag):
    async with local_server(**setting) as server:
        with server.holding():
            admitted = [await server.queue(server.client.top_k(X, 1)) for _ in range(2)]
            with refused("UNAVAILABLE", flag) as raised:
                await server.client.top_k(X, 1)
        assert raised.value.pushback_ms > 0
        await asyncio.gather(*admitted)
        assert_top_k(await server.client.top_k(X, 1), X, 1)
