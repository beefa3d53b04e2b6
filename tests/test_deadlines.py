"""Timeouts, deadlines and cancellation, on a clock that the test winds."""

import asyncio
import time

import pytest

from batchloom_server.engine.clock import Alarm, SystemClock
from tests.checks import assert_top_k, refused, scores
from tests.servers import FakeClock, local_server, until

X = scores(1, 16)
SECOND = 10**6


async def test_a_lone_call_does_not_wait_by_default():
    async with local_server(FakeClock()) as server:
        assert (await server.client.top_k(X, 2)).receipts[0].queue_micros == 0


async def test_a_lone_call_leaves_exactly_on_the_batch_timeout():
    async with local_server(FakeClock(), batch_timeout_micros=700) as server:
        call = await server.queue(server.client.top_k(X, 2))
        server.clock.advance(699)
        assert server.engine.scheduler.queued_rows() == 1
        server.clock.advance(1)
        (receipt,) = (await call).receipts
        assert (receipt.queue_micros, receipt.reason) == (700, "timeout")


async def test_batches_fill_while_the_worker_is_busy():
    async with local_server(FakeClock(), num_batch_threads=1) as server:
        with server.holding():
            calls = [await server.queue(server.client.top_k(X, 2)) for _ in range(6)]
        assert [result.receipts[0].size for result in await asyncio.gather(*calls)] == [1, 5, 5, 5, 5, 5]


async def test_a_queued_call_expires_while_every_worker_is_busy_and_never_reaches_a_kernel():
    async with local_server(FakeClock(), num_batch_threads=1, max_batch_size=1, max_enqueued_batches=1) as server:
        with server.holding() as batches:
            running = await server.queue(server.client.top_k(X, 2))
            doomed = await server.queue(server.client.top_k(X, 3, timeout=100))
            with refused("UNAVAILABLE", "max_enqueued_batches=1"):
                await server.client.top_k(X, 4)
            server.clock.advance(100 * SECOND)
            with refused("DEADLINE_EXCEEDED"):
                await doomed
            successor = await server.queue(server.client.top_k(X, 5))
        assert_top_k(await running, X, 2)
        assert_top_k(await successor, X, 5)
        assert [batch.members[0].plan.k for batch in batches] == [2, 5]


async def test_a_call_that_expires_on_a_worker_ends_then_but_counts_until_the_worker_is_done():
    async with local_server(FakeClock()) as server:
        with server.holding():
            late, patient = server.client.top_k(X, 2, timeout=100), server.client.top_k(X, 2)
            calls = await server.queue(asyncio.gather(late, patient, return_exceptions=True))
            held = server.held_bytes
            server.clock.advance(100 * SECOND)
            assert (server.engine.request_count, server.held_bytes) == (1, held)
        error, result = await calls
        assert error.code.name == "DEADLINE_EXCEEDED"
        assert_top_k(result, X, 2)
        assert server.is_at_rest()


