"""The load tester's arithmetic and its checks, against made-up times and against servers that misbehave."""

import asyncio
import contextlib
import itertools
from types import SimpleNamespace

import grpc
import msgspec
import numpy as np
import pytest

from batchloom_client import Receipt, reference
from batchloom_client.load import Driver, Generated, Workload, pacing, run_load
from batchloom_client.load.page import html_report
from batchloom_client.load.runner import judge_generator
from batchloom_client.load.tally import Distribution, Tally
from batchloom_client.load.v2 import V2Driver
from batchloom_proto.compat import inference_pb2, v2

MS = 10**6
TIED = Workload.generate("top_k", {"input": Generated((2, 50), "int8", below=3)}, k=5)
BRIEF = {"duration": 0.2, "warm_up": 0}


def reply(*receipts, **outputs):
    return SimpleNamespace(receipts=receipts, outputs=outputs)


class Scripted(Driver):
    def __init__(self, answer):
        self._answer = answer

    def prepare(self, workload, request):
        return lambda: self._answer(request)

    def outputs(self, reply):
        return reply.outputs

    async def close(self):
        pass


@pytest.mark.parametrize(("scale", "count"), [(0, 1000), (5, 1), (5, 7), (8, 50_000), (18, 1000)])
def test_percentiles_are_within_one_percent(scale, count):
    values = np.random.default_rng(0).lognormal(scale, 2, count).astype(np.int64)
    distribution = Distribution()
    for part in np.array_split(values, 7):
        distribution.add(part)

    spread = distribution.spread()

    exact = np.quantile(values, [0.5, 0.9, 0.99, 0.999], method="inverted_cdf")
    assert [spread.p50, spread.p90, spread.p99, spread.p999] == pytest.approx(exact, rel=0.01)
    assert (spread.mean, spread.max) == (pytest.approx(values.mean(), abs=1e-4), values.max())


def test_latency_follows_the_requests_due_in_the_window_and_throughput_the_replies_in_it():
    tally = Tally(start=100 * MS, end=200 * MS, max_samples=8)
    for due, ended in [(10, 20), (90, 110), (120, 130), (190, 990)]:
        tally.answered(0, due * MS, ended * MS, reply())
    tally.failed(50 * MS, "INTERNAL", "in the warm-up")
    tally.fold()

    assert tally.replies_in_window == 2
    assert (len(tally.latency_micros), tally.latency_micros.spread(1000).mean) == (2, 405)
    assert not tally.errors


def test_a_batch_counts_once_however_many_requests_rode_in_it():
    tally = Tally(0, 10**9, 8)
    for batch_id, size, queued in [(1, 3, 100), (1, 3, 100), (1, 3, 40), (2, 1, 0)]:
        tally.answered(0, 0, 1, reply(Receipt(batch_id, size, 4, queued, 5, "timeout")))
        tally.fold()

    batches = tally.batches.summary()

    assert (batches.count, batches.rows.mean, batches.padding, batches.queue_ms.mean) == (2, 2, 0.5, 0.06)


