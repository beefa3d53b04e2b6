"""Users' own functions, alone and followed by TopK or SegmentMax."""

import asyncio
import os
import signal

import numpy as np
import psutil
import pytest

from batchloom_client import reference
from tests.checks import assert_identical, assert_top_k, refused, scores
from tests.functions import CRASH, POISON, STALL
from tests.servers import health_of, local_server, run_batchloom, until

CONFIG = """
max_enqueued_batches = 100
[ops.double]
function = "tests.functions:double"
[ops.effects]
function = "beside_the_config:double"
side_effects = true
[ops.isolated]
function = "tests.functions:double"
workers = "process"
time_limit_seconds = 2
[ops.scorer]
function = "tests.functions:Scorer"
allowed_batch_sizes = [2, 4, 8]
[ops.best]
function = "tests.functions:Scorer"
top_k = "scores"
allowed_batch_sizes = [4, 8]
[ops.pooled]
function = "tests.functions:Scorer"
segment_max = "scores"
allowed_batch_sizes = [4, 8]
"""


@pytest.fixture(scope="module")
def server(launch, tmp_path_factory):
    config = tmp_path_factory.mktemp("ops") / "batchloom.toml"
    config.write_text(CONFIG)
    (config.parent / "beside_the_config.py").write_text("from tests.functions import double")
    flags = [
        f"{name}=tests.functions:{name}" for name in ("drops_a_row", "returns_an_array", "shout", "waits_for_file")
    ]
    with launch(config=config, op=flags, num_batch_threads=1, shared_memory_dir=config.parent) as server:
        yield server


@pytest.fixture
async def client(server):
    async with server.client() as client:
        yield client


def scored(x):
    return np.concatenate([x, -x], axis=1)


def call_all(client, op, values):
    return asyncio.gather(*(client.call(op, {"x": [value]}) for value in values), return_exceptions=True)


@pytest.mark.parametrize("op", ["double", "isolated"])
@pytest.mark.parametrize("stream", [True, False])
async def test_each_caller_gets_its_own_rows(server, op, stream):
    inputs = [scores(rows, 300, seed=rows) for rows in (1, 2, 3, 20, 150)]
    async with server.client(stream=stream) as client:
        for x, result in zip(inputs, await asyncio.gather(*(client.call(op, {"x": x}) for x in inputs))):
            assert_identical(result.outputs["y"], 2 * x)


@pytest.mark.parametrize("op", ["double", "isolated"])
async def test_one_poisoned_request_among_63_fails_alone(server, client, op):
    values = [*range(40), POISON, *range(40, 63)]
    results = await call_all(client, op, values)
    error = results.pop(40)
    assert (error.code.name, error.message) == ("INTERNAL", rf"op {op} raised ValueError: a poisoned\nrow")
    assert [result.outputs["y"].tolist() for result in results] == [[2 * value] for value in range(63)]
    assert max(result.receipts[0].size for result in results) > 1
    assert "in double" in server.log and "\nrow" not in server.log


async def test_a_function_with_side_effects_is_not_run_again_and_leaks_no_message(client):
    for error in await call_all(client, "effects", [1, POISON, 2]):
        assert error.code.name == "INTERNAL" and "poisoned" not in error.message


async def test_outputs_that_break_the_contract_are_never_handed_out(client):
    good, bad = await call_all(client, "drops_a_row", [1, POISON])
    assert good.outputs["y"].tolist() == [1]
    assert bad.code.name == "FAILED_PRECONDITION" and "'y' with shape [0] for 1 rows" in bad.message
    with refused("FAILED_PRECONDITION", "dict of named arrays"):
        await client.call("returns_an_array", {"x": [1]})


async def test_strings_go_in_and_out(client):
    results = await asyncio.gather(*(client.call("shout", {"text": [text]}) for text in ("a", "bcd")))
    assert [(r.outputs["loud"].tolist(), r.outputs["length"].tolist()) for r in results] == [
        ([b"A"], [1]),
        ([b"BCD"], [3]),
    ]


async def test_declared_inputs_are_warmed_at_every_size_and_checked_at_admission(client):
    inputs = [scores(1, 3, seed=seed) for seed in range(50)]
    assert (await client.call("scorer", {"x": inputs[0]})).outputs["sizes"].tolist() == [[2, 4, 8]]
    for x, result in zip(inputs, await asyncio.gather(*(client.call("scorer", {"x": x}) for x in inputs))):
        assert_identical(result.outputs["scores"], scored(x))
    with refused("INVALID_ARGUMENT", "float32 [1, 4]", "float32 [-1, 3]"):
        await client.call("scorer", {"x": scores(1, 4)})
    with refused("INVALID_ARGUMENT", "float64"):
        await client.call("scorer", {"x": [[1.0, 2, 3]]})
    with refused("INVALID_ARGUMENT", "['x']", "['z']"):
        await client.call("scorer", {"z": scores(1, 3)})


@pytest.mark.parametrize(
    ("op", "arguments", "words"),
    [
        ("double", {"inputs": {}}, "no inputs"),
        ("double", {"inputs": {"x" * 10**5: [1]}}, "printable characters"),
        ("double", {"inputs": {f"x{n}": [1] for n in range(65)}}, "the most is 64"),
        ("double", {"inputs": {"x": 1}}, "is a scalar"),
        ("double", {"inputs": {"x": [1], "z": [1, 2]}}, "must be equal"),
        ("double", {"inputs": {"z": [1]}}, "'z'"),
        ("double", {"inputs": {"x": [1]}, "k": 1}, "does not end in TopK"),
        ("best", {"inputs": {"x": scores(1, 3)}}, "k is missing"),
        ("pooled", {"inputs": {"x": scores(1, 3)}}, "segment_ids is missing"),
        ("pooled", {"inputs": {"x": scores(2, 3)}, "segment_ids": [1, 0]}, "must not decrease"),
    ],
)
async def test_a_bad_request_is_named(client, op, arguments, words):
    with refused("INVALID_ARGUMENT", words):
        await client.call(op, **arguments)


