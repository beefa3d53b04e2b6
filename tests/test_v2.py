"""ModelInfer, and the Open Inference Protocol's other unary RPCs."""

import asyncio

import numpy as np
import pytest

from batchloom_client import reference
from batchloom_proto.compat import inference_pb2 as pb
from batchloom_proto.compat import v2
from tests import golden
from tests.checks import DTYPES, assert_identical, awkward, refused, scores
from tests.foreign import CASES, MODELS, OWN_OPS, assert_top_k_outputs, foreign_client, outcome_of
from tests.servers import FakeClock, local_server, until

ROW = np.array([[1, 3, 2]], np.float32)


@pytest.fixture
async def foreign(default_server):
    async with foreign_client(default_server) as client:
        yield client


def top_k(x=ROW, k=2, id="", **parameters):
    return v2.infer_request("top_k", {"input": x}, {"k": k, **parameters}, id)


def changed(request, **fields):
    request.MergeFrom(pb.ModelInferRequest(**fields))
    return request


def typed(datatype, shape, **contents):
    tensor = {"name": "input", "datatype": datatype, "shape": shape, "contents": contents}
    return changed(v2.infer_request("top_k", {}, {"k": 1}), inputs=[tensor])


def with_raw(*contents):
    request = top_k()
    request.raw_input_contents[:] = contents
    return request


@pytest.mark.parametrize("form", ["raw", "typed"])
async def test_vectors(padded_server, form):
    async def run(foreign, case):
        parameters = {name: case["attrs"][name] for name in ("k", "sorted") if name in case["attrs"]}
        as_lists = form == "typed" and all(map(v2.fits_list, case["inputs"].values()))
        request = v2.infer_request(MODELS[case["op"]], {} if as_lists else case["inputs"], parameters)
        for name, x in case["inputs"].items() if as_lists else ():
            v2.to_list(request.inputs.add(), name, x)
        response = await foreign.call("ModelInfer", request)
        outputs = v2.outputs_of(response)
        assert len(response.raw_output_contents) == len(outputs)  # Triton's Java and JavaScript examples read these.
        if as_lists and any(x.size for x in case["inputs"].values()):
            for tensor in response.outputs:
                assert reference.same(v2.from_list(tensor), outputs[tensor.name])
        return outputs

    async with foreign_client(padded_server) as foreign:
        outcomes = await asyncio.gather(*(outcome_of(run(foreign, case)) for case in CASES * 2))
    for case, outcome in zip(CASES * 2, outcomes):
        golden.assert_outcome(case, outcome)


async def test_a_thousand_callers_with_repeated_ids_each_get_their_own(padded_server):
    """Many of these requests have the same length, or the same start, which is what the server remembers them by."""
    asked = [(scores(1 + n % 3, 8, seed=n), 1 + n % 5, ["", "a", "é" * 100, ""][n % 4]) for n in range(1000)]
    async with foreign_client(padded_server) as foreign:
        responses = await asyncio.gather(*(foreign.call("ModelInfer", top_k(*each)) for each in asked))
    for (x, k, id), response in zip(asked, responses):
        assert_top_k_outputs(v2.outputs_of(response), x, k)
        receipt = v2.parameters_of(response)
        assert (response.id, receipt["end"] - receipt["start"]) == (id, len(x))
    assert len({v2.parameters_of(response)["id"] for response in responses}) == 1000


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
async def test_requests_of_a_familiar_form_are_read_in_place(foreign, dtype):
    """Each form comes three times running, since the other order of its inputs has its length and displaces it."""
    rng = np.random.default_rng(dtype.itemsize)
    for rows, columns in [(0, 3), (1, 1), (5, 3), (130, 0), (40, 33), (300, 17)]:
        for order in (1, 1, 1, -1, -1, -1):
            data = awkward(rng, dtype, (rows, columns))
            ids = np.sort(rng.integers(9, size=rows)).astype(np.int32 if columns % 3 else np.int64)
            response = await foreign.infer("segment_max", dict([("data", data), ("segment_ids", ids)][::order]))
            assert reference.same(v2.outputs_of(response)["output"], reference.segment_max(data, ids))


async def test_a_familiar_form_does_not_hide_other_values(foreign):
    x = scores(2, 5)
    for k in (1, 1, 3, 2):
        assert_top_k_outputs(v2.outputs_of(await foreign.infer("top_k", {"input": x, "k": np.array([k])})), x, k)
    for _ in range(2):
        response = await foreign.infer("segment_max", {"data": x, "segment_ids": np.array([0, 1])})
        assert_identical(v2.outputs_of(response)["output"], x)
    with refused("INVALID_ARGUMENT", "must not decrease"):
        await foreign.infer("segment_max", {"data": x, "segment_ids": np.array([1, 0])})


