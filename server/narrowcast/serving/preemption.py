"""Under load, keeps this process's threads from interrupting each other.

On Linux a thread that wakes takes the core at once, so each arriving request interrupts the batch that is
running, and empties its caches. Under SCHED_BATCH it waits its turn. That would slow a lone request on a busy
machine, so it holds only while requests are queueing anyway.
"""

import os
import sys
import time
from contextlib import suppress
from glob import glob

_CALM = 0.5  # seconds without a shared batch


class Preemption:
    """Leaves alone a policy that the operator chose."""

    def __init__(self) -> None:
        self.crowded_at = -_CALM  # when requests last shared a batch, on time.monotonic()
        self._ours = sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER
        self._patient = False

    def adjust(self) -> None:
        """Call it several times a second. New threads inherit the policy."""
        crowded = time.monotonic() - self.crowded_at < _CALM
        if self._ours and crowded != self._patient:
            self._patient, policy = crowded, os.SCHED_BATCH if crowded else os.SCHED_OTHER
            for thread in glob("*", root_dir="/proc/self/task"):
                with suppress(OSError):  # it has ended, or a sandbox forbids this
                    os.sched_setscheduler(int(thread), policy, os.sched_param(0))


PREEMPTION = Preemption()  # a process has one, whatever its devices
