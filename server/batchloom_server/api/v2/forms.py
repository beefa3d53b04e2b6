"""What a ModelInferRequest asks for, apart from its id and its elements."""

from collections.abc import Mapping
from typing import Any

from batchloom_proto.compat import inference_pb2 as pb
from batchloom_proto.compat import v2
from batchloom_proto.errors import invalid, quoted
from batchloom_server.api import models
from batchloom_server.api.v2.replies import Replier
from batchloom_server.engine.gateway import Gateway

PRIORITY_LEVELS = 2

_PARAMETERS = {
    "k": int,
    "sorted": bool,  # The answer is sorted either way.
    "batching_queue": str,
    "priority": int,
    "timeout": int,
    # Triton's C++ client always sends it. It concerns only models that give one request many replies.
    "triton_enable_empty_final_response": bool,
}
# KServe's client sends these, which say where a tensor lies in an HTTP body, over gRPC too.
_HTTP_FRAMING = {"binary_data_output": bool, "binary_data": bool, "binary_data_size": int}
_UNSUPPORTED = {
    "sequence_": "it keeps no state between requests",
    "shared_memory_": "send raw contents, or use batchloom's own client with --shared-memory-dir",
    "classification": "use the top_k model",
}


def _parameters(given: Mapping[str, pb.InferParameter], known: Mapping[str, type], owner: str) -> dict[str, Any]:
    values = v2.plain_values(given)
    for name, value in values.items():
        kind = known.get(name) or _HTTP_FRAMING.get(name)
        what = f"the parameter {quoted(name)} of {owner}"
        if kind is None:
            for prefix, instead in _UNSUPPORTED.items():
                if name.startswith(prefix):
                    raise models.unimplemented(what, instead)
            raise invalid(f"{what} is unknown; it takes {', '.join(known) or 'none'}")
        if type(value) is not kind:
            raise invalid(f"{what} is {quoted(value)}; its type must be {kind.__name__}")
        if name in ("priority", "timeout") and isinstance(value, int) and value < 0:
            raise invalid(f"{what} is {value}; it must be 0 or more")
    return values


class Form:
    """A checked request without its id and elements. A client's requests mostly share one."""

    __slots__ = ("batching_queue", "k", "k_is_input", "layouts", "low_priority", "model", "replier", "specs", "timeout")

    def __init__(self, gateway: Gateway, request: pb.ModelInferRequest, raw_count: int) -> None:
        op = models.find(gateway, request.model_name, request.model_version)
        self.model = op.name
        parameters = _parameters(request.parameters, _PARAMETERS, "the request")
        if "sorted" in parameters and not op.takes_k:
            raise invalid(f"sorted is given, but {op.name} does not end in TopK")
        self.k: int | None = parameters.get("k")
        self.batching_queue: str = parameters.get("batching_queue", "")
        # 0 asks for the default level, which is the highest, 1.
        self.low_priority: bool = parameters.get("priority", 0) >= PRIORITY_LEVELS
        self.timeout: int = parameters.get("timeout", 0) * 1000
        """In nanoseconds. 0 means none."""

        if raw_count:
            v2.check_raw_count(request.inputs, raw_count)
        layouts = {}
        for tensor in request.inputs:
            if tensor.name in layouts:
                raise invalid(f"the input {quoted(tensor.name)} is given twice")
            _parameters(tensor.parameters, {}, f"the input {quoted(tensor.name)}")
            layouts[tensor.name] = v2.layout(tensor)
        self.layouts = tuple([(name, *layout) for name, layout in layouts.items()])
        """Every input, in the order of the raw contents."""
        self.k_is_input = op.takes_k and models.K in layouts
        if self.k_is_input:
            if self.k is not None:
                raise invalid("k is given both as a parameter and as an input; give only one")
            models.check_k_tensor(*layouts.pop(models.K))
        self.specs = tuple([(name, *layout) for name, layout in layouts.items()])
        """The op's inputs."""

        wanted = [output.name for output in request.outputs]
        models.check_outputs(op, wanted)
        for output in request.outputs:
            _parameters(output.parameters, {}, f"the output {quoted(output.name)}")
        uses_lists = any(tensor.contents.ListFields() for tensor in request.inputs)
        self.replier = Replier(op, wanted, uses_lists)

    def deadline(self, now: int, seconds_left: float | None) -> int | None:
        """The earlier of the `timeout` parameter and the call's own deadline."""
        if seconds_left is None:
            return now + self.timeout if self.timeout else None
        left = int(seconds_left * 1e9)
        return now + min(left, self.timeout or left)
