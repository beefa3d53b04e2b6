"""Reads settings from flags, then BATCHLOOM_* variables, then a TOML file, then a TensorFlow Serving batching file.

An error says where the bad setting came from.
"""

import difflib
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import msgspec.inspect

from batchloom_proto.errors import quoted
from batchloom_server.settings import tf_serving
from batchloom_server.settings.schema import Batching, OpSettings, Settings, SettingsError, inheriting

ENV_PREFIX = "BATCHLOOM_"
_TABLES = ("queues", "ops")
_RESERVED_OPS = ("top_k", "segment_max", "batch", "unbatch", "unbatch_grad", "unknown")
_RESERVED_QUEUES = ("default", "none")  # Metric labels use these.
B = TypeVar("B", bound=Batching)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def plain_fields(kind: type[Batching]) -> dict[str, msgspec.structs.FieldInfo]:
    return {field.name: field for field in msgspec.structs.fields(kind) if field.name not in _TABLES}


_FIELDS = {kind: plain_fields(kind) for kind in (Batching, OpSettings, Settings)}


def type_of(field: msgspec.structs.FieldInfo) -> msgspec.inspect.Type:
    info = msgspec.inspect.type_info(field.type)
    return info.type if isinstance(info, msgspec.inspect.Metadata) else info


def _closest(name: str, known: Iterable[str], cutoff: float) -> str | None:
    return next(iter(difflib.get_close_matches(name, list(known), 1, cutoff)), None)


def _value(field: msgspec.structs.FieldInfo, value: Any) -> Any:
    """A value as people type it, in the field's type."""
    if isinstance(value, str):
        value = value.strip()
    if isinstance(field.default, tuple):
        entries = value if isinstance(value, list | tuple) else [value]
        parts = [part for entry in entries for part in (entry.split(",") if isinstance(entry, str) else [entry])]
        value = [part.strip() if isinstance(part, str) else part for part in parts if part != ""]
    elif isinstance(field.default, str):
        info = type_of(field)
        choices = info.values if isinstance(info, msgspec.inspect.LiteralType) else ()
        value = next((choice for choice in choices if str(choice).lower() == str(value).lower()), value)
        if choices and value not in choices:
            raise msgspec.ValidationError(f"expected one of {', '.join(map(str, choices))}")
    return msgspec.convert(value, field.type, strict=False)


def checked(kind: type[Batching], given: Mapping[str, Any], where: Callable[[str], str] = str) -> dict[str, Any]:
    """`given` with its keys known and its values in type and range. `where` names a key's origin."""
    fields, values = _FIELDS[kind], {}
    for key, value in given.items():
        name = key.replace("-", "_")
        if name not in fields:
            closest = _closest(name.lower(), [*fields, *_TABLES], 0.7)
            hint = "it belongs at the top of the file, above every table" if name in _FIELDS[Settings] else None
            hint = hint or (f"did you mean {closest}?" if closest else "see batchloom serve --help")
            raise SettingsError(f"{where(key)} is not a setting; {hint}")
        if name in values:
            raise SettingsError(f"{where(key)} is given twice")
        try:
            values[name] = _value(fields[name], value)
        except msgspec.ValidationError as error:
            rule = str(error).replace("`", "").replace(" | null", "").partition(" - at ")[0]
            raise SettingsError(f"{where(key)} is {quoted(value)}: {rule[0].lower()}{rule[1:]}") from None
    return values


def read_text(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SettingsError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def _read_toml(path: str) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(f"{path} is not valid TOML: {error}") from None


def read_batching_parameters(path: str) -> tuple[Batching, dict[str, str]]:
    """A TensorFlow Serving batching file's settings, and its fields that have no effect here, each with why."""
    given, unapplied = tf_serving.translate(read_text(path), path)
    try:
        return Batching(**checked(Batching, given)), unapplied
    except SettingsError as error:
        raise SettingsError(f"{path}: {error}") from None


def _from_environment(environ: Mapping[str, str]) -> dict[str, Any]:
    given = {}
    for variable, value in environ.items():
        name = variable.removeprefix(ENV_PREFIX).lower()
        if not variable.startswith(ENV_PREFIX) or not value.strip():
            continue
        if name in _FIELDS[Settings]:
            given[name] = value
        # Others are left alone: Kubernetes sets BATCHLOOM_PORT and more for a Service of this name.
        elif closest := _closest(name, _FIELDS[Settings], 0.85):
            raise SettingsError(f"{variable} is not a setting; did you mean {ENV_PREFIX}{closest.upper()}?")
    return checked(Settings, given, lambda name: ENV_PREFIX + name.upper())


def _parse_op_flag(text: str) -> tuple[str, dict[str, str]]:
    """NAME=module:attribute, then any of the op's other settings as ,key=value."""
    (name, _, function), *options = (part.partition("=") for part in re.split(r",(?=\s*[\w-]+=)", text))
    if not function:
        raise SettingsError(f"--op is {quoted(text)}: expected NAME=module:attribute")
    return name.strip(), {"function": function} | {key.strip().replace("-", "_"): value for key, _, value in options}


def _tables(document: dict[str, Any], key: str, path: str | None) -> dict[str, dict[str, Any]]:
    tables = document.pop(key, {})
    if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
        raise SettingsError(f"{path}: {key} must hold one table for each name, such as [{key}.NAME]")
    return tables


def _section(kind: type[B], parent: Settings, key: str, name: str, table: Mapping[str, Any]) -> B:
    try:
        if not re.fullmatch(r"\w[\w.-]{0,99}", name):
            raise SettingsError("a name has up to 100 letters, digits, '_', '.' and '-'")
        if name in (_RESERVED_OPS if kind is OpSettings else _RESERVED_QUEUES):
            raise SettingsError("that name is taken by the server")
        values = checked(kind, table, quoted)
        if kind is OpSettings and "function" not in values:
            raise SettingsError('function = "module:attribute" is missing')
        return inheriting(kind, parent, values)
    except SettingsError as error:
        raise SettingsError(f"{key} {quoted(name)}: {error}") from None


def load_settings(flags: Mapping[str, Any], environ: Mapping[str, str] = {}) -> Settings:
    """`flags` holds the settings given on the command line, by name, and perhaps `config` and a list of `op`."""
    flags = dict(flags)
    path = flags.pop("config", None) or environ.get(ENV_PREFIX + "CONFIG")
    op_flags = flags.pop("op", None) or environ.get(ENV_PREFIX + "OP", "").split()
    document = _read_toml(path) if path else {}
    queues, ops = (_tables(document, key, path) for key in _TABLES)
    for table in ops.values():
        if isinstance(directory := table.get("directory", "."), str):
            table["directory"] = str(Path(path or "").parent / directory)
    for name, table in map(_parse_op_flag, op_flags):
        ops[name] = {key.replace("-", "_"): value for key, value in ops.get(name, {}).items()} | table

    values = checked(Settings, document, lambda key: f"{path}: {quoted(key)}")
    values |= _from_environment(environ)
    values |= checked(Settings, flags, flag)
    base = Settings(**values)
    if base.batching_parameters_file:
        base = inheriting(Settings, read_batching_parameters(base.batching_parameters_file)[0], values)
    return msgspec.structs.replace(
        base,
        queues={name: _section(Batching, base, "queue", name, table) for name, table in queues.items()},
        ops={name: _section(OpSettings, base, "op", name, table) for name, table in ops.items()},
    )
