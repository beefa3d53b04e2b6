"""Both REST protocols, through real HTTP. tests/interop has Triton's and KServe's own clients."""

import asyncio
import contextlib
import json
import re
import subprocess

import aiohttp
import numpy as np
import pytest

from batchloom_proto.compat import v2
from tests import golden
from tests.checks import scores
from tests.foreign import CASES, MODELS, OWN_OPS, assert_top_k_outputs
from tests.servers import ROOT, FakeClock, local_server, run_batchloom, until

LENGTH = "Inference-Header-Content-Length"
LISTEN = {"rest_listen": "127.0.0.1:0"}
X = scores(1, 8)


def scale(x, by=1):
    return {"y": (x.T * by).T}


def running_sum(ids):
    return {"sums": ids.cumsum(axis=1), "total": ids.sum(axis=1)}


def describe(tag, signal, sensor):
    return {"tag_bytes": tag, "sum": signal.sum(axis=1) + sensor.sum(axis=(1, 2))}


class Rest:
    def __init__(self, session):
        self.session = session

    async def ask(self, path, body=None, **headers):
        """(status, JSON)"""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        async with self.session.request("GET" if body is None else "POST", path, data=data, headers=headers) as reply:
            return reply.status, json.loads(await reply.read())

    async def predict(self, model, **body):
        status, reply = await self.ask(f"/v1/models/{model}:predict", body)
        assert status == 200, reply
        return reply

    async def infer(self, model, inputs, binary=True, fields={}, **parameters):  # noqa: B006
        """(outputs or the error's code, the reply's JSON)"""
        described, contents = [], []
        for name, x in inputs.items():
            described.append({"name": name, "datatype": v2.datatype(x.dtype, name), "shape": x.shape})
            if binary:
                contents.append(v2.to_raw(x))
                described[-1]["parameters"] = {"binary_data_size": len(contents[-1])}
            else:
                described[-1]["data"] = x.ravel().tolist()
        parameters = {"binary_data_output": binary} | parameters
        head = json.dumps({"inputs": described, "parameters": parameters} | fields).encode()
        body, headers = head + b"".join(contents), {LENGTH: str(len(head))} if binary else {}
        async with self.session.post(f"/v2/models/{model}/infer", data=body, headers=headers) as response:
            body = await response.read()
        end = int(response.headers.get(LENGTH, len(body)))
        reply, outputs = json.loads(body[:end]), {}
        for output in reply.get("outputs", ()):
            name, dtype, shape = output["name"], v2.DTYPES[output["datatype"]], output["shape"]
            if "data" in output:
                outputs[name] = np.array(output["data"], dtype).reshape(shape)
            else:
                start, end = end, end + output["parameters"]["binary_data_size"]
                outputs[name] = v2.from_raw(body[start:end], dtype, shape, name)
        assert end == len(body)
        return reply.get("code", outputs), reply


@contextlib.asynccontextmanager
async def rest_client(server):
    async with aiohttp.ClientSession(f"http://{server.rest}") as session:
        yield Rest(session)


@pytest.fixture(scope="module")
def server(launch, tmp_path_factory):
    config = tmp_path_factory.mktemp("rest") / "batchloom.toml"
    config.write_text(
        f'[ops.running_sum]\nfunction = "{__name__}:running_sum"\ndirectory = "{ROOT}"\n'
        'pad = {ids = 0}\nunpad = ["sums"]\n'
    )
    ops = [*OWN_OPS, f"scale={__name__}:scale", f"describe={__name__}:describe"]
    with launch(**LISTEN, http_listen="127.0.0.1:0", op=ops, config=config) as server:
        yield server


@pytest.fixture
async def rest(server):
    async with rest_client(server) as rest:
        yield rest


def test_the_manuals_curl_lines_work(server):
    manual = (ROOT / "docs/rest.md").read_text().replace("localhost:8501", server.rest)
    (predict, answer), infer = (
        re.search(r"\$ (curl .*)\n +(.*)", manual).groups(),
        re.search(r"(?s)  (curl 1.*?}')", manual),
    )
    run = {"shell": True, "text": True, "timeout": 30, "env": {"no_proxy": "*"}, "stderr": subprocess.DEVNULL}
    assert subprocess.check_output(predict, **run) == answer
    assert [output["data"] for output in json.loads(subprocess.check_output(infer[1], **run))["outputs"]] == [
        [0.9, 0.5],
        [1, 2],
    ]