async def test_callers_in_one_batch_choose_their_own_outputs():
    choices = [["values"], ["indices"], ["indices", "values"], []]
    requests = [changed(top_k(), outputs=[{"name": name} for name in names]) for names in choices]
    settings = {"max_batch_size": 4, "batch_timeout_micros": 1000}
    async with local_server(FakeClock(), **settings) as server, foreign_client(server) as foreign:
        responses = await asyncio.gather(*(foreign.call("ModelInfer", request) for request in requests))
    for names, response in zip(choices, responses):
        want = [(name, {"values": [[3, 2]], "indices": [[1, 2]]}[name]) for name in names or ("values", "indices")]
        assert [(name, x.tolist()) for name, x in v2.outputs_of(response).items()] == want
        assert v2.parameters_of(response)["size"] == 4


async def test_receipts_and_statistics():
    clock = FakeClock()
    settings = {"allowed_batch_sizes": "4", "batch_timeout_micros": 500}
    async with local_server(clock, **settings) as server, foreign_client(server) as foreign:
        for request in (top_k(), typed("FP32", [1, 1], fp32_contents=[1])):
            call = await server.queue(foreign.call("ModelInfer", request))
            clock.advance(500)
            receipt = v2.parameters_of(await call)
            assert receipt.pop("id") > 0 and receipt.pop("batch_id") > 0
            timing = {"queue_micros": 500, "compute_micros": 0, "reason": "TIMEOUT"}
            assert receipt == {"batches": 1, "start": 0, "end": 1, "size": 1, "padded_size": 4, **timing}
        split = v2.parameters_of(await foreign.call("ModelInfer", top_k(scores(8, 3))))
        assert (split["batches"], split["end"], split["end.1"], split["reason.1"]) == (2, 4, 4, "FULL")
        with refused("INVALID_ARGUMENT"):
            await foreign.call("ModelInfer", top_k(k=9))
        own, other = (await foreign.call("ModelStatistics")).model_stats
    totals = own.inference_stats
    assert (own.inference_count, own.execution_count, totals.success.count, totals.fail.count) == (10, 4, 3, 1)
    assert totals.queue.ns == totals.success.ns == 1_000_000
    assert [(each.batch_size, each.compute_infer.count) for each in own.batch_stats] == [(1, 2), (4, 2)]
    assert (other.name, other.last_inference) == ("segment_max", 0) and own.last_inference > 0


async def test_timeout_expires_and_a_low_priority_is_shed():
    clock = FakeClock()
    settings = {"num_batch_threads": 1, "max_queued_requests": 3}
    async with local_server(clock, **settings) as server, foreign_client(server) as foreign:
        with server.holding() as batches:
            first = await server.queue(foreign.call("ModelInfer", top_k()))
            await until(lambda: batches)
            low_request = top_k()
            low_request.parameters["priority"].uint64_param = 2
            low = await server.queue(foreign.call("ModelInfer", low_request))
            late = await server.queue(foreign.call("ModelInfer", top_k(timeout=100)))
            high = asyncio.ensure_future(foreign.call("ModelInfer", top_k(priority=1)))
            with refused("UNAVAILABLE", "shed"):
                await low
            clock.advance(100)
            with refused("DEADLINE_EXCEEDED"):
                await late
        for call in (first, high):
            assert_top_k_outputs(v2.outputs_of(await call), ROW, 2)


