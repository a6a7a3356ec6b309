"""Starts workers, and ends those that hang or take too much memory."""

import itertools
import logging
import os
import threading
import time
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
_TICK, _TICKS_IN_SWEEP = 0.05, 10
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
        self._under_way: dict[Link, float] = {}  # runs and loads, in the order of their starting times
        self._first, self._closed = True, False
        WORKERS.set_function(lambda: len(self._workers))
        WORKER_MEMORY.set_function(lambda: sum(worker.memory() for worker in list(self._workers)))
        threading.Thread(target=self._watch, name="supervisor", daemon=True).start()

    def start(
        self, device: str, on_death: Callable[[], None] | None = None, *, humble: bool = False
    ) -> tuple[Worker, Facts]:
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
            threading.Thread(target=self._bury, args=(worker,), name="supervisor", daemon=True).start()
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
        return Link(worker, self.inputs, self._memory // 4, self._under_way)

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
        """Most ticks find no run or load that has lasted, and then cost next to nothing."""
        for tick in itertools.count():
            time.sleep(_TICK)
            now, sweep = time.monotonic(), tick % _TICKS_IN_SWEEP == 0
            lasting = [(link, since) for link, since in self._under_way.copy().items() if now - since > _TICK]
            try:
                if lasting:
                    self._end_overdue_runs(lasting, now)
                if lasting or sweep:
                    self._limit_memory()
                if sweep:
                    dropped = self.inputs.trim()
                    for worker in list(self._workers):
                        worker.drop(dropped + worker.answers.trim())
            except Exception:
                _log.exception("could not check on the workers")
            if self._closed:
                return

    def _end_overdue_runs(self, lasting: list[tuple[Link, float]], now: float) -> None:
        for link, since in lasting:
            if not link.started and now - since < self.stall_timeout:
                link.worker.held_until = now  # a load can hold up every run there, through no fault of theirs
        for link, since in lasting:  # the oldest first, as it may hold up the rest
            worker = link.worker
            if now - since > self.stall_timeout and link.started == since:
                link.stalled = True
                link.cancel()
            overdue = link.cancelled_at and now - max(link.cancelled_at, worker.held_until) > GRACE
            if overdue and link.started == since and not worker.cause:
                link.hung = True
                worker.kill(Cause.HANG, f"a run went on for {GRACE:g} s after it was cancelled")

    def _limit_memory(self) -> None:
        """Before the kernel does, which in a container may end every process at once."""
        used = {worker: worker.memory() for worker in list(self._workers)}
        if sum(used.values()) > self._memory:
            worker = max(used, key=lambda one: used[one] - one.loaded_bytes)
            if used[worker] - worker.loaded_bytes > _LEAST_GROWTH:
                worker.kill(Cause.MEMORY, f"the workers took over {self._memory} bytes (--worker-memory)")

    def _bury(self, worker: Worker) -> None:
        cause = worker.outlive()
        with self._lock:
            on_death = self._workers.pop(worker)
        if cause is not Cause.RETIRED:
            _log.warning("worker %d ended (%s): %s", worker.pid, cause.value, worker.detail)
            WORKER_DEATHS.labels(cause.value).inc()
            if on_death:
                on_death()
