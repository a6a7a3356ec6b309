"""Divides --gpu-memory. onnxruntime caps each arena by itself, and cannot cap their sum."""

import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import onnxruntime

from narrowcast.engines.cuda.driver import PROVIDER, trial_model
from narrowcast.engines.failures import device_failure
from narrowcast.engines.gate import Gate
from narrowcast.engines.ort import FATAL_ONLY, run_options
from narrowcast.errors import Exhausted

_GROW_AS_REQUESTED = 1  # doubling would strand up to half of the cap
_DEFAULT = -1
_T = TypeVar("_T")


class Budget:
    """One GPU's cap. Three quarters go to one arena that every model shares. The rest is for buffers, and
    for the arenas of CUDA graphs, which must be their own: a graph goes on using memory that it has freed.
    """

    def __init__(self, place: int, limit: int) -> None:
        self.recording_bytes = limit // 16  # the most for one predictor's graphs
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
        # onnxruntime shrinks an arena only at the end of some run.
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = FATAL_ONLY, 1
        options.add_session_config_entry("session.use_env_allocators", "1")
        self._trimmer = onnxruntime.InferenceSession(
            trial_model(), options, [(PROVIDER, {"device_id": str(place)})], enable_fallback=False
        )
        self._shrinking = run_options(**{"memory.enable_memory_arena_shrinkage": f"gpu:{place}"})
        self._runs = Gate()

    def with_room(self, run: Callable[[], _T]) -> _T:
        """The shared arena's blocks never merge, so it can be full of small free ones. A run that finds no
        room has a second try, alone, after they have been given back.
        """
        try:
            with self._runs.shared():
                return run()
        except Exception as error:
            if not isinstance(device_failure(error), Exhausted):
                raise
        with self._runs.alone():
            self.trim()
            return run()

    def trim(self) -> None:
        self._trimmer.run(None, {"x": np.empty(0, np.float32)}, self._shrinking)  # it needs no memory itself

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
