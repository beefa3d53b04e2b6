"""Inputs of varied length, scalars as parameters, and TopK over a caller's rows."""

import asyncio

import numpy as np
import pytest

from batchloom_client import reference
from batchloom_proto.compat import inference_pb2, tensor_proto, tensorflow_serving_pb2, v2
from tests import functions
from tests.checks import assert_identical, refused
from tests.foreign import foreign_client
from tests.servers import local_server, until

PAD = {"function": functions.tokens, "pad": {"ids": 9, "mask": 0}, "unpad": ["states"]}
OPS = {
    "tokens": PAD,
    "fixed": PAD | {"allowed_batch_sizes": [4, 16]},
    "whole": PAD | {"enable_large_batch_splitting": False},
    "pooled": PAD | {"segment_max": "total", "max_batch_size": 4},
    "best_token": {"function": lambda x: {"y": x}, "pad": {"x": 99}, "unpad": ["y"], "top_k": "y"},
    "rerank": {"function": functions.overlap, "top_k": "score"},
    "rerank_in_fives": {"function": functions.overlap, "top_k": "score", "max_batch_size": 5},
    "column": {"function": lambda x: {"logits": x[:, None]}, "top_k": "logits"},
    "scaled": {"function": functions.Scaled, "args": {"by": 2}},
}


@pytest.fixture(scope="module")
async def server():
    async with local_server(ops=OPS) as server:
        yield server


def sequences(ids):
    return {"ids": ids, "mask": [np.ones_like(row) for row in ids] if isinstance(ids, list) else np.ones_like(ids)}


def assert_tokens(outputs, ids):
    for row, states, total in zip(ids, outputs["states"], outputs["total"], strict=True):
        assert_identical(states, np.stack([row * 2, row + 1], axis=1))
        assert total == row.sum()


def texts(rng, count):
    return [rng.integers(97, 123, int(size), np.uint8).tobytes() for size in rng.lognormal(3, 1.2, count)]


async def test_similar_lengths_share_a_batch_and_get_their_own_length_back(server):
    asked = [np.arange(length)[None] for length in (9, 13, 16, 17)]
    results = await asyncio.gather(*(server.client.call("fixed", sequences(ids)) for ids in asked))
    for ids, result in zip(asked, results):
        assert_tokens(result.outputs, ids)
    assert [result.outputs["width"][0] for result in results] == [16, 16, 16, 24]
    receipt = results[0].receipts[0]
    assert (receipt.size, receipt.length, receipt.padded_length) == (3, 9 + 13 + 16, 4 * 16)


async def test_a_length_is_padded_by_a_quarter_at_most_and_never_past_a_power_of_two(server):
    lengths = [0, 1, 8, 63, 64, 65, 81, 500, 512, 513, 4097]
    result = await server.client.call("tokens", sequences([np.arange(length) for length in lengths]))
    assert result.outputs["width"].tolist() == [8, 8, 8, 64, 64, 80, 96, 512, 512, 640, 5120]


@pytest.mark.parametrize("op", ["tokens", "fixed", "whole"])
@pytest.mark.parametrize("seed", range(3))
async def test_random_mixes_of_dense_and_ragged_requests_get_their_solo_answers(server, op, seed):
    rng, asked = np.random.default_rng(seed), []
    for _ in range(40):
        rows = int(rng.choice([1, 1, 2, 7, 60 if op == "whole" else 150]))
        ragged = [rng.integers(50, size=int(length)) for length in rng.lognormal(2.5, 1, rows)]
        asked.append(ragged if rng.random() < 0.5 else rng.integers(50, size=(rows, len(ragged[0]))))
    results = await asyncio.gather(*(server.client.call(op, sequences(ids)) for ids in asked))
    for ids, result in zip(asked, results):
        assert_tokens(result.outputs, ids)
        alone = await server.client.call(op, sequences(ids))
        assert_identical(result.outputs["width"], alone.outputs["width"])
        assert sum(end - start for _, start, end in result.batch_index) == len(ids)
    await until(server.is_at_rest)


async def test_segment_max_follows_ragged_rows_and_other_outputs_come_beside_it(server):
    ids, segments = [np.arange(length) for length in (3, 40, 1, 9, 2, 17, 5)], [0, 0, 0, 0, 0, 2, 2]
    outputs = (await server.client.call("pooled", sequences(ids), segment_ids=segments, outputs=["total"])).outputs
    assert outputs.keys() == {"output", "total"} and outputs["total"].tolist() == [row.sum() for row in ids]
    assert outputs["output"].tolist() == [780, 0, 136]


