"""What the server and its child processes ask of the kernel."""

import fcntl
import os
import resource
import signal
import sys
from contextlib import suppress
from io import FileIO
from pathlib import Path

LOW_PRIORITY = 10  # niceness above the server's own: about a tenth of a core that both want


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
    try:
        with FileIO(f"/proc/{pid}/statm") as file:
            _, resident, shared, *_ = file.read(256).split()
    except (OSError, ValueError):
        return 0
    return (int(resident) - int(shared)) * resource.getpagesize()
