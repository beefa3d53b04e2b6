"""Users' own ops, for the tests to serve. None of them imports batchloom."""

import asyncio
import multiprocessing
import os
import subprocess
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import ClassVar

import numpy as np

POISON, CRASH, STALL = 666, 667, 668


def double(x):
    if (x == CRASH).any():
        os._exit(3)
    if (x == STALL).any():
        time.sleep(600)
    x *= 2  # In place, which must not reach a retry.
    if (x == 2 * POISON).any():
        raise ValueError("a poisoned\nrow")
    return {"y": x}


def pid(x):
    return {"pid": np.full(len(x), os.getpid())}


def drops_a_row(x):
    return {"y": x[1:] if (x == POISON).any() else x}


def returns_an_array(x):
    return x


def shout(text):
    return {"loud": [line.decode().upper() for line in text], "length": [len(line) for line in text]}


def waits_for_file(x, path):
    while not Path(path[0].decode()).exists():
        time.sleep(0.005)
    return {"y": x}


class Scorer:
    """Writes every batch into one buffer, and reports the batch sizes that it has seen."""

    inputs: ClassVar = {"x": ("float32", [3])}

    def __init__(self):
        self._buffer = np.empty((64, 6), np.float32)
        self._sizes = set()

    def __call__(self, x):
        self._sizes.add(len(x))
        self._buffer[: len(x)] = np.concatenate([x, -x], axis=1)
        return {"scores": self._buffer[: len(x)], "sizes": np.tile(sorted(self._sizes), (len(x), 1))}


class Gated:
    """Loads only while the file named by GATE exists."""

    def __init__(self):
        while not Path(os.environ["GATE"]).exists():
            time.sleep(0.005)

    def __call__(self, x):
        return pid(x)


class Broken:
    def __init__(self):
        raise OSError("no weights")


class InvalidArgument(Exception):
    pass


def picky(x):
    if (x < 0).any():
        raise InvalidArgument(f"x is {x.min()}; it must not be negative")
    return {"y": x}


def complains(x):
    raise ValueError("é% long " * int(x[0]))


async def later(x):
    await asyncio.sleep(0)
    return {"y": x + 1}


class Later:
    async def __call__(self, x):
        return await later(x)


class Scaled:
    inputs: ClassVar = {"x": ("float32", []), "shift": ("float32", [])}

    def __init__(self, by, label="none"):
        self._by, self._label = by, label

    def __call__(self, x, shift=None, power=None):
        y = x * self._by + (0 if shift is None else shift)
        return {"y": y if power is None else y**power, "label": [self._label] * len(x)}


class Windowed:
    inputs: ClassVar = {"audio": ("float32", [None])}

    def __call__(self, audio):
        return {"peak": np.lib.stride_tricks.sliding_window_view(audio, 400, axis=1).mean(2).max(1)}


class OnOneThread:
    inputs: ClassVar = {"x": ("int64", [])}

    def __init__(self):
        self._thread = threading.current_thread()

    def __call__(self, x):
        assert threading.current_thread() is self._thread
        return {"instance": np.full(len(x), id(self))}


class WithFamily:
    """Keeps a process pool, and a grandchild that has left the session."""

    def __init__(self):
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        self._helper = self._pool.submit(os.getpid).result()
        detached = subprocess.run("setsid sleep 600 >/dev/null 2>&1 & echo $!", shell=True, stdout=subprocess.PIPE)
        self._orphan = int(detached.stdout)

    def __call__(self, x):
        return {"pids": np.tile([os.getpid(), self._helper, self._orphan], (len(x), 1))}


class Recorder:
    """Doubles its rows into one buffer, and appends each row's first number to a file. Rows can poison it."""

    def __init__(self, path):
        self._log = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self._buffer = np.empty(2**20, np.int64)

    def __call__(self, x):
        os.write(self._log, x[:, 0].tobytes())
        y = self._buffer[: x.size].reshape(x.shape)
        np.multiply(x, 2, out=y)
        time.sleep(0.0005)  # A worker that shared the buffer would write to it now.
        if (x[:, 1] == POISON).any():
            raise ValueError("poisoned")
        x[:] = -1
        return {"y": y}


def tokens(ids, mask):
    """As a sequence model: a state for each position, and a pooled number that ignores the padding."""
    states = np.stack([ids * 2, ids + 1], axis=2)
    return {"states": states, "total": (ids * mask).sum(1), "width": np.full(len(ids), ids.shape[1])}


def overlap(query, passage):
    """As a reranker."""
    shared = [len(set(asked) & set(text)) + len(text) / 4096 for asked, text in zip(query, passage)]
    return {"score": np.array(shared, np.float32), "echo": passage}
