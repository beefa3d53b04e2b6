"""Turns what a user's function returned for a batch into each caller's outputs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from grpc import StatusCode

from batchloom_proto.errors import BatchloomError, invalid, quoted, too_large, unavailable
from batchloom_proto.tensors import REAL_DTYPES, Array, Ragged
from batchloom_server.ops import segment_max, top_k
from batchloom_server.ops.base import Description, Member, Outcome, Outputs, Part, Port, check_outputs, dense
from batchloom_server.ops.function.loading import ContractError
from batchloom_server.ops.function.planning import FunctionPlan
from batchloom_server.settings.schema import OpSettings

_SCORES = "\0scores"  # Of a part of a request whose rows are ranked once all are back.
_INDEX = np.dtype(np.int32)


class Finisher:
    """Cuts off padding, keeps the outputs that are wanted, and runs the TopK or SegmentMax that follows.

    Nothing is copied or computed for a request before its size is known to be within the limit.
    """

    def __init__(self, op: str, settings: OpSettings, max_bytes: int) -> None:
        self._op = op
        self._settings = settings
        self._max_bytes = max_bytes
        self._followed = settings.top_k or settings.segment_max
        self._follower_outputs = top_k.OUTPUTS if settings.top_k else (segment_max.OUTPUT,) * bool(self._followed)

    def public(self, description: Description) -> Description:
        """The function's description, as callers see the op."""
        if not description.outputs:
            return description
        ports = {port.name: port for port in description.outputs}
        self.check(ports)
        if not self._followed:
            return description
        _, dtype, shape = ports[self._followed]
        if self._settings.segment_max:
            inputs = (*description.inputs, Port(segment_max.IDS, _INDEX, (-1,)))
            return replace(description, inputs=inputs, outputs=(Port(segment_max.OUTPUT, dtype, shape),))
        shape = (-1,) if _is_one_a_row(shape, [port.shape for port in description.inputs]) else (*shape[:-1], -1)
        return replace(description, outputs=(Port("values", dtype, shape), Port("indices", _INDEX, shape)))

    def check(self, outputs: Mapping[str, Port | Array]) -> None:
        for name in filter(None, (self._followed, *self._settings.unpad)):
            if name not in outputs:
                raise ContractError(f"returned {quoted(list(outputs))}, without the output {quoted(name)}")
        if self._followed and outputs[self._followed].dtype not in REAL_DTYPES:
            raise ContractError(f"must return {quoted(self._followed)} as real numbers")
        for name in self._settings.unpad:
            if len(outputs[name].shape) < 2:
                raise ContractError(f"must return {quoted(name)} with rank 2 or more, since it is in `unpad`")

    def check_wanted(self, wanted: Sequence[str], returned: Sequence[str] | None) -> None:
        check_outputs(self._op, wanted, None if returned is None else [*self._follower_outputs, *returned])

    def finish(
        self, members: Sequence[Member], outputs: Mapping[str, Array], ids: Array | None, lengths: Array | None
    ) -> list[Outcome]:
        outcomes: list[Outcome] = []
        end, gap_room = 0, self._max_bytes
        for member in members:
            rows = slice(end, end := end + member.rows)
            plan = member.plan
            assert isinstance(plan, FunctionPlan)
            try:
                own = self._own(plan, outputs, rows, lengths)
                kept = self._kept(plan, own, len(member.ids))
                if ids is not None:
                    data = self._followed_in(own)
                    size = (int(ids[end - 1]) + 1) * max(data[:1].nbytes, 1)
                    self._check_size(size)
                    # Gaps in the ids make an output larger than its input, which nothing has made room for.
                    if (gaps := size - data.nbytes) > gap_room:
                        raise unavailable("the batch's other requests left no room for this one's output")
                    gap_room -= max(gaps, 0)
                    kept = {segment_max.OUTPUT: segment_max.pool(data, ids[rows], [member])[0]} | kept
                elif self._followed:
                    kept = self._top_k(plan, self._followed_in(own), member) | kept
                outcomes.append(kept)
            except BatchloomError as error:
                outcomes.append(error.copy())
        return outcomes

    def merge(self, plan: FunctionPlan, ids: Array | None, parts: Sequence[Part]) -> Outputs:
        if len({repr([(name, x.dtype, x.shape[1:]) for name, x in part.outputs.items()]) for part in parts}) > 1:
            raise BatchloomError(
                StatusCode.FAILED_PRECONDITION,
                f"op {self._op} gave the parts of one request outputs of different names, types or shapes; "
                "an output as long as a padded input belongs in `unpad`",
            )
        order = None if isinstance(parts[0].rows, range) else np.concatenate([part.rows for part in parts]).argsort()
        merged: Outputs = {}
        for name in parts[0].outputs:
            if ids is not None and name == segment_max.OUTPUT:
                merged[name] = segment_max.merge_pooled(ids, parts)
            else:
                merged[name] = _joined([part.outputs[name] for part in parts], order)
        return _ranked(dense(merged.pop(_SCORES)), 1, plan.k) | merged if _SCORES in merged else merged

    def _own(self, plan: FunctionPlan, outputs: Mapping[str, Array], rows: slice, lengths: Array | None) -> Outputs:
        own: Outputs = {name: output[rows] for name, output in outputs.items()}
        for name in self._settings.unpad if plan.fills and lengths is not None else ():
            assert lengths is not None
            padded, kept = outputs[name][rows], lengths[rows]
            if padded.shape[1] < kept.max():
                problem = f"returned {quoted(name)} with {padded.shape[1]} entries in dimension 1 for {kept.max()}"
                raise BatchloomError(StatusCode.FAILED_PRECONDITION, f"op {self._op} {problem}")
            if plan.is_ragged:
                own[name] = Ragged(padded[np.arange(padded.shape[1]) < kept[:, None]], kept.copy())
            else:
                own[name] = padded[:, : kept[0]]
        return own

    def _kept(self, plan: FunctionPlan, own: Outputs, count: int) -> Outputs:
        if plan.wanted:
            self.check_wanted(plan.wanted, list(own))
        if plan.wanted or self._followed:
            own = {name: own[name] for name in plan.wanted if name not in self._follower_outputs}
        self._check_size(sum([x.nbytes for x in own.values() if not isinstance(x, Ragged)]) // count)
        # Copies, because the function may write to the same buffers on its next call.
        return {name: x if isinstance(x, Ragged) else x.copy() for name, x in own.items()}

    def _followed_in(self, own: Outputs) -> Array:
        followed = own[self._followed or ""]
        if isinstance(followed, Ragged):
            raise invalid(f"{self._op} reduces {quoted(self._followed)} after `unpad`, so rows must be equally long")
        return np.ascontiguousarray(followed)

    def _top_k(self, plan: FunctionPlan, scores: Array, member: Member) -> Outputs:
        if _is_one_a_row(scores.shape, [shape for _, shape in plan.given.values()]):
            return _ranked(scores, len(member.ids), plan.k) if member.is_whole else {_SCORES: scores.ravel().copy()}
        k, vectors = top_k.check_k(plan.k, scores.shape[-1]), math.prod(scores.shape[1:-1])
        self._check_size(plan.rows * vectors * k * (scores.itemsize + _INDEX.itemsize))
        return top_k.select(scores, [(len(scores) * vectors, k, (*scores.shape[:-1], k))])[0]

    def _check_size(self, nbytes: int) -> None:
        if nbytes > self._max_bytes:
            raise too_large("the output", nbytes, self._max_bytes, "--max-message-bytes")


def _is_one_a_row(shape: Sequence[int], input_shapes: Sequence[Sequence[int]]) -> bool:
    """Classifiers give [rows, 1]. If an input has such a dimension too, it may be a width that happens to be 1."""
    return len(shape) == 1 or (shape[1:] == (1,) and not any(1 in each[1:] for each in input_shapes))


def _ranked(scores: Array, count: int, k: int) -> Outputs:
    """TopK over the rows of each of `count` requests."""
    each = scores.reshape(count, -1)
    k = min(k, each.shape[1])
    return top_k.select(each, [(count, k, (count * k,))])[0]


def _joined(pieces: Sequence[Array | Ragged], order: Array | None) -> Array | Ragged:
    ragged = [piece for piece in pieces if isinstance(piece, Ragged)]
    if not ragged:
        whole = np.concatenate([dense(piece) for piece in pieces])
        return whole if order is None else whole[order]
    values, lengths = np.concatenate([x.values for x in ragged]), np.concatenate([x.lengths for x in ragged])
    if order is None:
        return Ragged(values, lengths)
    starts, lengths = (lengths.cumsum() - lengths)[order], lengths[order]
    return Ragged(values[np.arange(len(values)) + (starts - (lengths.cumsum() - lengths)).repeat(lengths)], lengths)
