"""The requests that benchmarks/models.py sends, made of the examples' own texts and judged by their own checks."""

import functools
import itertools
import random
import sys
import tomllib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchloom_proto.tensors import Array

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT))  # For the examples.

from examples.next_token import client as next_token  # noqa: E402
from examples.passage_embeddings import client as passage_embeddings  # noqa: E402

Outputs = dict[str, Array]
PASSAGES_PER_REQUEST = 4


@dataclass(frozen=True)
class Request:
    inputs: dict[str, list[str]]
    is_right: Callable[[Outputs], bool]
    k: int | None = None
    segment_ids: list[int] | None = None


@dataclass(frozen=True)
class Workload:
    model: str
    example: Path
    rows: int
    """In every request, so that a batch of this size holds exactly one request."""
    requests: Callable[[], Iterator[Request]]
    """Endless, and the same each time."""
    mosec_batch_size: int
    """In requests. The fastest of three sizes; --mosec-batch-size tries others."""

    @property
    def op(self) -> dict[str, Any]:
        """The settings of the example's one op."""
        ops: dict[str, dict[str, Any]] = tomllib.loads((self.example / "batchloom.toml").read_text())["ops"]
        return next(iter(ops.values()))


@functools.cache
def _log_probs() -> dict[str, Array]:
    return next_token.unbatched(next_token.PROMPTS)


def _prompts() -> Iterator[Request]:
    expected, rng = _log_probs(), random.Random(0)
    while True:
        for prompt in rng.sample(next_token.PROMPTS, len(next_token.PROMPTS)):
            k = rng.choice(next_token.KS)
            yield Request(
                {"prompt": [prompt]}, functools.partial(next_token.is_right, log_probs=expected[prompt], k=k), k
            )


@functools.cache
def _embeddings() -> dict[str, Array]:
    return passage_embeddings.unbatched(list(itertools.chain(*passage_embeddings.DOCUMENTS)))


def _documents() -> Iterator[Request]:
    embeddings, rng = _embeddings(), random.Random(0)

    def is_right(outputs: Outputs, documents: list[list[str]]) -> bool:
        return passage_embeddings.is_right(outputs["output"], documents, embeddings)

    while True:
        drawn, cut = rng.sample(list(embeddings), PASSAGES_PER_REQUEST), rng.randrange(PASSAGES_PER_REQUEST)
        documents = [document for document in (drawn[:cut], drawn[cut:]) if document]
        passages, ids = passage_embeddings.flatten(documents)
        yield Request({"passage": passages}, functools.partial(is_right, documents=documents), segment_ids=ids)


WORKLOADS = [
    Workload("distilgpt2", ROOT / "examples/next_token", 1, _prompts, mosec_batch_size=64),
    Workload(
        "all-MiniLM-L6-v2", ROOT / "examples/passage_embeddings", PASSAGES_PER_REQUEST, _documents, mosec_batch_size=4
    ),
]
