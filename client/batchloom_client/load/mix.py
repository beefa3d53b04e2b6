"""Several workloads that are sent in turn, and the labels that say what they hold."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from batchloom_client.load.workload import Inputs, Outputs, Workload, label
from batchloom_proto.errors import invalid
from batchloom_proto.tensors import memory_bytes

_MAX_KINDS = 16


class Turn(NamedTuple):
    workload: Workload
    position: int

    @property
    def request(self) -> Inputs:
        return self.workload.requests[self.position]

    def expected(self) -> Outputs | None:
        return self.workload.expected(self.position)


def _label(turns: Collection[Turn]) -> str:
    return label(next(iter(turns)).workload.op, [turn.request for turn in turns], {turn.workload.k for turn in turns})


class Mix:
    """Each workload has an equal share of the turns. A kind is the requests that agree in dtypes, shapes and k."""

    def __init__(self, workloads: Sequence[Workload]) -> None:
        if len({workload.op for workload in workloads}) != 1:
            raise invalid("a mix needs at least one workload, and all of them must be for one op")
        rounds = max(len(workload.requests) for workload in workloads)
        self.turns = [Turn(each, number % len(each.requests)) for number in range(rounds) for each in workloads]
        kinds: dict[object, list[int]] = {}
        for number, turn in enumerate(self.turns):
            layout = frozenset((name, x.dtype, x.shape) for name, x in turn.request.items())
            kinds.setdefault((layout, turn.workload.k), []).append(number)
        self._is_mixed = len(kinds) > 1
        self.kinds: Iterable[list[int]] = kinds.values() if 1 < len(kinds) <= _MAX_KINDS else ()
        """The numbers of each kind's turns, if there are several kinds and few enough to report one by one."""

    def label_of(self, numbers: Iterable[int]) -> str:
        return _label([self.turns[number] for number in numbers])

    @property
    def largest_request_bytes(self) -> int:
        return max(sum(map(memory_bytes, turn.request.values())) for turn in self.turns)

    def __str__(self) -> str:
        return "a mix of " * self._is_mixed + _label(self.turns)