async def test_a_deadline_flushes_the_batch_earlier_once_batches_are_known_to_cost_more():
    async def seconds_waited(server):
        call = await server.queue(server.client.top_k(X, 2, timeout=100))
        while server.engine.scheduler.queued_rows():
            server.clock.advance(SECOND // 100)
        (receipt,) = (await call).receipts
        assert receipt.reason == "deadline"
        return receipt.queue_micros / SECOND

    async with local_server(FakeClock(), batch_timeout_micros=1000 * SECOND, max_batch_size=2) as server:
        await server.client.top_k(scores(2, 16), 2)
        assert 95 < await seconds_waited(server) < 100
        with server.holding() as batches:
            slow = await server.queue(server.client.top_k(scores(2, 16), 2))
            await until(lambda: batches)
            server.clock.advance(20 * SECOND)
        await slow
        assert 50 < await seconds_waited(server) < 80


@pytest.mark.parametrize("stream", [True, False])
async def test_once_a_begun_request_is_lost_those_that_would_be_are_refused_on_arrival(stream):
    clock, loop = FakeClock(), asyncio.get_running_loop()

    async def pass_ten_seconds():
        clock.advance(10 * SECOND)

    def ten_seconds_each(x):
        asyncio.run_coroutine_threadsafe(pass_ten_seconds(), loop).result()
        return {"y": x}

    async def burst(*timeouts, rows=4):
        """For each call: R if it was refused before any time had passed, L if it failed later, or else a dot."""
        with server.holding("slow"):
            asked = [server.client.call("slow", {"x": scores(rows, 1)}, timeout=timeout) for timeout in timeouts]
            calls = [await server.queue(call) for call in asked]
            admitted = server.engine.request_count
            await until(lambda: sum(not call.done() for call in calls) == admitted)
            refusals = [call.done() for call in calls]
        ends = await asyncio.gather(*calls, return_exceptions=True)
        await until(server.is_at_rest)
        assert all(end.code.name == "DEADLINE_EXCEEDED" for end in ends if isinstance(end, Exception))
        return "".join("R" if no else "L" if isinstance(end, Exception) else "." for no, end in zip(refusals, ends))

    ops = {"slow": {"function": ten_seconds_each, "max_batch_size": 1}}
    async with local_server(clock, stream=stream, ops=ops) as server:
        assert await burst(9000) == "."  # Teaches it the cost.
        assert await burst(*[238] * 8) == ".....LLL"  # The sixth comes so close that it is begun.
        assert await burst(*[238] * 8, *[500] * 5) == ".....RRR....."
        clock.advance(1000 * SECOND)
        assert await burst(*[238] * 6) == ".....L"
        assert await burst(9000, 100, rows=20) == ".R"  # It would need too long even alone.


@pytest.mark.parametrize("stream", [True, False])
async def test_a_short_timeout_beats_a_long_batch_timeout(launch, stream):
    with launch(batch_timeout_micros=60 * SECOND) as server:
        async with server.client(stream=stream) as client:
            result = await client.top_k(X, 2, timeout=1)
    assert result.receipts[0].reason == "deadline"


@pytest.mark.parametrize("stream", [True, False])
async def test_a_cancelled_call_leaves_the_queue_while_every_worker_is_busy(stream):
    async with local_server(FakeClock(), stream=stream, num_batch_threads=1) as server:
        with server.holding():
            running = await server.queue(server.client.top_k(X, 2))
            leaver, stayer = [await server.queue(server.client.top_k(scores(rows, 16), 2)) for rows in (3, 2)]
            leaver.cancel()
            await until(lambda: server.engine.scheduler.queued_rows() == 2)
        await running
        assert (await stayer).receipts[0].size == 2
        assert server.is_at_rest()


async def test_cancelling_a_split_request_drops_its_remaining_parts():
    async with local_server(num_batch_threads=1, max_batch_size=2) as server:
        with server.holding() as batches:
            large = await server.queue(server.client.top_k(scores(100, 16), 2))
            large.cancel()
            await until(lambda: not server.engine.request_count)
        await until(server.is_at_rest)
        assert len(batches) == 1


@pytest.mark.parametrize("stream", [True, False])
async def test_the_client_keeps_its_timeout_when_the_server_is_silent(stream):
    async with local_server(FakeClock(), stream=stream) as server:
        with server.holding(), refused("DEADLINE_EXCEEDED"):
            await server.client.top_k(X, 2, timeout=0.02)


async def test_the_system_clock_never_rings_early():
    clock, rung = SystemClock(), asyncio.Queue()
    alarm = Alarm(clock, lambda: rung.put_nowait(time.monotonic_ns()))
    for micros in (0, 50, 200, 900, 2500):
        due = clock.now() + micros * 1000
        alarm.set(due + 10**12)
        alarm.set(due)
        assert await rung.get() >= due
    clock.close()
