"""Runs conversion jobs in child processes, so that a crash, a hang or a memory spike costs one job."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import Pipe
from pathlib import Path

from narrowcast.engines.cores import usable_cores
from narrowcast.errors import Cancelled, Exhausted, Expired, NarrowcastError, Unavailable
from narrowcast.processes import LOW_PRIORITY
from narrowcast.registry.build import Order, Outcome
from narrowcast.settings import Settings

_AT_ONCE = 2  # so that one long job does not hold up every other
_POLL = 0.05
_BLAS_THREADS = ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS")  # numpy reads them as it is imported
# Starting a process is most of a small job's cost, so one that holds little stays some seconds for the next.
_SPARE_BYTES, _LINGER = 400 << 20, 3.0


@dataclass(frozen=True)
class Watcher:
    """Whoever waits for a job."""

    progress: Callable[[str], None] = lambda message: None
    gone: Callable[[], bool] = lambda: False


class _Child:
    def __init__(self, threads: int | None) -> None:
        blas = dict.fromkeys(_BLAS_THREADS, str(min(threads, usable_cores()))) if threads else {}
        self.pipe, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "narrowcast.registry.job", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=sys.stderr,
                env=os.environ | blas,
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is for the server, which then ends its jobs
            )
        self._proc = Path("/proc", str(self.process.pid))
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, self.process.pid, os.nice(0) + LOW_PRIORITY)
            (self._proc / "oom_score_adj").write_text("1000")  # if memory runs out, the kernel takes this one

    def resident_bytes(self) -> int:
        with contextlib.suppress(OSError):
            return int((self._proc / "statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return 0

    def end(self) -> None:
        with self.process:
            self.process.kill()
        self.pipe.close()


class Jobs:
    """Thread-safe."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._turns = threading.Semaphore(_AT_ONCE)
        self._lock = threading.Lock()
        self._spare: tuple[_Child, threading.Timer] | None = None
        self._stopping = False

    def run(self, order: Order, watcher: Watcher) -> dict[str, Outcome]:
        while not self._turns.acquire(timeout=_POLL):
            self.check_wanted(watcher)
        try:
            child = self._take_spare() or _Child(self._settings.threads)
            try:
                outcomes = self._follow(child, order, watcher)
            except BaseException:
                child.end()
                raise
            if child.resident_bytes() > _SPARE_BYTES or not self._keep_spare(child):
                child.end()
            return outcomes
        finally:
            self._turns.release()

    def stop(self) -> None:
        self._stopping = True
        self._end_spare()

    def _follow(self, child: _Child, order: Order, watcher: Watcher) -> dict[str, Outcome]:
        started = time.monotonic()
        outcomes: dict[str, Outcome] = {}
        timeout, memory = self._settings.conversion_timeout, self._settings.conversion_memory
        try:
            child.pipe.send(order)
            while True:
                self.check_wanted(watcher)
                if time.monotonic() - started > timeout:
                    raise Expired(f"the conversion took over {timeout:g} s (--conversion-timeout)")
                if memory and child.resident_bytes() > memory:
                    raise Exhausted(
                        f"the conversion took over {memory} bytes of memory (--conversion-memory)"
                    )
                if not child.pipe.poll(_POLL):
                    continue
                match child.pipe.recv():
                    case None:
                        return outcomes
                    case str(message):
                        watcher.progress(message)
                    case (precision, outcome):
                        outcomes[precision] = outcome
                    case error:
                        raise error
        except (EOFError, ConnectionError):
            raise _death(child.process.wait()) from None

    def check_wanted(self, watcher: Watcher) -> None:
        if self._stopping:
            raise Unavailable("the server is stopping")
        if watcher.gone():
            raise Cancelled("nobody waits for the conversion any more")

    def _keep_spare(self, child: _Child) -> bool:
        with self._lock:
            if self._spare:
                return False
            timer = threading.Timer(_LINGER, self._end_spare)
            timer.daemon = True
            self._spare = child, timer
            timer.start()
            return True

    def _take_spare(self) -> _Child | None:
        with self._lock:
            spare, self._spare = self._spare, None
        if spare is None:
            return None
        child, timer = spare
        timer.cancel()
        if child.process.poll() is not None:
            child.end()
            return None
        return child

    def _end_spare(self) -> None:
        if child := self._take_spare():
            child.end()


def _death(status: int) -> NarrowcastError:
    if status == -signal.SIGKILL:
        return Exhausted("the conversion process was killed, most likely for want of memory")
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return NarrowcastError(f"the conversion process crashed ({cause}); the server is unharmed")
