"""What an inference request of the Open Inference Protocol asks for, in plain values."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from batchloom_proto.errors import invalid, quoted
from batchloom_server.api import models
from batchloom_server.engine.requests import Ask, specs_of
from batchloom_server.ops.base import Input, Op

PRIORITY_LEVELS = 2
_MAX_PARAMETERS = 256

_PARAMETERS = {
    "k": int,
    "sorted": bool,  # The answer is sorted either way.
    "batching_queue": str,
    "priority": int,
    "timeout": int,
}
# Clients send these unasked, so they are not worth offering to a function.
_FRAMING = ("binary_data", "triton_", "content_type", "headers")
_UNSUPPORTED = {
    "sequence_": "it keeps no state between requests",
    "shared_memory_": "send raw contents, or use batchloom's own client with --shared-memory-dir",
    "classification": "use the top_k model",
}


def check_supported(parameters: Iterable[str], owner: str) -> None:
    """Refuse only the parameters that ask for something we lack."""
    for name in parameters:
        for prefix, instead in _UNSUPPORTED.items():
            if name.startswith(prefix):
                raise models.unimplemented(f"the parameter {quoted(name)} of {owner}", instead)


def ask_of(
    op: Op, parameters: Mapping[str, Any], inputs: dict[str, Input], outputs: Sequence[str]
) -> tuple[Ask, int | None]:
    """The ask, and its timeout in nanoseconds. If `k` is among the inputs, it is taken out of them."""
    if len(parameters) > _MAX_PARAMETERS:
        raise invalid(f"the request has {len(parameters)} parameters; the most is {_MAX_PARAMETERS}")
    check_supported(parameters, "the request")
    others = []
    for name, value in parameters.items():
        what, kind = f"the parameter {quoted(name)} of the request", _PARAMETERS.get(name)
        # An op that does not end in TopK may have a parameter of its own called k.
        if kind is None or (name == models.K and not (op.traits.takes_k or op.traits.is_builtin)):
            if isinstance(value, bool | int | float | str) and not (op.traits.is_builtin or name.startswith(_FRAMING)):
                others.append((name, type(value), value))
        elif type(value) is not kind:
            raise invalid(f"{what} is {quoted(value)}; its type must be {kind.__name__}")
        elif name in ("priority", "timeout") and isinstance(value, int) and value < 0:
            raise invalid(f"{what} is {value}; it must be 0 or more")
    if "sorted" in parameters and not op.traits.takes_k:
        raise invalid(f"sorted is given, but {op.name} does not end in TopK")
    k = parameters.get(models.K) if op.traits.takes_k or op.traits.is_builtin else None
    if op.traits.takes_k and models.K in inputs:
        if k is not None:
            raise invalid("k is given both as a parameter and as an input; give only one")
        k = models.take_k(op, inputs)
    is_low = parameters.get("priority", 0) >= PRIORITY_LEVELS  # 0 asks for the default level, which is the highest, 1.
    queue = parameters.get("batching_queue", "")
    ask = Ask(op.name, specs_of(inputs), k, tuple(outputs), queue, is_low, tuple(sorted(others, key=lambda p: p[0])))
    return ask, parameters.get("timeout", 0) * 1000 or None