async def test_vectors(rest):
    def call(case):
        parameters = {name: case["attrs"][name] for name in ("k", "sorted") if name in case["attrs"]}
        return rest.infer(MODELS[case["op"]], case["inputs"], **parameters)

    for case, (outcome, _) in zip(CASES * 2, await asyncio.gather(*map(call, CASES * 2))):
        golden.assert_outcome(case, outcome)


@pytest.mark.parametrize("binary", [True, False])
async def test_callers_share_batches_and_each_gets_its_own_reply(binary):
    xs = np.random.default_rng(0).standard_normal((40, 2, 9), np.float32)
    async with local_server(**LISTEN) as server, rest_client(server) as rest:
        for has_ids in (False, False, True):
            fields = [{"id": f'"{number}\N{SNOWMAN}'} if has_ids else {} for number in range(len(xs))]
            calls = [rest.infer("top_k", {"input": x}, binary, own, k=3) for x, own in zip(xs, fields)]
            ends = await asyncio.gather(*calls)
            for x, own, (outputs, reply) in zip(xs, fields, ends):
                assert_top_k_outputs(outputs, x, 3)
                assert reply.get("id") == own.get("id")
            receipts = [reply["parameters"] for _, reply in ends]
            assert len({each["id"] for each in receipts}) == len(xs) > len({each["batch_id"] for each in receipts})
            assert len({(each["batch_id"], each["start"]) for each in receipts}) == len(xs)
        replies = await asyncio.gather(*(rest.predict("top_k", inputs={"input": x.tolist(), "k": 1}) for x in xs))
        assert [reply["outputs"]["indices"] for reply in replies] == xs.argmax(-1, keepdims=True).tolist()
        await until(server.is_at_rest)


async def test_a_familiar_request_is_not_mistaken_for_another(rest):
    for k in (1, 2, 3):
        outputs, _ = await rest.infer("top_k", {"input": X, "k": np.array([k], np.int32)})
        assert_top_k_outputs(outputs, X, k)
    for text in (b"ab", b"cd"):
        outputs, _ = await rest.infer("shout", {"text": np.array([text], object)})
        assert outputs["loud"].tolist() == [text.upper()]


async def test_each_output_is_binary_or_not_as_asked(rest):
    wanted = [{"name": "indices", "parameters": {"binary_data": False}}, {"name": "values"}]
    outputs, reply = await rest.infer("top_k", {"input": X}, fields={"outputs": wanted}, k=2)
    assert_top_k_outputs(outputs, X, 2)
    assert [(each["name"], "data" in each) for each in reply["outputs"]] == [("indices", True), ("values", False)]


async def test_scalars_reach_the_function(rest):
    x = np.array([[1.0], [2.0]])
    assert (await rest.infer("scale", {"x": x}, by=3, unknown=[1]))[0]["y"].tolist() == [[3], [6]]
    assert (await rest.infer("scale", {"x": x, "by": np.array(2)}, binary=False))[0]["y"].tolist() == [[2], [4]]
    assert await rest.predict("scale", inputs={"x": [1, 2], "by": 0.5}) == {"outputs": [0.5, 1]}


async def test_rows_of_different_lengths(rest):
    ids, sums = [[1, 2, 3], [4], []], [[1, 3, 6], [4], []]
    assert await rest.predict("running_sum", inputs=ids) == {"outputs": {"sums": sums, "total": [6, 4, 0]}}
    assert (await rest.predict("running_sum", instances=ids))["predictions"][1] == {"sums": [4], "total": 4}
    tensor = {"name": "ids", "datatype": "INT32", "shape": [3, -1], "data": ids}
    _, reply = await rest.ask("/v2/models/running_sum/infer", {"inputs": [tensor]})
    assert reply["outputs"][0] == {"name": "sums", "datatype": "INT64", "shape": [3, -1], "data": sums}
    status, reply = await rest.ask("/v1/models/double:predict", {"instances": ids})
    assert status == 400 and "pad" in reply["error"]


