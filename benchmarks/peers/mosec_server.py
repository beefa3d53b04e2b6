"""mosec with bare bytes for bodies: the inputs' elements one after another in, and the outputs' out."""

import os
from typing import Any

import numpy as np
import numpy_ops
from mosec import Server, Worker

K, WIDTH = int(os.environ.get("K", 0)), int(os.environ["WIDTH"])
MAX_BATCH_SIZE = int(os.environ["MAX_BATCH_SIZE"])


def _top_k(bodies: list[bytes]) -> list[bytes]:
    rows = [np.frombuffer(body, np.float32)[None] for body in bodies]
    return [values.tobytes() + indices.tobytes() for values, indices in numpy_ops.top_k_each(rows, K)]


def _segment_max(body: bytes) -> bytes:
    rows = len(body) // 4 // (WIDTH + 1)
    data = np.ndarray((rows, WIDTH), np.float32, body)
    pooled: bytes = numpy_ops.segment_max(data, np.frombuffer(body, np.int32, offset=data.nbytes)).tobytes()
    return pooled


class Model(Worker):  # type: ignore[misc]
    resp_mime_type = "application/octet-stream"

    def deserialize(self, data: bytes) -> bytes:
        return data

    def serialize(self, data: bytes) -> bytes:
        return data

    def forward(self, data: Any) -> Any:
        bodies = data if MAX_BATCH_SIZE > 1 else [data]
        replies = _top_k(bodies) if K else list(map(_segment_max, bodies))
        return replies if MAX_BATCH_SIZE > 1 else replies[0]


if __name__ == "__main__":
    server = Server()
    server.append_worker(Model, num=int(os.environ["INSTANCES"]), max_batch_size=MAX_BATCH_SIZE, max_wait_time=1)
    server.run()
