"""Host memory that a GPU copies from by itself."""

import threading
import weakref
from collections import defaultdict
from typing import Any

import cupy
import numpy as np

from narrowcast.engines.buckets import bucket
from narrowcast.tensors import Array

SMALLEST_PINNED = 128 << 10  # gathering smaller inputs costs less than a transfer for each
_MOST_PINNED = 512 << 20


def pinned_bytes(size: int) -> Any:
    """An object with the buffer protocol."""
    return cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(size, cupy.cuda.runtime.hostAllocPortable), 0)


class PinnedInputs:
    """Thread-safe. Pinning takes longer than a copy, so blocks are kept for reuse.

    Pinned pages cannot be swapped out, so past a limit it hands out ordinary memory. CuPy's pool has none.
    """

    def __init__(self, place: int) -> None:
        self._place = place
        self._free: dict[int, list[Any]] = defaultdict(list)
        self._left = _MOST_PINNED
        self._lock = threading.Lock()

    def take(self, size: int) -> Array:
        capacity = bucket(size)
        block = self._block(capacity) if SMALLEST_PINNED <= size <= _MOST_PINNED else None
        if block is None:
            return np.empty(size, np.uint8)
        array = np.frombuffer(block, np.uint8, size)  # every view keeps this array alive
        weakref.finalize(array, self._free[capacity].append, block)
        return array

    def _block(self, capacity: int) -> Any:
        with self._lock:
            if self._free[capacity]:
                return self._free[capacity].pop()
            for other, blocks in list(self._free.items()):  # the sizes that traffic brings may have changed
                while blocks and self._left < capacity:
                    blocks.pop()
                    self._left += other
            if self._left < capacity:
                return None
            try:
                with cupy.cuda.Device(self._place):  # or this thread would make a context on GPU 0
                    block = pinned_bytes(capacity)
            except cupy.cuda.runtime.CUDARuntimeError:
                return None  # if the GPU is at fault, the run will say so
            self._left -= capacity
            return block
