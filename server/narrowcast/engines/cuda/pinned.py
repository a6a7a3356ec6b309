"""Host memory that a GPU copies from by itself."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import cupy
from cupy.cuda import runtime

from narrowcast.engines.cuda.sessions import LOADING
from narrowcast.tensors import Array

SMALLEST_PINNED = 128 << 10  # gathering smaller inputs costs less than a transfer for each
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every GPU


def pinned_bytes(size: int) -> Any:
    """An object with the buffer protocol."""
    return cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(size, runtime.hostAllocPortable), 0)


def pin(memory: Array, place: int) -> Callable[[], None] | None:
    """Pins bytes where they lie. What undoes that keeps them mapped until then."""
    if memory.nbytes < SMALLEST_PINNED:
        return None
    try:
        with cupy.cuda.Device(place):  # or this thread would make a context on GPU 0
            runtime.hostRegister(memory.ctypes.data, memory.nbytes, _PORTABLE)
    except runtime.CUDARuntimeError:
        return None  # inputs are then copied once more; if the GPU is at fault, the run will say so

    def unpin() -> None:
        with LOADING, suppress(runtime.CUDARuntimeError), cupy.cuda.Device(place):  # it may wait for the GPU
            runtime.hostUnregister(memory.ctypes.data)

    return unpin
