"""Puts an ASGI application on a port, with an event loop in a thread of its own."""

import functools
import logging
import socket
import ssl
import threading
from typing import Any

import uvicorn

from narrowcast.api.http.connection import Connection
from narrowcast.errors import InvalidInput
from narrowcast.settings import Settings

_KEEP_ALIVE = 620  # longer than load balancers keep theirs, so that they close first


class HttpServer:
    def __init__(self, listener: socket.socket, app: Any, settings: Settings) -> None:
        logging.getLogger("uvicorn.error").setLevel(logging.ERROR)  # it warns of every malformed request
        protocol: Any = functools.partial(Connection, settings.max_connections)
        config = uvicorn.Config(
            app,
            interface="asgi3",
            loop="asyncio",
            http=protocol,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE,
            ssl_certfile=settings.tls_cert,
            ssl_keyfile=settings.tls_key,
            ssl_ca_certs=settings.tls_client_ca,
            ssl_cert_reqs=ssl.CERT_REQUIRED if settings.tls_client_ca else ssl.CERT_NONE,
        )
        try:
            config.load()
        except OSError as error:
            files = ", ".join(
                map(str, filter(None, (settings.tls_cert, settings.tls_key, settings.tls_client_ca)))
            )
            raise InvalidInput(f"cannot set up TLS from {files}: {error}") from None
        # Connections inherit this. Without it, a response's body waits for its head to be acknowledged.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._grace = settings.drain_timeout
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), name="http", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Takes no new connections, and waits for the calls under way, for up to the drain timeout."""
        self._server.should_exit = True
        self._thread.join(self._grace)