async def test_tensorflow_servings_forms(rest):
    assert await rest.predict("double", instances=[1.0, 2.0, 5.0]) == {"predictions": [2, 4, 10]}
    assert await rest.predict("double", instances=[[[1, 2]], [[3, 4]]]) == {"predictions": [[[2, 4]], [[6, 8]]]}
    assert await rest.predict("double", inputs=[[1, 2]], signature_name="serving_default") == {"outputs": [[2, 4]]}
    assert await rest.predict("shout", instances=["foo", {"b64": "YmE="}]) == {
        "predictions": [{"loud": "FOO", "length": 3}, {"loud": "BA", "length": 2}]
    }
    columns = {"tag": ["foo", "bar"], "signal": [[1, 2], [3, 4]], "sensor": [[[1, 2], [3, 4]], [[4, 5], [6, 8]]]}
    answer = {"tag_bytes": [{"b64": "Zm9v"}, {"b64": "YmFy"}], "sum": [13, 30]}
    assert await rest.predict("describe", inputs=columns) == {"outputs": answer}

    def rows(columns):
        return [dict(zip(columns, values)) for values in zip(*columns.values())]

    assert await rest.predict("describe", instances=rows(columns)) == {"predictions": rows(answer)}
    reply = await rest.predict("top_k", instances=[{"input": [1, -np.inf, np.nan], "k": 3}])
    assert json.dumps(reply) == '{"predictions": [{"values": [NaN, 1.0, -Infinity], "indices": [2, 0, 1]}]}'
    assert await rest.predict("segment_max", inputs={"data": [1, 5, 2], "segment_ids": [0, 0, 1]}) == {
        "outputs": [5, 2]
    }
    # Scorer declares float32, so whole numbers become floats.
    reply = await rest.predict(
        "scorer", inputs={"x": [[1, 3, 2]], "k": 1}, output_filter=["values", "batchloom/receipts"]
    )
    assert (reply["outputs"]["values"], reply["outputs"]["batchloom/receipts"][0][1]) == ([[3]], 1)


def one_input(**fields):
    return {"inputs": [{"name": "input", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]} | fields]}


INFER, PREDICT = "/v2/models/top_k/infer", "/v1/models/top_k:predict"


