"""Reads settings from flags, then BATCHLOOM_* variables, then a TOML file, then a TensorFlow Serving batching file.

An error says where the bad setting came from.
"""

import contextlib
import difflib
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from batchloom_proto.errors import quoted
from batchloom_server.settings import tf_serving
from batchloom_server.settings.schema import Batching, OpSettings, Settings, SettingsError, flag, inheriting
from batchloom_server.settings.values import literal, typed

ENV_PREFIX = "BATCHLOOM_"
_OTHER_VARIABLES = ("config", "op", "target")  # The last is for `health` and `load`.
# What Kubernetes sets in every pod for a Service named batchloom or batchloom-anything.
_SERVICE_LINK = re.compile(r"^\w+_(SERVICE_(HOST|PORT\w*)=|PORT_\d+_(TCP|UDP|SCTP)\w*=|PORT=(tcp|udp|sctp)://)")
_TABLES = ("queues", "ops")
_RESERVED_OPS = ("top_k", "segment_max", "batch", "unbatch", "unbatch_grad", "unknown")
_RESERVED_QUEUES = ("default", "none")  # Metric labels use these.


def plain_fields(kind: type[Batching]) -> dict[str, msgspec.structs.FieldInfo]:
    return {field.name: field for field in msgspec.structs.fields(kind) if field.name not in _TABLES}


_FIELDS = {kind: plain_fields(kind) for kind in (Batching, OpSettings, Settings)}


def _suggestion(name: str, known: Iterable[str], spell: Callable[[str], str] = str) -> str:
    """Prefers a name that has all the same words, so that tls_ca leads to tls_client_ca and not to tls_cert."""
    known = list(known)
    alike = [each for each in known if set(name.split("_")) <= set(each.split("_"))]
    closest = difflib.get_close_matches(name, alike or known, 1, 0.5 if alike else 0.7)
    return f"did you mean {spell(closest[0])}?" if closest else "see batchloom serve --help"


def checked(kind: type[Batching], given: Mapping[str, Any], where: Callable[[str], str] = str) -> dict[str, Any]:
    """`given` with its keys known and its values in type and range. `where` names a key's origin."""
    fields, values = _FIELDS[kind], {}
    for key, value in given.items():
        name = key.replace("-", "_")
        if name not in fields:
            hint = _suggestion(name.lower(), [*fields, *_TABLES])
            if name in _FIELDS[Settings]:
                hint = "it belongs at the top of the file, above every table"
            elif name in _FIELDS[OpSettings]:
                hint = "it belongs to an op, in its [ops.NAME] table"
            raise SettingsError(f"{where(key)} is not a setting; {hint}")
        if name in values:
            raise SettingsError(f"{where(key)} is given twice")
        try:
            values[name] = typed(fields[name], value)
        except msgspec.ValidationError as error:
            raise SettingsError(f"{where(key)} is {quoted(value)}: {error}") from None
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


def _variable(name: str) -> str:
    return ENV_PREFIX + name.upper()


def _from_environment(environ: Mapping[str, str]) -> dict[str, Any]:
    """An unknown variable is an error, since ignoring a misnamed one could leave a safeguard off."""
    given = {}
    for variable, value in environ.items():
        if not variable.startswith(ENV_PREFIX) or _SERVICE_LINK.search(f"{variable}={value}"):
            continue
        name = variable.removeprefix(ENV_PREFIX).lower()
        if name in _FIELDS[Settings]:
            if value.strip():
                given[name] = value
        elif variable not in map(_variable, _OTHER_VARIABLES):
            hint = _suggestion(name, [*_FIELDS[Settings], *_OTHER_VARIABLES], _variable)
            raise SettingsError(f"{variable} is not a setting; {hint}")
    return checked(Settings, given, _variable)


def _parse_op_flag(text: str) -> tuple[str, dict[str, Any]]:
    """NAME=module:attribute, then any of the op's other settings as ,key=value or ,table.key=value."""
    (name, _, function), *options = (part.partition("=") for part in re.split(r",(?=\s*[\w.-]+\s*=)", text))
    if not function:
        raise SettingsError(f"--op is {quoted(text)}: expected NAME=module:attribute")
    table: dict[str, Any] = {"function": function}
    for option, _, value in options:
        key, dot, entry = option.strip().partition(".")
        table = _overlaid(table, {key: {entry: literal(value)} if dot else value})
    return name.strip(), table


def _overlaid(table: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Tables within, such as `args`, are merged entry by entry."""
    merged = {key.replace("-", "_"): value for key, value in table.items()}
    for key, value in over.items():
        under = merged.get(key := key.replace("-", "_"))
        merged[key] = under | value if isinstance(under, dict) and isinstance(value, dict) else value
    return merged


def _tables(source: dict[str, Any], key: str, origin: str) -> dict[str, Any]:
    tables = source.pop(key, {})
    if not isinstance(tables, Mapping) or not all(isinstance(table, Mapping) for table in tables.values()):
        raise SettingsError(f"{origin}{key} must hold one table for each name, such as [{key}.NAME]")
    return dict(tables)


def _section[B: Batching](kind: type[B], parent: Settings, key: str, name: str, table: Mapping[str, Any]) -> B:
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


def asks_for_json_logs(flags: Mapping[str, Any], environ: Mapping[str, str]) -> bool:
    """As far as can be told from settings that do not load."""
    chosen = flags.get("log_format") or environ.get(_variable("log_format"))
    if not chosen and (path := flags.get("config") or environ.get(_variable("config"))):
        with contextlib.suppress(SettingsError):
            chosen = _overlaid(_read_toml(path), {}).get("log_format")
    return str(chosen).strip().lower() == "json"


def load_settings(flags: Mapping[str, Any], environ: Mapping[str, str] = {}) -> Settings:
    """`flags` holds settings by name, and perhaps `config`, a list of `op` flags, and mappings `queues` and `ops`.

    Each of `ops` is a table of an op's keys, or just its function.
    """
    flags = {name: value for name, value in flags.items() if value is not None}
    path = flags.pop("config", None) or environ.get(_variable("config"))
    document = _read_toml(path) if path else {}
    queues, ops = (_tables(document, key, f"{path}: ") for key in _TABLES)
    for table in ops.values():
        if isinstance(directory := table.get("directory", "."), str):
            table["directory"] = str(Path(path or "").parent / directory)

    for name, table in _tables(flags, "queues", "").items():
        queues[name] = _overlaid(queues.get(name, {}), table)
    op_flags = flags.pop("op", None) or environ.get(_variable("op"), "").split()
    op_objects = flags.pop("ops", {})
    if not isinstance(op_objects, Mapping):
        raise SettingsError('ops must map each name to a function, as in {"double": double}')
    for name, op in (*map(_parse_op_flag, op_flags), *op_objects.items()):
        ops[name] = _overlaid(ops.get(name, {}), op if isinstance(op, Mapping) else {"function": op})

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
