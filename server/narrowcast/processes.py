"""What the server and its child processes ask of the kernel."""

import ctypes
import fcntl
import os
import resource
import signal
import sys
from contextlib import suppress
from pathlib import Path

LOW_PRIORITY = 10  # niceness above the server's own: about a tenth of a core that both want
_current_core = ctypes.PyDLL(None).sched_getcpu


def forbid_core_dumps() -> None:
    """A dump would put live inputs on a disk. Children inherit this."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):  # the kernel ignores the limit if it pipes dumps to a program
        Path("/proc/self/coredump_filter").write_text("0")


def die_with_parent() -> None:
    """The parent holds standard input open and never writes to it. The kernel itself sends the signal when
    that closes, so it works even while an engine holds the interpreter's lock.
    """
    with suppress(OSError):  # some sandboxes lack this
        fcntl.fcntl(sys.stdin, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(sys.stdin, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(sys.stdin, fcntl.F_SETFL, fcntl.fcntl(sys.stdin, fcntl.F_GETFL) | os.O_ASYNC)


def private_bytes(pid: int) -> int:
    """Resident memory that is neither a mapped file nor shared. Nothing, if the process has gone."""
    with suppress(OSError, ValueError):
        _, resident, shared, *_ = map(int, Path(f"/proc/{pid}/statm").read_bytes().split())
        return (resident - shared) * resource.getpagesize()
    return 0


def keep_to_this_core() -> int | None:
    """Keeps the calling thread where it is, until `let_roam`. Returns the core, unless that failed."""
    try:
        os.sched_setaffinity(0, [core := int(_current_core())])
    except (OSError, ValueError):
        return None
    return core


def let_roam() -> None:
    """Over the main thread's cores, which follow any change that an operator makes."""
    os.sched_setaffinity(0, os.sched_getaffinity(os.getpid()))
