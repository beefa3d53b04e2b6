"""Triton's ModelStreamInfer."""

import asyncio

import grpc
import numpy as np
import pytest

from batchloom_proto.compat import v2
from batchloom_server.api.v2 import infer
from tests.checks import scores
from tests.foreign import assert_top_k_outputs, foreign_client
from tests.servers import FakeClock, local_server, until

ROW = scores(1, 4)


def top_k(id, x=ROW, k=2):
    return v2.infer_request("top_k", {"input": x}, {"k": k}, id)


def segment_max(id, segment=0):
    return v2.infer_request("segment_max", {"data": ROW, "segment_ids": np.array([segment])}, id=id)


def summary(reply):
    return reply.infer_response.id, reply.error_message.partition(":")[0]


async def test_each_reply_is_its_own_requests(padded_server):
    asked = [(str(n % 7), scores(1 + n % 9, 4 + n % 2, seed=n), n % 6) for n in range(600)]
    async with foreign_client(padded_server) as foreign:
        replies = [reply async for reply in foreign.stream([top_k(*each) for each in asked])]
    for (id, x, k), reply in zip(asked, replies, strict=True):
        assert summary(reply) == (id, "INVALID_ARGUMENT" if k > x.shape[1] else "")
        assert v2.parameters_of(reply.infer_response)["triton_final_response"] is True
        if not reply.error_message:
            assert_top_k_outputs(v2.outputs_of(reply.infer_response), x, k)


async def test_replies_wait_for_earlier_ones_but_requests_do_not():
    requests = [top_k("slow"), top_k("bad", k=9), b"\xff", segment_max("negative", -1), segment_max("quick")]
    async with local_server(num_batch_threads=2) as server, foreign_client(server) as foreign:
        with server.holding():
            stream = foreign.stream(requests)
            while not (await foreign.call("ModelStatistics", name="segment_max")).model_stats[0].execution_count:
                await asyncio.sleep(0.001)
        bad = "INVALID_ARGUMENT"
        want = [("slow", ""), ("bad", bad), ("", bad), ("negative", bad), ("quick", "")]
        assert [summary(reply) async for reply in stream] == want
        await until(server.is_at_rest)


async def test_a_header_makes_an_error_end_the_stream_in_its_turn():
    async with local_server() as server, foreign_client(server) as foreign:
        # grpc.aio replaces a stream's status with INTERNAL if a write comes after its end, so the end is held back.
        with server.holding():
            stream = foreign.stream(metadata=[("triton_grpc_error", "true")])
            for request in (top_k("good"), top_k("bad", k=9), top_k("later")):
                await stream.write(request)
        assert summary(await stream.read()) == ("good", "")
        assert await stream.code() is grpc.StatusCode.INVALID_ARGUMENT
        assert "k=9" in await stream.details()


@pytest.mark.parametrize("k", [1, 9], ids=["answers", "refusals"])
async def test_a_stream_whose_replies_pile_up_is_not_read(monkeypatch, k):
    monkeypatch.setattr(infer, "MAX_WAITING_BYTES", 1000)
    async with local_server(num_batch_threads=2) as server, foreign_client(server) as foreign:

        def taken():
            own = server.service.statistics.of["top_k"]
            return own.failed.count + own.succeeded.count

        with server.holding("segment_max"):
            stream = foreign.stream()
            await stream.write(segment_max("first"))
            for _ in range(60):
                await stream.write(top_k("", k=k))
                await foreign.call("ServerLive")
            assert 2 <= taken() < 30
        await stream.done_writing()
        assert len([reply async for reply in stream]) == 61
        await until(server.is_at_rest)


async def test_cancelling_the_stream_frees_its_requests():
    async with local_server(FakeClock(), batch_timeout_micros=1000) as server, foreign_client(server) as foreign:
        stream = foreign.stream()
        for id in "abc":
            await stream.write(top_k(id))
        await until(lambda: server.engine.request_count == 3)
        stream.cancel()
        await until(server.is_at_rest)


async def test_drain_answers_what_was_admitted_and_then_ends_the_stream():
    async with local_server(FakeClock(), batch_timeout_micros=1000) as server, foreign_client(server) as foreign:
        stream = foreign.stream()
        await stream.write(top_k("admitted"))
        await until(lambda: server.engine.request_count)
        await server.service.drain()
        assert v2.parameters_of((await stream.read()).infer_response)["reason"] == "DRAIN"
        assert await stream.code() is grpc.StatusCode.UNAVAILABLE
        assert await foreign.stream().code() is grpc.StatusCode.UNAVAILABLE
