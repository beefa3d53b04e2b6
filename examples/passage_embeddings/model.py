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
        self.model = AutoModel.from_pretrained(MODEL)

    def __call__(self, passage: NDArray[Any]) -> dict[str, NDArray[Any]]:
        texts = [text.decode() for text in passage]
        tokens = self.tokenizer(texts, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt")
        with torch.inference_mode():
            states = self.model(**tokens).last_hidden_state
        sums = (states * tokens["attention_mask"][..., None]).sum(1)
        return {"embedding": torch.nn.functional.normalize(sums).numpy()}
