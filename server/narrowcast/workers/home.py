"""A place for variants to run, which outlasts the workers that fill it."""

import logging
import threading
import time
from collections.abc import Callable

from narrowcast.errors import NarrowcastError, Unavailable
from narrowcast.workers.supervisor import Supervisor
from narrowcast.workers.wire import Facts
from narrowcast.workers.worker import Cause, Worker

_log = logging.getLogger(__name__)

_PAUSE = 2.0  # seconds between tries to open a device that has failed to


class Home:
    """Thread-safe. A worker that dies is replaced at once, and `refill` then loads what it held."""

    def __init__(self, supervisor: Supervisor, device: str, refill: Callable[["Home"], None]) -> None:
        self._supervisor, self._device, self._refill = supervisor, device, refill
        self._lock = threading.Lock()
        self._closed = False
        self._failed_at = 0.0
        self.worker: Worker | None = None  # the latest, which may have died
        self.failure = ""  # why none could take its place

    def open(self) -> Facts:
        """Starts a worker. Later ones open what `auto` chose, and so never fall back to another device."""
        self.worker, facts = self._supervisor.start(self._device, self.revive)
        self._device = facts.name
        return facts

    def living_worker(self) -> Worker:
        with self._lock:
            if self._closed:
                raise Unavailable("the model has been unloaded")
            if self.worker is None or self.worker.cause:
                if not self.failure or time.monotonic() - self._failed_at > _PAUSE:
                    self._replace()
                if self.failure:
                    raise Unavailable(self.failure)
            assert self.worker
            return self.worker

    def revive(self) -> None:
        threading.Thread(target=self._revive, name="revive", daemon=True).start()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self.worker:
                self.worker.kill(Cause.RETIRED)

    def _replace(self) -> None:
        try:
            self.open()
            self.failure = ""
        except NarrowcastError as error:
            if not self.failure:
                _log.error("no worker can be started: %s", error)
            self.failure, self._failed_at = f"no worker can be started: {error}", time.monotonic()

    def _revive(self) -> None:
        while not self._closed:
            try:
                self.living_worker()
            except Unavailable:
                time.sleep(_PAUSE)
            else:
                self._refill(self)
                return
