"""Batch, Unbatch and UnbatchGrad: TensorFlow's recorded answers, and our rules where it has none that is safe."""

import asyncio
import subprocess
import sys
import threading

import numpy as np
import pytest

from batchloom_client import BatchloomError
from batchloom_server.ops.batch.batchers import IDLE_SECONDS
from tests import golden
from tests.checks import assert_identical, refused, scores
from tests.servers import ROOT, FakeClock, local_server, until

X = scores(2, 3)
NO_INDEX = np.zeros((0, 3), np.int64)
SECOND = 10**6
PAIRS = {"shared_name": "step", "max_batch_size": 4, "batch_timeout_micros": SECOND}


@pytest.fixture
async def server():
    async with local_server(FakeClock()) as server:
        yield server


@pytest.mark.parametrize("op", ["Batch", "Unbatch", "UnbatchGrad"])
async def test_recorded_vectors(server, op):
    method = getattr(server.client, {"Batch": "batch", "Unbatch": "unbatch", "UnbatchGrad": "unbatch_grad"}[op])
    for case in golden.cases(op):
        attributes = {name: value for name, value in case["attrs"].items() if name != "T"}
        calls = [
            await server.queue(method(**c["inputs"], **attributes, shared_name=case["name"])) for c in case["calls"]
        ]
        server.clock.advance(SECOND)
        results = await asyncio.gather(*calls, return_exceptions=True)
        ids = [getattr(result, "id", None) for result in results]
        for recorded, result in zip(case["calls"], results):
            if isinstance(result, BatchloomError) or "error" in recorded:
                assert result.code.name == recorded.get("error"), case["name"]
            elif op == "Batch":
                want = recorded["outputs"]
                assert result.batch_index[:, 0].tolist() == [ids[member] for member in want["members"]], case["name"]
                assert_identical(result.batch_index[:, 1:], want["start_end"])
                for got, tensor in zip(result.batched_tensors, want["batched_tensors"], strict=True):
                    assert_identical(got, tensor)
            else:
                assert_identical(result, *recorded["outputs"].values())
    server.clock.advance(60 * SECOND)
    assert server.is_at_rest()


async def test_bool_complex_and_strings_make_the_round_trip(client):
    def tensors(seed):
        return [np.array([[seed, 1]], bool), np.array([seed + 2j], np.complex64), [[b"a\0" * seed, "é"]]]

    async def step(seed):
        batch = await client.batch(
            tensors(seed), shared_name="kinds", allowed_batch_sizes=[3], batch_timeout_micros=20_000
        )
        own = batch.batch_index, batch.id
        return [await client.unbatch(x, *own, shared_name=f"kind {n}") for n, x in enumerate(batch.batched_tensors)]

    for seed, (flags, numbers, strings) in enumerate(await asyncio.gather(step(0), step(1))):
        assert_identical(flags, tensors(seed)[0])
        assert_identical(numbers, tensors(seed)[1])
        assert strings.tolist() == [[b"a\0" * seed, "é".encode()]]


@pytest.mark.parametrize(
    "attribute",
    [
        {"max_batch_size": -1},
        {"max_enqueued_batches": 0},
        {"allowed_batch_sizes": [0, 4]},
        {"grad_timeout_micros": -1},
        {"batch_timeout_micros": 2**31},
        {"batch_padding_policy": "PAD_SIDEWAYS"},
        {"shared_name": ""},
        {"container": "c" * 1000},
    ],
    ids=lambda attribute: next(iter(attribute)),
)
async def test_a_bad_attribute_is_named_and_fixes_nothing(client, attribute):
    name = next(iter(attribute))
    with refused("INVALID_ARGUMENT", name):
        await client.batch([X], **{"shared_name": name} | attribute)
    assert (await client.batch([X], shared_name=name, max_batch_size=2)).receipts[0].reason == "full"


async def test_a_conflict_with_the_first_call_names_both_values(client):
    await client.batch([X], shared_name="fixed", max_batch_size=8)
    with refused("INVALID_ARGUMENT", "max_batch_size=4", "max_batch_size=8"):
        await client.batch([X], shared_name="fixed", max_batch_size=4, batching_queue="another")
    await client.batch([X], shared_name="fixed")
    await client.batch([X], shared_name="fixed", container="elsewhere", max_batch_size=4)


