"""distilgpt2 as a batch function: prompts in, a log-probability for every possible next token out."""

from typing import Any, ClassVar

import torch
from numpy.typing import NDArray
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
MAX_TOKENS = 128


class NextToken:
    inputs: ClassVar[dict[str, Any]] = {"prompt": ("string", [])}

    def __init__(self) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.model = AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="sdpa")

    def __call__(self, prompt: NDArray[Any]) -> dict[str, NDArray[Any]]:
        encoded = self.tokenizer([text.decode() for text in prompt])["input_ids"]
        rows = [torch.tensor(ids[-MAX_TOKENS:] or [self.tokenizer.bos_token_id]) for ids in encoded]

        # The prompts are laid end to end, so no work goes on padding. Each counts its positions from 0,
        # and a token sees only the earlier tokens of its own prompt.
        lengths = torch.tensor([len(row) for row in rows])
        owner = torch.repeat_interleave(lengths)
        with torch.inference_mode():
            logits = self.model(
                input_ids=torch.cat(rows)[None],
                position_ids=torch.cat([torch.arange(len(row)) for row in rows])[None],
                attention_mask=(owner[:, None] == owner).tril()[None, None],
                logits_to_keep=lengths.cumsum(0) - 1,  # Each prompt's last token.
                use_cache=False,
            ).logits[0]
        return {"log_probs": logits.log_softmax(-1).numpy()}
