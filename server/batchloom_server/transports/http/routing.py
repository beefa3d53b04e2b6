"""Finds a request's route."""

import functools
import re
from collections.abc import Mapping, Sequence
from urllib.parse import unquote

from grpc import StatusCode

from batchloom_proto.errors import BatchloomError, quoted
from batchloom_server.api.routes import Route
from batchloom_server.telemetry.traffic import Latencies, Traffic
from batchloom_server.transports.http.statuses import HttpError

_OPTIONAL = re.compile(r"\[.*?\]")


def _pattern(path: str) -> re.Pattern[str]:
    optional = path.replace("[", "(?:").replace("]", ")?")
    return re.compile(re.sub(r"\{(\w+)\}", r"(?P<\1>[^/:]+)", optional) + "/?")


class Router:
    """The first route that fits wins."""

    def __init__(self, routes: Sequence[Route], traffic: Traffic) -> None:
        self._names = [f"{route.method} {_OPTIONAL.sub('', route.path)}" for route in routes]
        self._routes = [
            (_pattern(route.path), route, traffic.latencies(name)) for route, name in zip(routes, self._names)
        ]
        self.find = functools.lru_cache(256)(self._find)

    def _find(self, method: str, target: str) -> tuple[Route, Mapping[str, str], Latencies]:
        path = target.partition("?")[0]
        other = None
        for pattern, route, latencies in self._routes:
            if found := pattern.fullmatch(path):
                if route.method == ("GET" if method == "HEAD" else method):
                    return route, {name: unquote(text) for name, text in found.groupdict("").items()}, latencies
                other = route.method
        if other:
            allow = b"Allow: GET, HEAD\r\n" if other == "GET" else b"Allow: POST\r\n"
            raise HttpError(405, StatusCode.UNIMPLEMENTED, f"{quoted(path)} takes {other}, not {method}", allow)
        raise BatchloomError(StatusCode.NOT_FOUND, f"there is no {quoted(path)}; try {', '.join(self._names)}")