async def test_top_k_never_picks_padding_of_an_output_that_is_cut_back(server):
    assert (await server.client.call("best_token", {"x": [[1, 3, 2]]}, k=2)).outputs["indices"].tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("op", "inputs", "words"),
    [
        ("tokens", {"ids": [1], "mask": [1]}, "rank 2 or more"),
        ("tokens", {"ids": [["a"]], "mask": [[1]]}, "pads it with 9"),
        ("rerank", {"query": "a", "passage": [[1], [1, 2]]}, "only an op's `pad` inputs"),
        ("rerank", {"query": "a", "passage": "b"}, "is a scalar"),
        ("scaled", {"x": np.float32([1]), "shift": "much"}, "shift is string"),
    ],
)
async def test_a_bad_request_is_named(server, op, inputs, words):
    with refused("INVALID_ARGUMENT", words):
        await server.client.call(op, inputs, k=1 if op == "rerank" else None)


async def test_padding_is_measured_before_it_is_made():
    async with local_server(max_message_bytes=2**20, max_queued_bytes=2**21, ops={"whole": OPS["whole"]}) as server:
        with refused("RESOURCE_EXHAUSTED", "a batch of 60 such rows"):
            await server.client.call("whole", sequences([np.arange(20_000)] + [np.arange(1)] * 59))
        with refused("RESOURCE_EXHAUSTED", "--max-message-bytes"):
            await server.client.call("whole", sequences(np.zeros((60, 0, 10**6), np.int64)))
        assert server.is_at_rest()


@pytest.mark.parametrize("op", ["rerank", "rerank_in_fives"])
async def test_each_caller_gets_the_best_of_its_own_rows_across_splits(server, op):
    rng = np.random.default_rng(0)
    asked = [(texts(rng, 1)[0], texts(rng, rows), k) for rows in (1, 2, 3, 3, 20, 300) for k in (0, 1, 3, 500)]
    calls = (
        server.client.call(op, {"query": q, "passage": passages}, k=k, outputs=["echo"]) for q, passages, k in asked
    )
    for (query, passages, k), result in zip(asked, await asyncio.gather(*calls)):
        scores = functions.overlap([query] * len(passages), passages)["score"]
        for name, want in zip(("values", "indices"), reference.top_k(scores, min(k, len(passages)))):
            assert_identical(result.outputs[name], want)
        assert result.outputs["echo"].tolist() == passages


async def test_a_column_of_scores_is_ranked_too_and_other_outputs_stay_behind_unless_asked_for(server):
    outputs = (await server.client.call("column", {"x": [1.0, 3.0, 2.0]}, k=2)).outputs
    assert {name: x.tolist() for name, x in outputs.items()} == {"values": [3, 2], "indices": [1, 2]}
    with refused("INVALID_ARGUMENT", "no output 'logit'", "'logits'"):
        await server.client.call("column", {"x": [1.0]}, k=1, outputs=["logit"])


async def test_a_large_request_runs_in_batches_of_similar_length(server):
    passages = texts(np.random.default_rng(1), 1000)
    receipts = (await server.client.call("rerank", {"query": "", "passage": passages}, k=1)).receipts
    length, padded = (sum(getattr(each, name) for each in receipts) for name in ("length", "padded_length"))
    assert len({each.batch_id for each in receipts}) == len(receipts)
    assert length == sum(map(len, passages)) and all(each.target_size for each in receipts)
    # In the order in which they came, the padding would be ten times the text.
    assert padded < 3 * length


async def test_requests_with_different_scalars_share_a_batch(server):
    x = np.float32([1, 2])
    results = await asyncio.gather(*(server.client.call("scaled", {"x": x, "shift": shift}) for shift in (0.5, 1.5, 7)))
    assert [result.outputs["y"].tolist() for result in results] == [[2.5, 4.5], [3.5, 5.5], [9, 11]]
    assert len({result.receipts[0].batch_id for result in results}) == 1


async def test_scalars_and_other_outputs_on_the_other_protocols(server):
    inputs = {"query": np.array(b"ab", object), "passage": np.array([b"x", b"ab", b"a"], object)}
    async with foreign_client(server) as foreign:
        as_parameter = v2.infer_request("rerank", {"passage": inputs["passage"]}, {"k": 2, "query": "ab", "colour": 1})
        for request in (v2.infer_request("rerank", inputs, {"k": 2, "content_type": "np"}), as_parameter):
            request.MergeFrom(inference_pb2.ModelInferRequest(outputs=[{"name": "score"}, {"name": "indices"}]))
            outputs = v2.outputs_of(await foreign.call("ModelInfer", request))
            assert (list(outputs), outputs["indices"].tolist()) == (["score", "indices"], [1, 2])

        predict = tensorflow_serving_pb2.PredictRequest(model_spec={"name": "rerank"})
        predict.output_filter[:] = ["indices", "echo", "batchloom/sizing"]
        for name, x in (inputs | {"k": np.array(2)}).items():
            tensor_proto.encode(predict.inputs[name], x, as_list=True)
        outputs = (await foreign.call("Predict", predict)).outputs
    assert (outputs["indices"].int_val, outputs["echo"].string_val) == ([1, 2], [b"x", b"ab", b"a"])
    assert outputs["batchloom/sizing"].int64_val[1:] == [10, 12]
