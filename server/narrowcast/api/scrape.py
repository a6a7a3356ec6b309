"""The metrics port. It also answers health probes, since those cannot present a client certificate."""

import contextlib
import socket
import threading
from http.server import ThreadingHTTPServer
from typing import Any

from prometheus_client import MetricsHandler

from narrowcast.registry.registry import Registry

_CONNECTIONS = 64


class ScrapeServer(ThreadingHTTPServer):
    def __init__(self, listener: socket.socket, registry: Registry) -> None:
        super().__init__(listener.getsockname(), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket, self.state = listener, registry
        self._places = threading.Semaphore(_CONNECTIONS)
        self.silent: dict[socket.socket, None] = {}  # those that have yet to ask, the oldest first
        threading.Thread(target=self.serve_forever, name="metrics", daemon=True).start()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """When all places are taken, the longest silent gives up its own, so that probes still get in."""
        if not self._places.acquire(blocking=False):
            for oldest in list(self.silent)[:1]:
                with contextlib.suppress(OSError):
                    oldest.shutdown(socket.SHUT_RDWR)
            if not self._places.acquire(timeout=1):
                return False
        self.silent[request] = None
        return True

    def process_request_thread(self, request: Any, client_address: Any) -> None:
        try:
            super().process_request_thread(request, client_address)
        finally:
            self.silent.pop(request, None)
            self._places.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A scraper that hangs up is not worth a traceback."""


class _Handler(MetricsHandler):
    server: ScrapeServer
    timeout = 5

    def do_GET(self) -> None:
        self.server.silent.pop(self.request, None)
        registry = self.server.state
        healthy = {"/v2/health/live": registry.live, "/v2/health/ready": registry.ready}.get(self.path)
        if healthy is None:
            super().do_GET()
        else:
            self.send_response(200 if healthy else 503)
            self.end_headers()
