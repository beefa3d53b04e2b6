"""Where spans go, as OpenTelemetry's standard OTEL_* variables choose."""

import logging
import os
import threading
from collections.abc import Collection
from importlib.metadata import entry_points

from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

log = logging.getLogger(__name__)

_OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}
_FLUSH_SECONDS = 2


def _chosen(variable: str, known: Collection[str]) -> list[str]:
    """The specification wants a value that is not known to be ignored, with a warning."""
    given = [part.strip() for part in os.environ.get(variable, "").lower().split(",") if part.strip()]
    if unknown := [each for each in given if each not in known]:
        log.warning("%s: ignoring %s; the choices are %s", variable, unknown, ", ".join(sorted(known)))
    return [each for each in given if each in known]


def _exporters() -> list[SpanExporter]:
    installed = entry_points(group="opentelemetry_traces_exporter")
    names = _chosen("OTEL_TRACES_EXPORTER", {"none", "otlp", *installed.names}) or ["otlp"]
    protocol, *_ = (
        *_chosen("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", _OTLP_EXPORTERS),
        *_chosen("OTEL_EXPORTER_OTLP_PROTOCOL", _OTLP_EXPORTERS),
        "http/protobuf",
    )
    names = [_OTLP_EXPORTERS[protocol] if name == "otlp" else name for name in names if name != "none"]
    if missing := set(names) - installed.names:
        raise ImportError(f"the exporter {missing.pop()} is not installed")
    return [installed[name].load()() for name in names]


def open_provider() -> TracerProvider:
    resource = Resource.create({"service.name": "batchloom"}).merge(OTELResourceDetector().detect())
    # A batch's span links to each of its requests, and the usual limit is 128.
    limits = SpanLimits(max_links=None if os.environ.get("OTEL_SPAN_LINK_COUNT_LIMIT") else SpanLimits.UNSET)
    provider = TracerProvider(resource=resource, span_limits=limits, shutdown_on_exit=False)
    for exporter in _exporters():
        provider.add_span_processor(BatchSpanProcessor(exporter))
    return provider


def close_provider(provider: TracerProvider) -> None:
    """The SDK would retry an absent collector for 30 s, and has no shorter setting."""
    flush = threading.Thread(target=provider.shutdown, name="batchloom-span-flush", daemon=True)
    flush.start()
    flush.join(_FLUSH_SECONDS)
    if flush.is_alive():
        log.warning("the last spans were dropped: the collector did not take them within %d s", _FLUSH_SECONDS)
