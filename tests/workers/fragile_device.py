"""A plug-in that computes as the CPU does, unless a row of `x` starts with one of these numbers."""

import ctypes
import os
import signal
import time
from pathlib import Path

from narrowcast.engines.cpu import CpuDevice
from narrowcast.engines.wrapper import Wrapper
from narrowcast.errors import DeviceLost, Refused

SEGFAULT, ABORT, EXIT, KILL, LOSE_DEVICE, HANG, HOLD, CRASH_BELOW_FP32, HOLD_THE_LOCK = range(9001, 9010)


def folder():
    return Path(os.environ["FRAGILE_FOLDER"])


class Fragile(Wrapper):
    def __init__(self, inner, precision):
        super().__init__(inner)
        self._precision = precision

    def run(self, feeds):
        asked = set(feeds["x"][:, 0].tolist())
        if SEGFAULT in asked or (CRASH_BELOW_FP32 in asked and self._precision != "fp32"):
            ctypes.string_at(0)
        if ABORT in asked:
            os.abort()
        if EXIT in asked:
            os._exit(3)
        if KILL in asked:  # as the kernel does when memory runs out
            os.kill(os.getpid(), signal.SIGKILL)
        if LOSE_DEVICE in asked:
            raise DeviceLost("the chip has failed")
        if asked & {HANG, HOLD, HOLD_THE_LOCK}:
            (folder() / f"running-{os.getpid()}").touch()
        if HOLD_THE_LOCK in asked:
            ctypes.PyDLL(None).sleep(600)
        while HANG in asked or (HOLD in asked and (folder() / "hold").exists()):
            time.sleep(0.005)
        return self.inner.run(feeds)


class FragileDevice(CpuDevice):
    def __init__(self):
        if (folder() / "unplugged").exists():
            raise Refused("the chip is unplugged")
        super().__init__(1)

    def load_pool(self, graph, count=None):
        return [Fragile(one, graph.plan.precision) for one in super().load_pool(graph, count)]
