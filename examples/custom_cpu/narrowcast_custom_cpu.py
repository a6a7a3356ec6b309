"""An example asynchronous device. Its "hardware" is a thread for each stream, and onnxruntime computes.

Copies and runs really are queued, and its memory is apart from the host's buffers, so a pool that reads
too early or reuses a buffer too soon gets wrong answers here, as it would on a GPU.
"""

import ctypes
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from narrowcast.engines.base import Device, Execution, Graph, Predictor
from narrowcast.engines.ort import SessionPredictor, open_session, run_options, session_options
from narrowcast.engines.ort_binding import bind, can_bind, run_bound
from narrowcast.engines.stream_predictor import StreamPredictor
from narrowcast.engines.streams import Buffer, DeviceTensors, Program, Recorder, Replay, Stream
from narrowcast.errors import Refused
from narrowcast.tensors import Array

ARITHMETIC = {"Add", "BatchNormalization", "Conv", "Gemm", "GlobalAveragePool", "MatMul", "MaxPool", "Mul"}
ARITHMETIC |= {"ReduceMean", "Relu", "Softmax", "TopK"}
ANY_TYPE = {"Cast", "Concat", "Dropout", "Flatten", "Gather", "Identity", "Reshape", "Shape", "Transpose"}
PLACE = ("cpu", 0)


class CustomCpu(Device):
    slots = 2

    def supports(self, op: str, dtype: str, opset: int) -> bool:
        return op in ANY_TYPE or (op in ARITHMETIC and dtype in ("float", "float16"))

    def engines(self, precision: str) -> Sequence[str]:
        if precision not in ("fp32", "fp16"):
            raise Refused(f"{self.name} runs fp32 and fp16, not {precision}")
        return ("custom",)

    def native(self, precision: str) -> bool:
        return precision == "fp32"

    def load(self, graph: Graph) -> Predictor:
        return self.load_pool(graph, 1)[0]

    def load_pool(self, graph: Graph, count: int | None = None) -> list[Predictor]:
        session = open_session(graph, session_options(graph.plan, threads=1))
        program = SessionProgram(session)
        return [
            StreamPredictor(ThreadStream, program, graph.plan)
            if can_bind(session)
            else SessionPredictor(session, program.execution)
            for _ in range(count or self.slots)
        ]


class ThreadStream(Stream):
    def __init__(self) -> None:
        self._worker = ThreadPoolExecutor(1, "custom-cpu")
        self._queued: list[Future[Any]] = []

    def enqueue(self, work: Callable[..., Any], *arguments: Any) -> Future[Any]:
        self._queued.append(self._worker.submit(work, *arguments))
        return self._queued[-1]

    def allocate(self, size: int) -> Buffer:
        memory = np.full(size, 0xFF, np.uint8)  # NaN in every float type, to show up a missing copy
        return Buffer(memory.ctypes.data, memory)

    def allocate_host(self, size: int) -> Array:
        return np.full(size, 0xFF, np.uint8)

    def copy_on_device(self, target: int, source: int, size: int) -> None:
        self.enqueue(ctypes.memmove, target, source, size)

    copy_to_device = copy_to_host = copy_on_device

    def record(self) -> "ThreadEvent":
        marker = self.enqueue(lambda: None)
        earlier, self._queued = self._queued, []
        return ThreadEvent([marker, *earlier])  # the marker first: a failure surfaces once all is done

    def close(self) -> None:
        self._worker.shutdown()


class ThreadEvent:
    def __init__(self, work: list[Future[Any]]) -> None:
        self._work = work

    def synchronize(self) -> None:
        for future in self._work:
            future.result()


class SessionProgram(Program):
    records_any_shape = True

    def __init__(self, session: Any) -> None:
        self._session = session

    def launch(self, stream: Stream, inputs: DeviceTensors) -> DeviceTensors:
        assert isinstance(stream, ThreadStream)
        # The outputs' shapes are known only after the run, so this waits for it.
        outputs: DeviceTensors = stream.enqueue(run_bound, self._session, PLACE, inputs).result()
        return outputs

    def recorder(self, stream: Stream) -> Recorder | None:
        assert isinstance(stream, ThreadStream)
        named = {size for port in self._session.get_inputs() for size in port.shape if size is not None}
        sizes = [size for port in self._session.get_outputs() for size in port.shape]
        if not all(isinstance(size, int) or size in named for size in sizes):
            return None  # an output's shape may follow the values, as with TopK's k

        def record(inputs: DeviceTensors, outputs: DeviceTensors) -> Replay:
            binding, options = bind(self._session, PLACE, inputs, outputs), run_options()

            def replay() -> None:
                stream.enqueue(self._session.run_with_iobinding, binding, options)

            return replay

        return record

    def execution(self) -> Execution:
        return Execution(widened=True)  # onnxruntime computes fp16 in fp32 on a CPU
