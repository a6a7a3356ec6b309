"""Starts workers, and ends those that hang or take too much memory."""

import logging
import os
import threading
import time
import weakref
from collections.abc import Callable

from narrowcast.errors import Unavailable
from narrowcast.memory import usable_memory
from narrowcast.metrics import WORKER_DEATHS, WORKER_MEMORY, WORKERS
from narrowcast.settings import Settings
from narrowcast.workers import wire
from narrowcast.workers.blocks import Blocks
from narrowcast.workers.link import Link, Lost
from narrowcast.workers.wire import Facts, Terms
from narrowcast.workers.worker import Cause, Worker

_log = logging.getLogger(__name__)

GRACE = 3.0  # seconds that a cancelled run may go on
TRIES = 8  # of a step in which a worker may die through no fault of that step
_TICK = 0.05
_UNKILLABLE = 60.0  # seconds after which a killed worker that still exists is stuck in a driver
_LEAST_GROWTH = 32 << 20  # ending a worker that has grown by less would free next to nothing


class Supervisor:
    """Thread-safe."""

    def __init__(self, settings: Settings) -> None:
        self.inputs = Blocks(writable=False)
        self.stall_timeout = settings.stall_timeout
        self._settings = settings
        self._memory = settings.worker_memory or usable_memory() * 7 // 8
        self._policy = os.sched_getscheduler(0)
        self._lock = threading.Lock()
        self._workers: dict[Worker, Callable[[], None] | None] = {}  # with what to call when it has died
        self._links: weakref.WeakSet[Link] = weakref.WeakSet()
        self._first, self._closed = True, False
        WORKERS.set_function(lambda: len(self._workers))
        WORKER_MEMORY.set_function(lambda: sum(worker.memory() for worker in list(self._workers)))
        threading.Thread(target=self._watch, name="supervisor", daemon=True).start()

    def start(self, device: str, on_death: Callable[[], None] | None = None, *, humble: bool = False) -> tuple[Worker, Facts]:
        """A worker with the device open. Raises what opening it does. `on_death` must not block.

        A `humble` one runs at low priority.
        """
        terms = Terms(device, self._settings.threads, self._settings.gpu_memory)
        for _ in range(TRIES):
            with self._lock:
                if self._closed:
                    raise Unavailable("the server is stopping")
                try:
                    worker = Worker(self._policy, humble)
                except OSError as error:
                    raise Unavailable(f"a worker cannot be started: {error.strerror}") from None
                first, self._first, self._workers[worker] = self._first, False, None
            try:
                facts = self.link(worker).call(wire.OPEN, terms, first)
            except Lost:
                if worker.cause is Cause.KILLED:
                    continue
                break
            except BaseException:
                worker.kill(Cause.RETIRED)
                raise
            worker.bare_bytes = worker.loaded_bytes = worker.memory()
            with self._lock:
                if worker in self._workers:
                    self._workers[worker] = on_death
                    return worker, facts
        raise Unavailable(f"the worker ended while it opened the device {device}: {worker.detail}")

    def link(self, worker: Worker) -> Link:
        link = Link(worker, self.inputs, self._memory // 4)
        with self._lock:
            self._links.add(link)
        return link

    def fault(self) -> str:
        for worker in list(self._workers):
            if worker.ended_at and time.monotonic() - worker.ended_at > _UNKILLABLE:
                return f"worker {worker.pid} cannot be killed"
        return ""

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for worker in list(self._workers):
            worker.kill(Cause.RETIRED)

    def _watch(self) -> None:
        while self._workers or not self._closed:
            time.sleep(_TICK)
            try:
                self._end_overdue_runs()
                self._limit_memory()
                self._bury()
                dropped = self.inputs.trim()
                for worker in list(self._workers):
                    worker.drop(dropped + worker.answers.trim())
            except Exception:
                _log.exception("could not check on the workers")

    def _end_overdue_runs(self) -> None:
        now = time.monotonic()
        with self._lock:
            links = list(self._links)
        for link in links:
            # A load can hold up every run in its worker, which is then no fault of theirs.
            if link.loading_since and now - link.loading_since < self.stall_timeout:
                link.worker.held_until = now
        runs = [(started, link) for link in links if (started := link.started)]
        for started, link in sorted(runs, key=lambda run: run[0]):  # the oldest may hold up the rest
            worker = link.worker
            if now - started > self.stall_timeout and link.started == started:
                link.stalled = True
                link.cancel()
            overdue = link.cancelled_at and now - max(link.cancelled_at, worker.held_until) > GRACE
            if overdue and link.started == started and not worker.cause:
                link.hung = True
                worker.kill(Cause.HANG, f"a run went on for {GRACE:g} s after it was cancelled")

    def _limit_memory(self) -> None:
        """Before the kernel does, which in a container may end every process at once."""
        used = {worker: worker.memory() for worker in list(self._workers)}
        if sum(used.values()) > self._memory:
            worker = max(used, key=lambda one: used[one] - one.loaded_bytes)
            if used[worker] - worker.loaded_bytes > _LEAST_GROWTH:
                worker.kill(Cause.MEMORY, f"the workers took over {self._memory} bytes (--worker-memory)")

    def _bury(self) -> None:
        for worker in [one for one in list(self._workers) if one.has_exited()]:
            with self._lock:
                on_death = self._workers.pop(worker)
            if worker.cause and worker.cause is not Cause.RETIRED:
                _log.warning("worker %d ended (%s): %s", worker.pid, worker.cause.value, worker.detail)
                WORKER_DEATHS.labels(worker.cause.value).inc()
                if on_death:
                    on_death()
