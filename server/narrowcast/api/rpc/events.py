"""Serves chosen methods straight from gRPC's completion queue, with no thread for each call.

grpcio's own server spends more on waking threads for a call than a small model does on answering it. Only
this file and slices.py reach below grpcio's public API, so pyproject.toml holds that to one release.
"""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import grpc
from grpc._cython import cygrpc

from narrowcast.api.rpc.slices import Gathering
from narrowcast_client.codec import Memory
from narrowcast_client.framing import LARGE, Data

_log = logging.getLogger(__name__)

_NO_DEADLINE = 1e8  # gRPC reports none as centuries
_MOST_EVENTS = 64  # that deferred work waits for
_WATCHED_MESSAGES = 1024  # after a large one: being ready for another costs each small one some microseconds


class Call:
    """Nothing here blocks, and callbacks run on the loop's thread.

    At most one `receive` and one `send` may be under way. `finish` comes once, with no `send` under way.
    """

    __slots__ = ("_begun", "_event", "_start", "deadline", "loop")

    def __init__(self, loop: "EventLoop", event: Any) -> None:
        self.loop = loop
        self._event, self._start = event, event.call.start_server_batch
        self._begun = False
        remaining: float = event.call_details.deadline - time.time()
        self.deadline = time.monotonic() + remaining if remaining < _NO_DEADLINE else None

    def header(self, name: str) -> str:
        return str(dict(self._event.invocation_metadata).get(name, ""))

    def peer(self) -> str:
        return str(self._event.call.peer().decode())

    def on_end(self, then: Callable[[], object]) -> None:
        """Once the call has been finished or cancelled, or has passed its deadline."""
        self._start((cygrpc.ReceiveCloseOnServerOperation(0),), lambda _: then())

    def receive(self, then: Callable[[Data | None], object]) -> None:
        """None means that no more will come. A view is of the loop's `memory`."""
        loop, operation = self.loop, cygrpc.ReceiveMessageOperation(0)
        gathering = Gathering(operation, loop.memory) if loop.expects_large else None

        def received(_: object) -> None:
            data = (gathering and gathering.gathered) or operation.message()
            if data and len(data) > LARGE:
                loop.expects_large = _WATCHED_MESSAGES
            elif loop.expects_large:
                loop.expects_large -= 1
            then(data)

        self._start(gathering or (operation,), received)

    def send(self, data: bytes, then: Callable[[], object], more: bool) -> None:
        """With `more`, another follows at once, and the two may share a write."""
        # The first goes with the headers, and would wait for a write that its own hint holds back.
        flags = cygrpc.WriteFlag.buffer_hint if more and self._begun else 0
        self._start([*self._headers(), cygrpc.SendMessageOperation(data, flags)], lambda _: then())

    def finish(self, data: bytes | None = None, code: str = "OK", details: bytes = b"") -> None:
        status = 0 if code == "OK" else grpc.StatusCode[code].value[0]
        operations = [*self._headers(), cygrpc.SendStatusFromServerOperation(None, status, details, 0)]
        if data is not None:
            operations.append(cygrpc.SendMessageOperation(data, 0))
        if code == "UNAVAILABLE":  # a caller is told as much by the end of its connection
            self._start(operations, None)
        else:
            self.loop.finishing.add(self)
            if self._start(operations, self._finished) != cygrpc.CallError.ok:
                self._finished()

    def _finished(self, _: object = None) -> None:
        self.loop.finishing.discard(self)

    def _headers(self) -> tuple[Any, ...]:
        begun, self._begun = self._begun, True
        return () if begun else (cygrpc.SendInitialMetadataOperation(None, 0),)


class EventLoop:
    """Made before the server starts, and started after it. Its own handlers take all other methods."""

    def __init__(
        self, server: grpc.Server, handlers: Mapping[str, Callable[[Call], object]], memory: Memory
    ) -> None:
        self.memory, self.expects_large = memory, _WATCHED_MESSAGES
        self._server = server._state.server  # type: ignore[attr-defined]
        self.finishing: set[Call] = set()  # whose last bytes are yet to be written
        self._handlers = handlers
        self._deferred: set[Callable[[], None]] = set()
        self._queue = cygrpc.CompletionQueue()
        self._server.register_completion_queue(self._queue)
        for method in handlers:
            self._server.register_method(method)

    def start(self) -> None:
        for method in self._handlers:
            self._listen(method)
        threading.Thread(target=self._run, name="grpc events", daemon=True).start()

    def defer(self, work: Callable[[], None]) -> None:
        """Runs it once, as soon as no event is ready or enough have passed. Only for the loop's thread."""
        self._deferred.add(work)

    def _listen(self, method: str) -> None:
        def accept(event: Any) -> None:
            if event.success:  # or the server is stopping
                ask_for_next()
                self._handlers[method](Call(self, event))

        def ask_for_next() -> None:
            try:
                self._server.request_registered_call(self._queue, self._queue, method, accept)
            except ValueError:
                _log.debug("%s takes no more calls, as the server is stopping", method)

        ask_for_next()

    def _run(self) -> None:
        passed = 0
        while True:
            event = self._queue.poll(0.0 if self._deferred else None)
            try:
                if event.tag:
                    event.tag(event)
                passed = passed + 1 if self._deferred else 0
                if passed >= _MOST_EVENTS or event.completion_type == cygrpc.CompletionType.queue_timeout:
                    while self._deferred:
                        self._deferred.pop()()
            except Exception:
                _log.exception("a call failed")
            del event  # it would keep its call open and its message in memory
