"""The interface between the engine and an op."""

import abc
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from batchloom_proto.errors import BatchloomError, invalid, quoted
from batchloom_proto.tensors import REAL_DTYPES, Array, DType, Ragged, Shape, dtype_name, is_ragged
from batchloom_server.batching.assembly import RowReader, Rows

_MAX_INPUTS = 64
_MAX_NAME_LENGTH = 256


class Elsewhere(RowReader, Protocol):
    """An input that lies in memory that its caller can still change."""

    def reshape(self, shape: Shape, /) -> Elsewhere: ...

    def copy(self) -> Array: ...


Input = Array | Ragged | Elsewhere
Outputs = dict[str, Array | Ragged]
"""C-contiguous, by name."""
Outcome = Outputs | BatchloomError
Parameters = tuple[tuple[str, type, bool | int | float | str], ...]
"""(name, type, value). The type is there because 1, 1.0 and True are one key to a cache."""


class Spec(NamedTuple):
    dtype: DType
    shape: Shape


class Port(NamedTuple):
    """An input or output as model metadata shows it. -1 is a dimension of any size."""

    name: str
    dtype: DType
    shape: Shape


@dataclass(frozen=True, slots=True, kw_only=True)
class Traits:
    """What kind of op it is. Nothing else about an op changes how it is treated."""

    default_max_batch_size: int
    is_builtin: bool = True
    """It only reads its inputs, knows its outputs' sizes beforehand, and takes time in proportion to both."""
    takes_k: bool = False
    keeps_rows: bool = True
    """Row i of its outputs comes from row i of its inputs."""
    has_side_effects: bool = False
    """No row may run twice, so it is neither padded nor run again after a failure."""
    is_collective: bool = False
    """Members' answers refer to each other, so requests keep their order and are never split."""


@dataclass(frozen=True)
class Description:
    """What an op takes and gives. A user's function has ports only if it declares its inputs."""

    inputs: Sequence[Port] = ()
    outputs: Sequence[Port] = ()
    required: frozenset[str] = frozenset()
    """A function's parameters that have no default."""
    optional: frozenset[str] = frozenset()
    takes_any: bool = True


@dataclass(slots=True, eq=False)
class Plan:
    """Everything that follows from a request's shapes and attributes. Requests that are alike share one."""

    op: Op
    rows: int
    row_specs: dict[str, Spec]
    """One row of each input, in the order in which the op wants the inputs."""
    output_bytes: int = 0
    k: int = 0
    output_shape: Shape = ()
    runs_together: bool = True
    """Whether neighbours in a pack whose outputs are equally large can be one member of a batch."""
    has_lengths: bool = False
    """Whether its rows have lengths, on which a batch's cost may depend."""
    signature: str = field(init=False)
    """Requests may share a batch only if this is equal. It is text because a string remembers its hash."""
    row_bytes: int = field(init=False)
    """Leaves out what only the elements tell: strings, and rows of different lengths."""

    def __post_init__(self) -> None:
        specs = self.row_specs
        self.signature = repr(
            (self.op.name, [(name, dtype.str, dtype.num, shape) for name, (dtype, shape) in specs.items()])
        )
        self.row_bytes = sum(dtype.itemsize * max(math.prod(shape), 0) for dtype, shape in specs.values())


class Share(NamedTuple):
    """Rows of one request that are of about one length, and wait apart from its other rows."""

    plan: Plan
    inputs: Sequence[Rows]
    start: int
    rows: int
    length: int
    order: Array | None = None
    """Their row numbers in the request, unless they are all of it."""


class Member(NamedTuple):
    """Rows `start` to `start + rows` of `inputs`: some whole requests that are alike, or part of one."""

    plan: Plan
    inputs: Sequence[Rows]
    start: int
    rows: int
    ids: Sequence[int]
    """One for each request."""
    continues: bool = False
    """Whether earlier rows of its request ride in another batch."""

    @property
    def is_whole(self) -> bool:
        return self.rows == len(self.ids) * self.plan.rows


@dataclass(slots=True)
class Batch:
    inputs: list[Array]
    """Padded. Member i has rows `bounds[i]` to `bounds[i + 1]`, so `bounds[-1]` is the count of real rows."""
    bounds: list[int]
    members: Sequence[Member]


class Part(NamedTuple):
    """What some rows of a split request came to."""

    rows: range | Array
    """Their row numbers in the request."""
    outputs: Outputs


class BatchFailed(Exception):
    """A batch gave no outputs. Its members are run again apart, to find out who is to blame."""

    def __init__(self, status: BatchloomError, report: str, *, is_costly: bool = False, may_pass: bool = False) -> None:
        self.status = status
        """For a request that was alone in the batch. It may quote that request's data."""
        self.report = report
        """For the log, once the cause is found. Empty if the fault is only the caller's."""
        self.is_costly = is_costly
        """Failing again would take long, so each member is run alone instead of each half."""
        self.may_pass = may_pass
        """It may not be any request's fault."""


class Model:
    """What one worker keeps between batches. Built-in ops keep nothing."""

    description: Description | None = None

    def is_alive(self) -> bool:
        return True

    def close(self) -> None:
        """Called by its worker."""


