"""The op that runs a user's function, with TopK or SegmentMax after it if the operator asks."""

import logging
from collections.abc import Callable, Mapping, Sequence

from grpc import StatusCode

from batchloom_proto.errors import BatchloomError, invalid, unavailable
from batchloom_server.batching.assembly import Rows
from batchloom_server.ops import kernels, segment_max
from batchloom_server.ops.base import (
    Batch,
    BatchFailed,
    Description,
    Input,
    Model,
    Op,
    Outcome,
    Outputs,
    Parameters,
    Part,
    Plan,
    Share,
    Spec,
    Traits,
    dense,
)
from batchloom_server.ops.function import planning
from batchloom_server.ops.function.loading import Function, FunctionError, Source
from batchloom_server.ops.function.outputs import Finisher
from batchloom_server.ops.function.planning import FunctionPlan
from batchloom_server.ops.function.process import ProcessDied, Processes, ProcessLost, RemoteFunction
from batchloom_server.settings.schema import OpSettings, Settings, SettingsError

log = logging.getLogger(__name__)


def _own(plan: Plan) -> FunctionPlan:
    assert isinstance(plan, FunctionPlan)
    return plan


class FunctionOp(Op):
    is_loaded = False

    def __init__(self, name: str, own: OpSettings, server: Settings, in_process: bool) -> None:
        """`in_process` gives each worker a process, and otherwise it is a thread of the server's."""
        self.name = name
        self.traits = Traits(
            default_max_batch_size=64,
            is_builtin=False,
            takes_k=bool(own.top_k),
            keeps_rows=not own.segment_max,
            has_side_effects=own.side_effects,
        )
        self._settings = own
        self._finisher = Finisher(name, own, server.max_message_bytes)
        self._function_description: Description | None = None
        # What TopK or SegmentMax reduces is never sent, so only the function bounds it.
        is_reduced = own.top_k or own.segment_max
        self._source = Source(
            own.function,
            own.directory,
            own.args,
            warm_up_sizes=() if own.side_effects else own.allowed_batch_sizes or (1,),
            max_batch_bytes=None if is_reduced else max(server.max_queued_bytes, server.max_message_bytes),
        )
        self._processes = Processes(name, self._source, own.time_limit_seconds) if in_process else None

    def load(self, worker: int, on_death: Callable[[], None]) -> Model:
        model: Model | None = None
        try:
            model = self._processes.start(on_death) if self._processes else Function(self._source, worker)
            self._finisher.public(model.description or Description())
        except FunctionError as error:
            if model:
                model.close()
            log.debug("op %s could not be loaded\n%s", self.name, error.traceback)
            raise SettingsError(f"op {self.name} cannot start: {self._source.name} {error.summary}") from None
        if self._settings.top_k or self._settings.segment_max:
            kernels.warm_up()
        return model

    def describe(self, description: Description) -> None:
        self._function_description = description
        super().describe(self._finisher.public(description))

    def close(self) -> None:
        if self._processes:
            self._processes.close()

    def plan(self, specs: Mapping[str, Spec], k: int | None, outputs: Sequence[str], parameters: Parameters) -> Plan:
        description = self._function_description
        if parameters and description is None:
            raise unavailable(f"{self.name} is still loading, and has yet to say which parameters it takes", 500)
        returned = [port.name for port in description.outputs] if description else []
        self._finisher.check_wanted(outputs, returned or None)
        return planning.make_plan(self, self._settings, description, specs, k, outputs, parameters)

    def rows_of(self, plan: Plan, inputs: Mapping[str, Input], count: int) -> list[Rows]:
        return planning.rows_of(_own(plan), inputs, count)

    def shares(self, plan: Plan, inputs: Sequence[Rows], position: int, may_split: bool, sort: bool) -> list[Share]:
        return planning.shares(_own(plan), inputs, position, may_split and self.traits.keeps_rows, sort)

    def output_sizes(self, plan: Plan, inputs: Sequence[Rows], count: int) -> Sequence[int | BatchloomError]:
        if self.traits.keeps_rows:
            return [0] * count
        return segment_max.pooled_sizes(dense(inputs[list(plan.row_specs).index(segment_max.IDS)]), count, 1)

    def answer_empty(self, plan: Plan) -> Outcome:
        return invalid(f"the request has no rows; {self.name} needs at least one to tell its outputs' shapes")

    def run(self, batch: Batch, model: Model) -> Sequence[Outcome]:
        assert isinstance(model, Function | RemoteFunction) and model.description
        plan = _own(batch.members[0].plan)
        inputs = dict(zip(plan.row_specs, batch.inputs))
        lengths = inputs.pop(planning.LENGTHS, None)
        ids = None if self.traits.keeps_rows else inputs.pop(segment_max.IDS)
        if early := [_own(member.plan) for member in batch.members if not _own(member.plan).is_checked]:
            try:
                planning.check_late(self.name, model.description, early, inputs)
            except BatchloomError as error:
                return [error.copy()] * len(batch.members)
        try:
            outputs = model(inputs)
            self._finisher.check(outputs)
        except FunctionError as error:
            status = BatchloomError(error.code, f"op {self.name} {error.summary}")
            report = "" if error.code is StatusCode.INVALID_ARGUMENT else f"{status.message}\n{error.traceback}"
            is_costly, may_pass = isinstance(error, ProcessLost), isinstance(error, ProcessDied)
            raise BatchFailed(status, report, is_costly=is_costly, may_pass=may_pass) from None
        return self._finisher.finish(batch.members, outputs, ids, lengths)

    def lengths(self, batch: Batch) -> tuple[int, int]:
        plan = _own(batch.members[0].plan)
        if not plan.has_lengths:
            return 0, 0
        lengths = batch.inputs[-1]
        longest = plan.row_specs[next(iter(plan.fills))].shape[0] if plan.fills else int(lengths.max())
        return int(lengths[: batch.bounds[-1]].sum()), len(lengths) * longest

    def merge(self, plan: Plan, inputs: Sequence[Rows], start: int, parts: Sequence[Part]) -> Outputs:
        ids = None if self.traits.keeps_rows else dense(inputs[list(plan.row_specs).index(segment_max.IDS)])[start:]
        return self._finisher.merge(_own(plan), ids, parts)
