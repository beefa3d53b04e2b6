"""The kinds of value that the flags of `batchloom load` take."""

import math
import re
from typing import Any

import click

from batchloom_client.load.workload import Generated
from batchloom_proto.tensors import DTYPES, STRING, DType

DTYPES_BY_NAME: dict[str, DType] = {dtype.name: dtype for dtype in DTYPES.values() if dtype != STRING}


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


def shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\d+( *[,x] *\d+)*", extents := text.strip("[]() ,")):
        raise ValueError(f"{text!r} must be sizes with commas between them, such as 1,1000")
    return tuple(map(int, re.split("[,x]", extents)))


def named_input(text: str) -> tuple[str, Generated]:
    if not (match := re.fullmatch(r"([^=]+)=(\w+):([^:]+)(?::(\d+))?", text)):
        raise ValueError(f"{text!r} must be NAME=DTYPE:SHAPE[:BELOW], such as x=float32:1,128")
    name, dtype, extents, below = match.groups()
    if dtype not in DTYPES_BY_NAME:
        raise ValueError(f"{dtype!r} is not one of {', '.join(DTYPES_BY_NAME)}")
    return name, Generated(shape(extents), DTYPES_BY_NAME[dtype], int(below) if below else None)


def renaming(text: str) -> tuple[str, str]:
    ours, _, theirs = text.partition("=")
    if not ours or not theirs:
        raise ValueError(f"{text!r} must be OURS=THEIRS, such as input=INPUT0")
    return ours, theirs


def steps(kind: type[int] | type[float], highest: int) -> Any:
    """One value, or several with commas between them for a sweep."""

    def parse(text: str) -> list[Any]:
        if re.search(r",0\d", text):
            raise ValueError(f"commas separate the steps of a sweep, so write {text!r} without thousands separators")
        bounds = click.IntRange(1, highest) if kind is int else click.FloatRange(0, highest, min_open=True)
        return [bounds(positive(part) if kind is float else part) for part in text.split(",")]

    return parse
