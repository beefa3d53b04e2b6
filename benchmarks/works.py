"""The workloads that the servers are measured on, each 64 different requests."""

import functools

from batchloom_client.load import Generated, Workload

IN_FLIGHT = 64
HEADLINE = ("small", "large", "segment")
KERNEL_BOUND = "kernel-bound"
TRANSPORTS = {"grpcio": "", "envoy": "--transport envoy"}
"""The flags for each of our transports."""
_TOP_K = {"small": (1000, 10), "large": (50257, 50)}


@functools.cache
def workload(name: str) -> Workload:
    if name == "segment":
        return Workload.generate("segment_max", {"data": Generated((256, 64))}, segments=16)
    if name == KERNEL_BOUND:
        return Workload.generate("features", {"x": Generated((1, 256))})
    width, k = _TOP_K[name]
    return Workload.generate("top_k", {"input": Generated((1, width))}, k=k)
