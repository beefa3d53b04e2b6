"""Parses a caller's JSON, once its nesting and what it would take in memory are known to be within bounds."""

import codecs
import json
from typing import Any

import numpy as np
import orjson

from batchloom_proto.errors import invalid, too_large
from batchloom_proto.tensors import MAX_RANK
from batchloom_server.api.routes import Body

MAX_DEPTH = MAX_RANK + 10  # A tensor of any rank, and what surrounds it.
VALUE_BYTES = 32
"""A parsed number, and its place in a list."""
_COSTS = {b",": VALUE_BYTES, b"[": 96, b":": 96, b"{": 192}
_DEAREST = max(_COSTS.values())
_UNMARKED = bytes(set(range(256)) - set(b'[]{},:"'))
_MARKS_AT_ONCE = 2**18


def _check_bounds(text: Body, limit: int) -> None:
    # `replace` skips to each bracket, which is several times faster than `count`.
    if len(text) * (1 + _DEAREST) <= limit and len(text) - len(text.replace(b"[", b"").replace(b"{", b"")) <= MAX_DEPTH:
        return
    # Without these two escapes, each quote starts or ends a string.
    plain = text.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in text else text
    marks = plain.translate(None, _UNMARKED)
    size, depth, in_string = len(text), 0, False
    for start in range(0, len(marks), _MARKS_AT_ONCE):
        some = np.frombuffer(marks[start : start + _MARKS_AT_ONCE], np.uint8)
        quoted = np.logical_xor.accumulate(some == ord('"')) ^ in_string
        in_string, some = bool(quoted[-1]), some[~quoted]
        size += sum(cost * int(np.count_nonzero(some == ord(mark))) for mark, cost in _COSTS.items())
        if size > limit:
            raise too_large("parsing the JSON (binary tensors take far less)", size, limit, "--max-message-bytes")
        brackets = some[some >= ord("[")]
        depths = depth + np.where((brackets == ord("[")) | (brackets == ord("{")), 1, -1).cumsum()
        if depths.max(initial=0) > MAX_DEPTH:
            raise invalid(f"the JSON is nested more than {MAX_DEPTH} deep")
        depth = int(depths[-1]) if len(depths) else depth


def parse_object(text: Body, limit: int) -> dict[str, Any]:
    """NaN, Infinity and -Infinity are numbers, as they are to Triton and TensorFlow Serving."""
    if text.startswith(codecs.BOM_UTF8):
        text = text[len(codecs.BOM_UTF8) :]
    _check_bounds(text, limit)
    try:
        try:
            parsed = orjson.loads(text)
        except ValueError:
            if b"NaN" not in text and b"Infinity" not in text:
                raise
            # Whatever else it holds must pass the same checks, such as that each string is whole Unicode.
            orjson.loads(text.replace(b"NaN", b"0").replace(b"Infinity", b"0"))
            parsed = json.loads(text.decode())  # Nine times slower, but it knows those words.
    except ValueError as error:
        raise invalid(f"the body is not JSON in UTF-8: {error}") from None
    if not isinstance(parsed, dict):
        raise invalid("the body must be a JSON object")
    return parsed
