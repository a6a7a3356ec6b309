"""Streams and buffers from CuPy, and CUDA graphs from onnxruntime."""

import contextlib
import itertools
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from narrowcast.engines.base import Execution
from narrowcast.engines.cuda.budget import Budget
from narrowcast.engines.cuda.sessions import Sessions
from narrowcast.engines.cuda.tensorrt import TENSORRT
from narrowcast.engines.ort import run_options
from narrowcast.engines.ort_binding import bind, run_bound
from narrowcast.engines.streams import Buffer, DeviceTensors, Event, Program, Recorder, Replay, Stream
from narrowcast.tensors import Array

# Recording copies the weights, and a model this large spends its time on arithmetic, not on launches.
_LARGEST_RECORDED_BYTES = 1 << 30


class CudaStream(Stream):
    """Allocates outside CuPy's pools, so that a closed predictor's memory goes back to the driver."""

    def __init__(self, place: int, budget: Budget | None) -> None:
        cupy.cuda.Device(place).use()  # for this thread, which is the predictor's own
        self._budget = budget
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self.handle: int = self._stream.ptr

    def allocate(self, size: int) -> Buffer:
        lease = self._budget.take(size) if self._budget else None
        memory = cupy.cuda.Memory(size)
        return Buffer(memory.ptr, (memory, lease))

    def allocate_host(self, size: int) -> Array:
        pinned = cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(size), 0)
        return np.frombuffer(pinned, np.uint8, size)

    def copy_on_device(self, target: int, source: int, size: int) -> None:
        # The driver tells the direction from the addresses.
        runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, self.handle)

    copy_to_device = copy_to_host = copy_on_device

    def record(self) -> Event:
        event: Event = self._stream.record(cupy.cuda.Event(disable_timing=True))
        return event


class CudaProgram(Program):
    """One session, and so one copy of the weights, for all of a variant's predictors on one GPU."""

    def __init__(self, sessions: Sessions, session: Any) -> None:
        self._sessions = sessions
        self._session = session
        self._place = ("cuda", sessions.place)

    def launch(self, stream: Stream, inputs: DeviceTensors) -> DeviceTensors:
        stream.record().synchronize()  # the session computes on other streams, and waits for them itself
        return run_bound(self._session, self._place, inputs)

    def recorder(self, stream: Stream) -> Recorder | None:
        if not isinstance(stream, CudaStream) or not self._worth_recording():
            return None
        budget = self._sessions.budget
        lease = budget.take(budget.recording_bytes, leaving=budget.recording_bytes) if budget else None
        # This is refused if the graph has control flow, or passes tensors between the CPU and the GPU.
        session = self._sessions.recording(stream.handle)
        numbers = itertools.count(1)

        def record(inputs: DeviceTensors, outputs: DeviceTensors) -> Replay:
            binding = bind(session, self._place, inputs, outputs)
            options = run_options(gpu_graph_id=str(next(numbers)))

            def replay(_lease: object = lease) -> None:
                session.run_with_iobinding(binding, options)

            try:
                replay()  # the first call with a new number runs as often as it takes to capture
            except Exception:
                with contextlib.suppress(runtime.CUDARuntimeError):  # a broken capture may still be open
                    runtime.streamEndCapture(stream.handle)
                raise
            return replay

        return record

    def execution(self) -> Execution:
        return self._sessions.execution(self._session)

    def _worth_recording(self) -> bool:
        graph, session = self._sessions.graph, self._session
        size = sum(file.stat().st_size for file in graph.path.parent.glob("*") if file.is_file())
        # A replay repeats only the GPU's work. An input read on the host, such as a shape, would be frozen.
        ports = (*session.get_input_memory_infos(), *session.get_output_memory_infos())
        on_gpu = all(port.name == "Cuda" for port in ports) and not session.get_overridable_initializers()
        return on_gpu and graph.plan.engine != TENSORRT and size <= _LARGEST_RECORDED_BYTES
