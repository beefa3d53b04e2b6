"""Turns a value as people type it, such as `yes`, `256Mi` or `8, 16`, into its setting's type."""

import json
import math
import os
import re
from configparser import ConfigParser
from decimal import Decimal
from typing import Any

import msgspec
import msgspec.inspect
from msgspec.structs import FieldInfo

_PREFIXES = {letter: power for power, letter in enumerate("kmgt", 1)}
_BYTES = {"": 1} | {p: 1000**n for p, n in _PREFIXES.items()} | {f"{p}i": 1024**n for p, n in _PREFIXES.items()}
_MICROS = {"us": 1, "ms": 10**3, "s": 10**6, "m": 60 * 10**6}
# By the last word of a setting's name: what each suffix is worth, and an example for error messages.
_UNITS: dict[str, tuple[dict[str, int] | dict[str, Decimal], str]] = {
    "bytes": (_BYTES | {f"{suffix}b": size for suffix, size in _BYTES.items()}, "a size such as 256Mi or 1GB"),
    "micros": (_MICROS, "microseconds, or a time such as 2ms"),
    "seconds": ({suffix: Decimal(size) / 10**6 for suffix, size in _MICROS.items()}, "seconds, or a time such as 2m"),
}
_WORDS = {"True": True, "False": False, "None": None, "inf": math.inf, "-inf": -math.inf, "nan": math.nan}


def _kinds(field: FieldInfo) -> tuple[msgspec.inspect.Type, ...]:
    info = msgspec.inspect.type_info(field.type)
    info = info.type if isinstance(info, msgspec.inspect.Metadata) else info
    return info.types if isinstance(info, msgspec.inspect.UnionType) else (info,)


def choices_of(field: FieldInfo) -> list[str]:
    kind = _kinds(field)[0]
    return list(map(str, kind.values)) if isinstance(kind, msgspec.inspect.LiteralType) else []


def literal(text: str) -> Any:
    """For entries of `args` and `pad`, which have no declared type: what the text spells in JSON, or else itself."""
    text = text.strip()
    try:
        return _WORDS[text] if text in _WORDS else json.loads(text)
    except ValueError:
        return text


def _quantity(text: str, unit: str) -> Any:
    suffixes, example = _UNITS[unit]
    match = re.fullmatch(r"(\d{1,20}(?:\.\d{1,20})?)\s*([a-z]+)", text.lower())
    if not match:
        return text
    if match[2] not in suffixes:
        raise msgspec.ValidationError(f"expected {example}")
    amount = Decimal(match[1]) * suffixes[match[2]]
    return float(amount) if unit == "seconds" else round(amount)


def typed(field: FieldInfo, value: Any) -> Any:
    """Raises msgspec.ValidationError, whose message says what was expected."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str):
        value = value.strip()
    if field.name == "function":
        return value  # It may be any callable, which the schema checks.
    match _kinds(field)[0]:
        case msgspec.inspect.VarTupleType():
            entries = value if isinstance(value, list | tuple) else [value]
            parts = [part for entry in entries for part in (entry.split(",") if isinstance(entry, str) else [entry])]
            value = [part.strip() if isinstance(part, str) else part for part in parts if part != ""]
        case msgspec.inspect.DictType() if not isinstance(value, dict):
            raise msgspec.ValidationError(f"expected named values, as in {field.name}.NAME=VALUE")
        case msgspec.inspect.LiteralType():
            choices = choices_of(field)
            value = next((choice for choice in choices if choice.lower() == str(value).lower()), None)
            if value is None:
                raise msgspec.ValidationError(f"expected one of {', '.join(choices)}")
        case msgspec.inspect.BoolType() if isinstance(value, str):
            if value.lower() not in ConfigParser.BOOLEAN_STATES:
                raise msgspec.ValidationError("expected true or false")
            value = ConfigParser.BOOLEAN_STATES[value.lower()]
        case _ if isinstance(value, str) and (unit := field.name.rpartition("_")[2]) in _UNITS:
            value = _quantity(value, unit)
    try:
        return msgspec.convert(value, field.type, strict=False)
    except msgspec.ValidationError as error:
        # Every flag is text, so "expected int, got str" would not say what is wrong with this one.
        rule = str(error).replace("`", "").replace(" | null", "").partition(" - at ")[0]
        rule = rule.replace("int, got str", "a whole number").replace("float, got str", "a number")
        raise msgspec.ValidationError(rule[0].lower() + rule[1:]) from None
