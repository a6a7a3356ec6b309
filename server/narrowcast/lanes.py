"""Threads for calls. Each kind of call has its own, so that one kind cannot starve another."""

import logging
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import Empty, SimpleQueue
from typing import Any

from narrowcast.errors import Exhausted

_log = logging.getLogger(__name__)

_IDLE_SECONDS = 30
_Task = tuple[Callable[..., Any], tuple[Any, ...]]


class _Started(Future[None]):
    """grpcio wants a future only to count calls against a limit of its own, which is not set."""

    def add_done_callback(self, fn: Callable[[Future[None]], object]) -> None:
        fn(self)


_STARTED = _Started()


class Lane(ThreadPoolExecutor):
    """Gives each call a thread at once, and so has no queue: a transport calls `admit` first.

    The limit is exact if one thread admits and submits.
    grpcio accepts nothing but a ThreadPoolExecutor, hence the base class.
    """

    def __init__(self, name: str, limit: int = sys.maxsize) -> None:
        super().__init__(1)
        self.name, self.limit = name, limit
        self._inboxes: set[SimpleQueue[_Task]] = set()
        self._idle: list[SimpleQueue[_Task]] = []  # the latest to finish goes first: its caches are warm

    def admit(self) -> None:
        self.check(len(self._inboxes) - len(self._idle))

    def check(self, under_way: int) -> None:
        if under_way >= self.limit:
            raise Exhausted(f"the server is at its limit of {self.limit} {self.name} calls at once")

    def submit(self, function: Callable[..., Any], /, *args: Any, **_: Any) -> Future[Any]:
        try:
            inbox = self._idle.pop()
        except IndexError:
            inbox = SimpleQueue()
            self._inboxes.add(inbox)
            threading.Thread(target=self._serve, args=(inbox,), name=self.name, daemon=True).start()
        inbox.put((function, args))
        return _STARTED

    def _serve(self, inbox: SimpleQueue[_Task]) -> None:
        while True:
            try:
                function, args = inbox.get(timeout=_IDLE_SECONDS)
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