INVALID = "INVALID_ARGUMENT"
REFUSALS = [
    (b"\xff", INVALID, "not a valid inference.ModelInferRequest"),
    (changed(top_k(), model_name="absent"), "NOT_FOUND", "'absent'"),
    (changed(top_k(), model_version="2"), "NOT_FOUND", "version '2'"),
    (top_k(k="2"), INVALID, "must be int"),
    (top_k(k=True), INVALID, "must be int"),
    (top_k(timeout=-1), INVALID, "'timeout'"),
    (top_k(batching_queue="absent"), INVALID, "batching_queue 'absent'"),
    (top_k(sequence_id=1), "UNIMPLEMENTED", "'sequence_id'"),
    (changed(top_k(), outputs=[{"name": "value"}]), INVALID, "no output 'value'"),
    (changed(top_k(), outputs=[{"name": "values"}] * 2), INVALID, "twice"),
    (changed(top_k(), outputs=[{"name": "values", "parameters": {"classification": {}}}]), "UNIMPLEMENTED", "classif"),
    (changed(top_k(), inputs=top_k().inputs, raw_input_contents=[ROW.tobytes()]), INVALID, "given twice"),
    (with_raw(bytes(11)), INVALID, "input has 11 bytes"),
    (with_raw(bytes(16)), INVALID, "input has 16 bytes"),
    (with_raw(bytes(12), bytes(12)), INVALID, "2 raw contents for 1"),
    (with_raw(), INVALID, "0 fp32_contents"),
    (changed(typed("FP32", [1], fp32_contents=[1]), raw_input_contents=[bytes(4)]), INVALID, "both"),
    (changed(typed("BYTES", [2]), raw_input_contents=[b"\x09\0\0\0a"]), INVALID, "2 strings"),
    (typed("FP16", [1], fp32_contents=[1]), INVALID, "only in raw_input_contents"),
    (typed("INT8", [1], int_contents=[128]), INVALID, "does not fit int8"),
    (typed("INT64", [1], int_contents=[1]), INVALID, "set only int64_contents"),
    (typed("FLOAT", [1]), INVALID, "datatype 'FLOAT'"),
    (typed("FP32", [-1]), INVALID, "negative"),
    (typed("FP32", [2**40, 2**40]), INVALID, "2^46"),
    (v2.infer_request("top_k", {"input": ROW}), INVALID, "k is missing"),
    (v2.infer_request("top_k", {"input": ROW, "k": np.array([1, 1])}), INVALID, "one integer"),
    (v2.infer_request("top_k", {"input": ROW, "k": np.array(1)}, {"k": 1}), INVALID, "both as a parameter"),
]


@pytest.mark.parametrize(("request_", "code", "words"), REFUSALS, ids=[words for _, _, words in REFUSALS])
async def test_refusal_names_its_cause(foreign, request_, code, words):
    await foreign.call("ModelInfer", top_k())  # So that a well-formed twin is remembered.
    with refused(code, words):
        await foreign.call("ModelInfer", request_)


async def test_k_as_a_tensor_is_read_on_every_request(foreign):
    for k in (1, 2, 3, 1):
        response = await foreign.infer("top_k", {"k": np.array([[k]], np.uint8), "input": ROW})
        assert_top_k_outputs(v2.outputs_of(response), ROW, k)


async def test_own_ops_and_their_metadata():
    async with local_server(op=OWN_OPS, allowed_batch_sizes="2,8") as server, foreign_client(server) as foreign:
        shouted = v2.outputs_of(await foreign.infer("shout", {"text": np.array([b"ab", b""], object)}))
        assert (shouted["loud"].tolist(), shouted["length"].tolist()) == ([b"AB", b""], [2, 0])
        assert v2.outputs_of(await foreign.infer("double", {"x": ROW}))["y"].tolist() == [[2, 6, 4]]
        assert v2.outputs_of(await foreign.infer("scorer", {"x": -ROW}, k=1))["indices"].tolist() == [[4]]
        with refused(INVALID, "no output 'z'", "['y']"):
            await foreign.call("ModelInfer", changed(v2.infer_request("double", {"x": ROW}), outputs=[{"name": "z"}]))

        metadata = await foreign.call("ModelMetadata", name="scorer")
        assert [(x.name, x.datatype, x.shape) for x in (*metadata.inputs, *metadata.outputs)] == [
            ("x", "FP32", [-1, 3]),
            ("values", "FP32", [-1, -1]),
            ("indices", "INT32", [-1, -1]),
        ]
        config = (await foreign.call("ModelConfig", name="scorer")).config
        assert (config.max_batch_size, config.input[0].dims) == (8, [3])
        assert config.dynamic_batching.preferred_batch_size == [2, 8]
        config = (await foreign.call("ModelConfig", name="segment_max")).config
        assert (config.max_batch_size, [x.dims for x in config.input]) == (0, [[-1, -1], [-1]])


async def test_readiness_follows_the_server():
    async with local_server() as server, foreign_client(server) as foreign:
        assert (await foreign.call("ServerReady")).ready and (await foreign.call("ModelReady", name="top_k")).ready
        assert not (await foreign.call("ModelReady", name="top_k", version="2")).ready
        await server.service.announce_exit()
        assert not (await foreign.call("ServerReady")).ready
        assert (await foreign.call("ServerLive")).live


async def test_an_unsupported_rpc_is_named(foreign):
    with refused("UNIMPLEMENTED", "SystemSharedMemoryRegister"):
        await foreign.call_path(f"/{v2.SERVICE}/SystemSharedMemoryRegister")
