"""Every setting, once: its type, range, default and help. Flags, variables and file keys are made from these."""

import itertools
import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from batchloom_proto.errors import quoted
from batchloom_proto.wire import DEFAULT_ADDRESS
from batchloom_server.settings.machine import share_of_memory, usable_cores

MIB = 2**20
DEFAULT_ENQUEUED_BATCHES = 10
_INT32_MAX = 2**31 - 1

Count = Annotated[int, Meta(ge=1, le=_INT32_MAX)]
Micros = Annotated[int, Meta(ge=0, le=_INT32_MAX)]  # As in TensorFlow, at most about 35 minutes.
Seconds = Annotated[float, Meta(ge=0, le=10**6)]
PositiveSeconds = Annotated[float, Meta(gt=0, le=10**6)]
Text = Annotated[str, Meta(min_length=1)]


class SettingsError(Exception):
    """The server cannot start as it was told to. The message is one line that names the cause."""


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _help(text: str) -> Meta:
    return Meta(description=text)


class Batching(Struct, frozen=True, kw_only=True):
    """The settings that a queue, an op or a Batch call can give for itself."""

    max_batch_size: Annotated[
        Count | None, _help("Most rows in a batch. Default: the last allowed size, or else chosen for each op.")
    ] = None
    allowed_batch_sizes: Annotated[
        tuple[Count, ...], _help("Rising sizes, such as 8,16,32, that batches are padded to. Default: no padding.")
    ] = ()
    batch_timeout_micros: Annotated[
        Micros, _help("How long a part-filled batch waits. With 0 it fills only while every worker is busy.")
    ] = 0
    max_enqueued_batches: Annotated[
        Count | None, _help("Batches that may wait in each lane. Default: 10, or no limit for an op of your own.")
    ] = None
    num_batch_threads: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None,
        _help("Built-in ops' batches that run at once. Default: the cores this process may use."),
    ] = None
    enable_large_batch_splitting: Annotated[
        bool, _help("Split a request that is larger than a batch, instead of refusing it.")
    ] = True
    batch_padding_policy: Annotated[
        Literal["PAD_UP", "BATCH_DOWN"], _help("BATCH_DOWN sends the next smaller allowed size and keeps the rest.")
    ] = "PAD_UP"
    grad_timeout_micros: Annotated[Micros, _help("How long Unbatch and UnbatchGrad wait.")] = 60_000_000

    def __post_init__(self) -> None:
        sizes = list(self.allowed_batch_sizes)
        if len(sizes) > 1024:
            raise SettingsError(f"allowed_batch_sizes has {len(sizes)} entries; the most is 1024")
        shown = str(sizes)[:200]
        if any(earlier >= later for earlier, later in itertools.pairwise(sizes)):
            raise SettingsError(f"allowed_batch_sizes {shown} must rise strictly")
        if sizes and self.max_batch_size not in (None, sizes[-1]):
            raise SettingsError(f"allowed_batch_sizes {shown} must end at max_batch_size, {self.max_batch_size}")

    @property
    def row_limit(self) -> int | None:
        return self.allowed_batch_sizes[-1] if self.allowed_batch_sizes else self.max_batch_size


class OpSettings(Batching, frozen=True, kw_only=True):
    """A user's own op."""

    function: str | Callable[..., Any]
    """module:attribute, or in an embedded server the function or class itself."""
    directory: Text = "."
    top_k: Text | None = None
    segment_max: Text | None = None
    workers: Literal["thread", "process"] = "thread"
    time_limit_seconds: PositiveSeconds | None = None
    side_effects: bool = False
    args: dict[str, Any] = field(default_factory=dict)
    self_sizing: bool | None = None
    pad: dict[str, bool | int | float | str] = field(default_factory=dict)
    unpad: tuple[Text, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.function) and not re.fullmatch(r"[\w.]+:[\w.]+", str(self.function)):
            raise SettingsError(f"function is {quoted(self.function)}: expected module:attribute, such as model:Scorer")
        if self.top_k and self.segment_max:
            raise SettingsError("top_k and segment_max are both set; an op can be followed by only one")
        if self.time_limit_seconds and self.workers == "thread":
            raise SettingsError('time_limit_seconds needs workers = "process", since a thread cannot be stopped')
        if self.unpad and not self.pad:
            raise SettingsError("unpad needs pad, which names the inputs whose length the outputs are cut back to")

    @property
    def sizes_itself(self) -> bool:
        return self.row_limit is None if self.self_sizing is None else self.self_sizing


