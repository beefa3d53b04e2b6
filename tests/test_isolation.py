"""An answer never depends on its neighbours."""

import asyncio
import itertools

import numpy as np
import pytest

from batchloom_client import BatchloomError
from tests.checks import DTYPES, assert_identical, assert_segment_max, assert_top_k, awkward, refused, scores
from tests.servers import FakeClock, local_server, until


def random_request(rng, dtypes, row_shapes):
    """(method name, arguments, whether it is valid)"""
    rows, dtype = int(rng.choice([1, 1, 2, 3, 9, 40])), dtypes[rng.integers(len(dtypes))]
    x = awkward(rng, dtype, (rows, *row_shapes[rng.integers(len(row_shapes))]))
    is_valid = rng.random() > 0.15
    if rng.random() < 0.5:
        width = x.shape[-1]
        return "top_k", (x, int(rng.integers(width + 1)) if is_valid else width + 1), is_valid
    ids = np.cumsum(rng.choice([0, 0, 0, 0, 1, 3], rows)).astype(rng.choice(["int32", "int64"]))
    if not is_valid:
        ids[rng.integers(rows)] = -1
    return "segment_max", (x, ids), is_valid


def random_settings(rng):
    sizes = sorted({int(size) for size in rng.integers(1, 24, 3)})
    return {
        **([{}, {"max_batch_size": sizes[-1]}, {"allowed_batch_sizes": sizes}][rng.integers(3)]),
        "batch_timeout_micros": int(rng.choice([0, 300, 3000])),
        "batch_padding_policy": str(rng.choice(["PAD_UP", "BATCH_DOWN"])),
        "num_batch_threads": int(rng.integers(1, 4)),
        "max_enqueued_batches": 1000,
    }


@pytest.mark.parametrize("seed", range(24))
async def test_random_mixes_get_their_solo_answers(client, seed):
    rng = np.random.default_rng(seed)
    dtypes = [DTYPES[seed % 12], DTYPES[rng.integers(12)]]
    row_shapes = [(int(rng.choice([1, 5, 33, 300])),), [(), (2, 7)][seed % 2]]
    requests = [random_request(rng, dtypes, row_shapes) for _ in range(120)]
    async with local_server(**random_settings(rng)) as server:
        server.engine.dispatcher.inline_work *= seed % 3  # With 0, every batch goes to a worker.
        priorities = rng.choice(["high", "high", "low"], len(requests)).tolist()
        calls = [
            asyncio.ensure_future(getattr(server.client, method)(*arguments, priority=priority))
            for (method, arguments, _), priority in zip(requests, priorities)
        ]
        for position in rng.choice(len(calls), 30, replace=False):
            await asyncio.sleep(0)
            calls[position].cancel()
        results = await asyncio.gather(*calls, return_exceptions=True)
        await until(server.is_at_rest)

    solo = [
        (request, result)
        for request, result in zip(requests, results)
        if not isinstance(result, asyncio.CancelledError)
    ]
    assert len(solo) >= 90
    for (method, arguments, is_valid), result in solo:
        if not is_valid:
            assert isinstance(result, BatchloomError) and result.code.name == "INVALID_ARGUMENT"
        elif method == "top_k":
            assert_top_k(result, *arguments)
        else:
            assert_segment_max(result, *arguments)
            # The reference leaves a NaN's payload open, but it too must not depend on the batch.
            assert_identical(result.output, (await client.segment_max(*arguments)).output)


async def test_one_bad_k_among_seven_good_requests_fails_alone(client):
    inputs = [scores(1, 16, seed=seed) for seed in range(8)]
    *good, bad = await asyncio.gather(*map(client.top_k, inputs, [3] * 7 + [17]), return_exceptions=True)
    assert bad.message == "k=17 is larger than the row width, 16"
    for result, x in zip(good, inputs):
        assert_top_k(result, x, 3)


@pytest.mark.parametrize("stream", [True, False])
async def test_a_thousand_callers_each_get_their_own_rows_and_id(padded_server, stream):
    inputs = [scores(1 + seed % 5, 12, seed=seed) for seed in range(1000)]
    async with padded_server.client(stream=stream, retries=0) as client:
        results = await asyncio.gather(*(client.top_k(x, 4) for x in inputs))
    assert len({result.id for result in results}) == 1000
    for result, x in zip(results, inputs):
        assert_top_k(result, x, 4)
        ((own_id, start, end),) = result.batch_index
        assert (own_id, end - start) == (result.id, len(x))


async def test_callers_with_different_k_share_a_batch_and_keep_their_own(client):
    x = scores(2, 64)
    results = await asyncio.gather(*(client.top_k(x, k) for k in (1, 5, 50)))
    assert len({result.receipts[0].batch_id for result in results}) == 1
    for result, k in zip(results, (1, 5, 50)):
        assert_top_k(result, x, k)


