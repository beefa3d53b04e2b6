"""Envoy's configuration. It has no admin port, and none of a proxy's time limits."""

import json
from collections.abc import Sequence
from typing import Any

from batchloom_proto.wire import KEEPALIVE_MS
from batchloom_server.listeners import Address, TcpAddress, UnixAddress
from batchloom_server.settings import MIB, Settings

Config = dict[str, Any]

_STREAM_WINDOW_BYTES = 4 * MIB  # Also the most that Envoy buffers for a stream, each way.
_LEAST_WINDOW_BYTES = 65535  # Envoy takes no less.
_UNLIMITED = 2**31 - 1
_RUNTIME = {
    # Envoy would close the connection of a client that cancels most of its calls, and fail its others with them.
    "overload.premature_reset_total_stream_count": _UNLIMITED,
    # And it would reset a stream that the server ends first, losing whatever the client had not yet read.
    "envoy.reloadable_features.allow_multiplexed_upstream_half_close": True,
}


def _extension(name: str, kind: str, **fields: Any) -> Config:
    return {"name": name, "typed_config": {"@type": f"type.googleapis.com/envoy.extensions.{kind}", **fields}}


def _service(settings: Settings, module: str, application: str) -> Config:
    pyvoy = _extension(
        "pyvoy",
        "filters.http.dynamic_modules.v3.DynamicModuleFilter",
        dynamic_module_config={"module": {"local": {"filename": module}}},
        filter_name="pyvoy",
        terminal_filter=True,
        filter_config={
            "@type": "type.googleapis.com/google.protobuf.StringValue",
            "value": json.dumps({"app": application, "interface": "asgi", "lifespan": True}),
        },
    )
    lifetime: Config = {"idle_timeout": "0s"}
    if settings.max_connection_age_seconds:
        lifetime["max_connection_duration"] = f"{max(settings.max_connection_age_seconds, 0.001):.3f}s"
        lifetime["max_connection_duration_jitter"] = {"value": 10}  # Per cent, so that clients do not move together.
    return _extension(
        "grpc",
        "filters.network.http_connection_manager.v3.HttpConnectionManager",
        stat_prefix="grpc",
        codec_type="HTTP2",
        route_config={},
        http_filters=[pyvoy],
        generate_request_id=False,
        server_header_transformation="PASS_THROUGH",
        stream_idle_timeout="0s",
        drain_timeout="0.5s",  # Between the two GOAWAYs that an old connection is sent.
        common_http_protocol_options=lifetime,
        http2_protocol_options={
            # Overload is ours to answer, with pushback.
            "max_concurrent_streams": _UNLIMITED,
            "max_outbound_frames": 1_000_000,
            # By default, 1,000 cancellations in a burst close the connection.
            "stream_reset_burst": _UNLIMITED,
            "stream_reset_rate": _UNLIMITED,
            "initial_stream_window_size": max(
                settings.receive_window_bytes or _STREAM_WINDOW_BYTES, _LEAST_WINDOW_BYTES
            ),
            "initial_connection_window_size": 16 * _STREAM_WINDOW_BYTES,
            "connection_keepalive": {"interval": f"{3 * KEEPALIVE_MS // 1000}s", "timeout": "20s"},
        },
    )


def _tls(settings: Settings) -> Config:
    identity = {"certificate_chain": {"filename": settings.tls_cert}, "private_key": {"filename": settings.tls_key}}
    context: Config = {"tls_certificates": [identity], "alpn_protocols": ["h2"]}
    if settings.tls_client_ca:
        context["validation_context"] = {"trusted_ca": {"filename": settings.tls_client_ca}}
    return _extension(
        "tls",
        "transport_sockets.tls.v3.DownstreamTlsContext",
        common_tls_context=context,
        require_client_certificate=bool(settings.tls_client_ca),
    )


def _address(address: Address, settings: Settings) -> Config:
    if isinstance(address, UnixAddress):
        # Envoy sets the mode before it listens.
        return {"pipe": {"path": str(address.path), "mode": int(settings.socket_mode, 8)}}
    return {
        "socket_address": {"address": address.host, "port_value": address.port, "ipv4_compat": address.host == "::"}
    }


def _listener(name: str, addresses: Sequence[Address], handler: Config, settings: Settings) -> Config:
    chain: Config = {"filters": [handler]}
    if settings.tls_cert and isinstance(addresses[0], TcpAddress):
        chain["transport_socket"] = _tls(settings)
    first, *others = (_address(address, settings) for address in addresses)
    return {
        "name": name,
        "address": first,
        "additional_addresses": [{"address": other} for other in others],
        "enable_reuse_port": False,  # Otherwise a second server silently shares the port.
        "filter_chains": [chain],
    }


def _resources(settings: Settings, addresses: Sequence[Address], service: Config) -> Config:
    unix = [address for address in addresses if isinstance(address, UnixAddress)]
    tcp = [address for address in addresses if isinstance(address, TcpAddress)]
    if not (settings.tls_cert and unix and tcp):
        return {"listeners": [_listener("grpc", addresses, service, settings)]}
    # pyvoy starts an event loop for each filter chain, and there is one engine. So TLS ends in a listener of its own,
    # which passes the bytes to a Unix socket.
    relay = _extension(
        "relay", "filters.network.tcp_proxy.v3.TcpProxy", stat_prefix="tls", cluster="grpc", idle_timeout="0s"
    )
    endpoint = {"endpoint": {"address": {"pipe": {"path": str(unix[0].path)}}}}
    cluster = {
        "name": "grpc",
        "load_assignment": {"cluster_name": "grpc", "endpoints": [{"lb_endpoints": [endpoint]}]},
        "circuit_breakers": {"thresholds": [{"max_connections": _UNLIMITED, "max_pending_requests": _UNLIMITED}]},
    }
    listeners = [_listener("grpc", unix, service, settings), _listener("tls", tcp, relay, settings)]
    return {"listeners": listeners, "clusters": [cluster]}


def bootstrap(settings: Settings, addresses: Sequence[Address], module: str, application: str) -> Config:
    """`addresses` have numeric hosts. `module` is pyvoy's library, and `application` is what it imports."""
    return {
        "static_resources": _resources(settings, addresses, _service(settings, module, application)),
        "layered_runtime": {"layers": [{"name": "batchloom", "static_layer": _RUNTIME}]},
        # The interpreter allocates from Envoy's heap, which by default never shrinks.
        "memory_allocator_manager": {"bytes_to_release": 32 * MIB},
        "stats_config": {"stats_matcher": {"reject_all": True}},
    }
