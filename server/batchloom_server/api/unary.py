"""Turns the unary gRPC calls of one turn into packs, whatever the protocol.

A client's requests mostly differ only in their elements. So once one has been read, a stencil remembers the bytes
around its elements, and others that have the same bytes there are packed together without being parsed.
"""

import abc
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from google.protobuf.message import Message

from batchloom_proto.tensors import DType, Shape
from batchloom_server.api.calls import Call
from batchloom_server.api.messages import Holes, Lifted, read_in_place
from batchloom_server.api.submitting import Reading, Submitter
from batchloom_server.engine.core import Engine
from batchloom_server.engine.execution import as_status
from batchloom_server.ops.base import Input

ECHO = "\0echo"
"""The name under which a reader claims the text that a reply repeats."""

_MAX_STENCILS = 8192
_MAX_LAYOUTS = 4  # For messages of one length.
_MAX_LITERAL_BYTES = 2048
_PACK_BYTES = 2 * 2**20


@dataclass(slots=True, eq=False)
class _Stencil:
    reading: Reading
    """Without inputs."""
    inputs: Sequence[tuple[str, DType, Shape, int, int]]
    """Each with its start and end in the message."""
    echo: slice | None


@dataclass(slots=True)
class _Layout:
    holes: list[tuple[int, int]]
    literals: Callable[[bytes], object]
    """Gives the bytes around the holes."""
    stencils: dict[object, _Stencil] = field(default_factory=dict)


class UnaryAdapter[M: Message](Submitter[Call], abc.ABC):
    kind: type[M]
    holes: Holes

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._layouts: dict[int, list[_Layout]] = {}
        """By message length."""
        self._stencil_count = 0
        self._generation = engine.generation

    @abc.abstractmethod
    def read(self, request: M, lifted: Lifted) -> Reading:
        """Raises BatchloomError. An input that is read in place is claimed under its own name."""

    @abc.abstractmethod
    def identify(self, raw: bytes) -> tuple[str, bytes]:
        """The op and the echo of a request that could not be read, as far as it has them."""

    def handle(self, calls: Sequence[Call]) -> None:
        if self._generation != self.engine.generation or self._stencil_count > _MAX_STENCILS:
            self._layouts, self._stencil_count, self._generation = {}, 0, self.engine.generation
        layouts = self._layouts
        groups: dict[_Stencil, list[Call]] = {}
        for call in calls:
            raw = call.message
            for layout in layouts.get(len(raw), ()):
                stencil = layout.stencils.get(layout.literals(raw))
                if stencil and (not stencil.echo or raw[stencil.echo].isascii()):
                    if stencil in groups:
                        groups[stencil].append(call)
                    else:
                        groups[stencil] = [call]
                    break
            else:
                self._read_one(call)
        for stencil, alike in groups.items():
            most = max(_PACK_BYTES // len(alike[0].message), 1)
            for start in range(0, len(alike), most):
                self._read_alike(stencil, alike[start : start + most])

    def _read_one(self, call: Call) -> None:
        raw, call.message = call.message, b""
        try:
            reading, lifted = read_in_place(self.kind, raw, self.holes, 1, self.read)
        except Exception as failure:
            error, (op_name, echo) = as_status(failure, self.kind.DESCRIPTOR.name), self.identify(raw)
            self.engine.count_refusal(op_name, error)
            return self.fail(call, error, echo)
        if lifted.claimed:
            self._remember(reading, lifted)
        self.submit(reading, reading.inputs, [call], [reading.echo])

    def _remember(self, reading: Reading, lifted: Lifted) -> None:
        raw, spans = lifted.raw, lifted.claimed
        if not all(name in spans and not x.dtype.hasobject for name, x in reading.inputs.items()):
            return
        holes = sorted(spans[name] for name in (*reading.inputs, ECHO) if name in spans)
        if len(raw) - sum(end - start for start, end in holes) > _MAX_LITERAL_BYTES:
            return
        layouts = self._layouts.setdefault(len(raw), [])
        layout = next((each for each in layouts if each.holes == holes), None)
        if layout is None:
            edges = [0, *(edge for hole in holes for edge in hole), len(raw)]
            layout = _Layout(holes, operator.itemgetter(*map(slice, edges[::2], edges[1::2])))
            layouts[:] = [layout, *layouts[: _MAX_LAYOUTS - 1]]
        inputs = [(name, x.dtype, x.shape, *spans[name]) for name, x in reading.inputs.items()]
        echo = slice(*spans[ECHO]) if ECHO in spans else None
        layout.stencils[layout.literals(raw)] = _Stencil(reading._replace(inputs={}), inputs, echo)
        self._stencil_count += 1

    def _read_alike(self, stencil: _Stencil, calls: list[Call]) -> None:
        messages = [call.message for call in calls]
        for call in calls:
            call.message = b""
        inputs: dict[str, Input] = {}
        if len(calls) == 1:
            for name, dtype, shape, start, _ in stencil.inputs:
                inputs[name] = np.ndarray(shape, dtype, messages[0], start)
        else:
            views = [memoryview(raw) for raw in messages]
            for name, dtype, shape, start, end in stencil.inputs:
                elements = b"".join([view[start:end] for view in views])
                inputs[name] = np.ndarray((len(calls), *shape), dtype, elements)
        echoes = [raw[stencil.echo] for raw in messages] if stencil.echo else [stencil.reading.echo] * len(calls)
        self.submit(stencil.reading, inputs, calls, echoes)
