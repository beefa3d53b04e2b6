"""Checks a request against a user's function, and lays out its inputs as the rows that the function will get."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from batchloom_proto import tensors
from batchloom_proto.errors import invalid, quoted
from batchloom_proto.tensors import STRING, Array, DType, Ragged, dtype_name, is_ragged
from batchloom_server.batching.assembly import Rows
from batchloom_server.ops import segment_max, top_k
from batchloom_server.ops.base import (
    Description,
    Input,
    Op,
    Parameters,
    Plan,
    Share,
    Spec,
    as_rows,
    check_names,
    common_rows,
    dense,
    one_row_of,
    refuse_ragged,
)
from batchloom_server.ops.function import rows as lazy
from batchloom_server.ops.segment_max import IDS
from batchloom_server.settings.schema import OpSettings

LENGTHS = "\0lengths"
"""Each row's length rides as the last input, under a name that no caller can give."""


@dataclass(slots=True, eq=False)
class FunctionPlan(Plan):
    given: dict[str, Spec] = field(default_factory=dict)
    """The function's inputs as the caller sent them."""
    constants: dict[str, Array] = field(default_factory=dict)
    fills: dict[str, Any] = field(default_factory=dict)
    """For each padded input. The first decides the rows' lengths."""
    wanted: Sequence[str] = ()
    is_ragged: bool = False
    is_checked: bool = False
    """False if it was made while the function was still loading."""


def _converted(value: Array, dtype: DType, name: str) -> Array | None:
    """A scalar in another dtype, if it is of that kind or is an integer. Typing `0.5` gives no choice of width."""
    kinds = value.dtype.kind + ("f" if dtype == tensors.BFLOAT16 else dtype.kind)
    if value.dtype == dtype or kinds in ("ii", "iu", "ui", "uu", "if", "uf", "ff"):
        return tensors.narrowed(value, dtype, name)
    return None


def _fill(op: str, name: str, value: bool | int | float | str, dtype: DType) -> Any:
    given = tensors.canonical(bool(value) if dtype.kind == "b" and value in (0, 1) else value, name)
    fill = _converted(given, dtype, f"the `pad` value of {name}")
    if fill is None:
        raise invalid(f"{name} is {dtype_name(dtype)}, but {op} pads it with {quoted(value)}")
    return fill[()]


def check_declared(op: str, description: Description, given: Mapping[str, Spec]) -> None:
    declared = {port.name: port for port in description.inputs}
    required = (description.required | declared.keys()) - description.optional
    accepted = required | description.optional
    if not required <= given.keys() or not (given.keys() <= accepted or (description.takes_any and not declared)):
        optional = f" and perhaps {sorted(description.optional)}" if description.optional else ""
        raise invalid(f"{op} takes the inputs {sorted(required)}{optional}, not {quoted(list(given))}")
    for name in given.keys() & declared.keys():
        (dtype, shape), port = given[name], declared[name]
        extents = shape or (1,)
        fits = len(extents) == len(port.shape) and all(want in (-1, got) for want, got in zip(port.shape, extents))
        if dtype != port.dtype or not fits:
            raise invalid(
                f"{name} is {dtype_name(dtype)} {list(shape)}, "
                f"but {op} takes {dtype_name(port.dtype)} {list(port.shape)}, where -1 is any size"
            )


def check_late(op: str, description: Description, plans: Sequence[FunctionPlan], inputs: dict[str, Array]) -> None:
    """For a batch of requests that were admitted while the function was still loading. Converts their scalars."""
    for name, dtype, _ in description.inputs:
        if name in inputs and not any(plan.given[name].shape for plan in plans):
            converted = _converted(inputs[name], dtype, name)
            inputs[name] = inputs[name] if converted is None else converted
    check_declared(op, description, {name: Spec(x.dtype, x.shape) for name, x in inputs.items()})


