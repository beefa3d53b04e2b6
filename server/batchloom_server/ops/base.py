"""The interface between the engine and an op."""

import abc
import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from batchloom_proto.errors import BatchloomError, invalid, quoted
from batchloom_proto.tensors import REAL_DTYPES, Array, DType, Shape, dtype_name
from batchloom_server.batching.assembly import Rows

_MAX_INPUTS = 64
_MAX_NAME_LENGTH = 256

Outputs = dict[str, Array]
"""C-contiguous arrays, by name."""
Outcome = Outputs | BatchloomError


class Spec(NamedTuple):
    dtype: DType
    shape: Shape


class Port(NamedTuple):
    """An input or output as model metadata shows it. -1 is a dimension of any size."""

    name: str
    dtype: DType
    shape: Shape


@dataclass(slots=True, eq=False)
class Plan:
    """Everything that follows from a request's shapes and attributes. Requests that are alike share one."""

    op: "Op"
    rows: int
    row_specs: dict[str, Spec]
    """One row of each input, in the order in which the op wants the inputs."""
    output_bytes: int = 0
    k: int = 0
    output_shape: Shape = ()
    """Of every output, for an op with `fixed_output_shapes`."""

    @property
    def signature(self) -> Hashable:
        """Requests may share a batch only if this is equal. It is text because a string remembers its hash."""
        return repr((self.op.name, [(name, spec.dtype.name, spec.shape) for name, spec in self.row_specs.items()]))

    @property
    def row_bytes(self) -> int:
        return sum(spec.dtype.itemsize * math.prod(spec.shape) for spec in self.row_specs.values())


class Member(Protocol):
    """A request, as an op sees it. Its rows start at `first_row` of each of `inputs`."""

    id: int
    plan: Plan
    inputs: Sequence[Rows]
    first_row: int
    output_bytes: int
    """What `output_sizes` gave for it."""


@dataclass(slots=True)
class Batch:
    inputs: list[Array]
    """Padded. Member i has rows `bounds[i]` to `bounds[i + 1]`, so `bounds[-1]` is the count of real rows."""
    bounds: list[int]
    members: Sequence[Member]
    skip: int
    """Rows of the first member that rode in earlier batches."""


class Op(abc.ABC):
    """`plan`, `output_sizes`, `answer_empty` and `is_ready` run on the event loop; the rest run on other threads."""

    name: str
    default_max_batch_size: int
    inputs: Sequence[Port] = ()
    outputs: Sequence[Port] = ()
    takes_k = False
    inspected_inputs: frozenset[str] = frozenset()
    """Inputs whose elements `output_sizes` reads. They are copied out of shared memory first."""
    fixed_output_shapes = False
    """Whether the plan alone decides the outputs' shapes, and each input row has its own part of them."""
    is_builtin = True
    """Whether `run` only reads its inputs and takes time in proportion to their size and the outputs'."""
    has_side_effects = False
    """Whether a batch that fails must not be run again in halves."""
    is_collective = False
    """Whether members' answers refer to each other. Such a request is never split."""

    @abc.abstractmethod
    def plan(self, specs: Mapping[str, Spec], k: int | None) -> Plan:
        """Check a request's shapes and attributes, raising BatchloomError."""

    def output_sizes(self, plan: Plan, inputs: Sequence[Rows], count: int) -> Sequence[int | BatchloomError]:
        """For each of `count` requests whose rows follow each other: its outputs' bytes, or why it is refused."""
        return [plan.output_bytes] * count

    @abc.abstractmethod
    def answer_empty(self, plan: Plan) -> Outcome:
        """The answer to a request with no rows, which joins no batch."""

    @abc.abstractmethod
    def run(self, batch: Batch) -> Sequence[Outcome]:
        """One outcome a member. If it raises, each half of the batch is run again, to find who is to blame."""

    def merge(self, member: Member, parts: Sequence[tuple[int, Outputs]]) -> Outputs:
        """The answer to a request that was split, from the (first row, outputs) of its parts, in order."""
        return {name: np.concatenate([outputs[name] for _, outputs in parts]) for name in parts[0][1]}

    def warm_up(self) -> None:  # noqa: B027
        """Load and compile. No batch runs before this returns."""

    def is_ready(self) -> bool:
        return True

    def close(self) -> None:  # noqa: B027
        """Free what `warm_up` took."""


def require_inputs(op: str, specs: Mapping[str, Spec], *names: str) -> list[Spec]:
    if specs.keys() != set(names):
        raise invalid(f"{op} takes the inputs {list(names)}, not {quoted(sorted(specs))}")
    return [specs[name] for name in names]


def check_input_names(names: Collection[str]) -> None:
    """Names that a caller chose go into messages and caches, so they are bounded before anything else is read."""
    if len(names) > _MAX_INPUTS:
        raise invalid(f"the request has {len(names)} inputs; the most is {_MAX_INPUTS}")
    for name in names:
        if not 0 < len(name) <= _MAX_NAME_LENGTH or not name.isprintable():
            raise invalid(f"the input name {quoted(name)} must be 1 to {_MAX_NAME_LENGTH} printable characters")


def require_real(field: str, spec: Spec) -> None:
    """Refuse what neither TopK nor SegmentMax takes."""
    if spec.dtype not in REAL_DTYPES:
        raise invalid(f"{field} is {dtype_name(spec.dtype)}; it must be a floating-point or integer tensor")
    if not spec.shape:
        raise invalid(f"{field} is a scalar; it must have rank 1 or more")


def common_rows(specs: Mapping[str, Spec]) -> int:
    """The size of dimension 0, which all of a request's inputs must share."""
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
