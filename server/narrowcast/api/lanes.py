"""Threads for calls. Each kind of call has its own, so that one kind cannot starve another."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import Empty, SimpleQueue
from typing import Any

from narrowcast.errors import Exhausted

_log = logging.getLogger(__name__)

_IDLE_SECONDS = 30
_Task = tuple[Future[Any], Callable[..., Any], tuple[Any, ...]]


class Lane(ThreadPoolExecutor):
    """Gives each call a thread at once, and so has no queue: a transport calls `admit` first.

    Only one thread may submit. grpcio accepts nothing but a ThreadPoolExecutor, hence the base class.
    """

    def __init__(self, name: str, limit: int) -> None:
        super().__init__(1)
        self.name, self.limit = name, limit
        self._inboxes: set[SimpleQueue[_Task]] = set()
        self._idle: list[SimpleQueue[_Task]] = []  # the latest to finish goes first: its caches are warm

    def admit(self) -> None:
        if not self._idle and len(self._inboxes) >= self.limit:
            raise Exhausted(f"the server is at its limit of {self.limit} {self.name} calls at once")

    def submit(self, function: Callable[..., Any], /, *args: Any, **_: Any) -> Future[Any]:
        try:
            inbox = self._idle.pop()
        except IndexError:
            inbox = SimpleQueue()
            self._inboxes.add(inbox)
            threading.Thread(target=self._serve, args=(inbox,), name=self.name, daemon=True).start()
        future: Future[Any] = Future()
        inbox.put((future, function, args))
        return future

    def _serve(self, inbox: SimpleQueue[_Task]) -> None:
        while True:
            try:
                future, function, args = inbox.get(timeout=_IDLE_SECONDS)
            except Empty:
                try:
                    self._idle.remove(inbox)
                except ValueError:  # taken just now, so a task is on its way
                    continue
                self._inboxes.remove(inbox)
                return
            try:
                function(*args)
            except Exception:
                _log.exception("a call failed")
            del function, args  # an idle thread must not keep a large request alive
            self._idle.append(inbox)
            future.set_result(None)
