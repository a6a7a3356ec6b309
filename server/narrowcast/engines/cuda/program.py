"""A graph on one GPU, run on tensors that are already there."""

from functools import cached_property
from typing import Any

from narrowcast.engines.base import Execution
from narrowcast.engines.cuda.capture import GraphRecorder
from narrowcast.engines.cuda.sessions import LOADING, Sessions
from narrowcast.engines.cuda.stream import CudaStream
from narrowcast.engines.cuda.tensorrt import TENSORRT
from narrowcast.engines.ort_binding import run_bound
from narrowcast.engines.stream_predictor import StreamPredictor
from narrowcast.engines.streams import DeviceTensors, Program, Recorder, Stream

# Recording copies the weights, and a model this large spends its time on arithmetic, not on launches.
_LARGEST_RECORDED_BYTES = 1 << 30


class CudaProgram(Program):
    """One session, and so one copy of the weights, for all of a variant's predictors on one GPU."""

    records_any_shape = True

    def __init__(self, sessions: Sessions, session: Any) -> None:
        self._sessions = sessions
        self._session = session
        self._place = ("cuda", sessions.place)

    def launch(self, stream: Stream, inputs: DeviceTensors) -> DeviceTensors:
        assert isinstance(stream, CudaStream)
        options = stream.launch_options
        options.terminate = False
        stream.record().synchronize()  # the session computes on other streams, and waits for them itself
        return self._sessions.attempt(lambda: run_bound(self._session, self._place, inputs, options))

    def recorder(self, stream: Stream) -> Recorder | None:
        assert isinstance(stream, CudaStream)
        return None if self._obstacle else GraphRecorder(self._sessions, stream, self._weight_bytes)

    def execution(self) -> Execution:
        return self._sessions.execution(self._session, self._obstacle)

    @cached_property
    def _weight_bytes(self) -> int:
        path = self._sessions.graph.path
        return sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))

    @cached_property
    def _obstacle(self) -> str:
        """Why it is not recorded, or nothing."""
        plan, session = self._sessions.graph.plan, self._session
        if plan.engine == TENSORRT:
            return "TensorRT runs it"
        if plan.replay_obstacle:
            return plan.replay_obstacle
        if self._weight_bytes > _LARGEST_RECORDED_BYTES:
            return f"it has over {_LARGEST_RECORDED_BYTES >> 30} GiB of weights"
        if on_cpu := self._sessions.work_on_cpu(session):
            return f"node {on_cpu[0]!r} runs on the CPU"
        ports = (*session.get_input_memory_infos(), *session.get_output_memory_infos())
        return "" if all(port.name == "Cuda" for port in ports) else "an input or an output is on the host"


class CudaPredictor(StreamPredictor):
    def close(self) -> None:
        with LOADING:
            super().close()
