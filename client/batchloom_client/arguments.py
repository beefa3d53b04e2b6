"""A caller's arguments as the wire takes them, or an error that names the one at fault."""

import operator
import time
from collections.abc import Sized
from typing import Any, Literal

import numpy as np

from batchloom_proto.errors import expired, invalid, quoted
from batchloom_proto.tensors import Array, Ragged, canonical
from batchloom_proto.v1 import batchloom_pb2 as pb

Priority = Literal["high", "low"]

_MAX_TIMEOUT_SECONDS = 10**8


def as_int64(value: Any, field: str) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise invalid(f"{field}={quoted(value)} must be an integer") from None
    if not -(2**63) <= number < 2**63:
        raise invalid(f"{field}={quoted(number)} does not fit 64 bits")
    return int(number)


def as_text(value: Any, field: str) -> str:
    if not isinstance(value, str) or not (value.isascii() or value.encode(errors="replace").decode() == value):
        raise invalid(f"{field}={quoted(value)} must be a string of valid Unicode")
    return value


def as_names(value: Any, field: str) -> tuple[str, ...]:
    if not isinstance(value, list | tuple):
        raise invalid(f"{field}={quoted(value)} must be a list of names")
    return tuple([as_text(name, f"a name in {field}") for name in value])


def as_priority(value: Any) -> pb.Priority.ValueType:
    if value not in ("high", "low"):
        raise invalid(f'priority={quoted(value)} must be "high" or "low"')
    return pb.LOW if value == "low" else pb.HIGH


def as_deadline(timeout: float) -> int | None:
    """In the nanoseconds of `time.monotonic_ns`."""
    try:
        if timeout > _MAX_TIMEOUT_SECONDS:
            return None
        if timeout > 0:
            return time.monotonic_ns() + int(timeout * 1e9)
        if timeout <= 0:
            raise expired(f"timeout={timeout} has already passed")
    except TypeError, ValueError:
        pass
    raise invalid(f"timeout={quoted(timeout)} must be a number of seconds, or None")


def _is_row(value: Any) -> bool:
    return isinstance(value, Sized) and not isinstance(value, str | bytes) and getattr(value, "ndim", 1) > 0


def as_rows(value: Any, field: str) -> Array | Ragged:
    """Like `canonical`, but a list's rows may differ in length."""
    if not (isinstance(value, list | tuple) and all(map(_is_row, value)) and len(set(map(len, value))) > 1):
        return canonical(value, field)
    # An empty row is left out, since numpy would take it for floats.
    rows = [canonical(row, f"{field}[{position}]") for position, row in enumerate(value) if len(row)]
    try:
        values = np.concatenate(rows)
    except TypeError, ValueError:
        kinds = sorted({f"{row.dtype} {['*', *row.shape[1:]]}" for row in rows})
        raise invalid(f"{field} has rows of {quoted(kinds)}; only their first dimension may differ") from None
    return Ragged(canonical(values, field), np.fromiter(map(len, value), np.int64))
