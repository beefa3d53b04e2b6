"""The requests that benchmarks/models.py sends, and the answers that it expects."""

import functools
import itertools
import math
import random
import statistics
import sys
import time
import tomllib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import models_ops
import numpy as np
from models_ops import Arrays
from numpy.typing import NDArray

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT))  # For the examples.

from examples.next_token import model as next_token  # noqa: E402
from examples.passage_embeddings import model as passage_embeddings  # noqa: E402
from examples.rerank import model as rerank  # noqa: E402

ROWS = 256
"""In a workload, which is sent again and again."""
_STRETCH = 32
_WORDS = (ROOT / "examples/passage_embeddings/documents.txt").read_text(encoding="utf-8").split()
_TOKENS_PER_WORD = 1.2


@dataclass(eq=False)
class Request:
    inputs: dict[str, Any]
    """Lists of rows, and for a reranker one query."""
    k: int | None = None
    expected: NDArray[Any] = field(init=False)
    """The function's output for these rows, with no server."""

    def is_right(self, outputs: Arrays) -> bool:
        if self.k is None:
            (output,) = outputs.values()
            return output.shape == self.expected.shape and np.allclose(output, self.expected, rtol=0, atol=1e-4)
        # Rounding can swap near ties, so choices are judged by their scores and not by their places.
        scores, chosen = self.expected.ravel(), outputs["indices"].ravel()
        best = np.sort(np.partition(scores, -self.k)[-self.k :])[::-1]
        return len(set(chosen)) == self.k and np.allclose(scores[chosen], best, rtol=0, atol=2e-3)


@dataclass
class Workload:
    name: str
    op: dict[str, Any]
    """The settings of its op. None of them is a batching setting."""
    requests: list[Request]
    rival_sizes: tuple[int, ...]
    """Fixed batch sizes, besides 1, that bracket the best."""
    rows: int = 1
    """In each request."""
    model: str = ""
    """The class, for mosec."""
    hub_name: str = ""
    """For Infinity."""
    offline: Callable[[int], float] | None = None
    """The seconds that all its rows take with no server, sorted by length, in batches of a given size."""
    timeout: float = 0.15
    """Under overload, in seconds. It is a few times what a typical request takes alone, or more."""


def _skewed(median: int, rng: random.Random) -> list[int]:
    """Log-normal lengths, with a 95th percentile of five times the median. Every stretch of them has the same mix, so
    a run that is cut short has not had easier work."""
    normal = statistics.NormalDist(math.log(median), math.log(5) / 1.645)
    lengths = [max(round(math.exp(normal.inv_cdf((index + 0.5) / ROWS))), 1) for index in range(ROWS)]
    count = ROWS // _STRETCH
    strata = [rng.sample(lengths[start : start + count], count) for start in range(0, ROWS, count)]
    return [length for stretch in zip(*strata) for length in rng.sample(stretch, _STRETCH)]


def _words(tokens: int, rng: random.Random) -> str:
    start = rng.randrange(len(_WORDS))
    return " ".join(itertools.islice(itertools.cycle(_WORDS), start, start + math.ceil(tokens / _TOKENS_PER_WORD)))


def _texts() -> list[str]:
    rng = random.Random(0)
    return [_words(tokens - 2, rng) or "so" for tokens in _skewed(34, rng)]


def _example(directory: str) -> tuple[dict[str, Any], str]:
    """An example's own settings, and its class."""
    (op,) = tomllib.loads((ROOT / "examples" / directory / "batchloom.toml").read_text())["ops"].values()
    model = f"examples.{directory}.{op['function']}"
    return op | {"function": "models_ops:Shared", "args": {"model": model}}, model


def _sorted_run(function: Callable[..., Arrays], requests: list[Request], size: int) -> float:
    """Sets each request's expected answer, and returns the seconds taken."""
    pairs = [(r.inputs.get("query"), passage) for r in requests for passage in r.inputs["passage"]]
    columns = {"passage": np.array([passage.encode() for _, passage in pairs], object)}
    if pairs[0][0]:
        columns["query"] = np.array([(query or "").encode() for query, _ in pairs], object)
    order = np.argsort([len(query or "") + len(passage) for query, passage in pairs])
    began, outputs = time.perf_counter(), list[NDArray[Any]]()
    for start in range(0, len(order), size):
        outputs += function(**{name: rows[order[start : start + size]] for name, rows in columns.items()}).values()
    seconds = time.perf_counter() - began
    for request, expected in zip(requests, np.split(np.concatenate(outputs)[order.argsort()], len(requests))):
        request.expected = expected
    return seconds


def embedding() -> Workload:
    op, model = _example("passage_embeddings")
    del op["segment_max"]  # One text a request, which is what the peers serve.
    requests = [Request({"passage": [text]}) for text in _texts()]
    offline = functools.partial(_sorted_run, passage_embeddings.PassageEncoder(), requests)
    offline(8)
    return Workload("all-MiniLM-L6-v2", op, requests, (2, 4, 16), 1, model, passage_embeddings.MODEL, offline)


def reranking() -> Workload:
    (op, model), texts, rng = _example("rerank"), _texts(), random.Random(1)
    requests = [Request({"query": _words(8, rng), "passage": texts[at : at + 4]}, k=3) for at in range(0, ROWS, 4)]
    offline = functools.partial(_sorted_run, rerank.Reranker(), requests)
    offline(8)
    return Workload("ms-marco-MiniLM-L6-v2", op, requests, (4, 8), 4, model, rerank.MODEL, offline, timeout=0.6)


def next_tokens() -> Workload:
    (op, _), rng, function = _example("next_token"), random.Random(0), next_token.NextToken()
    lengths = _skewed(8, rng)
    requests = [Request({"tokens": [rng.choices(range(50257), k=length)]}, k=5) for length in lengths]
    for length in set(lengths):
        alike = [request for request, own in zip(requests, lengths) if own == length]
        outputs = function(np.concatenate([request.inputs["tokens"] for request in alike]))
        for request, expected in zip(alike, outputs["log_probs"]):
            request.expected = expected
    return Workload("distilgpt2", op, requests, (2, 16, 64), timeout=0.6)


def vector_search() -> Workload:
    queries = np.random.default_rng(1).standard_normal((ROWS, 1, models_ops.DIMENSIONS), np.float32)
    requests = [Request({"query": query}, k=10) for query in queries]
    for request, expected in zip(requests, models_ops.VectorSearch()(queries[:, 0])["score"]):
        request.expected = expected
    op = {"function": "models_ops:Shared", "args": {"model": "models_ops:VectorSearch"}, "top_k": "score"}
    return Workload("vector search", op, requests, (2, 16, 32, 64))


def simulated(curve: str) -> Workload:
    requests = [Request({"text": [text]}) for text in _texts()]
    for request in requests:
        request.expected = np.array([len(request.inputs["text"][0].encode())])
    op = {"function": "models_ops:Curve", "args": {"name": curve}}
    return Workload(f"simulated: {curve}", op, requests, (2, 4, 8, 16, 64))
