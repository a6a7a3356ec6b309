"""Records runs of an onnxruntime session as CUDA graphs.

onnxruntime can record too, but only while no other thread of the process touches a GPU, and it does not
show what it has recorded.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from cuda.bindings import runtime as cudart
from cupy.cuda import runtime

from narrowcast.engines.cuda.sessions import LOADING, Sessions
from narrowcast.engines.cuda.stream import CudaStream
from narrowcast.engines.failures import device_failure
from narrowcast.engines.ort import run_options
from narrowcast.engines.ort_binding import bind
from narrowcast.engines.streams import DeviceTensors, Replay
from narrowcast.errors import Exhausted, Refused, Unavailable

_PATIENCE = 0.02  # seconds: enough for another predictor's capture, but not for a load
_FIRST_SCRATCH = 16 << 20
_Kind = cudart.cudaGraphNodeType
# cuBLAS allocates its workspace inside the graph.
_ON_THE_GPU = (
    *(_Kind.cudaGraphNodeTypeKernel, _Kind.cudaGraphNodeTypeMemset, _Kind.cudaGraphNodeTypeEmpty),
    *(_Kind.cudaGraphNodeTypeMemAlloc, _Kind.cudaGraphNodeTypeMemFree),
)


class _Arena(NamedTuple):
    """A session that only records. Its graphs go on using memory that it has freed, so it shares none."""

    session: Any
    size: int  # under a cap, and otherwise 0
    lease: object


class GraphRecorder:
    """Used on its stream's thread. Under a cap its arena starts small, and doubles when a shape needs it."""

    def __init__(self, sessions: Sessions, stream: CudaStream, weight_bytes: int) -> None:
        self._sessions, self._stream, self._weight_bytes = sessions, stream, weight_bytes
        self._arena: _Arena | None = None
        self._queue_only = run_options(disable_synchronize_execution_providers="1")

    def __call__(self, inputs: DeviceTensors, outputs: DeviceTensors) -> Replay:
        budget = self._sessions.budget
        if self._arena is None:
            self._open(self._weight_bytes + _FIRST_SCRATCH if budget else 0)
        while True:
            assert self._arena
            size = self._arena.size
            try:
                return self._record(self._arena, inputs, outputs)
            except Exception as error:
                may_grow = budget and size < budget.recording_bytes
                if not (budget and may_grow and isinstance(device_failure(error), Exhausted)):
                    raise
            self._stream.record().synchronize()
            self._open(min(2 * size, budget.recording_bytes))

    def _open(self, size: int) -> None:
        """The graphs of an arena that is replaced keep it alive."""
        budget = self._sessions.budget
        with _between_loads():
            lease = budget.take(size, leaving=budget.recording_bytes) if budget else None
            self._arena = _Arena(self._sessions.recording(self._stream.handle, size), size, lease)

    def _record(self, arena: _Arena, inputs: DeviceTensors, outputs: DeviceTensors) -> Replay:
        binding = bind(arena.session, ("cuda", self._sessions.place), inputs, outputs)
        stream = self._stream.cupy
        # A capture can neither plan nor allocate. The first run grows the arena, and only the second finds
        # it as the capture will.
        for _ in range(2):
            arena.session.run_with_iobinding(binding, self._queue_only)
        with _between_loads():
            stream.begin_capture(runtime.streamCaptureModeThreadLocal)
            try:
                arena.session.run_with_iobinding(binding, self._queue_only)
            finally:
                graph = stream.end_capture()
        _require_gpu_only(graph.graph)

        def replay(_in_use: object = arena) -> None:
            graph.launch(stream)

        return replay


@contextmanager
def _between_loads() -> Iterator[None]:
    if not LOADING.acquire(timeout=_PATIENCE):
        raise Unavailable("a model is being loaded")
    try:
        yield
    finally:
        LOADING.release()


def _require_gpu_only(graph: int) -> None:
    """If the host learnt nothing during the run, then no value can have changed what it launched."""
    count = _checked(cudart.cudaGraphGetNodes(graph, 0))[1]
    for node in _checked(cudart.cudaGraphGetNodes(graph, count))[0] if count else ():
        (kind,) = _checked(cudart.cudaGraphNodeGetType(node))
        if kind == _Kind.cudaGraphNodeTypeMemcpy:
            (copy,) = _checked(cudart.cudaGraphMemcpyNodeGetParams(node))
            ends = (runtime.pointerGetAttributes(int(end.ptr)).type for end in (copy.srcPtr, copy.dstPtr))
            if any(end != runtime.memoryTypeDevice for end in ends):
                raise Refused("it copies between the host and the GPU in the midst of a run")
        elif kind not in _ON_THE_GPU:
            raise Refused(f"its run holds work that is not the GPU's ({kind.name})")


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if status := int(result[0]):
        raise runtime.CUDARuntimeError(status)
    return result[1:]
