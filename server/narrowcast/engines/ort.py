"""onnxruntime sessions, and the predictor that runs one on host arrays."""

import ctypes
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from narrowcast.engines.arrays import BFLOAT16, dense
from narrowcast.engines.base import Execution, Graph, Predictor, RunPlan
from narrowcast.engines.cores import usable_cores
from narrowcast.engines.failures import load_failure, run_failure
from narrowcast.engines.guarded import guarded
from narrowcast.errors import Refused
from narrowcast.tensors import Array, Tensors

ENGINE = "onnxruntime"
CPU_PROVIDER = "CPUExecutionProvider"
ONNX_BFLOAT16 = 16
FATAL_ONLY = 4  # every error is raised too, and a caller's bad request must not fill the log


def runtime_version() -> str:
    return f"{ENGINE} {onnxruntime.__version__}"


def session_options(plan: RunPlan, threads: int, *, weights_in_arena: bool = False) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = FATAL_ONLY
    options.intra_op_num_threads = threads  # naming a count also stops it from pinning them to cores
    options.enable_mem_pattern = False  # it keeps a plan for every shape that it has ever seen
    if not plan.optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Workers spin between nodes, but not after the run, when the transport needs the cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if not weights_in_arena:  # outside it, a weight that has been repacked is really freed
        options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    if plan.precision == "fp32":  # by default, activations that meet quantized weights are quantized too
        options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    if plan.precision == "int8":  # its error is far below int8's own, and is measured with it
        options.add_session_config_entry("optimization.enable_gelu_approximation", "1")
    return options


def open_session(graph: Graph, options: Any, providers: Sequence[Any] | None = (CPU_PROVIDER,)) -> Any:
    """With `providers` None, the options must name them."""
    # On a CPU this fused kernel is slower than the Add and LayerNormalization that it replaces.
    unwanted = ["SkipLayerNormFusion"] if providers and providers[0] == CPU_PROVIDER else []
    try:
        return onnxruntime.InferenceSession(
            graph.path, options, providers, enable_fallback=False, disabled_optimizers=unwanted
        )
    except Exception as error:
        raise load_failure(error, graph.plan.engine) from None


def cpu_nodes(session: Any) -> tuple[str, ...]:
    parts = [part for part in session.get_provider_graph_assignment_info() if part.ep_name == CPU_PROVIDER]
    return tuple(node.name or node.op_type for part in parts for node in part.get_nodes())


def run_options(**entries: str) -> Any:
    options = onnxruntime.RunOptions()
    options.log_severity_level = FATAL_ONLY
    for key, value in entries.items():
        options.add_run_config_entry(key, value)
    return options


class SessionPredictor(Predictor):
    """A session is thread-safe, so the predictors of a variant share one, and with it the weights."""

    def __init__(self, session: Any, execution: Callable[[], Execution] = Execution, place: int = 0) -> None:
        self.place = place
        self._session = session
        self._execution: Callable[[], Execution] = execution
        self._options = run_options()
        self._names = [output.name for output in session.get_outputs()]
        self._gives_bf16 = any(output.type == "tensor(bfloat16)" for output in session.get_outputs())

    def run(self, feeds: Tensors) -> Tensors:
        self._options.terminate = False
        try:
            if self._gives_bf16:
                values = {name: _to_value(array) for name, array in feeds.items()}
                results = self._session.run_with_ort_values(self._names, values, self._options)
                outputs = [_to_array(value) for value in results]
            else:
                values = {
                    name: _to_value(array) if array.dtype == BFLOAT16 else dense(array)
                    for name, array in feeds.items()
                }
                outputs = self._session.run(self._names, values, self._options)
        except Exception as error:
            raise run_failure(error, feeds) from None
        return dict(zip(self._names, outputs, strict=False))

    def cancel(self) -> None:
        self._options.terminate = True

    def execution(self) -> Execution:
        return self._execution()

    def close(self) -> None:
        self._session, self._execution = None, Execution


def cpu_predictors(graph: Graph, threads: int, count: int = 1) -> list[Predictor]:
    """`count` predictors that keep `threads` cores busy between them."""

    def execution() -> Execution:
        from narrowcast.engines.ort_layers import cpu_execution

        return cpu_execution(graph)

    # Each calling thread works too, beside the session's own.
    session = open_session(graph, session_options(graph.plan, max(1, threads - count + 1)))
    return [SessionPredictor(session, execution) for _ in range(count)]


def reference(path: Path, *, tapped: bool = False) -> Predictor:
    """The model as it is, on the CPU: what every variant is measured against.

    A `tapped` model runs node by node in the file's order, or each tensor would wait for its tap to run last.
    """
    plan = RunPlan(engine=ENGINE, optimize=not tapped)
    try:
        return _reference(Graph(path, plan))
    except Refused as refusal:
        if "Could not find an implementation" not in str(refusal):
            raise
    # A model that was uploaded in bf16 has no kernels here until it is widened.
    from narrowcast.engines.cpu import CpuDevice
    from narrowcast.engines.staging import stage
    from narrowcast.graph.files import load_model

    with tempfile.TemporaryDirectory() as folder:
        graph = stage(load_model(path), CpuDevice(), plan, Path(folder))
        return guarded(_reference(graph), graph.plan)


def _reference(graph: Graph) -> Predictor:
    options = session_options(graph.plan, usable_cores())
    if not graph.plan.optimize:
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    return SessionPredictor(open_session(graph, options))


def _to_array(value: Any) -> Array:
    """A copy of an OrtValue in host memory."""
    if value.element_type() != ONNX_BFLOAT16:
        return np.array(value.numpy())
    array = np.empty(value.shape(), BFLOAT16)
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array


def _to_value(array: Array) -> Any:
    if array.dtype == BFLOAT16:
        bits = dense(array).view(np.uint16)
        return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, ONNX_BFLOAT16)
    if array.dtype == object:
        return _strings_value(array)
    return onnxruntime.OrtValue.ortvalue_from_numpy(dense(array))


def _strings_value(array: Array) -> Any:
    """Python can get an OrtValue of strings only as a model's output. Needed only beside bf16 outputs."""
    from onnx import TensorProto, helper, numpy_helper

    output = helper.make_tensor_value_info("text", TensorProto.STRING, array.shape)
    graph = helper.make_graph([], "strings", [], [output], [numpy_helper.from_array(array, "text")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    options = session_options(RunPlan(engine=ENGINE), threads=1)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, [CPU_PROVIDER])
    return session.run_with_ort_values(["text"], {})[0]
