"""The Stream RPC as a client in another language would use it."""

import asyncio

import grpc
import numpy as np
import pytest

from batchloom_client import AsyncClient
from batchloom_proto import tensors
from batchloom_proto.v1 import batchloom_pb2 as pb
from batchloom_proto.v1.batchloom_pb2_grpc import BatchloomStub
from batchloom_server.transports.grpc import shared
from tests.checks import assert_top_k, scores
from tests.http2 import framed, raw_client
from tests.servers import local_server, until

ROW = pb.Tensor(dtype=pb.INT8, shape=[3], int_values=[5, 7, 6])
MIB = 2**20


def top_k(*tags, k=1, input=ROW, **fields):
    return pb.Calls(tags=tags, top_k=pb.TopKRequest(input=input, k=k), **fields)


def large_output(tag):
    """A few bytes in, 1 MiB out."""
    data = pb.Tensor(dtype=pb.INT8, shape=[1], int_values=[1])
    ids = pb.Tensor(dtype=pb.INT32, shape=[1], int_values=[MIB - 1])
    return pb.Calls(tags=[tag], segment_max=pb.SegmentMaxRequest(data=data, segment_ids=ids))


async def replies_to(target, *messages):
    async with grpc.aio.insecure_channel(target) as channel:
        responses = [response async for response in BatchloomStub(channel).Stream(iter(messages))]
    assert responses[0].welcome.max_message_bytes
    return {tag: replies for response in responses for replies in response.replies for tag in replies.tags}


async def test_each_call_of_a_message_has_its_own_status(default_server):
    two_rows = pb.Tensor(dtype=pb.INT8, shape=[3], int_values=[5, 7, 6, 9, 1, 2])
    calls = [
        top_k(1, 2, input=two_rows),
        top_k(3, k=4),
        top_k(4, 5),
        top_k(6, timeout_micros=[1, 1]),
        pb.Calls(tags=[7]),
        pb.Calls(tags=[8], call=pb.CallRequest(op="nope")),
        top_k(9, timeout_micros=[2**64 - 1]),
    ]
    replies = await replies_to(default_server.target, pb.StreamRequest(calls=calls, cancel=[12345]))
    assert {tag: reply.error.code for tag, reply in replies.items()} == {1: 0, 2: 0, 9: 0, 8: 5} | dict.fromkeys(
        range(3, 8), 3
    )
    assert list(replies[1].tags) == [1, 2]
    assert tensors.decode_packed(replies[1].outputs["values"], "values", 2).tolist() == [[7], [9]]


async def test_a_call_is_cancelled_or_expires_alone(padded_server):
    calls = [top_k(1), top_k(2), top_k(3, timeout_micros=[1])]
    replies = await replies_to(padded_server.target, pb.StreamRequest(calls=calls, cancel=[2]))
    assert [replies[tag].error.code for tag in (1, 2, 3)] == [0, 1, 4]


@pytest.mark.parametrize("garbage", [b"\xff" * 9, pb.StreamRequest(calls=[top_k()]).SerializeToString()])
async def test_a_message_that_cannot_be_answered_ends_the_stream_after_the_earlier_ones(padded_server, garbage):
    async with grpc.aio.insecure_channel(padded_server.target) as channel:
        rpc = channel.stream_stream(
            "/batchloom.v1.Batchloom/Stream", response_deserializer=pb.StreamResponse.FromString
        )()
        await rpc.write(pb.StreamRequest(calls=[top_k(1)]).SerializeToString())
        await rpc.write(garbage)
        answered = []
        with pytest.raises(grpc.aio.AioRpcError) as raised:
            async for response in rpc:
                answered += [tag for replies in response.replies for tag in replies.tags]
    assert (answered, raised.value.code()) == ([1], grpc.StatusCode.INVALID_ARGUMENT)


async def test_calls_that_come_before_an_entry_without_tags_in_its_message_are_answered(default_server):
    async with grpc.aio.insecure_channel(default_server.target) as channel:
        rpc, answered = BatchloomStub(channel).Stream(), []
        await rpc.write(pb.StreamRequest(calls=[top_k(1), top_k(), top_k(2)]))
        with pytest.raises(grpc.aio.AioRpcError, match="has 0 entries"):
            async for response in rpc:
                answered += [tag for replies in response.replies for tag in replies.tags]
    assert answered == [1]


