"""A user's own function as an op, with TopK or SegmentMax after it if the operator asks."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np
from grpc import StatusCode

from batchloom_proto.errors import BatchloomError, invalid, quoted, too_large, unavailable
from batchloom_proto.tensors import REAL_DTYPES, Array, Shape, dtype_name, memory_bytes
from batchloom_server.batching.assembly import Rows, split
from batchloom_server.ops import segment_max, top_k
from batchloom_server.ops.base import (
    Batch,
    Member,
    Op,
    Outcome,
    Outputs,
    Plan,
    Port,
    Spec,
    check_input_names,
    common_rows,
    one_row_of,
    require_inputs,
)
from batchloom_server.ops.process_pool import NoProcess, ProcessDied, ProcessPool
from batchloom_server.ops.user_function import ContractError, Description, FunctionError, Source, UserFunction
from batchloom_server.settings.schema import OpSettings, SettingsError

log = logging.getLogger(__name__)

_IDS = "segment_ids"
T = TypeVar("T", Port, Array)


class FunctionOp(Op):
    """The function sees the padded batch. With a follower, callers get only the follower's outputs."""

    default_max_batch_size = 64
    is_builtin = False

    def __init__(self, name: str, settings: OpSettings, worker_count: int, max_output_bytes: int) -> None:
        self.name = name
        self.takes_k = settings.top_k is not None
        self.has_side_effects = settings.side_effects
        self.inspected_inputs = frozenset([_IDS] if settings.segment_max else [])
        self._settings = settings
        self._worker_count = worker_count
        self._max_output_bytes = max_output_bytes
        self._source = Source(settings.function, settings.directory, settings.allowed_batch_sizes or (1,))
        self._description = Description()
        self._output_row_bytes = 0
        self._function: Callable[[Mapping[str, Array]], Outputs]
        self._pool: ProcessPool | None = None
        if settings.workers == "process":
            self._pool = ProcessPool(name, self._source, settings.time_limit_seconds)

    def warm_up(self) -> None:
        try:
            if self._pool:
                self._function, description = self._pool, self._pool.start(self._worker_count)
            else:
                self._function = function = UserFunction(self._source)
                description = function.description
            self._describe(description)
        except FunctionError as error:
            log.debug("op %s could not be loaded\n%s", self.name, error.traceback)
            raise SettingsError(f"op {self.name} cannot start: {self._settings.function} {error.summary}") from None

    def _describe(self, description: Description) -> None:
        self._description = description
        self.inputs = description.inputs
        self.outputs = description.outputs
        if not (description.inputs and (self._settings.top_k or self._settings.segment_max)):
            return
        _, dtype, shape = self._followed({port.name: port for port in description.outputs})
        if self.takes_k:
            self.outputs = (
                Port("values", dtype, (*shape[:-1], -1)),
                Port("indices", np.dtype("i4"), (*shape[:-1], -1)),
            )
        else:
            self.inputs = (*description.inputs, Port(_IDS, np.dtype("i4"), (-1,)))
            self.outputs = (Port("output", dtype, shape),)

    def is_ready(self) -> bool:
        return self._pool is None or self._pool.is_ready()

    def close(self) -> None:
        if self._pool:
            self._pool.close()

    def plan(self, specs: Mapping[str, Spec], k: int | None) -> Plan:
        own = {name: specs[name] for name in sorted(specs) if name not in self.inspected_inputs}
        check_input_names(specs)
        if not own:
            raise invalid(f"the request has no inputs for {self.name}")
        if self._settings.segment_max:
            if _IDS not in specs:
                raise invalid(f"{_IDS} is missing; {self.name} ends in SegmentMax, which needs it")
            segment_max.check_ids_spec(specs[_IDS])
        ordered = own | {name: specs[name] for name in self.inspected_inputs}
        rows = common_rows(ordered)
        plan = Plan(self, rows, one_row_of(ordered), k=top_k.check_k(k) if self.takes_k else 0)
        self._check_declared(plan)
        return plan

    def _check_declared(self, plan: Plan) -> None:
        declared, required, accepted = self._description.inputs, self._description.required, self._description.accepted
        own = {name: spec for name, spec in plan.row_specs.items() if name not in self.inspected_inputs}
        if not declared:
            if not required <= own.keys() or (accepted is not None and not own.keys() <= accepted):
                raise invalid(f"{self.name} takes the inputs {sorted(accepted or required)}, not {quoted(list(own))}")
            return
        given = require_inputs(self.name, own, *(port.name for port in declared))
        for (name, dtype, shape), spec in zip(declared, given):
            fits = len(spec.shape) == len(shape) - 1 and all(
                want in (-1, got) for want, got in zip(shape[1:], spec.shape)
            )
            if spec.dtype != dtype or not fits:
                raise invalid(
                    f"{name} is {dtype_name(spec.dtype)} {[plan.rows, *spec.shape]}, "
                    f"but {self.name} takes {dtype_name(dtype)} {list(shape)}, where -1 is any size"
                )

    def output_sizes(self, plan: Plan, inputs: Sequence[Rows], count: int) -> Sequence[int | BatchloomError]:
        # The true sizes are known only once the function has run, so reserve what its last rows came to.
        row_bytes, limit = self._output_row_bytes or plan.row_bytes, self._max_output_bytes
        if not self._settings.segment_max:
            return [min(plan.rows * (12 * plan.k if self.takes_k else row_bytes), limit)] * count
        return [
            segments if isinstance(segments, BatchloomError) or segments > limit else min(segments * row_bytes, limit)
            for segments in segment_max.pooled_sizes(inputs[-1], count, 1)
        ]

    def answer_empty(self, plan: Plan) -> Outcome:
        return invalid(f"the request has no rows; {self.name} needs at least one to tell its outputs' shapes")

    def run(self, batch: Batch) -> Sequence[Outcome]:
        plan = batch.members[0].plan
        self._check_declared(plan)  # For requests that were admitted while the function was still loading.
        inputs = dict(zip(plan.row_specs, batch.inputs))
        ids = inputs.pop(_IDS) if self._settings.segment_max else None
        is_alone = len(batch.members) == 1
        try:
            outputs = self._call(inputs, tries=2 if is_alone and not self.has_side_effects else 1)
            if self.takes_k:
                return self._top_k(self._followed(outputs), batch)
            if ids is not None:
                return self._segment_max(self._followed(outputs), ids, batch)
        except NoProcess:
            return [unavailable(f"op {self.name} has no running process", 500)] * len(batch.members)
        except FunctionError as error:
            raise self._status(error, is_alone) from None
        self._output_row_bytes = sum(memory_bytes(output[:1]) for output in outputs.values())
        # Copies, because the function may write to the same buffers on its next call.
        parts = {name: split(output[: batch.bounds[-1]].copy(), batch.bounds) for name, output in outputs.items()}
        return [self._within_limit(dict(zip(parts, own))) for own in zip(*parts.values())]

    def _call(self, inputs: Mapping[str, Array], tries: int) -> Outputs:
        try:
            return self._function(inputs)
        except ProcessDied:
            if tries == 1:
                raise
        return self._call(inputs, tries - 1)  # It may have been killed from outside.

    def _status(self, error: FunctionError, is_alone: bool) -> BatchloomError:
        if is_alone or self.has_side_effects:  # Otherwise the batch is about to be run again in halves.
            log.error("op %s %s\n%s", self.name, error.summary, error.traceback)
        if isinstance(error, ContractError):
            return BatchloomError(StatusCode.FAILED_PRECONDITION, f"op {self.name} {error.summary}")
        # An exception's message may quote a neighbour's data.
        summary = error.summary if is_alone else "failed on the batch that this request was in"
        return BatchloomError(StatusCode.INTERNAL, f"op {self.name} {summary}")

    def _followed(self, outputs: Mapping[str, T]) -> T:
        """The output that TopK or SegmentMax works on."""
        name = self._settings.top_k or self._settings.segment_max or ""
        if name not in outputs:
            raise ContractError(f"returned {quoted(list(outputs))}, without the output {quoted(name)}")
        output, least_rank = outputs[name], 2 if self.takes_k else 1
        if output.dtype not in REAL_DTYPES or len(output.shape) < least_rank:
            raise ContractError(f"must return {quoted(name)} as real numbers of rank {least_rank} or more")
        return output

    def _top_k(self, scores: Array, batch: Batch) -> list[Outcome]:
        refusals: dict[int, BatchloomError] = {}
        shapes: list[Shape] = []
        for position, (member, own) in enumerate(zip(batch.members, split(scores, batch.bounds))):
            k = member.plan.k
            try:
                top_k.check_k(k, scores.shape[-1])
                self._check_size(member.plan.rows * math.prod(own.shape[1:-1]) * k * (scores.itemsize + 4))
            except BatchloomError as error:
                refusals[position], k = error.copy(), 0
            shapes.append((*own.shape[:-1], k))
        return [refusals.get(position, top) for position, top in enumerate(top_k.select(scores, shapes))]

    def _segment_max(self, data: Array, ids: Array, batch: Batch) -> list[Outcome]:
        refusals: dict[int, BatchloomError] = {}
        self._output_row_bytes = data[:1].nbytes
        unreserved = 0
        for position, (member, own) in enumerate(zip(batch.members, split(ids, batch.bounds))):
            size = (int(own[-1]) + 1) * data[:1].nbytes
            try:
                self._check_size(size)
                excess = max(size - member.output_bytes, 0)
                if unreserved + excess > self._max_output_bytes:
                    problem = "the batch's outputs were larger than was reserved for them"
                    raise BatchloomError(StatusCode.UNAVAILABLE, problem, None if self.has_side_effects else 10)
                unreserved += excess
            except BatchloomError as error:
                refusals[position], own[:] = error.copy(), 0
        pooled = segment_max.pool(data, ids, batch.bounds, continues=batch.skip > 0)
        return [refusals.get(position, {"output": output}) for position, output in enumerate(pooled)]

    def _check_size(self, nbytes: int) -> None:
        if nbytes > self._max_output_bytes:
            raise too_large("the output", nbytes, self._max_output_bytes, "--max-message-bytes")

    def _within_limit(self, outputs: Outputs) -> Outcome:
        try:
            self._check_size(sum(map(memory_bytes, outputs.values())))
        except BatchloomError as error:
            return error.copy()
        return outputs

    def merge(self, member: Member, parts: Sequence[tuple[int, Outputs]]) -> Outputs:
        layouts = {repr([(name, x.dtype, x.shape[1:]) for name, x in outputs.items()]) for _, outputs in parts}
        if len(layouts) > 1:
            problem = f"op {self.name} gave the parts of one request outputs of different names, types or shapes"
            raise BatchloomError(StatusCode.FAILED_PRECONDITION, problem)
        if self._settings.segment_max:
            pooled = [(row, outputs["output"]) for row, outputs in parts]
            return {"output": segment_max.merge_pooled(member.inputs[-1], member.first_row, pooled)}
        self._check_size(sum(memory_bytes(x) for _, outputs in parts for x in outputs.values()))
        return super().merge(member, parts)
