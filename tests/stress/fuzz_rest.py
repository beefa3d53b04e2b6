"""Fuzzes the REST parsers with atheris. INTERNAL, a broken reply, a logged error, a hang and a leak are crashes."""

import asyncio
import copy
import json
import logging
import random
import sys
import tempfile
from pathlib import Path

import atheris
import click

with atheris.instrument_imports(include=["batchloom_server", "batchloom_proto"]):
    from batchloom_proto.compat.v2 import DTYPES
    from batchloom_server.engine.clock import SystemClock
    from batchloom_server.service import Service
    from batchloom_server.settings.sources import load_settings
    from batchloom_server.transports.http.routing import Router
    from batchloom_server.transports.http.statuses import error_reply

MODELS = ("top_k", "segment_max", "echo", "padded")
PATHS = [path.format(model) for path in ("/v2/models/{}/infer", "/v1/models/{}:predict") for model in MODELS]
WORDS = [*DTYPES, "k", "x", "by", "input", "data", "values", "shape", "b64", "id", "outputs", "parameters", "inputs"]
WORDS += [
    "instances",
    "timeout",
    "priority",
    "sorted",
    "binary_data",
    "binary_data_size",
    "batchloom/receipts",
    "\ud800",
]
VALUES = [*WORDS, "", None, True, [], {}, [[]], {"b64": "/w=="}, 0.5, 1e300, float("nan"), float("-inf")]
VALUES += [-1, 0, 1, 2, 3, 8, 256, 2**31, 2**45, 2**63, 2**64, -(2**63) - 1, 10**400]


def echo(x, by=0):
    return {"y": x, "y_bytes": x}


def _tensor(name, datatype, shape, data):
    elements = {"parameters": {"binary_data_size": data}} if isinstance(data, int) else {"data": data}
    return {"name": name, "datatype": datatype, "shape": shape} | elements


_BINARY = {"binary_data_output": True}
_INDICES = [{"name": "indices", "parameters": {"binary_data": True}}, {"name": "values"}]
SEEDS = [
    (0, {"inputs": [_tensor("input", "FP32", [1, 2], 8)], "parameters": {"k": 1, **_BINARY}}, bytes(8)),
    (0, {"inputs": [_tensor("input", "BF16", [2], [1, 2]), _tensor("k", "INT8", [], 1)], "outputs": _INDICES}, b"\1"),
    (1, {"inputs": [_tensor("data", "INT8", [2], [1, 2]), _tensor("segment_ids", "INT64", [2], [0, 3])]}, b""),
    (2, {"inputs": [_tensor("x", "BYTES", [1], 5)], "id": "a", "parameters": {"by": 1, **_BINARY}}, b"\1\0\0\0a"),
    (2, {"inputs": [_tensor("x", "BOOL", [2, 1], [[True], [False]])], "parameters": {"timeout": 10**7}}, b""),
    (3, {"inputs": [_tensor("x", "INT32", [2, -1], [[1, 2], [3]])], "parameters": _BINARY}, b""),
    (4, {"instances": [{"input": [1, float("nan")], "k": 1}], "signature_name": "serving_default"}, b""),
    (5, {"inputs": {"data": [[1], [2]], "segment_ids": [0, 1]}, "output_filter": ["output"]}, b""),
    (6, {"instances": ["a", {"b64": "/w=="}]}, b""),
    (6, {"inputs": {"x": [1.5], "by": 2}, "output_filter": ["y", "batchloom/batch_index"]}, b""),
    (7, {"instances": [[[1, 2]], []]}, b""),
]


def _mutated(node, rng):
    if not (isinstance(node, list | dict) and node) or rng.random() < 0.1:
        return [node] if rng.random() < 0.1 else copy.deepcopy(rng.choice(VALUES))
    key, roll = rng.choice(list(node) if isinstance(node, dict) else range(len(node))), rng.random()
    if roll < 0.8:
        node[key] = _mutated(node[key], rng)
    elif roll < 0.87:
        del node[key]
    elif isinstance(node, list):
        node.append(copy.deepcopy(node[key]))
    else:
        node[rng.choice(WORDS)] = copy.deepcopy(rng.choice([node[key], rng.choice(VALUES)]))
    return node


