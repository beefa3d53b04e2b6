"""distilgpt2 as a batch function: token ids in, a log-probability for every possible next token out."""

from typing import Any, ClassVar

import torch
from numpy.typing import NDArray
from transformers import AutoModelForCausalLM

MODEL = "distilbert/distilgpt2"


class NextToken:
    inputs: ClassVar[dict[str, Any]] = {"tokens": ("int64", [None])}

    def __init__(self) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(MODEL)

    def __call__(self, tokens: NDArray[Any]) -> dict[str, NDArray[Any]]:
        ids = torch.from_numpy(tokens)
        last = (ids >= 0).sum(1) - 1  # batchloom.toml pads with -1.
        with torch.inference_mode():
            # A token sees only those before it, so padding on the right needs no mask.
            states = self.model.transformer(ids.clamp(min=0), use_cache=False).last_hidden_state
            logits = self.model.lm_head(states[torch.arange(len(ids)), last])
        return {"log_probs": logits.log_softmax(-1).numpy()}