class Settings(Batching, frozen=True, kw_only=True):
    listen: Annotated[tuple[Text, ...], Meta(min_length=1), _help("HOST:PORT or unix:PATH. Repeatable.")] = (
        DEFAULT_ADDRESS,
    )
    http_listen: Annotated[Text | None, _help("HOST:PORT for /metrics, /livez and /readyz.")] = None
    rest_listen: Annotated[Text | None, _help("HOST:PORT for KServe v2 and TensorFlow Serving REST calls.")] = None
    # Protocol Buffers stop at 2 GiB.
    max_message_bytes: Annotated[
        int,
        Meta(ge=1, le=2000 * MIB),
        _help("Most tensor bytes in a request or an answer. Default: 256Mi, or 1/16 of a container's memory if less."),
    ] = field(default_factory=lambda: share_of_memory(1 / 16, 256 * MIB))
    max_queued_bytes: Annotated[
        int,
        Meta(ge=1),
        _help(
            "Most bytes that requests and answers hold in all. Default: 1Gi, or 1/8 of a container's memory if less."
        ),
    ] = field(default_factory=lambda: share_of_memory(1 / 8, 1024 * MIB))
    max_queued_requests: Annotated[Count, _help("Most requests admitted and not yet answered.")] = 16384
    receive_window_bytes: Annotated[
        int,
        Meta(ge=16384, le=_INT32_MAX),
        _help("Most that gRPC buffers for a call that is not being read."),
    ] = MIB
    max_batchers: Annotated[Count, _help("Most queues that Batch callers can have at once.")] = 1024
    shared_memory_dir: Annotated[
        Text | None, _help("A directory on tmpfs through which clients on this host pass large tensors.")
    ] = None
    socket_mode: Annotated[
        str, Meta(pattern="^0?[0-7]{3}$"), _help("Octal permissions of Unix sockets and shared-memory files.")
    ] = "660"
    tls_cert: Annotated[Text | None, _help("PEM certificate chain. Turns TLS on for TCP listeners.")] = None
    tls_key: Annotated[Text | None, _help("PEM private key.")] = None
    tls_client_ca: Annotated[Text | None, _help("PEM roots that clients' certificates must chain to.")] = None
    allow_plaintext: Annotated[bool, _help("Permit listening beyond loopback without TLS.")] = False
    max_connection_age_seconds: Annotated[
        PositiveSeconds | None, _help("Ask clients to reconnect after about this long, so that they find new replicas.")
    ] = None
    drain_delay_seconds: Annotated[
        Seconds, _help("On SIGTERM, keep serving for this long after readiness turns false.")
    ] = 0
    drain_grace_seconds: Annotated[Seconds, _help("Then, the longest wait for admitted requests to be answered.")] = 20
    stuck_after_seconds: Annotated[
        PositiveSeconds, _help("Readiness is false while all of a pool's workers have been on a batch this long.")
    ] = 60
    log_format: Annotated[Literal["text", "json"], _help("Format of the log on standard error.")] = "text"
    log_level: Annotated[Literal["debug", "info", "warning", "error"], _help("Least severe level to log.")] = "info"
    tracing: Annotated[bool, _help("Export OpenTelemetry spans. Needs batchloom[tracing].")] = False
    batching_parameters_file: Annotated[
        Text | None, _help("A TensorFlow Serving batching file. Every other source of settings overrides it.")
    ] = None
    queues: dict[str, Batching] = field(default_factory=dict)
    ops: dict[str, OpSettings] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.tls_cert) != bool(self.tls_key):
            raise SettingsError("--tls-cert and --tls-key must be given together")
        if self.tls_client_ca and not self.tls_cert:
            raise SettingsError("--tls-client-ca needs --tls-cert and --tls-key")

    @property
    def worker_count(self) -> int:
        return self.num_batch_threads or usable_cores()

    @property
    def max_wire_bytes(self) -> int:
        """The transport's limit, which leaves room for what surrounds the tensors."""
        return self.max_message_bytes + MIB


_RELOADABLE = (*Batching.__struct_fields__, "batching_parameters_file", "queues", "ops")


def needs_restart(old: Settings, new: Settings) -> list[str]:
    """The flags that differ, and that a running server cannot take up."""
    fixed = (name for name in Settings.__struct_fields__ if name not in _RELOADABLE)
    return [flag(name) for name in fixed if getattr(old, name) != getattr(new, name)]


def reloaded(old: Settings, new: Settings) -> Settings:
    """`old`, with all of `new` that a running server can take up."""
    return replace(old, **{name: getattr(new, name) for name in _RELOADABLE})


def inheriting[B: Batching](kind: type[B], parent: Batching, given: dict[str, Any]) -> B:
    """`given`, with the batching settings that it leaves out taken from `parent`."""
    inherited = {name: getattr(parent, name) for name in Batching.__struct_fields__}
    inherited |= {"max_batch_size": None, "allowed_batch_sizes": ()}
    if kind is OpSettings:
        # Each of an op's workers loads a copy of its model, so only the op itself can ask for more than one.
        del inherited["num_batch_threads"]
    own = kind(**inherited | given)
    # The two sizes must agree, so one that is inherited is fitted to one that is given.
    if own.allowed_batch_sizes:
        return own
    limit = own.max_batch_size or parent.row_limit
    if "allowed_batch_sizes" in given or not parent.allowed_batch_sizes or limit is None:
        return replace(own, max_batch_size=limit)
    smaller = [size for size in parent.allowed_batch_sizes if size < limit]
    return replace(own, max_batch_size=limit, allowed_batch_sizes=(*smaller, limit))
