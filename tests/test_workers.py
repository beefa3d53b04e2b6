"""Each worker loads, warms and calls a model of its own."""

import asyncio
import os
import signal
import threading

import numpy as np
import psutil
import pytest

from batchloom_proto.tensors import BFLOAT16
from batchloom_server.ops import kernels
from tests import functions
from tests.checks import assert_top_k, refused, scores
from tests.servers import FakeClock, health_of, local_server, run_batchloom, until


async def y_of(server, op, **inputs):
    return (await server.client.call(op, inputs)).outputs["y"].tolist()


def have_ended(pids):
    def has_ended(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(has_ended, pids))


async def test_an_op_has_one_worker_whatever_the_server_has():
    async with local_server(num_batch_threads=3, ops={"one": functions.OnOneThread}) as server:
        assert [pool.count for pool in server.engine.catalog.pools] == [3, 1]


async def test_each_worker_builds_warms_and_calls_its_own_instance_on_one_thread():
    op = {"function": functions.OnOneThread, "num_batch_threads": 3, "max_batch_size": 1}
    async with local_server(ops={"own": op}) as server:
        with server.holding("own") as batches:
            calls = asyncio.gather(*(server.client.call("own", {"x": [n]}) for n in range(3)))
            await until(lambda: len(batches) == 3)
        assert len({int(result.outputs["instance"][0]) for result in await calls}) == 3


async def test_workers_of_a_plain_function_do_not_share_its_modules_globals(tmp_path):
    (tmp_path / "keeps_a_buffer.py").write_text("BUFFER = []\ndef f(x):\n    return {'y': [id(BUFFER)]}")
    op = {"function": "keeps_a_buffer:f", "directory": tmp_path, "num_batch_threads": 2, "max_batch_size": 1}
    async with local_server(ops={"own": op}) as server:
        with server.holding("own") as batches:
            calls = asyncio.gather(y_of(server, "own", x=[1]), y_of(server, "own", x=[2]))
            await until(lambda: len(batches) == 2)
        first, second = await calls
        assert first != second


async def test_ops_whose_modules_have_one_name_each_run_their_own(tmp_path):
    ops = {}
    for name, module, factor in (("a", "model", 2), ("b", "model", 3), ("c", "other", 5)):
        (directory := tmp_path / name).mkdir()
        (directory / "sibling.py").write_text(f"FACTOR = {factor}")
        # Imported only when it is called, long after the others have loaded.
        (directory / f"{module}.py").write_text("def f(x):\n    import sibling\n    return {'y': x * sibling.FACTOR}")
        ops[name] = {"function": f"{module}:f", "directory": directory}
    async with local_server(ops=ops) as server:
        assert [await y_of(server, name, x=[1]) for name in "cba"] == [[5], [3], [2]]


def test_a_module_whose_name_is_taken_is_refused_by_name(tmp_path):
    (tmp_path / "threading.py").write_text("def f(x): ...")
    ran = run_batchloom("serve", "--listen", "127.0.0.1:0", "--op", f"m=threading:f,directory={tmp_path}")
    assert ran.returncode == 1 and "the module name 'threading' is taken" in ran.stderr


async def test_a_module_that_needs_the_main_thread_is_told_the_way_out_and_it_works(tmp_path):
    text = "import signal\nsignal.signal(signal.SIGUSR1, print)\ndef f(x):\n    return {'y': x}"
    (tmp_path / "signals.py").write_text(text)
    ran = run_batchloom("serve", "--listen", "127.0.0.1:0", "--op", f"m=signals:f,directory={tmp_path}")
    assert ran.returncode == 1 and 'workers = "process"' in ran.stderr
    async with local_server(
        ops={"m": {"function": "signals:f", "directory": tmp_path, "workers": "process"}}
    ) as server:
        assert await y_of(server, "m", x=[1]) == [1]


async def test_a_process_and_all_its_descendants_go_together(launch):
    with launch(op="family=tests.functions:WithFamily,workers=process") as server:
        async with server.client(retries=0) as client:
            (first,) = (await client.call("family", {"x": [0]})).outputs["pids"].tolist()
            assert not any(have_ended([pid]) for pid in first)
            os.kill(first[0], signal.SIGKILL)
            (second,) = (await client.call("family", {"x": [0]}, timeout=30)).outputs["pids"].tolist()
            assert have_ended(first) and not any(have_ended([pid]) for pid in second)
        server.process.kill()
        await until(lambda: have_ended(second))