def test_samples_are_bounded_and_cover_the_run_and_the_inputs():
    tally = Tally(0, 10**9, max_samples=512)
    for number in range(100_000):
        tally.answered(number % 64, 0, 1, reply(number=number))

    assert 256 <= len(tally.samples) <= 512
    assert {sample.outputs["number"] // 10_000 for _, sample in tally.samples} == set(range(10))
    assert len({position for position, _ in tally.samples}) > 56


def test_arrivals_are_poisson():
    times = np.concatenate(list(pacing.poisson_arrivals(5000, 7 * 10**9, 17 * 10**9, seed=0)))
    gaps = np.diff(times)

    assert 7 * 10**9 <= times[0] < times[-1] < 17 * 10**9
    assert len(times) == pytest.approx(50_000, rel=0.02)
    assert gaps.std() == pytest.approx(gaps.mean(), rel=0.02)


async def test_an_open_loop_charges_a_stall_to_every_request_that_was_due_in_it(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(pacing, "now", lambda: clock.now)
    monkeypatch.setattr(pacing, "poisson_arrivals", lambda rate, start, end: [list(range(start, end, 10 * MS))])
    tally = Tally(0, 100 * MS, 8)

    async def stall_once():
        clock.now = 100 * MS
        return reply()

    await pacing.OpenLoop([stall_once], tally, rate=100, max_in_flight=100).run()
    tally.fold()

    latency = tally.latency_micros.spread(1000)
    assert (len(tally.latency_micros), latency.mean, latency.max) == (10, 55, 100)
    assert judge_generator(tally, busy=0.1).was_the_limit


@pytest.mark.parametrize(
    ("busy", "late_micros", "was_the_limit"),
    [(0.95, None, True), (0.5, None, False), (0.95, 100, True), (0.5, 100, False), (0.5, 1500, True)],
)
def test_the_generator_is_the_limit_when_it_is_saturated_or_late(busy, late_micros, was_the_limit):
    tally = Tally(0, 1, 8)
    tally.latency_micros.add([2000])
    tally.late_micros.add([late_micros] if late_micros else [])

    assert judge_generator(tally, busy).was_the_limit is was_the_limit


@pytest.mark.parametrize("pace", [{"concurrency": 3}, {"rate": 2000, "max_in_flight": 3}])
async def test_a_server_that_stops_answering_does_not_hang_the_run(pace):
    calls = itertools.count()

    async def only_the_first(request):
        return await asyncio.Future() if next(calls) else reply()

    report = await run_load(Scripted(only_the_first), TIED, **pace, **BRIEF, patience=0.3)

    assert report.errors["UNANSWERED"] == 3
    assert ("NOT_SENT" in report.errors) == ("rate" in pace)
    assert report.failures() == ["no request was answered"]
    assert "no request was answered" in html_report([report])


@pytest.mark.parametrize(("error", "is_right"), [(1e-6, True), (0.1, False)])
async def test_an_own_op_is_held_to_its_lone_answer_apart_from_rounding(error, is_right):
    in_flight = []

    async def swayed_by_neighbours(request):
        in_flight.append(request)
        company = len(in_flight) > 1
        await asyncio.sleep(0)
        in_flight.pop()
        return reply(y=request["x"] * (1 + error * company))

    workload = Workload.generate("mine", {"x": Generated((1, 8))})
    report = await run_load(Scripted(swayed_by_neighbours), workload, concurrency=4, **BRIEF)

    assert report.checked
    assert (report.failures() == []) is is_right


@contextlib.asynccontextmanager
async def foreign_server(top_k):
    """A v2 server with names of its own, int64 indices, typed contents and no receipts."""

    async def infer(raw, context):
        request = inference_pb2.ModelInferRequest.FromString(raw)
        assert (request.model_name, [tensor.name for tensor in request.inputs]) == ("ranker", ["IN", "K"])
        x, k = (v2.from_raw(c, *v2.layout(t), t.name) for t, c in zip(request.inputs, request.raw_input_contents))
        values, indices = top_k(x, k.item())
        response = inference_pb2.ModelInferResponse()
        v2.to_list(response.outputs.add(), "TOP", values)
        v2.to_list(response.outputs.add(), "AT", indices.astype(np.int64))
        return response.SerializeToString()

    handlers = {"ModelInfer": grpc.unary_unary_rpc_method_handler(infer)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler(v2.SERVICE, handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    names = {"input": "IN", "k": "K", "values": "TOP", "indices": "AT"}
    try:
        async with V2Driver(f"127.0.0.1:{port}", model="ranker", names=names, k_as="tensor", batch_axis=True) as driver:
            yield driver
    finally:
        await server.stop(None)


def higher_index_first(x, k):
    values, indices = reference.top_k(x[..., ::-1], k)
    return values, x.shape[-1] - 1 - indices


def repeats_an_index(x, k):
    values, indices = reference.top_k(x, k)
    return values, indices[..., :1].repeat(k, -1)


def first_k(x, k):
    return x[..., :k], reference.top_k(x, k)[1]


@pytest.mark.parametrize(
    ("top_k", "fault"), [(higher_index_first, None), (repeats_an_index, "indices differs"), (first_k, "values differs")]
)
async def test_another_server_may_break_ties_its_own_way_but_may_not_be_wrong(top_k, fault):
    async with foreign_server(top_k) as driver:
        report = await run_load(driver, TIED, concurrency=2, **BRIEF)

    assert report.checked > 0
    assert (report.errors, report.batches) == ({}, None)
    assert [fault in failure for failure in report.failures()] == [True] * bool(fault)


async def test_names_and_messages_stay_text_in_the_page():
    async def answer(request):
        await asyncio.sleep(0)
        return reply(y=request["x"])

    markup = "</title><i>mine</i>"
    report = await run_load(Scripted(answer), Workload(markup, [{"x": [1]}]), concurrency=1, **BRIEF)
    page = html_report([msgspec.structs.replace(report, errors={"INTERNAL": 1}, error_examples={"INTERNAL": markup})])

    assert markup not in page
    assert page.count("&lt;i&gt;mine") == 3
