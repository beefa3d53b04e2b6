"""The workloads that the servers are measured on. The released version imports this too."""

import functools

import numpy as np

from batchloom_client.load import Generated, Workload

IN_FLIGHT = 64
HEADLINE = ("small", "large", "segment")
KERNEL_BOUND, COSTLY = "kernel-bound", "costly"
MIXED_K, MIXED_WIDTHS, ROUND_TRIP = "mixed k", "mixed widths", "Batch then Unbatch"
THREADS, GREENLETS = "64 threads", "64 greenlets"
_TOP_K = {"small": (1000, 10), "large": (50257, 50)}


@functools.cache
def workload(name: str) -> Workload:
    """64 different requests, or 1,024 of different widths."""
    if name == "segment":
        return Workload.generate("segment_max", {"data": Generated((256, 64))}, segments=16)
    if name in (KERNEL_BOUND, COSTLY):
        return Workload.generate("features", {"x": Generated((8 if name == COSTLY else 1, 256))})
    if name == ROUND_TRIP:
        return Workload("batch", workload("small").requests)
    if name == MIXED_WIDTHS:
        rng = np.random.default_rng(0)
        widths = rng.permutation(1024) + 1000 - 512
        return Workload("top_k", [{"input": rng.standard_normal((1, width), np.float32)} for width in widths], 10)
    width, k = _TOP_K[name]
    return Workload.generate("top_k", {"input": Generated((1, width))}, k=k)


@functools.cache
def workloads(name: str) -> list[Workload]:
    if name == MIXED_K:
        return [Workload("top_k", [request], k) for k, request in enumerate(workload("small").requests, 1)]
    return [workload(name)]