def make_plan(
    op: Op,
    settings: OpSettings,
    description: Description | None,
    specs: Mapping[str, Spec],
    k: int | None,
    wanted: Sequence[str],
    parameters: Parameters,
) -> FunctionPlan:
    """`description` is the function's own, or None while it is loading."""
    check_names(specs)
    ids = {IDS: specs[IDS]} if settings.segment_max and IDS in specs else {}
    given = {name: spec for name, spec in specs.items() if name not in ids}
    if not given:
        raise invalid(f"the request has no inputs for {op.name}")
    if settings.segment_max:
        if not ids:
            raise invalid(f"{IDS} is missing; {op.name} ends in SegmentMax, which needs it")
        segment_max.check_ids_spec(ids[IDS])
    rows = common_rows({name: spec for name, spec in given.items() if spec.shape} | ids or given)

    constants: dict[str, Array] = {}
    if description:
        known = description.required | description.optional | {port.name for port in description.inputs}
        constants = {name: tensors.canonical(v, name) for name, _, v in parameters if name in known - given.keys()}
        given |= {name: Spec(value.dtype, ()) for name, value in constants.items()}
        for name, dtype, _ in description.inputs:
            if (
                name in given
                and not given[name].shape
                and _converted(np.empty(0, given[name].dtype), dtype, name) is not None
            ):
                given[name] = Spec(dtype, ())
        check_declared(op.name, description, given)

    row_specs = one_row_of(dict(sorted(given.items())) | ids)
    fills = {name: _fill(op.name, name, v, given[name].dtype) for name, v in settings.pad.items() if name in given}
    for name, (dtype, shape) in given.items():
        if name not in fills:
            refuse_ragged(name, given[name])
        elif len(shape) < 2:
            raise invalid(f"{name} has shape {list(shape)}; {op.name} pads its dimension 1, so it needs rank 2 or more")
        elif not is_ragged(shape):
            row_specs[name] = Spec(dtype, (int(lazy.padded_lengths(np.array(shape[1]))), *shape[2:]))
    has_lengths = bool(fills) or any(dtype == STRING and shape and 0 not in shape for dtype, shape in given.values())
    if has_lengths:
        row_specs[LENGTHS] = Spec(np.dtype(np.int64), ())
    return FunctionPlan(
        op,
        rows,
        row_specs,
        k=top_k.check_k(k) if settings.top_k else 0,
        runs_together=not ids,
        has_lengths=has_lengths,
        given=given,
        constants=constants,
        fills=fills,
        wanted=wanted,
        is_ragged=any(is_ragged(shape) for _, shape in given.values()),
        is_checked=description is not None,
    )


def rows_of(plan: FunctionPlan, inputs: Mapping[str, Input], count: int) -> list[Rows]:
    total, copies = count * plan.rows, plan.has_lengths or plan.op.traits.has_side_effects
    rows: dict[str, Rows] = {}
    for name, (dtype, row_shape) in plan.row_specs.items():
        if name == LENGTHS:
            rows[name] = _lengths(plan, rows, count)
        elif name not in plan.given:
            rows[name] = as_rows(inputs[name], (total,), is_inspected=True)
        elif not (shape := plan.given[name].shape):
            given = plan.constants[name].repeat(count) if name in plan.constants else inputs[name]
            values = _converted(dense(as_rows(given, (count,), is_inspected=True)), dtype, name)
            assert values is not None
            rows[name] = lazy.Repeated(values, plan.rows)
        elif name in plan.fills:
            source = inputs[name]
            if not isinstance(source, Ragged):
                source = dense(as_rows(source, (total, *shape[1:]), is_inspected=True))
            rows[name] = lazy.Padded.of(source, (total, *row_shape), plan.fills[name])
        else:
            rows[name] = as_rows(inputs[name], (total, *row_shape), is_inspected=copies)
    return list(rows.values())


def _lengths(plan: FunctionPlan, rows: Mapping[str, Rows], count: int) -> Rows:
    if plan.fills:
        first = rows[next(iter(plan.fills))]
        assert isinstance(first, lazy.Padded)
        return (
            lazy.Repeated(np.full(count, first.values.shape[1]), plan.rows) if first.lengths is None else first.lengths
        )
    lengths = np.zeros(count * plan.rows, np.int64)
    for source in rows.values():
        if source.dtype != STRING:
            continue
        if isinstance(source, lazy.Repeated):
            lengths += lazy.string_bytes(source.values, count).repeat(plan.rows)
        else:
            lengths += lazy.string_bytes(dense(source), len(lengths))
    return lengths


def shares(plan: FunctionPlan, inputs: Sequence[Rows], position: int, may_split: bool, sort: bool) -> list[Share]:
    start, lengths = position * plan.rows, inputs[-1]
    if not plan.is_ragged and isinstance(lengths, lazy.Repeated):
        return [Share(plan, inputs, start, plan.rows, int(lengths.values[position]))]
    if not plan.is_ragged and (plan.rows == 1 or not (may_split and sort)):
        return [Share(plan, inputs, start, plan.rows, max(dense(lengths)[start : start + plan.rows].tolist()))]

    own = np.empty(plan.rows, np.int64)
    if isinstance(lengths, np.ndarray):
        own[:] = lengths[start : start + plan.rows]
    else:
        lengths.read_into(own, start)
    widths = {
        name: lazy.padded_lengths(rows.lengths)
        for name, rows in zip(plan.row_specs, inputs)
        if isinstance(rows, lazy.Padded) and rows.lengths is not None
    }
    orders = lazy.groups([*widths.values()] or [lazy.length_classes(own)]) if may_split else [np.arange(plan.rows)]
    found = []
    for order in orders:
        specs = dict(plan.row_specs)
        for name, each in widths.items():
            specs[name] = Spec(specs[name].dtype, (int(each[order].max()), *specs[name].shape[1:]))
        picked = [lazy.picked(rows, start + order, shape) for rows, (_, shape) in zip(inputs, specs.values())]
        own_plan = replace(plan, row_specs=specs) if widths else plan
        found.append(Share(own_plan, picked, 0, len(order), int(own[order].max()), order if len(orders) > 1 else None))
    return found
