"""One HTTP connection: the limits that uvicorn lacks, and word of a caller that has gone."""

import asyncio
import threading
from collections.abc import Callable
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from narrowcast.api.ports import join_address
from narrowcast_client.framing import LARGE

_MAX_HEAD = 64 << 10
# While we wait for a client to send or to read, it must move this many bytes in this many seconds.
_PROGRESS, PATIENCE = 1024, 20.0


class Connection(HttpToolsProtocol):
    """Also the Caller of its requests, which find it in their scope's state."""

    def __init__(self, limit: int, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._limit = limit
        self._lock = threading.Lock()
        self._lost = False
        self._on_lost: Callable[[], None] | None = None
        self._receiving = True  # a new connection owes us a request
        self._head = self._moved = 0
        self._head_too_large = False

    def peer(self) -> str:
        return f"http:{join_address(*self.client)}" if self.client else "http"

    def is_active(self) -> bool:
        return not self._lost

    def add_callback(self, callback: Callable[[], None]) -> bool:
        with self._lock:
            self._on_lost = callback
            return not self._lost

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = {"caller": self}
        self._watch = self.loop.call_later(PATIENCE, self._check_progress, True)
        if len(self.connections) > self._limit:
            self.connections.discard(self)
            transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._watch.cancel()
        self._unset_keepalive_if_required()
        with self._lock:
            self._lost = True
        if self._on_lost:
            self._on_lost()

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._receiving = True
        self._moved += len(data)
        self._head += len(data)  # until the parser says that it was something else
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            if not self._head_too_large:
                self.send_400_response("This is not an HTTP/1.1 request. gRPC has a port of its own.")
                return
        if self._head > _MAX_HEAD or self._head_too_large:
            self.send_400_response(f"The request's headers are larger than {_MAX_HEAD} bytes.")

    def on_message_begin(self) -> None:
        self._receiving = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head = 0
        if len(self.url) + sum([len(name) + len(value) + 4 for name, value in self.headers]) > _MAX_HEAD:
            self._head_too_large = True  # and ended within the read that took it past the limit
            raise ValueError("stops the parser")
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head = 0
        # uvicorn copies each piece into a bytearray and out again. Added to empty bytes, it stays as it is.
        waiting = self.cycle.body
        if len(body) > LARGE and not waiting:
            self.cycle.body = b""  # type: ignore[assignment]
        elif type(waiting) is not bytearray:
            self.cycle.body = bytearray(waiting)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._receiving = False
        super().on_message_complete()
        if not self.pipeline:  # a large body pauses reading, and only a read tells that the caller has gone
            self.flow.resume_reading()

    def on_response_complete(self) -> None:
        self._on_lost = None  # it holds the answer
        self._moved += _PROGRESS
        super().on_response_complete()

    def resume_writing(self) -> None:
        self._moved += _PROGRESS
        super().resume_writing()

    def _should_upgrade(self) -> bool:
        return True  # so that uvicorn leaves such a request to `_decline_upgrade`

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client and `curl --http2` offer HTTP/2, and the parser skips the body of such a request."""
        method = self.parser.get_method()
        if method == b"CONNECT":
            self.send_400_response("This server is not a proxy.")
            return
        lines = [b"%s %s HTTP/1.1" % (method, self.url)]
        lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.loop.call_soon(self._resume, b"\r\n".join([*lines, b"", rest]))

    def _resume(self, data: bytes) -> None:
        if not self._lost:
            self.data_received(data)

    def _check_progress(self, was_waiting: bool) -> None:
        waiting = (
            self._receiving and not self.flow.read_paused
        ) or self.transport.get_write_buffer_size() > 0
        if waiting and was_waiting and self._moved < _PROGRESS:
            self.transport.abort()
        self._moved = 0
        self._watch = self.loop.call_later(PATIENCE, self._check_progress, waiting)