async def test_a_client_that_stops_reading_stays_within_the_budget_and_stalls_nobody():
    count, x = 200, scores(1, 8)
    async with local_server(max_queued_bytes=64 * MIB) as server, grpc.aio.insecure_channel(server.target) as channel:
        rpc = BatchloomStub(channel).Stream()
        await rpc.write(pb.StreamRequest(calls=map(large_output, range(count))))
        await until(lambda: server.service.traffic.unsent_bytes > 16 * MIB)
        for _ in range(50):
            assert_top_k(await server.client.top_k(x, 2), x, 2)
            assert server.engine.budget.held_bytes <= 64 * MIB
        await rpc.done_writing()
        codes = {tag: each.error.code async for response in rpc for each in response.replies for tag in each.tags}
    assert sorted(codes) == list(range(count)) and set(codes.values()) == {0, 14}


async def test_large_answers_that_come_due_together_leave_room_for_a_small_request():
    async with local_server(max_queued_bytes=64 * MIB) as server, raw_client(server.target) as client:
        request = framed(large_output(0).segment_max.SerializeToString())
        with server.holding("segment_max"):
            for _ in range(200):
                client.call("/batchloom.v1.Batchloom/SegmentMax", request)
            await until(lambda: len(client.ended) + server.engine.request_count == 200)
        await until(lambda: not server.engine.request_count)
        assert 32 * MIB < server.engine.budget.held_bytes < 64 * MIB
        async with AsyncClient(server.target, stream=False, retries=0) as other:
            assert_top_k(await other.top_k(x := scores(1, 8), 2), x, 2)


async def test_a_client_that_never_reads_is_dropped(monkeypatch):
    monkeypatch.setattr(shared, "UNREAD_SECONDS", 0)
    monkeypatch.setattr(shared, "UNREAD_SECONDS_WHEN_FULL", 0)
    async with local_server() as server, grpc.aio.insecure_channel(server.target) as channel:
        rpc = BatchloomStub(channel).Stream()
        await rpc.write(pb.StreamRequest(calls=map(large_output, range(100))))
        await until(lambda: server.service.streams)
        await until(lambda: not server.service.streams and server.is_at_rest())


async def test_a_dropped_stream_takes_its_calls_out_of_the_queue():
    async with local_server(batch_timeout_micros=10**9) as server, grpc.aio.insecure_channel(server.target) as channel:
        rpc = BatchloomStub(channel).Stream()
        await rpc.write(pb.StreamRequest(calls=[top_k(1), top_k(1), top_k(2)]))
        await until(lambda: server.engine.request_count == 3)
        rpc.cancel()
        await until(server.is_at_rest)


async def test_replies_fit_a_stock_clients_four_mebibyte_limit(default_server):
    row = pb.Tensor(dtype=pb.INT8, shape=[4000], content=np.zeros(4000 * 500, np.int8).tobytes())
    replies = await replies_to(default_server.target, pb.StreamRequest(calls=[top_k(*range(500), k=4000, input=row)]))
    assert len(replies) == 500 and not any(reply.HasField("error") for reply in replies.values())


async def test_a_stock_retry_policy_gets_through_a_full_queue():
    policy = """{"methodConfig": [{"name": [{}], "retryPolicy": {"maxAttempts": 5, "initialBackoff": "100s",
        "maxBackoff": "100s", "backoffMultiplier": 1, "retryableStatusCodes": ["UNAVAILABLE"]}}]}"""
    async with local_server(max_queued_requests=1) as server:
        submit, attempts = server.engine.submit, []
        server.engine.budget.max_requests = 0

        def make_room_on_the_third(pack):
            attempts.append(pack)
            server.engine.budget.max_requests = len(attempts) // 3
            submit(pack)

        server.engine.submit = make_room_on_the_third
        async with grpc.aio.insecure_channel(server.target, [("grpc.service_config", policy)]) as channel:
            # Only pushback, overriding the policy's long back-off, can get it there in time.
            response = await asyncio.wait_for(BatchloomStub(channel).TopK(pb.TopKRequest(input=ROW, k=1)), 20)
    assert (len(attempts), list(response.indices.int_values)) == (3, [1])
