"""TopK from Locust, on rows of several widths, with every answer checked.

locust -f examples/load/locustfile.py --host 127.0.0.1:8500 --headless --users 64 --spawn-rate 64 --run-time 10
"""

import functools
import random

import numpy as np
from locust import User, task

from batchloom_client import Client

K = 10
ROWS = [np.random.default_rng().standard_normal((1, width), np.float32) for width in (100, 1000, 5000) * 20]
CASES = [(row, np.sort(row)[:, ::-1][:, :K]) for row in ROWS]


@functools.cache
def shared_client(target: str) -> Client:
    """One for all of a process's users, as a service would have. Without retries, overload shows as failures."""
    client: Client = Client(target, retries=0)
    return client


class TopKUser(User):  # type: ignore[misc]
    host = "127.0.0.1:8500"

    @task  # type: ignore[untyped-decorator]
    def top_k(self) -> None:
        row, expected = random.choice(CASES)
        # Locust times the block, and counts an exception in it as a failure.
        with self.environment.events.request.measure("batchloom", f"top_k of {row.shape[1]}"):
            top = shared_client(self.host).top_k(row, K, timeout=5)
            if not np.array_equal(top.values, expected):
                raise ValueError("the answer is wrong")
