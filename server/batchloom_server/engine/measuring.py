"""Measures each request, before it runs and as its outputs appear, and says whether there is room for it.

A request is only ever measured by what it holds itself, never by what others have needed.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from batchloom_proto.errors import BatchloomError, too_large, unavailable
from batchloom_proto.tensors import Ragged, memory_bytes
from batchloom_server.batching.budget import Budget
from batchloom_server.engine.requests import Pack
from batchloom_server.engine.routing import Route
from batchloom_server.engine.tasks import Sized
from batchloom_server.ops.base import Input, Outputs
from batchloom_server.settings.schema import Settings

_SMALL_BYTES = 256 * 1024


def _uneven_bytes(inputs: Mapping[str, Input], count: int) -> list[int]:
    """What each request's strings and ragged rows hold, beyond what its shapes tell."""
    sizes = [0] * count
    for given in inputs.values():
        if isinstance(given, Ragged):
            sizes[0] += memory_bytes(given)
        elif isinstance(given, np.ndarray) and given.dtype.hasobject and given.size:
            sizes = [size + memory_bytes(own) - own.nbytes for size, own in zip(sizes, given.reshape(count, -1))]
    return sizes


def measure(pack: Pack, route: Route, settings: Settings) -> Sized:
    """For requests that have rows. Those that could never fit get their error in place of their outputs' size."""
    plan, count = route.plan, len(pack.callers)
    input_bytes = [route.input_bytes] * count
    if route.is_uneven:
        input_bytes = [route.input_bytes + size for size in _uneven_bytes(pack.inputs, count)]
    inputs = plan.op.rows_of(plan, pack.inputs, count)
    output_bytes = plan.op.output_sizes(plan, inputs, count)
    first = output_bytes[0]
    is_even = not route.is_uneven and output_bytes.count(first) == count
    if is_even and type(first) is int and _checked(input_bytes[0], first, settings) is first:
        return Sized(pack, route, inputs, input_bytes, output_bytes, True)
    output_bytes = [_checked(*sizes, settings) for sizes in zip(input_bytes, output_bytes)]
    return Sized(pack, route, inputs, input_bytes, output_bytes, set(map(type, output_bytes)) == {int})


def _checked(input_bytes: int, output: int | BatchloomError, settings: Settings) -> int | BatchloomError:
    if isinstance(output, BatchloomError):
        return output
    if output > settings.max_message_bytes:
        return too_large("the output", output, settings.max_message_bytes, "--max-message-bytes")
    if input_bytes + output > settings.max_queued_bytes:
        return too_large("the request", input_bytes + output, settings.max_queued_bytes, "--max-queued-bytes")
    return output


def lack_of_room(budget: Budget, requests: int, needed: int) -> str | None:
    """Why a request of `needed` bytes cannot join the `requests` that the server holds, if it cannot."""
    if requests >= budget.max_requests:
        return f"the server holds --max-queued-requests={budget.max_requests} requests"
    room = budget.max_bytes - budget.held_bytes
    if needed > _SMALL_BYTES and budget.held_bytes > budget.max_bytes // 2:
        room -= budget.max_bytes // 32  # So that a few large requests cannot shut out every small one.
    return f"the server holds too much of --max-queued-bytes={budget.max_bytes}" if needed > room else None


def output_bytes(outputs: Outputs) -> int:
    return sum(map(memory_bytes, outputs.values()))


def bytes_a_row(outputs: Sequence[object], rows: int) -> int:
    """What other rows of the same shapes are sure to come to."""
    return sum([x.nbytes for x in outputs if isinstance(x, np.ndarray)]) // rows


def refuse_output(size: int, growth: int, route: Route, budget: Budget, settings: Settings) -> BatchloomError | None:
    """For outputs whose size is known only now: `size` bytes in all, `growth` more than has been charged."""
    if size > settings.max_message_bytes:
        return too_large("the output", size, settings.max_message_bytes, "--max-message-bytes")
    if size > max(budget.max_bytes, _SMALL_BYTES):
        return too_large("the output", size, budget.max_bytes, "--max-queued-bytes")
    # Answers may overdraw the budget by one message. Otherwise a queue full of inputs could never be answered.
    most = budget.max_bytes + min(settings.max_message_bytes, budget.max_bytes)
    if size <= route.input_bytes + _SMALL_BYTES or budget.held_bytes + growth <= most:
        return None
    problem = f"answers that have not left fill --max-queued-bytes={budget.max_bytes}, so there is no room for this one"
    return unavailable(problem, budget.pushback_ms())
