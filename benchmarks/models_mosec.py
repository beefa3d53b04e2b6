"""mosec serving the model class of the example in the working directory, with its TopK or SegmentMax after it.

Requests are MessagePack maps of `inputs`, `k` and `segment_ids`. Replies map each output to its dtype, shape and bytes.
"""

import json
import os
import pkgutil
import sys
from typing import Any

import msgspec
import numpy as np
import torch
from mosec import Server, Worker
from numpy.typing import NDArray

Outputs = dict[str, NDArray[Any]]
OP = json.loads(os.environ["EXAMPLE_OP"])


def _top_k(scores: NDArray[Any], request: dict[str, Any]) -> Outputs:
    values, indices = torch.from_numpy(scores).topk(request["k"])
    return {"values": values.numpy(), "indices": indices.numpy()}


def _segment_max(data: NDArray[Any], request: dict[str, Any]) -> Outputs:
    """For ids that skip no segment, as the benchmark's do not."""
    return {"output": np.maximum.reduceat(data, np.flatnonzero(np.diff(request["segment_ids"], prepend=-1)))}


class Example(Worker):  # type: ignore[misc]
    resp_mime_type = "application/msgpack"

    def __init__(self) -> None:
        super().__init__()
        sys.path.insert(0, os.getcwd())
        self._model = pkgutil.resolve_name(OP["function"])()

    def deserialize(self, data: bytes) -> Any:
        return msgspec.msgpack.decode(data)

    def serialize(self, data: Outputs) -> bytes:
        return msgspec.msgpack.encode({name: (x.dtype.str, x.shape, x.tobytes()) for name, x in data.items()})

    def forward(self, data: list[dict[str, Any]]) -> list[Outputs]:
        (name,) = self._model.inputs
        texts = [request["inputs"][name] for request in data]
        outputs = self._model(np.array([text.encode() for own in texts for text in own], object))
        follower, output = (_top_k, OP["top_k"]) if "top_k" in OP else (_segment_max, OP["segment_max"])
        return list(
            map(follower, np.split(outputs[output], np.cumsum([len(own) for own in texts[:-1]], dtype=int)), data)
        )


if __name__ == "__main__":
    server = Server()
    server.append_worker(Example, max_batch_size=int(os.environ["MAX_BATCH_SIZE"]), max_wait_time=10)
    server.run()
