"""/metrics, /livez and /readyz.

They are answered on the event loop, which owns the state that they read. A loop that is wedged fails its probes.
"""

from collections.abc import Callable

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from batchloom_server.api.routes import TEXT, Exchange, Route

_METRICS = f"Content-Type: {CONTENT_TYPE_LATEST}\r\n".encode()


def _probe(path: str, passes: Callable[[], bool]) -> Route:
    def handle(exchange: Exchange) -> None:
        exchange.reply((b"ok\n", TEXT, 200) if passes() else (b"not serving\n", TEXT, 503))

    return Route("GET", path, handle)


def probe_routes(registry: CollectorRegistry, is_live: Callable[[], bool], is_ready: Callable[[], bool]) -> list[Route]:
    metrics = Route("GET", "/metrics", lambda exchange: exchange.reply((generate_latest(registry), _METRICS, 200)))
    return [metrics, _probe("/livez", is_live), _probe("/readyz", is_ready)]
