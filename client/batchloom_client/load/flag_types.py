"""The kinds of value that the flags of `batchloom load` take."""

import math
import re
from typing import Any

import click

from batchloom_client.load.workload import Generated
from batchloom_proto.tensors import DTYPES, STRING, DType

DTYPES_BY_NAME: dict[str, DType] = {dtype.name: dtype for dtype in DTYPES.values() if dtype != STRING}
_SIZE = r"\d+(\.\.\d+)?"


def number(text: str) -> float:
    value = float(text)
    if not 0 <= value < math.inf:
        raise ValueError(f"{text} must be a finite number, 0 or more")
    return value


def positive(text: str) -> float:
    if not (value := number(text)):
        raise ValueError("it must be above 0")
    return value


def share(text: str) -> float:
    if (value := number(text)) > 1:
        raise ValueError(f"{text} must be from 0 to 1; 0.01 is 1%")
    return value


def _size(text: str) -> int | range:
    least, _, most = text.partition("..")
    if most and int(most) < int(least):
        raise ValueError(f"the range {text} must go from its least size to its most")
    return range(int(least), int(most) + 1) if most else int(least)


def shape(text: str) -> tuple[int | range, ...]:
    if text == "[]":
        return ()
    if not re.fullmatch(rf"{_SIZE}( *[,x] *{_SIZE})*", extents := text.strip("[]() ,")):
        raise ValueError(f"{text!r} must be sizes or ranges with commas between them, such as 1,1000 or 1,100..5000")
    return tuple(map(_size, re.split(" *[,x] *", extents)))


def named_input(text: str) -> tuple[str, Generated]:
    if not (match := re.fullmatch(r"([^=]+)=(\w+):([^:]+)(?::(\d+))?", text)):
        raise ValueError(f"{text!r} must be NAME=DTYPE:SHAPE[:BELOW], such as x=float32:1,128")
    name, dtype, extents, below = match.groups()
    if dtype not in DTYPES_BY_NAME:
        raise ValueError(f"{dtype!r} is not one of {', '.join(DTYPES_BY_NAME)}")
    return name, Generated(shape(extents), DTYPES_BY_NAME[dtype], int(below) if below else None)


def pair(form: str) -> Any:
    def parse(text: str) -> tuple[str, str]:
        left, _, right = text.partition("=")
        if not left or not right:
            raise ValueError(f"{text!r} must be {form}")
        return left, right

    return parse


def steps(kind: type[int] | type[float], highest: int) -> Any:
    """One value, or several with commas between them for a sweep."""

    def parse(text: str) -> list[Any]:
        if re.search(r",0\d", text):
            raise ValueError(f"commas separate the steps of a sweep, so write {text!r} without thousands separators")
        bounds = click.IntRange(1, highest) if kind is int else click.FloatRange(0, highest, min_open=True)
        return [bounds(positive(part) if kind is float else part) for part in text.split(",")]

    return parse
