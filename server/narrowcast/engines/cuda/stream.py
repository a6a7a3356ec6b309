"""A CuPy stream, with its device and pinned memory."""

import cupy
import numpy as np
from cupy.cuda import runtime

from narrowcast.engines.cuda.budget import Budget
from narrowcast.engines.cuda.pinned import SMALLEST_PINNED, pinned_bytes
from narrowcast.engines.ort import run_options
from narrowcast.engines.streams import Buffer, Event, Stream
from narrowcast.tensors import Array


class CudaStream(Stream):
    """Allocates outside CuPy's pools, so that a closed predictor's memory goes back to the driver."""

    def __init__(self, place: int, budget: Budget | None) -> None:
        cupy.cuda.Device(place).use()  # for this thread, which is the predictor's own
        self._budget = budget
        self.cupy = cupy.cuda.Stream(non_blocking=True)
        self.handle: int = self.cupy.ptr
        self.launch_options = run_options()

    def allocate(self, size: int) -> Buffer:
        lease = self._budget.take(size) if self._budget else None
        memory = cupy.cuda.Memory(size)
        return Buffer(memory.ptr, (memory, lease))

    def allocate_host(self, size: int) -> Array:
        return np.frombuffer(pinned_bytes(size), np.uint8, size)

    def reaches(self, array: Array) -> bool:
        return bool(
            array.nbytes >= SMALLEST_PINNED
            and runtime.pointerGetAttributes(array.ctypes.data).type == runtime.memoryTypeHost
        )

    def copy_on_device(self, target: int, source: int, size: int) -> None:
        # The driver tells the direction from the addresses.
        runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, self.handle)

    copy_to_device = copy_to_host = copy_on_device

    def cancel(self) -> None:
        self.launch_options.terminate = True

    def record(self) -> Event:
        event: Event = self.cupy.record(cupy.cuda.Event(disable_timing=True))
        return event
