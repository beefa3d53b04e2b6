"""Run by the released version's Python: makes its client's documented calls, and prints each outcome as JSON."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np

from batchloom_client import BatchloomError, Client

RANDOM = np.random.default_rng(0)
X, LARGE = RANDOM.standard_normal((3, 8)), RANDOM.standard_normal((2, 50_000), np.float32)


def described(value):
    if isinstance(value, np.ndarray):
        return [str(value.dtype), value.shape, repr(value.tolist())]
    if isinstance(value, dict):
        return {name: described(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [described(each) for each in value]
    tensors = {name: getattr(value, name) for name in value.__slots__}
    if "outputs" in tensors:  # An own op now sizes its batches itself, so a request may ride in several.
        return [
            described(tensors),
            sum(each.size for each in value.receipts),
            len(value.receipts) == len(value.batch_index),
        ]
    receipts = [(each.size, each.padded_size, each.reason) for each in value.receipts]
    return [described(tensors), receipts, value.batch_index[:, 1:].tolist()]


def shared_step(client):
    def member(_):
        batch = client.batch([X], shared_name="pair", max_batch_size=6, batch_timeout_micros=10**7)
        (joined,), index = batch.batched_tensors, batch.batch_index
        mine = client.unbatch(joined * 2, index, batch.id, shared_name="pair", timeout_micros=10**7)
        return joined, mine, client.unbatch_grad(joined, index, X, batch.id, shared_name="pair")

    with ThreadPoolExecutor(2) as pool:
        return sorted(pool.map(member, range(2)), key=lambda tensors: len(tensors[0]))


CALLS = {
    "top_k": lambda c: c.top_k(X, k=3, timeout=30),
    "top_k of a list": lambda c: c.top_k([1, 3, 2], 2),
    "top_k, large": lambda c: c.top_k(LARGE, 5),
    "top_k, bfloat16": lambda c: c.top_k(X.astype(ml_dtypes.bfloat16), 2),
    "top_k, strided and big-endian": lambda c: c.top_k(X.astype(">f4").T, 2),
    "top_k, no rows": lambda c: c.top_k(X[:0], 2),
    "top_k, low priority": lambda c: c.top_k(X, 1, priority="low"),
    "top_k, padded and split": lambda c: c.top_k(np.tile(X, (3, 1)), 1, batching_queue="small"),
    "segment_max": lambda c: c.segment_max(X, [0, 0, 2]),
    "segment_max, split": lambda c: c.segment_max(np.tile(X, (3, 1)), [0] * 5 + [1] * 4, batching_queue="small"),
    "call": lambda c: c.call("double", {"x": X}),
    "call with strings": lambda c: c.call("double", {"x": ["a", "é"]}),
    "call in a process": lambda c: c.call("apart", {"x": X}),
    "call then top_k": lambda c: c.call("best", {"x": X}, k=2),
    "call then segment_max": lambda c: c.call("pooled", {"x": X}, segment_ids=[0, 1, 1]),
    "batch, padded": lambda c: c.batch([X, X > 0], shared_name="alone", allowed_batch_sizes=[4, 8]),
    "batch, naming the default": lambda c: c.batch([X, X > 0], shared_name="alone", max_enqueued_batches=10),
    "batch, unbatch and unbatch_grad": shared_step,
    "k too large": lambda c: c.top_k(X, 9),
    "unknown queue": lambda c: c.top_k(X, 1, batching_queue="absent"),
    "unsorted ids": lambda c: c.segment_max(X, [1, 0, 0]),
    "huge id": lambda c: c.segment_max(X, [0, 0, 2**40]),
    "unknown op": lambda c: c.call("absent", {"x": X}),
    "unknown input": lambda c: c.call("double", {"z": X}),
    "no rows for an own op": lambda c: c.call("double", {"x": X[:0]}),
    "the function raises": lambda c: c.call("raises", {"x": X}),
    "the function drops rows": lambda c: c.call("short", {"x": X}),
    "conflicting batcher": lambda c: c.batch([X, X > 0], shared_name="alone", max_batch_size=5),
    "unbatch times out": lambda c: c.unbatch(X[:0], np.zeros((0, 3), np.int64), 7, shared_name="n", timeout_micros=1),
}


def outcome(call, client):
    try:
        return described(call(client))
    except BatchloomError as error:
        return error.code.name


if __name__ == "__main__":
    outcomes = {}
    for options in ({}, {"shared_memory": False}, {"stream": False}):
        with Client(sys.argv[1], **options) as client:
            outcomes |= {f"{name} {options}": outcome(call, client) for name, call in CALLS.items()}
    json.dump(outcomes, sys.stdout)