async def test_requests_are_refused_while_a_lost_process_cannot_be_replaced(tmp_path):
    text = f"import os\nos.stat('{tmp_path}/weights')\nf = lambda x: {{'y': [os.getpid()]}}"
    (tmp_path / "fragile.py").write_text(text)
    (weights := tmp_path / "weights").touch()
    async with local_server(
        ops={"m": {"function": "fragile:f", "directory": tmp_path, "workers": "process"}}
    ) as server:
        (pid,) = await y_of(server, "m", x=[1])
        weights.unlink()
        os.kill(pid, signal.SIGKILL)
        with refused("UNAVAILABLE", "no running process"):
            await y_of(server, "m", x=[1])
        assert await health_of(server.target) == (False, True)
        weights.touch()
        await until(server.service.is_ready)
        assert await y_of(server, "m", x=[1]) != [pid]
        await until(server.is_at_rest)


async def test_a_worker_that_never_returns_fails_readiness_and_then_liveness():
    async with local_server(FakeClock(), stuck_after_seconds=5, ops={"double": functions.double}) as server:
        with server.holding("double"):
            call = await server.queue(server.client.call("double", {"x": [1]}))
            server.clock.advance(15 * 10**6 - 1)
            assert await health_of(server.target) == (False, True)
            server.clock.advance(1)
            assert await health_of(server.target) == (False, False)
        await call
        assert await health_of(server.target) == (True, True)


@pytest.mark.parametrize("stream", [True, False])
async def test_an_exceptions_message_is_whole_up_to_what_a_status_can_carry(stream):
    async with local_server(stream=stream, ops={"complains": functions.complains}) as server:
        with refused("INTERNAL", "é% long " * 100):
            await server.client.call("complains", {"x": [100]})
        with refused("INTERNAL", "é% long " * 100, "more characters"):
            await server.client.call("complains", {"x": [100_000]})


async def test_a_function_refuses_a_request_without_harm_or_noise(caplog):
    async with local_server(ops={"picky": functions.picky}) as server:
        good, bad = await asyncio.gather(
            y_of(server, "picky", x=[1]), y_of(server, "picky", x=[-2]), return_exceptions=True
        )
    assert (good, bad.code.name) == ([1], "INVALID_ARGUMENT") and "x is -2" in bad.message
    assert not caplog.text


async def test_models_of_many_kinds_start_and_run():
    ops = {
        "windowed": functions.Windowed,
        "later": functions.later,
        "later_class": {"function": "tests.functions:Later", "workers": "process"},
        "half": lambda x: {"y": x},
    }
    async with local_server(ops=ops) as server:
        peak = (await server.client.call("windowed", {"audio": np.ones((1, 1600), np.float32)})).outputs["peak"]
        assert peak.tolist() == [1]
        assert [await y_of(server, op, x=[1]) for op in ("later", "later_class")] == [[2], [2]]
        assert await y_of(server, "half", x=np.array([1.5], BFLOAT16)) == [1.5]


async def test_a_class_gets_its_args_and_parameters_with_defaults_are_optional():
    x = np.float32([1, 2])
    async with local_server(op=["scaled=tests.functions:Scaled,args.by=3,args.label=/m"]) as server:
        outputs = (await server.client.call("scaled", {"x": x})).outputs
        assert (outputs["y"].tolist(), outputs["label"].tolist()) == ([3, 6], [b"/m"] * 2)
        assert await y_of(server, "scaled", x=x, shift=x) == [4, 8]
        assert await y_of(server, "scaled", x=x, power=[2, 1]) == [9, 6]
        with refused("INVALID_ARGUMENT", "['x'] and perhaps ['power', 'shift']"):
            await y_of(server, "scaled", shift=x)
        with refused("INVALID_ARGUMENT", "shift is float64"):
            await y_of(server, "scaled", x=x, shift=[1.0, 2.0])


async def test_no_op_waits_for_another_to_load_or_for_kernels_that_it_does_not_need(monkeypatch):
    loaded, warm_up = threading.Event(), kernels.warm_up
    monkeypatch.setattr(kernels, "warm_up", lambda: loaded.wait(60) and warm_up())

    class Slow(functions.Scaled):
        def __init__(self):
            super().__init__(by=2)
            loaded.wait(60)

    async with local_server(ops={"slow": Slow, "double": functions.double}, wait=False) as server:
        x = scores(1, 4)
        early = [
            await server.queue(call) for call in (server.client.top_k(x, 1), y_of(server, "slow", x=x[0], shift=0.5))
        ]
        wrong = await server.queue(y_of(server, "slow", z=[1]))
        assert await y_of(server, "double", x=[1]) == [2]
        assert len((await server.client.batch([x], shared_name="early")).batched_tensors[0]) == 1
        assert await health_of(server.target) == (False, True)
        loaded.set()
        assert_top_k(await early[0], x, 1)
        assert await early[1] == (2 * x[0] + 0.5).tolist()
        with refused("INVALID_ARGUMENT", "['z']"):
            await wrong