async def test_alternating_widths_batch_apart_and_leave_no_lanes_behind():
    async with local_server() as server:
        inputs = [scores(1, width, seed=seed) for seed, width in enumerate([16, 20] * 8)]
        results = await asyncio.gather(*(server.client.top_k(x, 2) for x in inputs))
        widths = {}
        for result, x in zip(results, inputs):
            assert_top_k(result, x, 2)
            assert result.receipts[0].size > 1
            assert widths.setdefault(result.receipts[0].batch_id, x.shape) == x.shape
        await asyncio.gather(*(server.client.top_k(np.zeros(width, np.int8), 1) for width in range(1, 3000)))
        assert server.is_at_rest()


async def test_the_cap_counts_rows_and_a_larger_request_is_split_or_refused():
    x = scores(33, 8)
    async with local_server(max_batch_size=32) as server:
        results = await asyncio.gather(*(server.client.top_k(x[:rows], 2) for rows in (20, 20, 33)))
        assert max(receipt.size for result in results for receipt in result.receipts) == 32
        assert results[2].batch_index[:, 1:].tolist() == [[0, 32], [0, 1]]
        assert_top_k(results[2], x, 2)
    async with local_server(max_batch_size=32, enable_large_batch_splitting=False) as server:
        with refused("INVALID_ARGUMENT", "33 rows", "max_batch_size=32"):
            await server.client.top_k(x, 2)
        assert_top_k(await server.client.top_k(x[:32], 2), x[:32], 2)


async def test_the_op_is_handed_real_padding():
    first, second = scores(2, 6, seed=1), scores(1, 6, seed=2)
    async with local_server(allowed_batch_sizes=[2, 5]) as server:
        with server.holding() as batches:
            calls = asyncio.gather(server.client.top_k(first, 1), server.client.top_k(second, 1))
            await until(lambda: batches)
        results = await calls
    assert_identical(batches[0].inputs[0], np.concatenate([first, second, first[:1], first[:1]]))
    assert [(result.receipts[0].size, result.receipts[0].padded_size) for result in results] == [(3, 5)] * 2


async def test_nan_ranks_highest_wherever_it_stands_and_whatever_its_sign(client):
    for nan in (np.nan, -np.nan):
        rows = np.array(list(itertools.permutations([1, 2, np.inf, nan])), np.float32)
        for k in (1, 2, 4):
            values = (await client.top_k(rows, k)).values
            np.testing.assert_array_equal(values, np.tile([np.nan, np.inf, 2, 1][:k], (24, 1)))


async def test_ties_go_to_the_lower_index_for_every_k(client):
    zeros = np.resize(np.array([0.0, -0.0], np.float32), 100)
    for k, result in enumerate(await asyncio.gather(*(client.top_k(zeros, k, sorted=False) for k in range(101)))):
        assert result.indices.tolist() == list(range(k))
        assert_identical(result.values, zeros[:k])


@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if dtype.kind not in "iu"], ids=str)
async def test_subnormals_and_signed_zeros_compare_exactly(client, dtype):
    tiny = np.array([1, 3, 0, 2], f"u{dtype.itemsize}").view(dtype)
    assert (await client.top_k(tiny, 4)).indices.tolist() == [1, 3, 0, 2]
    assert_identical((await client.segment_max(tiny, [0, 0, 1, 1])).output, tiny[[1, 3]])
    zeros = np.array([0.0, -0.0, -0.0, 0.0, -0.0, -0.0]).astype(dtype)
    assert_identical((await client.segment_max(zeros, [0, 0, 1, 1, 2, 2])).output, zeros[[0, 0, 1]])


async def test_nan_stays_in_its_own_segment(client):
    clean = np.arange(8, dtype=np.float32).reshape(4, 2)
    dirty = clean.copy()
    dirty[3, 0] = np.nan
    results = await asyncio.gather(*(client.segment_max(x, [0, 0, 1, 1]) for x in (clean, dirty, clean)))
    assert results[0].receipts[0].size == 12
    np.testing.assert_array_equal(results[1].output, [[2, 3], [np.nan, 7]])
    assert results[0].output.tolist() == results[2].output.tolist() == [[2, 3], [6, 7]]


@pytest.mark.parametrize("shape", [(9,), (1, 9), (2, 9), (2, 3, 9)])
@pytest.mark.parametrize("count", [1, 3, 8])
async def test_a_pack_answered_at_once_is_answered_as_the_queue_would(shape, count):
    inputs, rows = [scores(*shape, seed=seed) for seed in range(count)], shape[0] if len(shape) > 1 else 1
    async with local_server(FakeClock(), allowed_batch_sizes=[5, 16]) as server:
        await server.client.top_k(inputs[0], 4)
        queued, add = [], server.engine.scheduler.add
        server.engine.scheduler.add = lambda *args: queued.append(args) or add(*args)
        at_once = await asyncio.gather(*(server.client.top_k(x, 4) for x in inputs))
        assert not queued
        server.engine.dispatcher.inline_work = 0
        usual = await asyncio.gather(*(server.client.top_k(x, 4) for x in inputs))
        assert len(queued) == count
    assert len({result.id for result in at_once}) == count
    for position, (x, fast, plain) in enumerate(zip(inputs, at_once, usual)):
        assert_top_k(fast, x, 4)
        assert fast.batch_index.tolist() == [[fast.id, position * rows, (position + 1) * rows]]
        assert fast.receipts[0][1:] == plain.receipts[0][1:]
