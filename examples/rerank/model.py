"""ms-marco-MiniLM-L6-v2 as a batch function: a query and a passage in each row, how well they match out."""

from typing import Any, ClassVar

import torch
from numpy.typing import NDArray
from transformers import AutoModelForSequenceClassification, AutoTokenizer

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"


class Reranker:
    inputs: ClassVar[dict[str, Any]] = {"query": ("string", []), "passage": ("string", [])}

    def __init__(self) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.model = AutoModelForSequenceClassification.from_pretrained(MODEL)

    def __call__(self, query: NDArray[Any], passage: NDArray[Any]) -> dict[str, NDArray[Any]]:
        queries, passages = [text.decode() for text in query], [text.decode() for text in passage]
        tokens = self.tokenizer(queries, passages, padding=True, truncation=True, return_tensors="pt")
        with torch.inference_mode():
            return {"score": self.model(**tokens).logits[:, 0].numpy()}