async def test_what_is_left_out_comes_from_the_server():
    async with local_server(allowed_batch_sizes=[3, 16]) as server:
        for number, (attributes, padded) in enumerate(
            [({}, 3), ({"max_batch_size": 8}, 3), ({"allowed_batch_sizes": []}, 2)]
        ):
            batch = await server.client.batch([X], shared_name=str(number), **attributes)
            assert len(batch.batched_tensors[0]) == padded


async def test_a_request_with_no_rows_is_answered_at_once(server):
    batch = await server.client.batch([X[:0]], **PAIRS)
    assert (batch.batched_tensors[0].shape, batch.batch_index.shape, type(batch.id)) == ((0, 3), (0, 3), int)


async def test_only_like_callers_share_a_batch(server):
    client = server.client
    unlike = [
        client.batch([X], **PAIRS),
        client.batch([X[:, :2]], **PAIRS),
        client.batch([X.astype(np.float64)], **PAIRS),
        client.batch([X, X], **PAIRS),
        client.batch([X], **PAIRS, batching_queue="other"),
        client.batch([X], **PAIRS, container="other"),
        client.batch([X], **PAIRS | {"shared_name": "other"}),
    ]
    calls = [await server.queue(call) for call in unlike]
    assert (await client.top_k(X, 1)).receipts[0].size == 2
    server.clock.advance(SECOND)
    assert [batch.batch_index[:, 1:].tolist() for batch in await asyncio.gather(*calls)] == [[[0, 2]]] * len(calls)


async def test_another_member_leads_if_the_last_leaves_the_queue(server):
    first, last = [await server.queue(server.client.batch([x[:1]], **PAIRS)) for x in (X, -X)]
    last.cancel()
    await until(lambda: server.engine.request_count == 1)
    server.clock.advance(SECOND)
    assert_identical((await first).batched_tensors[0], X[:1])


async def test_another_member_leads_if_the_last_leaves_while_the_batch_is_being_joined(server):
    with server.holding("batch") as batches:
        first, last = [await server.queue(server.client.batch([x], **PAIRS)) for x in (X, -X)]
        await until(lambda: batches)
        last.cancel()
        await until(lambda: server.engine.request_count == 1)
    batch = await first
    assert_identical(batch.batched_tensors[0], X)
    assert batch.batch_index.tolist() == [[batch.id, 0, 2]]
    assert server.is_at_rest()


async def test_callers_cannot_make_threads_or_unbounded_batchers():
    async with local_server(FakeClock(), max_batchers=3) as server:
        await server.client.top_k(X, 1)  # The client starts threads of its own when it connects.
        threads = threading.active_count()
        for number in range(10):
            await server.client.batch([X], shared_name=str(number), num_batch_threads=1000)
        assert (server.batchers.queue_count, threading.active_count() <= threads) == (3, True)
        waiting = [await server.queue(server.client.batch([X], **PAIRS, batching_queue=name)) for name in "abc"]
        with refused("UNAVAILABLE", "--max-batchers=3"):
            await server.client.batch([X], shared_name="one more")
        server.clock.advance(SECOND)
        await asyncio.gather(*waiting)
        server.clock.advance(IDLE_SECONDS * SECOND)
        assert server.batchers.queue_count == 0


async def test_a_batch_always_fits_a_message():
    async with local_server(FakeClock(), max_message_bytes=60) as server:
        calls = [await server.queue(server.client.batch([X], **PAIRS | {"max_batch_size": 100})) for _ in range(3)]
        server.clock.advance(SECOND)
        assert [len(batch.batched_tensors[0]) for batch in await asyncio.gather(*calls)] == [0, 4, 2]
        with refused("RESOURCE_EXHAUSTED", "--max-message-bytes"):
            await server.client.batch([X], shared_name="padded", allowed_batch_sizes=[10**9])


