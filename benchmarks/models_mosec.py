"""mosec serving an example's model class, with TopK over each request's rows after it where the request has a `k`.

Requests are MessagePack maps of `inputs` and `k`. Replies map each output to its dtype, shape and bytes.
"""

import os
import pkgutil
from typing import Any

import msgspec
import numpy as np
from mosec import Server, Worker
from numpy.typing import NDArray

Outputs = dict[str, NDArray[Any]]
BATCH_SIZE = int(os.environ["MAX_BATCH_SIZE"])


def _answer(output: NDArray[Any], k: int | None) -> Outputs:
    if k is None:
        return {"output": output}
    indices = np.argsort(-output)[:k]
    return {"values": output[indices], "indices": indices}


class Example(Worker):  # type: ignore[misc]
    resp_mime_type = "application/msgpack"

    def __init__(self) -> None:
        super().__init__()
        self._model = pkgutil.resolve_name(os.environ["MODEL_CLASS"])()

    def deserialize(self, data: bytes) -> Any:
        return msgspec.msgpack.decode(data)

    def serialize(self, data: Outputs) -> bytes:
        return msgspec.msgpack.encode({name: (x.dtype.str, x.shape, x.tobytes()) for name, x in data.items()})

    def forward(self, data: Any) -> Any:
        """mosec passes a list of requests, except at a batch size of 1."""
        return self._answers(data) if BATCH_SIZE > 1 else self._answers([data])[0]

    def _answers(self, requests: list[dict[str, Any]]) -> list[Outputs]:
        counts = [len(request["inputs"]["passage"]) for request in requests]
        columns: dict[str, list[bytes]] = {name: [] for name in self._model.inputs}
        for request, count in zip(requests, counts):
            for name, value in request["inputs"].items():
                columns[name] += [value.encode()] * count if isinstance(value, str) else map(str.encode, value)
        (output,) = self._model(**{name: np.array(rows, object) for name, rows in columns.items()}).values()
        return [_answer(own, request["k"]) for own, request in zip(np.split(output, np.cumsum(counts)), requests)]


if __name__ == "__main__":
    server = Server()
    server.append_worker(Example, max_batch_size=BATCH_SIZE, max_wait_time=10)
    server.run()
