"""gRPC channels with the options that batchloom needs, and their errors as ours."""

import ipaddress
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from batchloom_proto.errors import BatchloomError, invalid
from batchloom_proto.wire import KEEPALIVE_MS, PUSHBACK_HEADER, SHARED_NAME_HEADER

Metadata = tuple[tuple[str, str], ...]

_Path = str | os.PathLike[str]
_BY_SHARED_NAME = {"loadBalancingConfig": [{"ring_hash_experimental": {"requestHashHeader": SHARED_NAME_HEADER}}]}
_NOT_CONNECTED = re.compile(
    "failed to connect to all addresses|cannot find a connected endpoint|errors resolving|DNS resolution failed"
)
# grpcio may read requestHashHeader only with this.
os.environ.setdefault("GRPC_EXPERIMENTAL_RING_HASH_SET_REQUEST_HASH_KEY", "true")


class NoRetry(BatchloomError):
    """An error after which the call must not be sent again, even if it is UNAVAILABLE."""


@dataclass(frozen=True)
class Tls:
    """Paths of PEM files. Without `ca`, the usual public roots are trusted. `cert` and `key` are for mutual TLS."""

    ca: _Path | None = None
    cert: _Path | None = None
    key: _Path | None = None
    server_name: str | None = None
    """The name that the server's certificate must have, if it is not the target's host."""

    def credentials(self) -> grpc.ChannelCredentials:
        if bool(self.cert) != bool(self.key):
            raise invalid("mutual TLS needs both a cert and a key")
        try:
            files = [Path(path).read_bytes() if path else None for path in (self.ca, self.key, self.cert)]
        except OSError as error:
            raise invalid(f"cannot read {error.filename}: {error.strerror}") from None
        return grpc.ssl_channel_credentials(*files)


def _is_this_host(target: str) -> bool:
    addresses = re.sub(r"^(dns|ipv4|ipv6):(//[^/]*/)?", "", target).split(",")
    hosts = [re.sub(r"^\[(.*)\](:\w+)?$|^([^:]*):\w+$", r"\1\3", address) for address in addresses]
    return all(map(_is_loopback, hosts))


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower().rstrip(".").rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified


def _options(target: str, tls: Tls | None, by_shared_name: bool) -> list[tuple[str, int | str]]:
    options: dict[str, int | str] = {
        "grpc.max_receive_message_length": -1,
        "grpc.lb_policy_name": "round_robin",
        # A sidecar comes back within seconds. gRPC's own back-off grows to two minutes.
        "grpc.initial_reconnect_backoff_ms": 100,
        "grpc.max_reconnect_backoff_ms": 500,
        "grpc.dns_min_time_between_resolutions_ms": 1000,
        "grpc.keepalive_time_ms": KEEPALIVE_MS,
        "grpc.http2.max_pings_without_data": 0,
        # Otherwise every channel to a target shares one connection, and its back-off.
        "grpc.use_local_subchannel_pool": 1,
        # Only gRPC knows that a call met a closing connection and was never seen. It then sends the call again, if it
        # is no larger than this. A stream keeps nothing, since the server speaks first.
        "grpc.per_rpc_retry_buffer_size": 2**31 - 1,
    }
    if tls and tls.server_name:
        options["grpc.ssl_target_name_override"] = tls.server_name
    if by_shared_name:
        options["grpc.service_config"] = json.dumps(_BY_SHARED_NAME)
    if _is_this_host(target):  # A proxy's loopback is not ours. gRPC already spares Unix sockets.
        options["grpc.enable_http_proxy"] = 0
    return list(options.items())


def open_blocking_channel(target: str, tls: Tls | None, *, by_shared_name: bool = False) -> grpc.Channel:
    """Calls take turns over the target's addresses. `by_shared_name` sends each name's calls to one of them."""
    options = _options(target, tls, by_shared_name)
    return grpc.secure_channel(target, tls.credentials(), options) if tls else grpc.insecure_channel(target, options)


def open_channel(target: str, tls: Tls | None, *, by_shared_name: bool = False) -> grpc.aio.Channel:
    """The same for asyncio, for tools that stand in for a stock gRPC client."""
    options = _options(target, tls, by_shared_name)
    if tls:
        return grpc.aio.secure_channel(target, tls.credentials(), options)
    return grpc.aio.insecure_channel(target, options)


def never_left(error: BatchloomError) -> bool:
    """Whether gRPC had no connection to send the call on. It says so only in words, and others mean "perhaps"."""
    return bool(_NOT_CONNECTED.search(error.message))


def from_rpc_error(error: Any) -> BatchloomError:
    """From a failed call of either kind of channel."""
    pushback = next((str(value) for name, value in error.trailing_metadata() or () if name == PUSHBACK_HEADER), "")
    message = error.details() or ""
    if "message larger than max" in message:  # gRPC refused it before the server could name the flag.
        message += "; the server's limit is --max-message-bytes"
    if pushback and not pushback.isdecimal():  # By gRPC's rules, a negative or unreadable one forbids a retry.
        return NoRetry(error.code(), message)
    return BatchloomError(error.code(), message, int(pushback) if pushback else None)
