"""The unary calls of one turn are read in place and answered together, as each would be alone."""

from dataclasses import dataclass

import grpc
import numpy as np
import pytest

from batchloom_client import reference
from batchloom_proto import tensors
from batchloom_proto.compat import inference_pb2, tensor_proto, tensorflow_serving_pb2, v2
from batchloom_proto.v1 import batchloom_pb2 as pb
from batchloom_proto.v1.batchloom_pb2_grpc import BatchloomStub
from batchloom_server.api import messages
from tests.checks import DTYPES, awkward
from tests.servers import FakeClock, local_server, until


@dataclass(eq=False)
class Call:
    """Stands for the transport's, so that a test decides what one turn holds."""

    message: bytes
    timeout: None = None
    outcome: object = None

    def peer(self):
        return ""

    def reply(self, message):
        self.outcome = message

    def fail(self, error):
        self.outcome = str(error)

    def watch(self, gone):
        pass


class Native:
    path = "/batchloom.v1.Batchloom/Call"

    def write(op, inputs, k, as_list, id):
        request = pb.CallRequest(op=op, k=k)
        for name, x in inputs.items():
            tensors.encode(request.inputs[name], x, as_list=as_list)
        return request.SerializeToString(deterministic=True)

    def read(raw):
        response = pb.CallResponse.FromString(raw)
        ((id, start, end),) = tensors.decode(response.batch_index, "").tolist()
        assert id == response.id < 2**53
        return {name: tensors.decode(x, name) for name, x in response.outputs.items()}, None, (id, start, end)


class Infer:
    path = "/inference.GRPCInferenceService/ModelInfer"

    def write(op, inputs, k, as_list, id):
        as_list = as_list and all(map(v2.fits_list, inputs.values()))
        request = v2.infer_request(op, {} if as_list else inputs, {} if k is None else {"k": k}, id)
        for name, x in inputs.items() if as_list else ():
            v2.to_list(request.inputs.add(), name, x)
        return request.SerializeToString()

    def read(raw):
        response = inference_pb2.ModelInferResponse.FromString(raw)
        return v2.outputs_of(response), response.id, tuple(map(v2.parameters_of(response).get, ("id", "start", "end")))


class Predict:
    path = "/tensorflow.serving.PredictionService/Predict"

    def write(op, inputs, k, as_list, id):
        names = ["values", "indices"] if op == "top_k" else ["output"] if op == "segment_max" else ["y"]
        request = tensorflow_serving_pb2.PredictRequest(
            model_spec={"name": op}, output_filter=[*names, "batchloom/batch_index"]
        )
        for name, x in (inputs if k is None else inputs | {"k": np.array(k)}).items():
            tensor_proto.encode(request.inputs[name], x, as_list=as_list)
        return request.SerializeToString(deterministic=True)

    def read(raw):
        fields = tensorflow_serving_pb2.PredictResponse.FromString(raw).outputs
        outputs = {name: tensor_proto.decode(x, *tensor_proto.layout(x, name), name) for name, x in fields.items()}
        return outputs, None, tuple(outputs.pop("batchloom/batch_index")[0].tolist())


def random_call(rng, dtype, rows):
    """(op, inputs, k, the right outputs)"""
    x = awkward(rng, dtype, (rows, 6))
    x[x != x] = 0  # A NaN's bits do not survive every list.
    match rng.integers(3):
        case 0:
            k = int(rng.integers(3))
            return "top_k", {"input": x}, k, dict(zip(("values", "indices"), reference.top_k(x, k)))
        case 1:
            ids = np.sort(rng.integers(2, size=rows))
            return "segment_max", {"data": x, "segment_ids": ids}, None, {"output": reference.segment_max(x, ids)}
    return "flip", {"x": x}, None, {"y": x[:, ::-1].copy()}


@pytest.fixture(scope="module")
async def server():
    async with local_server(ops={"flip": {"function": lambda x: {"y": x[:, ::-1]}, "max_batch_size": 1000}}) as server:
        yield server


async def turn(server, protocol, requests):
    calls = [Call(raw) for raw in requests]
    server.service.methods[protocol.path].handle(calls)
    await until(lambda: all(call.outcome is not None for call in calls))
    return [call.outcome for call in calls]


@pytest.mark.parametrize("protocol", [Native, Infer, Predict])
@pytest.mark.parametrize("seed", range(12))
async def test_a_turns_calls_each_get_their_own_answer(server, protocol, seed):
    rng, packs = np.random.default_rng(seed), []
    asked = [random_call(rng, DTYPES[seed], int(rng.integers(1, 3))) for _ in range(150)]
    ids = [str(rng.choice(["", "", "7", "8", "é"])) for _ in asked]
    requests = [protocol.write(*each[:3], rng.random() < 0.3, id) for each, id in zip(asked, ids)]
    server.arrived = lambda pack: packs.append(len(pack.callers))
    replies = [protocol.read(raw) for raw in await turn(server, protocol, requests)]
    assert max(packs) > 2 and len({index[0] for _, _, index in replies}) == len(asked)
    for (_, inputs, _, want), id, (outputs, echo, (_, start, end)) in zip(asked, ids, replies):
        assert outputs.keys() == want.keys() and all(reference.same(outputs[name], want[name]) for name in want)
        assert echo in (id, None) and end - start == len(next(iter(inputs.values())))


@pytest.mark.parametrize("protocol", [Native, Infer, Predict])
async def test_a_damaged_message_fares_as_it_does_when_parsed_whole(server, monkeypatch, protocol):
    rng, requests = np.random.default_rng(0), []
    for number in range(40):
        good = protocol.write(*random_call(rng, np.dtype("f4"), 1)[:3], number % 2, "id")
        requests += [good, good + good, good[:-1]]
        for _ in range(20):
            damaged = bytearray(good)
            damaged[rng.integers(len(good))] = rng.integers(3) if rng.random() < 0.5 else rng.integers(256)
            requests.append(bytes(damaged))

    def summary(outcome):
        if isinstance(outcome, str):
            return outcome
        try:
            outputs, echo, _ = protocol.read(outcome)
        except KeyError, ValueError, IndexError:  # It was answered, but rode in no batch or left the index out.
            return None
        # As text, since the parser makes a signalling NaN in a list quiet.
        return echo, {name: (x.dtype, x.shape, repr(x.tolist())) for name, x in outputs.items()}

    in_place = list(map(summary, await turn(server, protocol, requests)))
    monkeypatch.setattr(messages, "_MAX_FIELDS", 0)
    server.engine.generation += 1  # Forgets the stencils.
    assert in_place == list(map(summary, await turn(server, protocol, requests)))
    assert 100 < sum(isinstance(each, str) for each in in_place) < len(requests) - 100


async def test_callers_of_batch_and_unbatch_who_send_lists_are_all_answered_with_lists():
    row = pb.Tensor(dtype=pb.FLOAT32, shape=[1, 2], float_values=[1, 2])
    async with local_server(FakeClock()) as server, grpc.aio.insecure_channel(server.target) as channel:
        stub = BatchloomStub(channel)
        request = pb.BatchRequest(in_tensors=[row], shared_name="s", max_batch_size=2, batch_timeout_micros=1000)
        calls = []
        for batch in [await call for call in (stub.Batch(request), stub.Batch(request))]:
            own = {
                "batched_tensor": batch.batched_tensors[0],
                "batch_index": batch.batch_index,
                "id": int(float(batch.id)),
            }
            calls.append(stub.Unbatch(pb.UnbatchRequest(shared_name="s", **own)))
        assert [(await call).unbatched_tensor for call in calls] == [row, row]
