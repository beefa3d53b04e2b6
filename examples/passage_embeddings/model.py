"""all-MiniLM-L6-v2 as a batch function: passages in, one unit vector for each out."""

from typing import Any, ClassVar

import torch
from numpy.typing import NDArray
from transformers import AutoModel, AutoTokenizer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MAX_TOKENS = 256


class PassageEncoder:
    inputs: ClassVar[dict[str, Any]] = {"passage": ("string", [])}

    def __init__(self) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.model = AutoModel.from_pretrained(MODEL, attn_implementation="sdpa")

    def __call__(self, passage: NDArray[Any]) -> dict[str, NDArray[Any]]:
        encoded = self.tokenizer([text.decode() for text in passage], truncation=True, max_length=MAX_TOKENS)
        lengths = [len(ids) for ids in encoded["input_ids"]]

        # The passages are laid end to end, so no work goes on padding. Each counts its positions from 0,
        # and a token sees only the tokens of its own passage.
        tokens = torch.tensor([[token for ids in encoded["input_ids"] for token in ids]])
        owner = torch.repeat_interleave(torch.tensor(lengths))
        with torch.inference_mode():
            states = self.model(
                input_ids=tokens,
                token_type_ids=torch.zeros_like(tokens),
                position_ids=torch.cat([torch.arange(length) for length in lengths])[None],
                attention_mask=(owner[:, None] == owner)[None, None],
            ).last_hidden_state[0]
        means = torch.stack([own.mean(0) for own in states.split(lengths)])
        return {"embedding": torch.nn.functional.normalize(means).numpy()}