@pytest.mark.parametrize(
    ("path", "body", "status", "problem"),
    [
        (INFER, b"", 400, "not JSON"),
        (INFER, b"[]", 400, "JSON object"),
        (INFER, b"[" * 100_000, 400, "nested"),
        (INFER, {"instances": [1]}, 400, "missing required field `inputs`"),
        (INFER, one_input(shape=[1, 3]), 400, r"shape \[1, 3\], but its data has shape \[2\]"),
        (INFER, one_input(data=[[1], [2]]), 400, r"its data has shape \[2, 1\]"),
        (INFER, one_input(shape=[2**40, 2**40, 0], data=[]), 400, r"2\^46"),
        (INFER, one_input(datatype="float32"), 400, "FP32"),
        (INFER, one_input(data=None, parameters={"binary_data_size": 8}), 400, "0 bytes are left"),
        (INFER, one_input(parameters={"shared_memory_region": "a"}), 501, "shared_memory_region"),
        (INFER, one_input() | {"parameters": {"k": 3}}, 400, "k=3"),
        (INFER, one_input() | {"parameters": {"k": 1}, "outputs": [{"name": "best"}]}, 400, "no output 'best'"),
        (INFER, None, 405, "takes POST"),
        ("/v2/models/absent/infer", one_input(), 404, "absent"),
        ("/v2/models/top_k/versions/2/ready", None, 404, "version"),
        (PREDICT, {"instances": [1], "inputs": [1]}, 400, "either"),
        (PREDICT, {"instances": []}, 400, "empty"),
        (PREDICT, {"instances": [{"input": [1], "k": 1}, {"input": [1]}]}, 400, "instance 1"),
        (PREDICT, {"instances": [{"input": [1, 2], "k": 1}, {"input": [1, 2], "k": 2}]}, 400, "differ in k"),
        (PREDICT, {"inputs": {"input": [1], "k": 1.5}}, 400, "one integer"),
        (PREDICT, {"inputs": [1], "signature_name": "other"}, 400, "serving_default"),
        ("/v1/models/segment_max:predict", {"instances": [1]}, 400, "under its name"),
        ("/v1/models/top_k:classify", {}, 501, "use :predict"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_a_refusal_names_its_cause(rest, path, body, status, problem):
    got, reply = await rest.ask(path, body)
    assert got == status and re.search(problem, reply["error"]), reply


async def test_metadata_and_health(rest):
    assert await rest.ask("/v2/health/live") == (200, {"live": True})
    assert await rest.ask("/v2/models/top_k/versions/1/ready") == (200, {"name": "top_k", "ready": True})
    assert "binary_tensor_data" in (await rest.ask("/v2/"))[1]["extensions"]
    assert (await rest.ask("/v2/models/scorer"))[1]["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 3]}]
    _, config = await rest.ask("/v2/models/scorer/config")
    assert config["input"] == [{"name": "x", "data_type": "TYPE_FP32", "dims": [3]}]
    assert await rest.ask("/v1/models/top_k") == (
        200,
        {
            "model_version_status": [
                {"version": "1", "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
            ]
        },
    )
    _, metadata = await rest.ask("/v1/models/scorer/metadata")
    signature = metadata["metadata"]["signature_def"]["signature_def"]["serving_default"]
    assert (metadata["model_spec"]["version"], signature["inputs"]["x"]["dtype"]) == ("1", "DT_FLOAT")


async def test_requests_are_counted_with_grpcs(server, rest):
    async def counts():
        statistics = (await rest.ask("/v2/models/segment_max/stats"))[1]["model_stats"][0]
        statuses = [
            server.metric("requests_total", op="segment_max", status=name) for name in ("OK", "INVALID_ARGUMENT")
        ]
        timed = server.metric("request_seconds_count", method="POST /v1/models/{model}:predict")
        return np.array([statistics["inference_count"], *statuses, timed])

    before = await counts()
    await rest.predict("segment_max", inputs={"data": [1, 2, 3], "segment_ids": [0, 0, 0]})
    await rest.ask("/v1/models/segment_max:predict", b"nonsense")
    assert (await counts() - before).tolist() == [3, 1, 1, 2]


async def test_waiting_requests_share_with_grpc_expire_are_cancelled_refused_and_drained():
    clock, body = FakeClock(), {"inputs": {"input": X.tolist(), "k": 1}}
    settings = {"batch_timeout_micros": 10**9, "max_queued_requests": 5}
    async with local_server(clock, **LISTEN, **settings) as server, rest_client(server) as rest:
        with server.holding():
            running = await server.queue(server.client.top_k(scores(4096, 2), 1))
            grpc = await server.queue(server.client.top_k(X, 1))
            staying = await server.queue(rest.infer("top_k", {"input": X}, k=1))
            late = await server.queue(rest.ask(PREDICT, body, **{"grpc-timeout": "100S"}))
            leaving = await server.queue(rest.ask(PREDICT, body))
            async with rest.session.post(PREDICT, json=body) as refusal:
                assert refusal.status in (429, 503) and int(refusal.headers["Retry-After"]) >= 1
            leaving.cancel()
            await until(lambda: server.engine.request_count == 4)
            clock.advance(101 * 10**6)
            assert (await late)[0] == 504
        await running
        await server.service.drain()
        assert (await staying)[1]["parameters"]["batch_id"] == (await grpc).receipts[0].batch_id
        assert [(await rest.ask(*each))[0] for each in [("/v2/health/ready",), (PREDICT, body)]] == [503, 503]


async def test_an_answer_too_large_for_json_can_be_had_as_bytes():
    x = {"data": np.ones((1, 1), np.int8), "segment_ids": np.array([200_000])}
    async with local_server(**LISTEN, max_message_bytes=2**20) as server, rest_client(server) as rest:
        assert (await rest.infer("segment_max", x, binary=False))[0] == "RESOURCE_EXHAUSTED"
        assert (await rest.infer("segment_max", x))[0]["output"].shape == (200_001, 1)


def test_plaintext_beyond_loopback_needs_permission():
    refused = run_batchloom("serve", "--listen", "127.0.0.1:0", "--rest-listen", "0.0.0.0:0")
    assert refused.returncode != 0 and "--allow-plaintext" in refused.stderr
