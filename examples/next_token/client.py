"""Sends every prompt at once, each with its own k, and checks the answers against the model run without batching."""

import argparse
import asyncio
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModelForCausalLM, AutoTokenizer

from batchloom_client import AsyncClient, BatchloomError, CallResult

MODEL = "distilbert/distilgpt2"
PROMPTS = Path(__file__).with_name("prompts.txt").read_text(encoding="utf-8").splitlines()
KS = (3, 1, 5, 50)
TOLERANCE = 1e-3  # In log-probability, so 0.1% of a probability.


async def ask(target: str, requests: list[tuple[list[int], int]]) -> list[CallResult]:
    async with AsyncClient(target) as client:
        calls = [client.call("next_token", {"tokens": [tokens]}, k=k, timeout=300) for tokens, k in requests]
        return await asyncio.gather(*calls)


def unbatched(prompts: list[str]) -> dict[str, NDArray[Any]]:
    """Each prompt's log-probabilities, from a plain call that shares no code with model.py."""
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL)
    with torch.inference_mode():
        return {
            prompt: model(**tokenizer(prompt, return_tensors="pt")).logits[0, -1].log_softmax(-1).numpy()
            for prompt in prompts
        }


def is_right(outputs: Mapping[str, NDArray[Any]], log_probs: NDArray[Any], k: int) -> bool:
    """Rounding can swap tokens that nearly tie, so tokens are judged by their scores and not by their places."""
    values, indices = outputs["values"], outputs["indices"]
    return (
        values.shape == indices.shape == (1, k)
        and len(np.unique(indices)) == k
        and np.allclose(values, np.sort(log_probs)[::-1][:k], rtol=0, atol=TOLERANCE)
        and np.allclose(values, log_probs[indices], rtol=0, atol=TOLERANCE)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="127.0.0.1:8500", help="the server's address")
    target = parser.parse_args().target
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    requests = list(zip(PROMPTS, itertools.cycle(KS)))
    try:
        results = asyncio.run(ask(target, [(tokenizer.encode(prompt), k) for prompt, k in requests]))
    except BatchloomError as error:
        raise SystemExit(str(error)) from None

    for prompt, result in zip(PROMPTS[:8], results):
        best = zip(result.outputs["indices"][0, :3], np.exp(result.outputs["values"][0]))
        print(prompt, "...", ", ".join(f"{tokenizer.decode([token])!r} {chance:.0%}" for token, chance in best))

    expected = unbatched(PROMPTS)
    wrong = [
        prompt for (prompt, k), result in zip(requests, results) if not is_right(result.outputs, expected[prompt], k)
    ]
    if wrong:
        raise SystemExit(f"{len(wrong)} of {len(results)} answers differ from the unbatched model, first {wrong[0]!r}")
    batches = {receipt.batch_id for result in results for receipt in result.receipts}
    print(f"\n{len(results)} requests ran in {len(batches)} batches, and every answer matches the unbatched model.")


if __name__ == "__main__":
    main()
