"""Asks several questions of the same passages at once, and checks the answers against the model run unbatched."""

import argparse
import asyncio
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from batchloom_client import AsyncClient, BatchloomError, CallResult

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
PASSAGES = Path(__file__).with_name("passages.txt").read_text(encoding="utf-8").splitlines()
QUESTIONS = [
    "Why do leaves change colour in autumn?",
    "How long should I boil an egg?",
    "What causes thunder?",
    "How do bees tell each other where food is?",
]
K = 3
TOLERANCE = 1e-3  # Scores run from about -12 to 12.


async def ask(target: str) -> list[CallResult]:
    async with AsyncClient(target) as client:
        calls = [client.call("rerank", {"query": query, "passage": PASSAGES}, k=K, timeout=300) for query in QUESTIONS]
        return await asyncio.gather(*calls)


def unbatched() -> list[NDArray[Any]]:
    """Each question's scores, from plain calls that share no code with model.py."""
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForSequenceClassification.from_pretrained(MODEL)
    with torch.inference_mode():
        return [
            np.array([model(**tokenizer(query, passage, return_tensors="pt")).logits.item() for passage in PASSAGES])
            for query in QUESTIONS
        ]


def is_right(outputs: Mapping[str, NDArray[Any]], scores: NDArray[Any]) -> bool:
    """Rounding can swap passages that nearly tie, so passages are judged by their scores and not by their places."""
    values, indices = outputs["values"], outputs["indices"]
    return (
        values.shape == np.unique(indices).shape == (K,)
        and np.allclose(values, np.sort(scores)[::-1][:K], rtol=0, atol=TOLERANCE)
        and np.allclose(values, scores[indices], rtol=0, atol=TOLERANCE)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="127.0.0.1:8500", help="the server's address")
    try:
        results = asyncio.run(ask(parser.parse_args().target))
    except BatchloomError as error:
        raise SystemExit(str(error)) from None

    for question, result in zip(QUESTIONS, results):
        print(question)
        for score, index in zip(result.outputs["values"], result.outputs["indices"]):
            print(f"  {score:5.1f}  {PASSAGES[index][:80]}")

    checks = zip(QUESTIONS, results, unbatched())
    wrong = [question for question, result, scores in checks if not is_right(result.outputs, scores)]
    if wrong:
        raise SystemExit(f"{len(wrong)} of {len(results)} answers differ from the unbatched model, first {wrong[0]!r}")
    batches = {receipt.batch_id for result in results for receipt in result.receipts}
    pairs = len(QUESTIONS) * len(PASSAGES)
    print(f"\n{pairs} pairs ran in {len(batches)} batches, and every answer matches the unbatched model.")


if __name__ == "__main__":
    main()