async def test_top_k_follows_with_each_callers_k(client):
    requests = [(scores(rows, 3, seed=rows), k) for rows, k in ((1, 1), (2, 7), (3, 6), (19, 2))]
    results = await asyncio.gather(*(client.call("best", {"x": x}, k=k) for x, k in requests), return_exceptions=True)
    assert results.pop(1).message == "k=7 is larger than the row width, 6"
    for (x, k), result in zip(requests[:1] + requests[2:], results):
        for name, want in zip(("values", "indices"), reference.top_k(scored(x), k)):
            assert_identical(result.outputs[name], want)


async def test_segment_max_follows_with_each_callers_ids(client):
    requests = [(scores(len(ids), 3), np.array(ids)) for ids in ([0, 0], [1, 3, 3], [0] * 5 + [2] * 14, [10**8])]
    calls = (client.call("pooled", {"x": x}, segment_ids=ids) for x, ids in requests)
    *results, too_large = await asyncio.gather(*calls, return_exceptions=True)
    assert too_large.code.name == "RESOURCE_EXHAUSTED"
    for (x, ids), result in zip(requests, results):
        assert_identical(result.outputs["output"], reference.segment_max(scored(x), ids))


async def test_a_function_that_holds_its_thread_delays_nothing_else(server, client, tmp_path):
    inputs, x = {"x": [1], "path": [str(tmp_path / "go")]}, scores(300, 1000)
    holder = asyncio.ensure_future(client.call("waits_for_file", inputs))
    with refused("DEADLINE_EXCEEDED"):
        await client.call("waits_for_file", inputs, timeout=0.05)
    assert_top_k(await client.top_k(x, 2), x, 2)
    assert await health_of(server.target) == (True, True)
    assert not holder.done()
    (tmp_path / "go").touch()
    await holder


async def test_a_request_that_crashes_its_process_fails_alone(client):
    good, crash = await call_all(client, "isolated", [1, CRASH])
    assert good.outputs["y"].tolist() == [2]
    assert crash.code.name == "INTERNAL" and "status 3" in crash.message


async def test_a_process_that_overruns_is_replaced(client):
    with refused("INTERNAL", "time limit of 2 s"):
        await client.call("isolated", {"x": [STALL]})
    assert (await client.call("isolated", {"x": [4]})).outputs["y"].tolist() == [8]


async def test_a_process_killed_under_load_is_replaced_and_readiness_tells(launch, tmp_path):
    gate = tmp_path / "gate"
    gate.touch()
    with launch(op="pid=tests.functions:Gated,workers=process", env={"GATE": str(gate)}) as server:
        async with server.client(retries=0) as client:

            async def call_until_replaced(first):
                while (pid := (await client.call("pid", {"x": [0]})).outputs["pid"][0]) == first:
                    pass
                return pid

            (first,) = (await client.call("pid", {"x": [0]})).outputs["pid"]
            load = asyncio.gather(*(call_until_replaced(first) for _ in range(16)))
            await client.call("pid", {"x": [0]})
            gate.unlink()
            os.kill(first, signal.SIGKILL)
            await until(lambda: "lost a process" in server.log)
            while await health_of(server.target) != (False, True):
                pass
            gate.touch()
            (second,) = set(await load)
            assert await health_of(server.target) == (True, True)
        worker = psutil.Process(int(second))
        server.process.kill()
        await until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.parametrize(
    ("op", "words"),
    [
        ("m=tests.nowhere:f", "No module named"),
        ("m=tests.functions:POISON", "is not a function"),
        ("m=tests.functions:Broken,workers=process", "no weights"),
        ("m=tests.functions:Scorer,top_k=logits", "without the output 'logits'"),
    ],
)
def test_an_op_that_cannot_load_stops_the_server_with_one_line(op, words):
    ran = run_batchloom("serve", "--listen", "127.0.0.1:0", "--op", op)
    assert ran.returncode == 1
    assert len(ran.stderr.splitlines()) == 1 and "op m cannot start" in ran.stderr and words in ran.stderr


async def test_strings_count_against_the_byte_budget():
    async with local_server(op=["shout=tests.functions:shout"], max_queued_bytes=10_000) as server:
        with refused("RESOURCE_EXHAUSTED", "--max-queued-bytes"):
            await server.client.call("shout", {"text": ["a" * 10_000]})
        with server.holding("shout"):
            admitted = await server.queue(server.client.call("shout", {"text": ["a" * 6000]}))
            with refused("UNAVAILABLE", "--max-queued-bytes"):
                await server.client.call("shout", {"text": ["a" * 6000]})
        await admitted
        assert server.is_at_rest()


async def test_an_annotation_may_name_what_only_a_type_checker_imports(tmp_path):
    (tmp_path / "annotated.py").write_text("def same(x: NDArray) -> Outputs:\n    return {'y': x}\n")
    async with local_server(op=[f"same=annotated:same,directory={tmp_path}"]) as server:
        assert (await server.client.call("same", {"x": [7]})).outputs["y"].tolist() == [7]
