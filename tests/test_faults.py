"""Faults injected inside the server fail as little as they can, and hang nobody."""

import asyncio

import pytest

from batchloom_server.batching import assembly
from batchloom_server.ops import kernels
from tests.checks import assert_top_k, refused, scores
from tests.servers import FakeClock, health_of, local_server, until

X = scores(1, 8)
POISON = 12345.0


@pytest.mark.parametrize("inline", [True, False], ids=["on the loop", "on a worker"])
@pytest.mark.parametrize("fault", [MemoryError, SystemExit])
@pytest.mark.parametrize("where", ["kernel", "assembly"])
async def test_only_the_request_that_causes_a_fault_fails(monkeypatch, caplog, where, fault, inline):
    owner, name = (kernels, "top_k") if where == "kernel" else (assembly, "join")
    real = getattr(owner, name)

    def faulty(*args, **kwargs):
        result = real(*args, **kwargs)
        if POISON in result[0]:
            raise fault("a secret")
        return result

    inputs = [X + seed for seed in range(8)]
    inputs[5][0, 0] = POISON
    async with local_server(allowed_batch_sizes=[3, 8]) as server:
        monkeypatch.setattr(owner, name, faulty)
        server.engine.dispatcher.inline_work *= inline
        results = await asyncio.gather(*(server.client.top_k(x, 2) for x in inputs), return_exceptions=True)
        error = results.pop(5)
        assert error.code.name == "INTERNAL" and "secret" not in error.message
        assert caplog.text.count("Traceback") == 1 and "a secret" in caplog.text
        for result, x in zip(results, inputs[:5] + inputs[6:]):
            assert_top_k(result, x, 2)
        assert_top_k(await server.client.top_k(X, 2), X, 2)
        assert server.is_at_rest() and await health_of(server.target) == (True, True)


@pytest.mark.parametrize(("method", "fault"), [("run", lambda batch: []), ("merge", lambda *_: 1 / 0)])
async def test_an_op_that_loses_results_strands_nobody(method, fault):
    async with local_server(max_batch_size=2) as server:
        op = server.engine.catalog.ops["top_k"]
        setattr(op, method, fault)
        with refused("INTERNAL"):
            await server.client.top_k(scores(5, 8), 1)
        delattr(op, method)
        assert_top_k(await server.client.top_k(X, 2), X, 2)
        await until(server.is_at_rest)


async def test_a_dead_scheduler_answers_everyone_and_fails_both_probes():
    async with local_server(FakeClock(), batch_timeout_micros=100) as server:
        waiting = await server.queue(server.client.top_k(X, 1))
        server.engine.scheduler.take = lambda now: 1 / 0
        server.clock.advance(100)
        with refused("INTERNAL"):
            await waiting
        with refused("UNAVAILABLE", "restart"):
            await server.client.top_k(X, 1)
        assert await health_of(server.target) == (False, False)


async def test_stuck_workers_fail_readiness_but_not_liveness():
    async with local_server(FakeClock(), num_batch_threads=2, stuck_after_seconds=5) as server:
        with server.holding():
            calls = [await server.queue(server.client.top_k(X, 1))]
            server.clock.advance(5 * 10**6)
            calls.append(await server.queue(server.client.top_k(X, 1)))
            assert await health_of(server.target) == (True, True)
            server.clock.advance(5 * 10**6)
            assert await health_of(server.target) == (False, True)
        await asyncio.gather(*calls)
        assert await health_of(server.target) == (True, True)
