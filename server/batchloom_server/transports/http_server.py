"""/metrics, /livez and /readyz.

They are answered on the event loop, which owns the state that they read. A loop that is wedged fails its probes.
"""

import asyncio
import socket
import socketserver
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, TypeVar

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from batchloom_server.service import Service
from batchloom_server.transports.listeners import TcpAddress

T = TypeVar("T")


class HttpServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, address: TcpAddress, service: Service, registry: CollectorRegistry) -> None:
        self.service = service
        self.registry = registry
        self._loop = asyncio.get_running_loop()
        self.address_family, resolved = min(address.resolve())
        super().__init__(resolved, _Handler)
        self.address = TcpAddress(address.host, self.socket.getsockname()[1])
        threading.Thread(target=self.serve_forever, args=(0.2,), name="batchloom-http", daemon=True).start()

    def on_loop(self, read: Callable[[], T]) -> T:
        async def call() -> T:
            return read()

        return asyncio.run_coroutine_threadsafe(call(), self._loop).result(self.service.settings.stuck_after_seconds)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A probe that hung up is not worth a traceback."""

    async def stop(self) -> None:
        await asyncio.to_thread(self.shutdown)
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: HttpServer
    timeout = 10

    def do_GET(self) -> None:
        service, path = self.server.service, self.path.partition("?")[0]
        checks = {"/livez": service.is_live, "/readyz": service.is_ready}
        try:
            if path == "/metrics":
                body = self.server.on_loop(lambda: generate_latest(self.server.registry))
                self._reply(HTTPStatus.OK, body, CONTENT_TYPE_LATEST)
            elif path not in checks:
                self._reply(HTTPStatus.NOT_FOUND, b"try /metrics, /livez or /readyz\n")
            elif self.server.on_loop(checks[path]):
                self._reply(HTTPStatus.OK, b"ok\n")
            else:
                self._reply(HTTPStatus.SERVICE_UNAVAILABLE, b"not serving\n")
        except TimeoutError:
            self._reply(HTTPStatus.SERVICE_UNAVAILABLE, b"the event loop does not answer\n")

    def _reply(self, status: HTTPStatus, body: bytes, content_type: str = "text/plain") -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Probes come every few seconds, so they are not logged."""