class Exchange:
    timeout = None

    def __init__(self, names, text, binary):
        self.names, self.message = names, text + binary
        self._length = str(len(text)) if binary else None
        self.ended = asyncio.get_running_loop().create_future()
        self.reply = self.ended.set_result

    def header(self, name):
        return self._length if name == "Inference-Header-Content-Length" else None

    def peer(self):
        return ""

    def fail(self, error):
        self.reply(error_reply(error))

    def watch(self, gone):
        pass


class Target(logging.Handler):
    """An input is a byte that picks the path, then JSON, then a zero byte and the binary tensors."""

    def __init__(self):
        super().__init__(logging.ERROR)
        self._errors = []
        logging.getLogger().addHandler(self)
        self._loop = asyncio.new_event_loop()
        self._loop.run_until_complete(self._start())

    def emit(self, record):
        self._errors.append(self.format(record))

    async def _start(self):
        ops = {"echo": {"function": echo}, "padded": {"function": echo, "pad": {"x": 0}, "unpad": ["y"]}}
        self._service = Service(load_settings({"ops": ops, "max_message_bytes": 2**20}), SystemClock())
        await self._service.warm_up()
        self._router = Router(self._service.rest_routes(), self._service.traffic)

    def mutated(self, data, max_size, seed):
        rng, (text, _, binary) = random.Random(seed), data[1:].partition(b"\0")
        if rng.random() < 0.8:
            try:
                request = json.loads(text)
            except ValueError, RecursionError:
                return atheris.Mutate(data, max_size)
            for _ in range(rng.randint(1, 3)):
                request = _mutated(request, rng)
            return (data[:1] + json.dumps(request).encode() + b"\0" + binary)[:max_size]
        return atheris.Mutate(data, max_size)

    def run(self, data):
        return self._loop.run_until_complete(self._call(data)) if data else None

    async def _call(self, data):
        route, names, _ = self._router.find("POST", PATHS[data[0] % len(PATHS)])
        text, _, binary = data[1:].partition(b"\0")
        # Twice, so that the second is read from memory of the first, and the two share a pack.
        exchanges, engine = [Exchange(names, text, binary) for _ in range(2)], self._service.engine
        for exchange in exchanges:
            route.handle(exchange)
        async with asyncio.timeout(10):
            replies = [await exchange.ended for exchange in exchanges]
            while engine.request_count or engine.budget.held_bytes:
                await asyncio.sleep(0.001)
        assert not self._errors, "\n".join(self._errors)
        answers = []
        for body, headers, status in replies:
            length = headers.partition(b"Inference-Header-Content-Length:")[2]
            fields, tensors = json.loads(body[: int(length or len(body))]), body[int(length or len(body)) :]
            assert fields.get("code") != "INTERNAL", fields
            answers.append((status, json.dumps(fields.get("outputs", fields.get("predictions"))), tensors))
        assert answers[0] == answers[1] or b"batchloom" in text or b"timeout" in text, answers
        return replies[0]


@click.command(help=__doc__)
@click.option("--seconds", default=60, show_default=True)
def main(seconds):
    # libFuzzer ends the process itself, so the corpus stays. A crash's input is saved beside it.
    directory = Path(tempfile.mkdtemp(prefix="batchloom-fuzz-"))
    target, corpus = Target(), directory / "corpus"
    corpus.mkdir()
    for number, (path, request, binary) in enumerate(SEEDS):
        seed = bytes([path]) + json.dumps(request).encode() + b"\0" + binary
        body, _, status = target.run(seed)
        assert status == 200, f"seed {number} is refused: {body}"
        (corpus / str(number)).write_bytes(seed)
    flags = [f"-max_total_time={seconds}", f"-artifact_prefix={directory}/", "-timeout=30", "-max_len=4096"]
    atheris.Setup([sys.argv[0], str(corpus), *flags], target.run, custom_mutator=target.mutated)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
