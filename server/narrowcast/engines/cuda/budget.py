"""Divides --gpu-memory. onnxruntime caps each arena by itself, and cannot cap their sum."""

import threading
import weakref

import onnxruntime

from narrowcast.engines.cuda.driver import PROVIDER
from narrowcast.errors import Exhausted

_GROW_AS_REQUESTED = 1  # doubling would strand up to half of the cap
_DEFAULT = -1


class Budget:
    """One GPU's cap. Three quarters go to one arena that every model shares. The rest is for buffers, and
    for the arenas of CUDA graphs, which must be their own: a graph goes on using memory that it has freed.
    """

    def __init__(self, place: int, limit: int) -> None:
        self.recording_bytes = limit // 16
        self.workspace_bytes = limit // 8
        self._limit = limit
        self._left = limit // 4
        self._lock = threading.RLock()  # a collection can give memory back in the middle of `take`
        arena = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR
        onnxruntime.create_and_register_allocator_v2(
            PROVIDER,
            onnxruntime.OrtMemoryInfo("Cuda", arena, place, onnxruntime.OrtMemType.DEFAULT),
            {"device_id": str(place)},
            onnxruntime.OrtArenaCfg(limit - self._left, _GROW_AS_REQUESTED, _DEFAULT, _DEFAULT),
        )

    def take(self, size: int, *, leaving: int = 0) -> object:
        """The bytes stay taken for as long as the result lives."""
        with self._lock:
            if size + leaving > self._left:
                raise Exhausted(f"{size} more bytes do not fit in the {self._limit} that --gpu-memory allows")
            self._left -= size
        lease = _Lease()
        weakref.finalize(lease, self._give_back, size)
        return lease

    def _give_back(self, size: int) -> None:
        with self._lock:
            self._left += size


class _Lease:
    pass
