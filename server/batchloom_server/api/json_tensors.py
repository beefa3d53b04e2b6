"""Tensors as nested JSON lists, for both REST protocols. Decoding trusts nothing, and names the field in each error."""

import base64
import itertools
import struct
from collections.abc import Iterable
from typing import Any

import numpy as np
import orjson

from batchloom_proto import tensors
from batchloom_proto.errors import BatchloomError, invalid, quoted, too_large
from batchloom_proto.tensors import BFLOAT16, STRING, Array, DType, Ragged, Shape, dtype_name
from batchloom_server.api.json_text import VALUE_BYTES

_FLOAT64 = np.dtype(np.float64)
_GUESSES: dict[type, DType] = {str: STRING, dict: STRING, bool: np.dtype(np.bool_), int: np.dtype(np.int64)}
_TO_STANDARD_BASE64 = str.maketrans("-_", "+/", "\n")


def is_base64(value: Any) -> bool:
    """TensorFlow Serving's form for bytes that are not text."""
    return type(value) is dict and len(value) == 1 and "b64" in value


def _flattened(value: Any, field: str) -> tuple[list[Any], Shape, list[int] | None]:
    """The leaves, the shape, and the rows' lengths if they differ. Only dimension 1 may."""
    level, shape, row_lengths = [value], list[int](), None
    while level and type(level[0]) is list:
        if len(level) == 1:
            level = level[0]
            shape.append(len(level))
            continue
        if set(map(type, level)) != {list}:
            raise invalid(f"{field} has both lists and values along dimension {len(shape) - 1}")
        lengths = list(map(len, level))
        if lengths.count(lengths[0]) == len(lengths):
            shape.append(lengths[0])
        elif len(shape) == 1:
            shape.append(-1)
            row_lengths = lengths
        else:
            raise invalid(f"{field} has lists of lengths {min(lengths)} and {max(lengths)} as dimension {len(shape)}")
        level = list(itertools.chain.from_iterable(level))
    if len(shape) > tensors.MAX_RANK:
        raise invalid(f"{field} has rank {len(shape)}; the most is {tensors.MAX_RANK}")
    return level, tuple(shape), row_lengths


def _guessed_dtype(leaves: list[Any]) -> DType:
    dtype = _GUESSES.get(type(leaves[0])) if leaves else None
    if dtype is None or (dtype.kind == "i" and float in set(map(type, leaves))):
        return np.dtype(np.float32)
    return dtype


def _as_bytes(leaf: Any) -> bytes:
    if is_base64(leaf):
        # Either alphabet, since TensorFlow's own decode_base64 wants the web-safe one.
        return base64.b64decode(str.translate(leaf["b64"], _TO_STANDARD_BASE64), validate=True)
    return str.encode(leaf)


def _packed(leaves: list[Any], dtype: DType) -> Array:
    """`struct` refuses what numpy would quietly convert: numbers in quotes, null, and fractions as integers."""
    if dtype.hasobject:
        return np.array(list(map(_as_bytes, leaves)), object)
    if dtype.kind == "b":
        if not set(map(type, leaves)) <= {bool}:
            raise TypeError
        return np.array(leaves, dtype)
    if dtype.kind in "iu":
        return np.frombuffer(struct.pack(f"{len(leaves)}{dtype.char}", *leaves), dtype)
    return tensors.narrowed(np.frombuffer(struct.pack(f"{len(leaves)}d", *leaves), _FLOAT64), dtype, "")


_MISFITS = (struct.error, TypeError, ValueError, OverflowError)


def _first_misfit(leaves: list[Any], dtype: DType) -> Any:
    while len(leaves) > 1:
        half = leaves[: len(leaves) // 2]
        try:
            _packed(half, dtype)
            leaves = leaves[len(half) :]
        except _MISFITS:
            leaves = half
    return leaves[0]


def decode(value: Any, dtype: DType | None, field: str) -> Array | Ragged:
    """Without a dtype, whole numbers are int64, and other numbers float32."""
    leaves, shape, row_lengths = _flattened(value, field)
    dtype = _guessed_dtype(leaves) if dtype is None else dtype
    if dtype.kind == "c":
        raise _no_complex(field)
    try:
        values = _packed(leaves, dtype)
    except _MISFITS:
        raise invalid(
            f"{field} is {dtype_name(dtype)}, and cannot hold {quoted(_first_misfit(leaves, dtype))}"
        ) from None
    if row_lengths is None:
        return values.reshape(shape)
    return Ragged(values.reshape(sum(row_lengths), *shape[2:]), np.array(row_lengths, np.int64))


def _no_complex(field: str) -> BatchloomError:
    return invalid(f"{field} is complex, which JSON cannot carry")


def check_size(outputs: Iterable[Array | Ragged], limit: int, requests: int = 1) -> None:
    """Outputs as JSON have the limit that requests have. An empty one can still be many lists."""
    count = 0
    for output in outputs:
        shape = output.values.shape if isinstance(output, Ragged) else output.shape
        count += sum(itertools.accumulate(shape, int.__mul__)) // requests
    if count * VALUE_BYTES > limit:
        raise too_large("the answer as JSON (binary is far less)", count * VALUE_BYTES, limit, "--max-message-bytes")


def as_base64(string: bytes) -> dict[str, str]:
    return {"b64": base64.b64encode(string).decode()}


def _as_text(string: bytes) -> str | dict[str, str]:
    try:
        return string.decode()
    except UnicodeDecodeError:
        return as_base64(string)


def to_text(array: Array | Ragged, name: str, is_binary: bool = False) -> bytes:
    """Floats take their shortest form. Strings are Base64 if `is_binary`, or if they are not UTF-8."""
    if isinstance(array, Ragged):
        return b"[%b]" % b",".join(row_texts(array, name, is_binary))
    dtype = array.dtype
    if dtype.hasobject or not array.size:
        return orjson.dumps(array.tolist(), as_base64 if is_binary else _as_text)
    if dtype.kind == "c":
        raise _no_complex(quoted(name))
    if not array.ndim:
        return to_text(array.reshape(1), name)[1:-1]
    if dtype == BFLOAT16:
        array = array.astype(np.float32)
    elif dtype.kind == "b":
        array = array.view(np.uint8) != 0  # A caller's bytes may be neither 0 nor 1.
    elif not array.flags.aligned:
        array = array.copy()
    text = orjson.dumps(array, option=orjson.OPT_SERIALIZE_NUMPY)
    if b"n" not in text:
        return text
    # orjson writes null for what is not finite.
    special = array[~np.isfinite(array)]
    words = np.array([b"NaN", b"Infinity", b"-Infinity"], object)[np.isposinf(special) + 2 * np.isneginf(special)]
    return text.replace(b"null", b"%b") % tuple(words)


def row_texts(array: Array | Ragged, name: str, is_binary: bool = False) -> list[bytes]:
    """`to_text` of each row."""
    if isinstance(array, Ragged):
        return [to_text(row, name, is_binary) for row in array.rows()]
    if array.dtype.hasobject or not array.size:
        return [to_text(array[row, ...], name, is_binary) for row in range(len(array))]
    closing, opening = b"]" * (array.ndim - 1), b"[" * (array.ndim - 1)
    return to_text(array, name)[1:-1].replace(closing + b"," + opening, closing + b" " + opening).split()
