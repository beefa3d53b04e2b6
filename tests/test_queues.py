"""Named queues and priorities, through the service."""

import asyncio

import pytest

from tests.checks import assert_top_k, refused, scores
from tests.servers import FakeClock, local_server, until

X = scores(1, 8)


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "batchloom.toml"
    path.write_text(
        "max_batch_size = 1\n[queues.bulk]\nmax_enqueued_batches = 50\n[queues.padded]\nallowed_batch_sizes = [4]"
    )
    return str(path)


async def test_each_queue_has_its_own_settings(launch, config):
    with launch(config=config) as server:
        async with server.client() as client:
            assert (await client.top_k(X, 1)).receipts[0].padded_size == 1
            assert (await client.segment_max(X, [0], batching_queue="padded")).receipts[0].padded_size == 4
            with refused("INVALID_ARGUMENT", "'paded'", "['bulk', 'padded']"):
                await client.top_k(X, 1, batching_queue="paded")


async def test_a_flood_on_one_queue_does_not_starve_another(config):
    async with local_server(config=config, num_batch_threads=1) as server:
        with server.holding():
            flood = [await server.queue(server.client.top_k(X, 1, batching_queue="bulk")) for _ in range(40)]
            lone = await server.queue(server.client.top_k(X, 1))
        await asyncio.gather(*flood)
        assert (await lone).receipts[0].batch_id <= 3


async def test_low_priority_rides_in_padding_with_its_own_answer():
    async with local_server(FakeClock(), allowed_batch_sizes=[4, 8], batch_timeout_micros=100) as server:
        rider = await server.queue(server.client.top_k(-X, 3, priority="low"))
        urgent = await server.queue(server.client.top_k(scores(3, 8), 1))
        server.clock.advance(100)
        assert_top_k(await rider, -X, 3)
        assert (await rider).batch_index[0, 1:].tolist() == [3, 4]
        assert (await urgent).receipts[0][:3] == (await rider).receipts[0][:3] == (1, 4, 4)


async def test_low_priority_is_shed_first_and_runs_last():
    async with local_server(num_batch_threads=1, max_queued_requests=3) as server:
        with server.holding():
            running = await server.queue(server.client.top_k(X, 1))
            older, newer = [await server.queue(server.client.top_k(X, 1, priority="low")) for _ in range(2)]
            with refused("UNAVAILABLE", "--max-queued-requests"):
                await server.client.top_k(X, 1, priority="low")
            urgent = asyncio.ensure_future(server.client.top_k(X, 1))
            with refused("UNAVAILABLE", "shed"):
                await newer
        assert [result.receipts[0].batch_id for result in await asyncio.gather(running, urgent, older)] == [1, 2, 3]


async def test_low_priority_batches_are_as_short_as_urgent_ones_only_while_those_are_about():
    async def low_sizes():
        results = await asyncio.gather(*(server.client.top_k(X, 1, priority="low") for _ in range(8)))
        return {result.receipts[0].size for result in results}

    async with local_server(FakeClock(), num_batch_threads=1) as server:
        with server.holding() as batches:
            urgent = await server.queue(server.client.top_k(scores(2, 8), 1))
            await until(lambda: batches)
            server.clock.advance(10_000)
            low = await server.queue(server.client.top_k(X, 1, priority="low"))
            others = [await server.queue(server.client.top_k(X, 1, priority="low")) for _ in range(7)]
        await asyncio.gather(urgent, *others)
        assert (await low).receipts[0].size == 2

        with server.holding() as batches:
            slow = await server.queue(server.client.top_k(X, 1, priority="low"))
            await until(lambda: batches)
            server.clock.advance(2 * 10**6)
        await slow
        assert await low_sizes() == {8}
