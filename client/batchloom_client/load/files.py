"""Requests from the user's files: arrays in .npy and .npz, and lines of text."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from batchloom_proto.errors import invalid, quoted
from batchloom_proto.tensors import Array

Inputs = Mapping[str, Array]


def row_count(request: Inputs) -> int:
    """Scalars are parameters, and have no rows."""
    counts = {len(x) for x in request.values() if x.ndim}
    if len(counts) != 1:
        shapes = {name: list(x.shape) for name, x in request.items()}
        raise invalid(f"the inputs have shapes {quoted(shapes)}; they must all have the same number of rows")
    return counts.pop()


def read_arrays(path: str, op: str, only_input: str | None) -> Inputs:
    """For an op that has `only_input`, a file with one array needs no name for it."""
    try:
        with open(path, "rb") as file:
            loaded = np.load(file, allow_pickle=False)
            arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        # numpy takes any other kind of file for a pickle, and suggests loading it unsafely.
        other = "it is another kind of file, or holds Python objects; text goes in --text"
        raise invalid(f"{path} cannot be read as .npy or .npz: {other if 'pickle' in str(error) else error}") from None
    if only_input and len(arrays) == 1:
        return {only_input: arrays.popitem()[1]}
    if "" in arrays:
        raise invalid(f"{path} has no names; {op} needs an .npz file with an array for each input")
    return arrays


def read_lines(path: str) -> Array:
    """The lines that are not blank, without the space around them."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise invalid(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise invalid(f"{path} is not UTF-8, at byte {error.start}; save it as UTF-8") from None
    if "\0" in text:
        raise invalid(f"{path} holds zero bytes, as UTF-16 and binary files do; save it as UTF-8")
    if not (lines := [stripped.encode() for line in text.split("\n") if (stripped := line.strip())]):
        raise invalid(f"{path} has no text")
    return np.array(lines, object)


def cut(request: Inputs, rows: int) -> list[Inputs]:
    parts: list[Inputs] = []
    for start in range(0, row_count(request), rows):
        part = {name: x[start : start + rows] if x.ndim else x for name, x in request.items()}
        if (ids := part.get("segment_ids")) is not None and ids.ndim and ids.dtype.kind in "iu":
            part["segment_ids"] = ids - ids[0]
        parts.append(part)
    return parts
