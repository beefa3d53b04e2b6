"""Loads a user's function and holds it to its contract, on the thread or in the process that will call it."""

import annotationlib
import asyncio
import inspect
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from traceback import format_exception
from typing import Any

import numpy as np
from grpc import StatusCode

from batchloom_proto.errors import BatchloomError, quoted, quoted_message
from batchloom_proto.tensors import CODES, STRING, Array, canonical
from batchloom_server.ops.base import Description, Model, Port
from batchloom_server.ops.function import imports

log = logging.getLogger(__name__)

_REFUSAL = "InvalidArgument"
# A model with a window or a stride cannot take just any length, so the warm-up tries longer and longer ones.
_FREE_EXTENTS = (8, 64, 512, 4096, 32768)
_MAX_WARM_UP_ELEMENTS = 2**22
_WAY_OUT = '; if it needs the main thread or a process to itself, give the op workers = "process"'


class FunctionError(Exception):
    """The function raised, or its process was lost. Both arguments are text, so that it can cross a pipe."""

    code = StatusCode.INTERNAL

    def __init__(self, summary: str, traceback: str = "") -> None:
        super().__init__(summary, traceback)
        self.summary = summary
        self.traceback = traceback


class ContractError(FunctionError):
    """The function returned something that cannot be handed out."""

    code = StatusCode.FAILED_PRECONDITION


class _Refused(FunctionError):
    code = StatusCode.INVALID_ARGUMENT


class _TooLarge(FunctionError):
    code = StatusCode.RESOURCE_EXHAUSTED


def _failure(error: BaseException, advice: str = "") -> FunctionError:
    # The message may quote a caller's text, which must not pass for a log line or drive a terminal.
    message, lines = quoted_message(str(error)), "".join(format_exception(error)).splitlines()
    if any(kind.__name__ == _REFUSAL for kind in type(error).__mro__):
        return _Refused(f"refused the request: {message}")
    traceback = "\n".join(f"  {line if line.isprintable() else repr(line)}" for line in lines)
    return FunctionError(f"raised {type(error).__name__}: {message}{advice}", traceback)


@dataclass
class Source:
    target: str | Callable[..., Any]
    """module:attribute, or the function or class itself."""
    directory: str
    args: Mapping[str, Any]
    warm_up_sizes: Sequence[int]
    max_batch_bytes: int | None
    """Of all that the function returns for one batch."""

    @property
    def name(self) -> str:
        return self.target if isinstance(self.target, str) else getattr(self.target, "__name__", "its function")


def _declared_inputs(function: Any) -> list[Port]:
    """From `inputs = {"x": ("float32", [4, None])}`: each input's dtype and the shape of one row."""
    ports = []
    try:
        for name, (dtype, row_shape) in getattr(function, "inputs", {}).items():
            shape = (-1, *(-1 if extent is None else int(extent) for extent in row_shape))
            ports.append(Port(name, STRING if dtype in ("string", bytes) else np.dtype(dtype), shape))
            CODES[ports[-1].dtype]
    except AttributeError, KeyError, TypeError, ValueError:
        raise ContractError('has `inputs` that are not of the form {"x": ("float32", [4, None])}') from None
    return ports


def _describe(function: Any) -> Description:
    inputs = _declared_inputs(function)
    try:
        # An annotation may name what only a type checker imports.
        parameters = inspect.signature(function, annotation_format=annotationlib.Format.STRING).parameters.values()
    except ValueError:  # Compiled code need not have a signature.
        return Description(inputs)
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    return Description(
        inputs,
        required=frozenset(p.name for p in named if p.default is p.empty),
        optional=frozenset(p.name for p in named if p.default is not p.empty),
        takes_any=any(p.kind is p.VAR_KEYWORD for p in parameters),
    )


