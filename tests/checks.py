"""Inputs and assertions that many tests share."""

import contextlib

import numpy as np
import pytest

from batchloom_client import BatchloomError, reference
from batchloom_proto.tensors import REAL_DTYPES

DTYPES = sorted(REAL_DTYPES, key=str)


def scores(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def awkward(rng, dtype, shape):
    """Random bit patterns, NaNs and subnormals among them, often drawn from a small pool so that they tie."""
    size = int(np.prod(shape))
    pool = np.frombuffer(rng.bytes(int(rng.choice([3, 2 * size + 1])) * dtype.itemsize), dtype)
    if dtype.kind not in "iu":
        special = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0]).astype(dtype)
        pool = np.concatenate([pool, rng.permutation(special)[: rng.integers(7)]])
    return pool[rng.integers(len(pool), size=size)].reshape(shape)


def assert_identical(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    assert got.tobytes() == want.tobytes(), f"{got!r}\nis not\n{want!r}"


def assert_top_k(result, x, k):
    values, indices = reference.top_k(np.asarray(x), k)
    assert_identical(result.indices, indices)
    assert_identical(result.values, values)


def assert_segment_max(result, data, ids):
    assert reference.same(result.output, reference.segment_max(np.asarray(data), np.asarray(ids)))


@contextlib.contextmanager
def refused(code, *words):
    """The block raises a BatchloomError with this code, whose message has all the words."""
    with pytest.raises(BatchloomError) as raised:
        yield raised
    assert raised.value.code.name == code, raised.value
    for word in words:
        assert word in raised.value.message
