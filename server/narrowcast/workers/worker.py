"""The server's handle on one worker process."""

import itertools
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from array import array
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from enum import Enum
from pathlib import Path

from narrowcast.errors import Unavailable
from narrowcast.processes import LOW_PRIORITY, private_bytes
from narrowcast.workers import wire
from narrowcast.workers.blocks import Block, Blocks
from narrowcast.workers.wire import Wire

_OOM_SCORE = "900"  # if memory runs out, the kernel takes a conversion, then a worker, and the server last


class Cause(Enum):
    """Why a worker ended. The values label metrics."""

    CRASH = "crash"
    DEVICE = "device_lost"
    HANG = "hang"
    MEMORY = "memory"
    KILLED = "killed"  # from outside: by the kernel for want of memory, or by an operator
    RETIRED = "retired"


class Worker:
    """Thread-safe."""

    def __init__(self, policy: int, humble: bool) -> None:
        """`policy` is the scheduler's, which the starting thread may have left for a while."""
        self._notices, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "narrowcast.workers.host", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=sys.stderr,
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is for the server, whose calls still need their workers
            )
        self.pid = self._process.pid
        with suppress(OSError):
            Path(f"/proc/{self.pid}/oom_score_adj").write_text(_OOM_SCORE)
        with suppress(OSError):
            os.sched_setscheduler(self.pid, policy, os.sched_getparam(0))
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, self.pid, os.nice(0) + humble * LOW_PRIORITY)
        weakref.finalize(self, self._notices.close)  # not before, since any thread may be sending on it
        self.answers = Blocks(writable=True)  # no other worker ever maps these
        self.cause: Cause | None = None  # none while it lives
        self.detail = ""
        self.ended_at = self.held_until = 0.0  # when it was killed; when it was last seen loading
        self.bare_bytes = self.loaded_bytes = 0  # its memory with no model, and after the latest load
        self._lock = threading.Lock()
        self._sharing = threading.Lock()
        self._shared: set[int] = set()
        self._numbers = itertools.count(1)

    def connect(self) -> tuple[int, Wire]:
        """Pipes to a new thread in the worker, and their number. If it has died, their first use says so."""
        with ExitStack() as undo:
            try:
                theirs = _pipe(undo)
                ours = _pipe(undo)
            except OSError as error:
                raise Unavailable(f"a worker cannot be reached: {error.strerror}") from None
            self._notify(wire.LINK, number := next(self._numbers), descriptors=(theirs[0], ours[1]))
            undo.pop_all()
        os.close(theirs[0])
        os.close(ours[1])
        return number, Wire(ours[0], theirs[1])

    def share(self, block: Block) -> None:
        if block.number not in self._shared:
            with self._sharing:
                if block.number not in self._shared:
                    self._notify(wire.BLOCK, block.number, block.writable, [block.descriptor])
                    self._shared.add(block.number)

    def drop(self, numbers: list[int]) -> None:
        """Never blocks. Blocks of which the worker could not be told stay mapped there until it ends."""
        for number in self._shared.intersection(numbers):
            self._shared.discard(number)
            self._notify(wire.DROP, number, flags=socket.MSG_DONTWAIT)

    def cancel(self, link: int, run: int) -> None:
        """Never blocks."""
        self._notify(wire.CANCEL, link, run, flags=socket.MSG_DONTWAIT)

    def memory(self) -> int:
        return 0 if self.cause else private_bytes(self.pid)

    def kill(self, cause: Cause, detail: str = "") -> None:
        """Never blocks. The first cause stands."""
        with self._lock:
            if not self.cause:
                self.cause, self.detail, self.ended_at = cause, detail, time.monotonic()
                self._process.kill()

    def wait(self) -> Cause:
        """For when one of its pipes has closed. A process that is already exiting keeps its own status."""
        self._process.kill()
        return self.outlive()

    def outlive(self) -> Cause:
        """Returns once it has exited."""
        status = self._process.wait()
        with self._lock:
            if not self.cause:
                self.detail = (signal.strsignal(-status) or "") if status < 0 else f"exit status {status}"
                self.cause = Cause.KILLED if -status in (signal.SIGKILL, signal.SIGTERM) else Cause.CRASH
            assert self._process.stdin
            self._process.stdin.close()
            return self.cause

    def _notify(
        self, kind: int, number: int, value: int = 0, descriptors: Sequence[int] = (), flags: int = 0
    ) -> None:
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", descriptors))] if descriptors else []
        try:
            self._notices.sendmsg([wire.NOTICE.pack(kind, number, value)], rights, flags)
        except OSError as error:
            if rights and not isinstance(error, ConnectionError):  # a call would wait for it for ever
                self.kill(Cause.CRASH, f"it cannot be reached: {error.strerror}")


def _pipe(undo: ExitStack) -> tuple[int, int]:
    ends = os.pipe()
    for end in ends:
        undo.callback(os.close, end)
    return ends
