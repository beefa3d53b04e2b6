"""Overload and SIGTERM under load, briefly. tests/stress has the long and the timed forms."""

import asyncio
import signal
from collections import Counter

import pytest

from batchloom_client.channel import open_channel
from tests.servers import ServerProcess, health_of, local_server, until
from tests.stress.overload import EXPECTED, top_k_request, unary_outcome, wave_of
from tests.stress.sigterm import terminate_under_load
from tests.stress.traffic import mixed_cases

REQUEST = top_k_request(width=256, k=4).SerializeToString()


@pytest.mark.parametrize(
    "limit",
    [
        {"max_queued_requests": 20},
        {"max_queued_bytes": 20 * (256 * 4 + 2 * 4 * 8)},
        {"max_batch_size": 1, "max_enqueued_batches": 19},
    ],
    ids=["requests", "bytes", "batches"],
)
async def test_a_limit_holds_over_five_waves_while_health_answers(limit):
    async with local_server(num_batch_threads=1, **limit) as server, open_channel(server.target, None) as channel:
        for _ in range(5):
            with server.holding():
                calls = [asyncio.ensure_future(unary_outcome(channel, REQUEST)) for _ in range(100)]
                await until(lambda: sum(call.done() for call in calls) + server.engine.request_count == 100)  # noqa: B023
                assert await health_of(server.target) == (True, True)
            assert Counter(await asyncio.gather(*calls)) == {"OK": 20, "UNAVAILABLE with pushback": 80}
            await until(server.is_at_rest)


async def test_a_burst_of_5000_unary_calls_meets_no_limit_but_ours():
    with ServerProcess(max_queued_requests=100, batch_timeout_micros=200_000) as server:
        async with open_channel(server.target, None) as channel:
            assert await unary_outcome(channel, REQUEST) == "OK"
            # Stopped while the calls are made, so that they all arrive at once.
            server.process.send_signal(signal.SIGSTOP)
            asyncio.get_running_loop().call_later(0.5, server.process.send_signal, signal.SIGCONT)
            assert set(await wave_of(5000, [channel], REQUEST)) == EXPECTED


@pytest.mark.parametrize("batch_timeout_micros", [0, 20_000])
async def test_sigterm_under_load_loses_no_admitted_request(batch_timeout_micros):
    await terminate_under_load(mixed_cases(100), batch_timeout_micros)
