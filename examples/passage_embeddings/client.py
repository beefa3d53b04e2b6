"""Embeds documents and questions concurrently, checks them against the model run without batching, and searches."""

import argparse
import asyncio
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModel, AutoTokenizer

from batchloom_client import AsyncClient, BatchloomError, CallResult

Document = list[str]
"""Its passages, of which the first is the title."""

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEXT = Path(__file__).with_name("documents.txt").read_text(encoding="utf-8")
DOCUMENTS = [block.splitlines() for block in TEXT.strip().split("\n\n")]
QUESTIONS = [
    "How do I fix a flat?",
    "Why is my SQL so slow?",
    "What makes the sea rise and fall?",
    "I lie awake for hours",
    "Making bread at home",
]
TOLERANCE = 1e-5  # For each element of a unit vector.


def flatten(documents: list[Document]) -> tuple[list[str], list[int]]:
    """The passages, and the number of the document that each belongs to."""
    passages = [passage for document in documents for passage in document]
    return passages, [number for number, document in enumerate(documents) for _ in document]


async def ask(target: str, requests: list[list[Document]]) -> list[CallResult]:
    async with AsyncClient(target) as client:
        calls = [
            client.call("embed_documents", {"passage": passages}, segment_ids=ids, timeout=300)
            for passages, ids in map(flatten, requests)
        ]
        return await asyncio.gather(*calls)


def unbatched(passages: list[str]) -> dict[str, NDArray[Any]]:
    """Each passage's embedding, from a plain call that shares no code with model.py."""
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)
    with torch.inference_mode():
        means = [model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0) for text in passages]
    return {text: (mean / mean.norm()).numpy() for text, mean in zip(passages, means)}


def is_right(output: NDArray[Any], documents: list[Document], embeddings: Mapping[str, NDArray[Any]]) -> bool:
    expected = np.array([np.max([embeddings[passage] for passage in document], axis=0) for document in documents])
    return output.shape == expected.shape and np.allclose(output, expected, rtol=0, atol=TOLERANCE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="127.0.0.1:8500", help="the server's address")
    # Two documents to a request. A question is a document of one passage.
    requests = [DOCUMENTS[start : start + 2] for start in range(0, len(DOCUMENTS), 2)]
    requests += [[[question]] for question in QUESTIONS]
    try:
        results = asyncio.run(ask(parser.parse_args().target, requests))
    except BatchloomError as error:
        raise SystemExit(str(error)) from None

    outputs = [result.outputs["output"] for result in results]
    documents, questions = np.split(np.concatenate(outputs), [len(DOCUMENTS)])
    similarities = questions @ documents.T / np.linalg.norm(documents, axis=1)
    for question, best in zip(QUESTIONS, similarities.argmax(axis=1)):
        print(f"{question:36} -> {DOCUMENTS[best][0]}")

    embeddings = unbatched(flatten(DOCUMENTS)[0] + QUESTIONS)
    wrong = [request[0][0] for request, output in zip(requests, outputs) if not is_right(output, request, embeddings)]
    if wrong:
        raise SystemExit(f"{len(wrong)} of {len(results)} answers differ from the unbatched model, first {wrong[0]!r}")
    batches = {receipt.batch_id for result in results for receipt in result.receipts}
    print(f"\n{len(results)} requests ran in {len(batches)} batches, and every answer matches the unbatched model.")


if __name__ == "__main__":
    main()
