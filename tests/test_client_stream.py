"""What the clients put on a stream, seen by a server that the test plays."""

import asyncio
import contextlib
import mmap
import sys

import grpc
import numpy as np
import pytest
from opentelemetry import trace

from batchloom_client import AsyncClient, Client
from batchloom_client.arguments import as_rows
from batchloom_client.forms import elements_of, form_of
from batchloom_proto import tensors
from batchloom_proto.v1 import batchloom_pb2 as pb
from batchloom_proto.v1 import batchloom_pb2_grpc
from tests.checks import DTYPES, awkward, refused


class Played(batchloom_pb2_grpc.BatchloomServicer):
    def __init__(self, welcome):
        self.entries, self.cancels, self.responses = asyncio.Queue(), asyncio.Queue(), asyncio.Queue()
        self.responses.put_nowait(pb.StreamResponse(welcome=welcome))

    async def Stream(self, requests, context):
        async def write():
            while True:
                await context.write(await self.responses.get())

        writer = asyncio.create_task(write())
        try:
            async for request in requests:
                for calls in request.calls:
                    self.entries.put_nowait(calls)
                for tag in request.cancel:
                    self.cancels.put_nowait(tag)
        finally:
            writer.cancel()

    def reply(self, *replies):
        self.responses.put_nowait(pb.StreamResponse(replies=replies))


@contextlib.asynccontextmanager
async def played(is_blocking, tracing=False, **welcome):
    """Yields the server, and a function that starts a `call`."""
    servicer, server = Played(pb.Welcome(max_message_bytes=2**26, **welcome)), grpc.aio.server()
    batchloom_pb2_grpc.add_BatchloomServicer_to_server(servicer, server)
    port = server.add_insecure_port("127.0.0.1:0")
    client = (Client if is_blocking else AsyncClient)(f"127.0.0.1:{port}", retries=0, tracing=tracing)
    await server.start()

    def start(*args, **options):
        call = asyncio.to_thread(client.call, *args, **options) if is_blocking else client.call(*args, **options)
        return asyncio.ensure_future(call)

    try:
        yield servicer, start
    finally:
        await (asyncio.to_thread(client.close) if is_blocking else client.close())
        await server.stop(None)


@pytest.mark.skipif(sys.platform != "linux", reason="the clients use shared memory on Linux only")
@pytest.mark.parametrize(("is_blocking", "is_cancelled"), [(False, False), (False, True), (True, False)])
async def test_an_abandoned_calls_block_is_untouched_until_the_server_has_replied(tmp_path, is_blocking, is_cancelled):
    path = tmp_path / f"batchloom-{'0' * 32}"
    with path.open("w+b") as file:
        async with played(is_blocking, region=str(path)) as (server, start):

            async def send(value, **options):
                call = start("op", {"x": np.full((1, 20_000), value, np.uint8)}, **options)
                entry = await server.entries.get()
                return call, entry.tags, entry.call.inputs["x"].shared_offsets[0]

            async def answered(value, *others):
                call, tags, offset = await send(value)
                server.reply(*others, pb.Replies(tags=tags, ids=[1]))
                await call
                return offset

            await answered(0)
            call, tags, offset = await send(1, timeout=None if is_cancelled else 0.3)
            if is_cancelled:
                call.cancel()
                assert await server.cancels.get() == tags[0]
            else:
                with refused("DEADLINE_EXCEEDED"):
                    await call
            assert await answered(2, pb.Replies(tags=tags, error=pb.Error(code=1))) != offset
            assert set(mmap.mmap(file.fileno(), 0)[offset : offset + 20_000]) == {1}
            assert await answered(3) == offset