@pytest.mark.parametrize(
    "index",
    [[[7, 2, 4]], [[7, 0, 3], [8, 3, 2]], [7, 0, 2], [[7, 0, 1], [8, 2, 3]], [[7, 0, 1], [7, 1, 2]], [[7.0, 0, 2]]],
    ids=["not from 0", "backwards", "rank 1", "gap", "id twice", "floats"],
)
async def test_a_bad_index_is_refused(client, index):
    with refused("INVALID_ARGUMENT", "batch_index"):
        await client.unbatch(scores(4, 3), index, 7, shared_name="bad")
    with refused("INVALID_ARGUMENT", "batch_index"):
        await client.unbatch_grad(scores(4, 3), index, X, 7, shared_name="bad")


async def test_an_unclaimed_slice_cannot_be_replaced_and_expires(server):
    index, wait = [[7, 0, 1], [8, 1, 2]], {"shared_name": "step", "timeout_micros": 500}
    await server.client.unbatch(X, index, 7, **wait)
    with refused("ALREADY_EXISTS", "id 8"):
        await server.client.unbatch(X, index, 7, **wait)
    server.clock.advance(499)
    assert not server.is_at_rest()
    server.clock.advance(1)
    assert server.is_at_rest()


async def test_the_rendezvous_is_bounded_in_bytes_and_leaves_room_for_batches():
    async with local_server(max_queued_bytes=40_000) as server:
        rows = np.zeros((2, 8000), np.int8)
        await server.client.unbatch(rows, [[1, 0, 1], [2, 1, 2]], 1, shared_name="step")
        with refused("UNAVAILABLE", "--max-queued-bytes"):
            await server.client.unbatch(rows, [[3, 0, 1], [4, 1, 2]], 3, shared_name="step")
        with refused("RESOURCE_EXHAUSTED", "--max-queued-bytes"):
            await server.client.unbatch(np.tile(rows, 2), [[5, 0, 2]], 5, shared_name="step")
        await server.client.top_k(rows, 1)
        await server.client.unbatch(rows[:0], NO_INDEX, 2, shared_name="step")
        assert server.is_at_rest()


async def test_a_cancelled_waiter_frees_its_id(server):
    waiter = await server.queue(server.client.unbatch(X[:0], NO_INDEX, 7, shared_name="step"))
    waiter.cancel()
    await until(server.is_at_rest)
    assert_identical(await server.client.unbatch(X, [[7, 0, 2]], 7, shared_name="step"), X)


async def test_a_missing_gradient_ends_on_the_batchers_grad_timeout(server):
    await server.client.batch([X], shared_name="step", grad_timeout_micros=900)
    leader = await server.queue(server.client.unbatch_grad(X, [[7, 0, 1], [8, 1, 2]], X[:1], 7, shared_name="step"))
    server.clock.advance(899)
    assert server.rendezvous.is_awaited
    server.clock.advance(1)
    with refused("DEADLINE_EXCEEDED", "grad_timeout_micros=900"):
        await leader
    assert server.is_at_rest()


async def test_a_gradient_of_the_wrong_shape_is_refused_and_can_be_given_again(server):
    padded, index = scores(4, 3), [[8, 0, 1], [7, 1, 3]]
    with refused("INVALID_ARGUMENT", "id 7", "[1, 3]", "[2, 3]"):
        await server.client.unbatch_grad(padded, index, X[:1], 7, shared_name="step")
    leader = await server.queue(server.client.unbatch_grad(padded, index, X, 7, shared_name="step"))
    with refused("INVALID_ARGUMENT", "id 8"):
        await server.client.unbatch_grad(X[:0], NO_INDEX, X, 8, shared_name="step")
    await server.client.unbatch_grad(X[:0], NO_INDEX, -X[:1], 8, shared_name="step")
    assert_identical(await leader, np.concatenate([-X[:1], X]))  # No row for the padding.


async def test_the_leader_is_whoever_has_index_rows(client):
    hollow = np.zeros((2, 0), np.float32)
    assert (await client.unbatch_grad(hollow, [[7, 0, 2]], hollow, 7, shared_name="hollow")).shape == (2, 0)


def test_the_training_example_gets_the_unbatched_gradients(default_server):
    command = [sys.executable, ROOT / "examples/shared_step.py", "--target", default_server.target]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert ran.returncode == 0, ran.stderr
    assert "match the unbatched computation" in ran.stdout