class Op(abc.ABC):
    """`load`, `run`, `lengths` and `merge` run on other threads, and change nothing. The rest run on the loop."""

    name: str
    traits: Traits
    description = Description()
    is_loaded = True

    @abc.abstractmethod
    def plan(self, specs: Mapping[str, Spec], k: int | None, outputs: Sequence[str], parameters: Parameters) -> Plan:
        """Check a request's shapes and attributes, raising BatchloomError."""

    def rows_of(self, plan: Plan, inputs: Mapping[str, Input], count: int) -> list[Rows]:
        """The inputs of `count` requests that have rows, in the order and shapes of `plan.row_specs`."""
        rows = count * plan.rows
        return [as_rows(inputs[name], (rows, *shape)) for name, (_, shape) in plan.row_specs.items()]

    def output_sizes(self, plan: Plan, inputs: Sequence[Rows], count: int) -> Sequence[int | BatchloomError]:
        """For each request: as much of its outputs' bytes as is known before it runs, or why it is refused."""
        return [plan.output_bytes] * count

    def shares(self, plan: Plan, inputs: Sequence[Rows], position: int, may_split: bool, sort: bool) -> list[Share]:
        """For a plan that `has_lengths`, a request's rows by length. Without `sort`, only where their shapes differ."""
        raise NotImplementedError

    @abc.abstractmethod
    def answer_empty(self, plan: Plan) -> Outcome:
        """The answer to a request with no rows, which joins no batch."""

    def load(self, worker: int, on_death: Callable[[], None]) -> Model:
        """Called by each worker before its first batch, and again if its model dies. Raises SettingsError."""
        return Model()

    def describe(self, description: Description) -> None:
        """Take up what a worker has found on loading."""
        self.description, self.is_loaded = description, True

    @abc.abstractmethod
    def run(self, batch: Batch, model: Model) -> Sequence[Outcome]:
        """One outcome for each member, with its requests' outputs one after another along dimension 0."""

    def lengths(self, batch: Batch) -> tuple[int, int]:
        """The sum of the real rows' lengths, and of all the rows' when each is as long as the longest."""
        return 0, 0

    def merge(self, plan: Plan, inputs: Sequence[Rows], start: int, parts: Sequence[Part]) -> Outputs:
        """The answer to a split request whose rows begin at `start`. Parts with ranges of rows come in order."""
        return {name: np.concatenate([dense(part.outputs[name]) for part in parts]) for name in parts[0].outputs}

    def close(self) -> None:  # noqa: B027
        """End at once whatever `load` started that would otherwise outlive the server."""


def dense(output: Array | Ragged | RowReader) -> Array:
    """For the type checker, where it can be nothing else."""
    assert isinstance(output, np.ndarray)
    return output


def as_rows(given: Input, shape: Shape, *, is_inspected: bool = False) -> Rows:
    """An input whose elements are checked, or must not change after its caller has gone, is copied here and now."""
    assert not isinstance(given, Ragged)
    rows = given.reshape(shape)
    return rows.copy() if is_inspected and not isinstance(rows, np.ndarray) else rows


def require_inputs(op: str, specs: Mapping[str, Spec], *names: str) -> list[Spec]:
    if specs.keys() != set(names):
        raise invalid(f"{op} takes the inputs {list(names)}, not {quoted(sorted(specs))}")
    return [specs[name] for name in names]


def check_names(names: Collection[str], kind: str = "input") -> None:
    """Names that a caller chose go into messages and caches, so they are bounded before anything else is read."""
    if len(names) > _MAX_INPUTS:
        raise invalid(f"the request has {len(names)} {kind}s; the most is {_MAX_INPUTS}")
    for name in names:
        if not 0 < len(name) <= _MAX_NAME_LENGTH or not name.isprintable():
            raise invalid(f"the {kind} name {quoted(name)} must be 1 to {_MAX_NAME_LENGTH} printable characters")


def check_outputs(op: str, wanted: Sequence[str], available: Collection[str] | None) -> None:
    """None stands for the outputs of a function that has not shown them yet."""
    for position, name in enumerate(wanted):
        if available is not None and name not in available:
            raise invalid(f"{op} has no output {quoted(name)}; its outputs are {quoted(list(available))}")
        if name in wanted[:position]:
            raise invalid(f"the output {quoted(name)} is asked for twice")


def refuse_ragged(name: str, spec: Spec) -> None:
    if is_ragged(spec.shape):
        raise invalid(f"{quoted(name)} has rows of different lengths, which only an op's `pad` inputs may have")


def require_real(name: str, spec: Spec) -> None:
    """Refuse what neither TopK nor SegmentMax takes."""
    refuse_ragged(name, spec)
    if spec.dtype not in REAL_DTYPES:
        raise invalid(f"{name} is {dtype_name(spec.dtype)}; it must be a floating-point or integer tensor")
    if not spec.shape:
        raise invalid(f"{name} is a scalar; it must have rank 1 or more")


def common_rows(specs: Mapping[str, Spec]) -> int:
    """The size of dimension 0, which all of these inputs must share."""
    first = next(iter(specs))
    for name, (_, shape) in specs.items():
        if not shape:
            raise invalid(f"{quoted(name)} is a scalar; it needs a dimension 0 to be batched along")
        if shape[0] != specs[first].shape[0]:
            rows = specs[first].shape[0]
            raise invalid(f"{quoted(name)} has {shape[0]} rows and {quoted(first)} has {rows}; they must be equal")
    return specs[first].shape[0]


def one_row_of(specs: Mapping[str, Spec]) -> dict[str, Spec]:
    return {name: Spec(dtype, shape[1:]) for name, (dtype, shape) in specs.items()}