@pytest.mark.parametrize("is_blocking", [False, True])
async def test_rows_of_different_lengths_and_scalars_go_out_and_come_back(is_blocking):
    inputs = {"ids": [[1, 2, 3], [], np.array([4])], "query": "é", "heat": 0.5, "seed": 7}
    async with played(is_blocking) as (server, start):
        calls = [start("op", inputs, outputs=["ids"]) for _ in range(2)]
        for _ in calls:
            entry = await server.entries.get()
            sent = entry.call.inputs
            assert (len(entry.tags), entry.call.outputs, sent["ids"].shape) == (1, ["ids"], [3, -1])
            scalars = {name: tensors.decode(sent[name], name).tolist() for name in ("query", "heat", "seed")}
            assert scalars == {"query": "é".encode(), "heat": 0.5, "seed": 7}
            receipt = pb.Receipt(target_size=8, length=4, padded_length=9)
            server.reply(pb.Replies(tags=entry.tags, ids=[1], outputs={"ids": sent["ids"]}, receipts=[receipt]))
        for result in await asyncio.gather(*calls):
            rows, (receipt,) = result.outputs["ids"], result.receipts
            assert [row.tolist() for row in rows] == [[1, 2, 3], [], [4]] and rows[0].dtype == np.int64
            assert (receipt.target_size, receipt.length, receipt.padded_length) == (8, 4, 9)


@pytest.mark.parametrize("is_blocking", [False, True])
async def test_a_reply_that_cannot_be_read_ends_its_calls(is_blocking):
    async with played(is_blocking) as (server, start):
        call = start("op", {"x": [1]})
        short = pb.Tensor(dtype=pb.INT64, shape=[9], content=b"1")
        server.reply(pb.Replies(tags=(await server.entries.get()).tags, ids=[1], outputs={"y": short}))
        with refused("UNAVAILABLE", "could not be read"):
            await call


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"inputs": {"x": [np.zeros((1, 2)), np.zeros((2, 3))]}}, "only their first dimension may differ"),
        ({"inputs": {"x": [[1], [2, None]]}}, "x[1] holds"),
        ({"inputs": {"x": [[1], 2]}}, "x cannot be read"),
        ({"inputs": {"x": [1]}, "outputs": "y"}, "must be a list of names"),
        ({"inputs": {1: [1]}}, "an input's name"),
    ],
)
async def test_what_call_refuses(client, options, words):
    with refused("INVALID_ARGUMENT", words):
        await client.call("op", **options)


def test_a_framed_request_is_the_message_that_protobuf_would_make():
    rng = np.random.default_rng(0)

    def random_input():
        dtype, kind = DTYPES[rng.integers(len(DTYPES))], rng.integers(4)
        if kind == 0:
            return [rng.bytes(rng.integers(200)) for _ in range(rng.integers(1, 4))]
        if kind == 1:
            return [awkward(rng, dtype, (length, 2)) for length in rng.permutation(70)[:3]]
        return awkward(rng, dtype, tuple(rng.integers(0, 40, rng.integers(4))))

    for _ in range(200):
        arrays = {"n" * int(rng.integers(200)): as_rows(random_input(), "x") for _ in range(rng.integers(4))}
        plain = pb.CallRequest(op="op", k=3, outputs=["y"], batching_queue="q", priority=pb.LOW)
        for name, array in arrays.items():
            tensors.encode(plain.inputs[name], array)
        specs = [part for name, array in arrays.items() for part in (name, array.dtype, array.shape)]
        form = form_of("call", "op", 3, ("y",), "q", "low", *specs)
        size, pieces = form.encode([elements_of([array]) for array in arrays.values()])
        assert size == len(b"".join(pieces)) and pb.CallRequest.FromString(b"".join(pieces)) == plain


async def test_the_whole_trace_context_is_sent():
    span = trace.SpanContext(1, 2, False, trace.TraceFlags(1), trace.TraceState([("vendor", "state")]))
    async with played(False, tracing=True) as (server, start):
        with trace.use_span(trace.NonRecordingSpan(span)):
            call = start("op", {"x": [1]})
        entry = await server.entries.get()
        call.cancel()
    assert (entry.traceparent, entry.tracestate) == (f"00-{1:032x}-{2:016x}-01", "vendor=state")