class Function(Model):
    """One worker's own instance of a class, or its function. Use it only on the thread that made it."""

    description: Description

    def __init__(self, source: Source, worker: int | None) -> None:
        """`worker` numbers the op's threads. It is None in a process that the function has to itself."""
        self._source = source
        self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        try:
            self._function = self._build(worker)
            self.description = _describe(self._function)
            if self.description.inputs and source.warm_up_sizes:
                self.description = replace(self.description, outputs=self._warm_up())
        except BaseException:
            self._loop.close()
            raise

    def close(self) -> None:
        self._loop.close()

    def _build(self, worker: int | None) -> Any:
        source = self._source
        try:
            found: Any = source.target
            if isinstance(found, str):
                found = imports.resolve(found, source.directory, is_private=bool(worker))
            if inspect.isclass(found):
                found = found(**source.args)
            elif source.args:
                raise ContractError("is not a class, so it cannot take `args`")
        except ContractError:
            raise
        except BaseException as error:
            is_elsewhere = worker is None or isinstance(error, ImportError | OSError | SyntaxError | AttributeError)
            raise _failure(error, "" if is_elsewhere else _WAY_OUT) from None
        if not callable(found):
            raise ContractError("is not a function, or a class with __call__")
        return found

    def _warm_up(self) -> list[Port]:
        inputs = self.description.inputs
        is_fixed = all(-1 not in port.shape[1:] for port in inputs)
        for free in _FREE_EXTENTS:
            shapes = {port: [free if extent < 0 else extent for extent in port.shape[1:]] for port in inputs}
            if free != _FREE_EXTENTS[0] and max(map(math.prod, shapes.values())) > _MAX_WARM_UP_ELEMENTS:
                break
            try:
                for rows in self._source.warm_up_sizes:
                    outputs = self({port.name: _zeros((rows, *shape), port) for port, shape in shapes.items()})
            except _Refused:
                return []  # Zeros and empty strings are not among what it takes.
            except FunctionError as error:
                if is_fixed or isinstance(error, ContractError):
                    raise
                summary = error.summary
                continue
            # Where an input has a free dimension, one trial cannot tell which of the outputs' are fixed.
            return [Port(n, x.dtype, (-1, *x.shape[1:]) if is_fixed else (-1,) * x.ndim) for n, x in outputs.items()]
        log.warning("%s starts cold: on zeros of every length that was tried, it %s", self._source.name, summary)
        return []

    def __call__(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Outputs with one row for each input row. They may be buffers that the function will use again."""
        rows = len(next(iter(inputs.values())))
        try:
            returned = self._function(**inputs)
            if type(returned) is not dict and inspect.isawaitable(returned):
                returned = self._loop.run_until_complete(returned)
        except BaseException as error:
            raise _failure(error) from None
        if not isinstance(returned, Mapping):
            raise ContractError(f"returned a {type(returned).__name__}; it must return a dict of named arrays")
        # Before anything is copied: a view can stand for far more than it holds.
        nbytes, most = sum([getattr(x, "nbytes", 0) for x in returned.values()]), self._source.max_batch_bytes
        if most is not None and nbytes > most:
            raise _TooLarge(f"returned {nbytes} bytes for {rows} rows, over --max-message-bytes and --max-queued-bytes")
        outputs = {}
        for name, value in returned.items():
            if not (isinstance(name, str) and name.isprintable()):
                raise ContractError(f"returned a dict with the key {quoted(name)}, which is not a printable string")
            try:
                outputs[name] = output = canonical(value, name)
            except BatchloomError as error:
                raise ContractError(f"returned what cannot be sent: {error.message}") from None
            if output.shape[:1] != (rows,):
                shape = list(output.shape)
                raise ContractError(
                    f"returned {quoted(name)} with shape {shape} for {rows} rows; it needs one row each"
                )
        if not outputs:
            raise ContractError("returned a dict with no keys")
        return outputs


def _zeros(shape: Sequence[int], port: Port) -> Array:
    return np.full(shape, b"" if port.dtype == STRING else 0, port.dtype)
