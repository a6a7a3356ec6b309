"""OpenVINO on the CPU. Imported only when a graph needs it."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import openvino

from narrowcast.engines.arrays import BFLOAT16, dense
from narrowcast.engines.base import Execution, Graph, Predictor
from narrowcast.engines.failures import load_failure, run_failure
from narrowcast.engines.layers import Layer, is_heavy, summarize
from narrowcast.engines.mapped import drop_mapped_pages
from narrowcast.tensors import Array, Tensors

_AS_TYPED = {
    # The default is bf16 wherever the CPU has it, and any named precision overrides the graph's types.
    "INFERENCE_PRECISION_HINT": "dynamic",
    # By default, activations that meet 8-bit weights are quantized too.
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
}
_PRECISIONS = {"bf16": "bf16", "f16": "fp16", "i8": "int8", "u8": "int8"}
# The binding itself. Its Python wrapper inspects and converts every argument, which doubles a small run.
_Request = openvino._pyopenvino.InferRequest


@cache
def _core() -> Any:
    return openvino.Core()


def cpu_predictors(graph: Graph, threads: int, count: int = 1) -> list[Predictor]:
    """`count` predictors that share one compiled model and keep `threads` cores busy between them."""
    config = {"NUM_STREAMS": count, "INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
    try:
        model = _core().read_model(graph.path)
        # A port can carry several tensor names, but these two always hold the graph's own.
        inputs = [parameter.friendly_name for parameter in model.get_parameters()]
        outputs = [result.friendly_name.rpartition("/sink_port_")[0] for result in model.get_results()]
        compiled = _core().compile_model(model, "CPU", _AS_TYPED | config)
        del model
        return [
            _RequestPredictor(graph.path, compiled, inputs, outputs, shared=count > 1) for _ in range(count)
        ]
    except Exception as error:
        raise load_failure(error, graph.plan.engine) from None


class _Port:
    def __init__(self, name: str, port: Any) -> None:
        self.name = name
        self._type = port.element_type
        self._label = self._type.to_dtype()  # to OpenVINO, bf16 arrays are float16 with the same bits
        self.dtype = BFLOAT16 if self._type == openvino.Type.bf16 else self._label

    def tensor(self, array: Array) -> Any:
        """Shares the array's memory, and keeps it alive. This constructor checks no type."""
        if array.dtype != self.dtype:
            raise TypeError(f"{self.name!r} is {array.dtype}, and the model takes {self.dtype}")
        return openvino.Tensor(dense(array).view(self._label), array.shape, self._type)


class _RequestPredictor(Predictor):
    def __init__(
        self, path: Path, compiled: Any, inputs: list[str], outputs: list[str], *, shared: bool
    ) -> None:
        self._path = path
        self._compiled = compiled
        self._request = compiled.create_infer_request()
        self._shared = shared
        self._inputs = [_Port(name, port) for name, port in zip(inputs, compiled.inputs, strict=True)]
        self._outputs = [_Port(name, port) for name, port in zip(outputs, compiled.outputs, strict=True)]

    def run(self, feeds: Tensors) -> Tensors:
        request = self._request
        try:
            tensors = {index: port.tensor(feeds[port.name]) for index, port in enumerate(self._inputs)}
            if self._shared:
                # A direct call would use the stream of the calling thread, which another may be using.
                _Request.start_async(request, tensors, None)
                request.wait()
                results = [tensor.data.copy() for tensor in request.output_tensors]
            else:
                results = _Request.infer(request, tensors, False, False).values()
        except Exception as error:
            raise run_failure(error, feeds) from None
        return {port.name: array.view(port.dtype) for port, array in zip(self._outputs, results, strict=True)}

    def warm_up(self, feeds: Tensors, batch_limit: int) -> None:
        self.run(feeds)  # by now the weights are repacked, and the file's own copy would double their cost
        drop_mapped_pages(self._path.parent)

    def execution(self) -> Execution:
        import onnx_ir as ir

        # OpenVINO renames a node that gives one of the model's outputs after that output.
        outputs = ir.load(self._path).graph.outputs
        renamed = {value.name: node.name for value in outputs if (node := value.producer())}
        return summarize(_layers(self._compiled.get_runtime_model(), renamed))

    def close(self) -> None:
        self._request = self._compiled = None
        self._inputs, self._outputs = [], []  # even a port's type holds the whole model


def _layers(runtime_model: Any, renamed: dict[str | None, str | None]) -> Iterator[Layer]:
    for operation in runtime_model.get_ordered_ops():
        facts = operation.get_rt_info()
        kind = facts["layerType"].astype(str)
        precision = _PRECISIONS.get(facts["runtimePrecision"].astype(str), "fp32")
        if precision == "int8" and not is_heavy(kind):
            continue  # booleans are bytes here too
        names = facts["originalLayersNames"].astype(str).split(",")
        # The parts into which it splits a node, such as a Conv and its bias, get a suffix.
        names = [name.removesuffix("/WithoutBiases") for name in names]
        yield Layer([renamed.get(name) or name for name in names], kind, precision)
