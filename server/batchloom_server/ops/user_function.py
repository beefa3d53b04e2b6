"""Loads a user's function and holds it to its contract. Used in the server and in worker processes."""

import inspect
import os
import pkgutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from traceback import format_exception
from typing import Any

import numpy as np

from batchloom_proto.errors import BatchloomError, quoted
from batchloom_proto.tensors import CODES, STRING, Array, canonical
from batchloom_server.ops.base import Outputs, Port


class FunctionError(Exception):
    """The function raised, or its process was lost. Both arguments are text, so that it can cross a pipe."""

    def __init__(self, summary: str, traceback: str = "") -> None:
        super().__init__(summary, traceback)
        self.summary = summary
        self.traceback = traceback

    @classmethod
    def of(cls, error: BaseException) -> "FunctionError":
        # The message may quote a caller's text, which must not pass for a log line or drive a terminal.
        lines = "".join(format_exception(error)).splitlines()
        traceback = "\n".join(f"  {line if line.isprintable() else repr(line)}" for line in lines)
        return cls(f"raised {type(error).__name__}: {quoted(str(error))}", traceback)


class ContractError(FunctionError):
    """The function returned something that cannot be handed out."""


@dataclass
class Source:
    target: str
    """module:attribute"""
    directory: str
    """Searched before the rest of Python's path."""
    warm_up_sizes: Sequence[int]


@dataclass
class Description:
    """`inputs` and `outputs` are empty unless the function declares its inputs."""

    inputs: Sequence[Port] = ()
    outputs: Sequence[Port] = ()
    required: frozenset[str] = frozenset()
    """Parameters without a default."""
    accepted: frozenset[str] | None = None
    """All its parameters, or None if it takes any."""


def _declared_inputs(function: Any) -> list[Port]:
    """From `inputs = {"x": ("float32", [4, None])}`: each input's dtype and the shape of one row."""
    ports = []
    try:
        for name, (dtype, row_shape) in getattr(function, "inputs", {}).items():
            shape = (-1, *(-1 if extent is None else int(extent) for extent in row_shape))
            ports.append(Port(name, STRING if dtype in ("string", bytes) else np.dtype(dtype), shape))
            CODES[ports[-1].dtype]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ContractError('has `inputs` that are not of the form {"x": ("float32", [4, None])}') from None
    return ports


class UserFunction:
    """A class is instantiated once, and its instance is called."""

    def __init__(self, source: Source) -> None:
        sys.path.insert(0, os.path.abspath(source.directory))
        try:
            found: Any = pkgutil.resolve_name(source.target)
            self._function: Any = found() if inspect.isclass(found) else found
        except BaseException as error:
            raise FunctionError.of(error) from None
        if not callable(self._function) or inspect.iscoroutinefunction(self._function):
            raise ContractError("is not a plain function, or a class with __call__")
        self.description = Description(_declared_inputs(self._function))
        self._read_parameters()
        if self.description.inputs:
            self._warm_up(source.warm_up_sizes)

    def _read_parameters(self) -> None:
        try:
            parameters = inspect.signature(self._function).parameters.values()
        except ValueError:  # Compiled code need not have a signature.
            return
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self.description.required = frozenset(p.name for p in named if p.default is p.empty)
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            self.description.accepted = frozenset(p.name for p in named)

    def _warm_up(self, sizes: Sequence[int]) -> None:
        inputs = self.description.inputs
        for rows in sizes:
            zeros = {}
            for name, dtype, shape in inputs:
                extents = [1 if extent < 0 else extent for extent in shape[1:]]
                zeros[name] = np.full((rows, *extents), b"" if dtype == STRING else 0, dtype)
            outputs = self(zeros)
        # Where an input has a free dimension, one trial cannot tell which of the outputs' are fixed.
        is_fixed = all(-1 not in port.shape[1:] for port in inputs)
        self.description.outputs = [
            Port(name, x.dtype, (-1, *x.shape[1:]) if is_fixed else (-1,) * x.ndim) for name, x in outputs.items()
        ]

    def __call__(self, inputs: Mapping[str, Array]) -> Outputs:
        """Outputs with one row for each input row. They may be buffers that the function will use again."""
        rows = len(next(iter(inputs.values())))
        try:
            returned = self._function(**inputs)
        except BaseException as error:
            raise FunctionError.of(error) from None
        if not isinstance(returned, Mapping):
            raise ContractError(f"returned a {type(returned).__name__}; it must return a dict of named arrays")
        if not returned or not all(isinstance(name, str) for name in returned):
            raise ContractError("returned a dict with no keys, or with a key that is not a string")
        outputs = {}
        for name, value in returned.items():
            try:
                outputs[name] = output = canonical(value, f"output {quoted(name)}")
            except BatchloomError as error:
                raise ContractError(f"returned what cannot be sent: {error.message}") from None
            if output.shape[:1] != (rows,):
                shape = list(output.shape)
                raise ContractError(
                    f"returned {quoted(name)} with shape {shape} for {rows} rows; it needs one row each"
                )
        return outputs
