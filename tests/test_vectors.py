"""TensorFlow's recorded TopK and SegmentMax answers, through real gRPC."""

import asyncio

import pytest

from batchloom_client import BatchloomError
from tests import golden

CASES = golden.cases("TopK", "SegmentMax")


async def outcome_of(client, case):
    try:
        if case["op"] == "SegmentMax":
            return {"output": (await client.segment_max(**case["inputs"])).output}
        top = await client.top_k(**case["inputs"], k=case["attrs"]["k"], sorted=case["attrs"]["sorted"])
        return {"values": top.values, "indices": top.indices}
    except BatchloomError as error:
        return error.code.name


@pytest.mark.parametrize("together", [False, True], ids=["alone", "together"])
@pytest.mark.parametrize("stream", [False, True], ids=["unary", "streamed"])
@pytest.mark.parametrize("padded", [False, True], ids=["default", "padded"])
async def test_every_case(default_server, padded_server, padded, stream, together):
    assert len(CASES) == 321
    async with (padded_server if padded else default_server).client(stream=stream, retries=0) as client:
        if together:
            outcomes = await asyncio.gather(*(outcome_of(client, case) for case in CASES * 2))
        else:
            outcomes = [await outcome_of(client, case) for case in CASES]
    for case, outcome in zip(CASES * 2, outcomes):
        golden.assert_outcome(case, outcome)
