"""Users' own ops, for the tests to serve. None of them imports batchloom."""

import os
import time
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
