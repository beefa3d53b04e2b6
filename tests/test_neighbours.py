"""A large, slow, failing or abandoned request to an op of the user's harms only itself."""

import asyncio
import threading
from collections import Counter

import grpc
import numpy as np
import pytest

from batchloom_client import AsyncClient, BatchloomError
from batchloom_proto.v1 import batchloom_pb2 as pb
from batchloom_proto.v1.batchloom_pb2_grpc import BatchloomStub
from tests import functions
from tests.checks import assert_identical, assert_top_k, refused, scores
from tests.functions import POISON, STALL
from tests.servers import FakeClock, local_server, until

MIB = 2**20


def echo(x):
    return {"y": x}


def times_run(path):
    return Counter(np.fromfile(path, np.int64).tolist())


def random_op(rng, seed, path):
    sizes = sorted({int(size) for size in rng.integers(2, 20, 3)})
    return {
        "function": "tests.functions:Recorder",
        "args": {"path": str(path)},
        "workers": "process" if seed % 4 == 3 else "thread",
        "side_effects": seed % 3 != 0,
        "num_batch_threads": int(rng.integers(1, 4)),
        "batch_timeout_micros": int(rng.choice([0, 0, 1000])),
        **([{}, {"max_batch_size": sizes[-1]}, {"allowed_batch_sizes": sizes}][seed // 4 % 3]),
    }


@pytest.mark.parametrize("seed", range(12))
async def test_random_mixes_get_their_solo_answers_and_side_effects_happen_once(tmp_path, seed):
    rng, path = np.random.default_rng(seed), tmp_path / "ran"
    op, requests, serial = random_op(rng, seed, path), [], 0
    for _ in range(160):
        # The wide ones are large enough to go through shared memory.
        x = rng.integers(100, size=(int(rng.choice([1, 1, 1, 2, 3, 70])), int(rng.choice([2, 2, 4096]))))
        x[:, 0], serial = np.arange(serial, serial + len(x)), serial + len(x)
        if seed % 2 and rng.random() < 0.03:
            x[rng.integers(len(x)), 1] = POISON
        requests.append((x, float(rng.uniform(0.001, 0.03)) if rng.random() < 0.3 else None))

    async with (
        local_server(ops={"own": op}, shared_memory_dir=str(tmp_path)) as server,
        AsyncClient(server.target, stream=False, retries=0) as unary,
    ):
        calls = []
        for x, timeout in requests:
            client = unary if rng.random() < 0.3 else server.client
            priority = "low" if rng.random() < 0.2 else "high"
            calls.append(asyncio.ensure_future(client.call("own", {"x": x}, timeout=timeout, priority=priority)))
            if rng.random() < 0.2:
                await asyncio.sleep(0.001)
                calls[-int(rng.integers(1, min(len(calls), 10) + 1))].cancel()
        results = await asyncio.gather(*calls, return_exceptions=True)
        await until(server.is_at_rest)

    ran, answered = times_run(path), 0
    is_poisoned = [bool((x[:, 1] == POISON).any()) for x, _ in requests]
    for (x, timeout), result, is_guilty in zip(requests, results, is_poisoned):
        counts = {ran[row] for row in x[:, 0].tolist()}
        if op["side_effects"]:
            assert counts <= {0, 1}
        if isinstance(result, BatchloomError):
            may_fail = is_guilty or (op["side_effects"] and any(is_poisoned))
            assert result.code.name in ["INTERNAL"] * may_fail + ["DEADLINE_EXCEEDED", "UNAVAILABLE"] * bool(timeout), (
                result
            )
        elif not isinstance(result, asyncio.CancelledError):
            assert not is_guilty
            assert_identical(result.outputs["y"], 2 * x)
            # Without side effects, a row may also run as padding, or again after a neighbour's failure.
            assert counts == {1} or (0 not in counts and (any(is_poisoned) or "allowed_batch_sizes" in op))
            answered += 1
    assert answered >= 30 and ran.keys() <= set(range(serial))


async def test_an_op_with_side_effects_is_neither_padded_nor_warmed(tmp_path):
    class Declared(functions.Recorder):
        inputs = {"x": ("int64", [2])}  # noqa: RUF012

    op = {
        "function": Declared,
        "args": {"path": str(tmp_path / "ran")},
        "side_effects": True,
        "allowed_batch_sizes": [8],
    }
    async with local_server(ops={"own": op}) as server:
        assert (await server.client.call("own", {"x": [[7, 0]]})).receipts[0].padded_size == 1
    assert times_run(tmp_path / "ran") == {7: 1}


@pytest.mark.parametrize("large", [np.zeros((1, MIB), np.uint8), [b"a" * MIB]], ids=["numbers", "a string"])
async def test_one_large_request_does_not_change_how_later_ones_are_measured(large):
    small = np.zeros((100, 16), np.uint8) if isinstance(large, np.ndarray) else [b"a" * 16] * 100
    async with local_server(max_queued_bytes=64 * MIB, ops={"echo": echo}) as server:
        await server.client.call("echo", {"x": large})
        results = await asyncio.gather(*(server.client.call("echo", {"x": small}) for _ in range(200)))
        assert {len(result.outputs["y"]) for result in results} == {100}


@pytest.mark.parametrize("op", ["top_k", "echo"])
async def test_requests_that_arrive_together_are_each_charged_only_for_themselves(op):
    inputs = [scores(1, 1024, seed=seed) for seed in range(64)]
    async with local_server(max_queued_bytes=100_000, retries=20, ops={"echo": echo}) as server:
        if op == "top_k":
            for x, result in zip(inputs, await asyncio.gather(*(server.client.top_k(x, 3) for x in inputs))):
                assert_top_k(result, x, 3)
        else:
            for x, result in zip(inputs, await asyncio.gather(*(server.client.call(op, {"x": x}) for x in inputs))):
                assert_identical(result.outputs["y"], x)
        await until(server.is_at_rest)


async def test_a_vector_of_a_hundred_million_rows_is_answered():
    x = np.arange(120 * MIB, dtype=np.uint8)
    async with local_server(ops={"echo": echo}) as server:
        assert np.array_equal((await server.client.call("echo", {"x": x})).outputs["y"], x)


async def test_an_output_that_will_be_too_large_is_refused_on_its_first_part():
    rows_run = []

    def score(x):
        rows_run.append(len(x))
        return {"logits": np.zeros((len(x), 50_000))}

    async with local_server(ops={"score": score}) as server:
        with refused("RESOURCE_EXHAUSTED", f"{15_000 * 400_000} bytes", "--max-message-bytes"):
            await server.client.call("score", {"x": np.ones((15_000, 4))})
        await until(server.is_at_rest)
    assert len(rows_run) == 1


@pytest.mark.parametrize("workers", ["thread", "process"])
async def test_a_view_that_stands_for_terabytes_is_refused_before_it_is_copied(tmp_path, workers):
    text = "import numpy\nf = lambda x: {'y': numpy.broadcast_to(0.0, (len(x), x.max()))}"
    (tmp_path / "viewing.py").write_text(text)
    async with local_server(ops={"f": {"function": "viewing:f", "directory": tmp_path, "workers": workers}}) as server:
        calls = (server.client.call("f", {"x": [width]}) for width in (2**40, 3))
        huge, modest = await asyncio.gather(*calls, return_exceptions=True)
    assert huge.code.name == "RESOURCE_EXHAUSTED" and modest.outputs["y"].shape == (1, 3)


async def test_answers_that_nobody_reads_stay_within_the_budget():
    ops = {"wide": {"function": lambda x: {"y": np.zeros((len(x), MIB), np.uint8)}, "max_batch_size": 1}}
    request = pb.CallRequest(op="wide", inputs={"x": pb.Tensor(dtype=pb.INT8, shape=[1], content=bytes(100))})
    async with (
        local_server(max_queued_bytes=8 * MIB, ops=ops) as server,
        grpc.aio.insecure_channel(server.target) as channel,
    ):
        rpc = BatchloomStub(channel).Stream()
        await rpc.write(pb.StreamRequest(calls=[pb.Calls(tags=range(100), call=request)]))
        await until(lambda: server.service.statistics.of["wide"].batches == 100)
        assert 8 * MIB < server.engine.budget.held_bytes <= 17 * MIB
        await rpc.done_writing()
        codes = Counter([each.error.code async for response in rpc for each in response.replies for _ in each.tags])
    assert codes.keys() == {0, 14} and codes.total() == 100


async def test_one_ops_backlog_stops_neither_a_streams_other_calls_nor_its_cancellations():
    image, x = np.zeros((1, 3, 224, 224), np.float32), scores(1, 8)
    async with local_server(ops={"slow": echo}) as server:
        with server.holding("slow"):
            backlog = [asyncio.ensure_future(server.client.call("slow", {"x": image})) for _ in range(200)]
            await until(lambda: server.engine.request_count == 200)
            assert_top_k(await server.client.top_k(x, 2), x, 2)
            for call in backlog:
                call.cancel()
            await until(lambda: not server.engine.request_count)
        await until(server.is_at_rest)


async def test_the_neighbours_of_a_request_that_hangs_lose_at_most_two_time_limits():
    op = {"function": "tests.functions:double", "workers": "process", "time_limit_seconds": 0.5, "max_batch_size": 8}
    async with local_server(ops={"own": op}) as server:
        values = [STALL, *range(7)]
        hung, *others = await asyncio.gather(
            *(server.client.call("own", {"x": [v]}) for v in values), return_exceptions=True
        )
        assert "time limit" in hung.message and [result.outputs["y"][0] for result in others] == list(range(0, 14, 2))
        assert {result.receipts[0].size for result in others} == {1}  # Halves would have hung twice more.


async def test_halves_are_answered_as_they_run_lose_their_expired_members_and_take_turns():
    batches, permits = [], threading.Semaphore(0)

    def stepped(x):
        batches.append(x.tolist())
        assert permits.acquire(timeout=60)
        return functions.double(x)

    async def let_run(expected):
        await until(lambda: batches)
        assert batches.pop() == expected
        permits.release()

    async with local_server(FakeClock(), ops={"own": {"function": stepped, "max_batch_size": 4}}) as server:

        def call(value, timeout=None):
            return asyncio.ensure_future(server.client.call("own", {"x": [value]}, timeout=timeout))

        first, second, late, guilty = call(1), call(2), call(3, timeout=100), call(POISON)
        await until(lambda: batches)
        fresh = await server.queue(call(9))
        await let_run([1, 2, 3, POISON])
        await let_run([1, 2])
        assert [(await each).outputs["y"][0] for each in (first, second)] == [2, 4]
        server.clock.advance(100 * 10**6)
        await let_run([9])
        await let_run([POISON])
        results = await asyncio.gather(late, guilty, return_exceptions=True)
        assert [error.code.name for error in results] == ["DEADLINE_EXCEEDED", "INTERNAL"] and await fresh
        await until(server.is_at_rest)


async def test_pushback_follows_the_wait_so_far_and_varies():
    async with local_server(FakeClock(), max_queued_requests=1) as server:
        with server.holding():
            admitted, waits = await server.queue(server.client.top_k(scores(1, 4), 1)), set()
            server.clock.advance(300_000)
            async with grpc.aio.insecure_channel(server.target) as channel:
                for _ in range(20):
                    call = BatchloomStub(channel).TopK(
                        pb.TopKRequest(input={"dtype": "INT8", "shape": [1], "content": b"1"}, k=1)
                    )
                    waits.add(int((await call.trailing_metadata())["grpc-retry-pushback-ms"]))
        await admitted
    assert len(waits) > 5 and min(waits) >= 300 and max(waits) <= 450


async def test_ten_thousand_calls_wait_and_another_client_takes_its_turn():
    async with local_server(ops={"own": echo}) as server, AsyncClient(server.target, retries=0, stream=False) as other:
        with server.holding("own"):
            burst = asyncio.gather(*(server.client.call("own", {"x": [n]}) for n in range(10_000)))
            await until(lambda: server.engine.request_count == 10_000)
            lone = await server.queue(other.call("own", {"x": [-1]}))
        assert (await lone).receipts[0].batch_id <= 3
        assert [result.outputs["y"][0] for result in await burst] == list(range(10_000))


async def test_a_request_with_side_effects_that_has_begun_is_never_told_that_a_retry_is_safe():
    op = {"function": lambda x: {"y": np.zeros((len(x), MIB), np.uint8)}, "max_batch_size": 1}
    ops = {"plain": op, "effects": op | {"side_effects": True}}
    async with local_server(max_queued_bytes=4 * MIB, ops=ops) as server:
        for name, is_safe in (("plain", True), ("effects", False)):
            with refused("RESOURCE_EXHAUSTED", "--max-queued-bytes"):
                await server.client.call(name, {"x": [1] * 5})
            with server.holding(name):
                call = await server.queue(server.client.call(name, {"x": [1] * 3}))
                server.engine.budget.held_bytes += 6 * MIB  # As others' unsent replies would.
            with refused("UNAVAILABLE", "no room") as raised:
                await call
            server.engine.budget.held_bytes -= 6 * MIB
            assert (raised.value.pushback_ms is not None) == is_safe
