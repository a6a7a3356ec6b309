"""OpenVINO on the CPU. Imported only when a graph needs it."""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import openvino

from narrowcast.engines.arrays import BFLOAT16, dense
from narrowcast.engines.base import Execution, Graph, Predictor
from narrowcast.engines.failures import load_failure, run_failure
from narrowcast.engines.layers import Layer, is_heavy, summarize
from narrowcast.engines.mapped import drop_mapped_pages
from narrowcast.engines.ov_program import Program, Shapes
from narrowcast.errors import Exhausted
from narrowcast.tensors import Array, Tensors

_LATE_SECONDS = 1.0
_PRECISIONS = {"bf16": "bf16", "f16": "fp16", "i8": "int8", "u8": "int8"}
# The binding itself. Its Python wrapper inspects and converts every argument, which doubles a small run.
_Request = openvino._pyopenvino.InferRequest


def cpu_predictors(graph: Graph, threads: int, count: int = 1) -> list[Predictor]:
    """`count` predictors that share one compiled model and keep `threads` cores busy between them."""
    try:
        program = Program(graph.path, threads, count)
    except Exception as error:
        raise load_failure(error, graph.plan.engine) from None
    return [_RequestPredictor(graph.path, program, index) for index in range(count)]


class _Port:
    def __init__(self, name: str, port: Any) -> None:
        self.name = name
        # By name, since the port's own type would keep the whole model in memory.
        self._type = getattr(openvino.Type, port.element_type.get_type_name())
        self._label = self._type.to_dtype()  # to OpenVINO, bf16 arrays are float16 with the same bits
        self.dtype = BFLOAT16 if self._type == openvino.Type.bf16 else self._label

    def tensor(self, array: Array) -> Any:
        """Shares the array's memory, and keeps it alive. This constructor checks no type."""
        if array.dtype != self.dtype:
            raise TypeError(f"{self.name!r} is {array.dtype}, and the model takes {self.dtype}")
        if not array.size:  # it would skip the ops that read it, and hand back the last run's results
            raise ValueError(f"{self.name!r} is empty")
        return openvino.Tensor(dense(array).view(self._label), array.shape, self._type)


class _RequestPredictor(Predictor):
    def __init__(self, path: Path, program: Program, index: int) -> None:
        self._path, self._program, self._index = path, program, index
        self._running: tuple[Any, float] | None = None  # a request, and since when
        compiled = program.compiled
        self._inputs = [_Port(*port) for port in zip(compiled.inputs, compiled.model.inputs, strict=True)]
        self._outputs = [_Port(*port) for port in zip(compiled.outputs, compiled.model.outputs, strict=True)]

    def run(self, feeds: Tensors) -> Tensors:
        try:
            tensors = {index: port.tensor(feeds[port.name]) for index, port in enumerate(self._inputs)}
            shapes = tuple([feeds[port.name].shape for port in self._inputs])
            results = self._infer(tensors, shapes)
        except Exception as error:
            # The traceback would hold the spoilt graph for as long as anything holds the error.
            raise run_failure(error.with_traceback(None), feeds) from None
        return {port.name: array.view(port.dtype) for port, array in zip(self._outputs, results, strict=True)}

    def _infer(self, tensors: dict[int, Any], shapes: Shapes) -> Iterable[Array]:
        """Another predictor's failure can spoil a run, whether it then fails or not."""
        for last in (False, False, True):
            compiled = self._program.ready_for(shapes)
            self._running = compiled.requests[self._index], time.monotonic()
            try:
                results = _results(self._running[0], tensors, direct=compiled.direct)
            except RuntimeError:
                compiled.failed.add(self._index)
                if last or len(compiled.failures()) == 1:
                    raise
            else:
                if not compiled.failures():
                    return results
            finally:
                self._running = None
        raise Exhausted("other requests kept failing in the engine; try again")

    def cancel(self) -> None:
        # A run that is cut short spoils the graph, and one that is merely late is not worth compiling again.
        if (running := self._running) and time.monotonic() - running[1] > _LATE_SECONDS:
            running[0].cancel()

    def warm_up(self, feeds: Tensors, batch_limit: int) -> None:
        self.run(feeds)  # by now the weights are repacked, and the file's own copy would double their cost
        drop_mapped_pages(self._path.parent)

    def execution(self) -> Execution:
        import onnx_ir as ir

        # OpenVINO renames a node that gives one of the model's outputs after that output.
        outputs = ir.load(self._path).graph.outputs
        renamed = {value.name: node.name for value in outputs if (node := value.producer())}
        return summarize(_layers(self._program.compiled.model.get_runtime_model(), renamed))

    def close(self) -> None:
        with suppress(AttributeError):
            del self._program


def _results(request: Any, tensors: dict[int, Any], *, direct: bool) -> Iterable[Array]:
    if direct:
        return list(_Request.infer(request, tensors, False, False).values())
    _Request.start_async(request, tensors, None)
    request.wait()
    return [tensor.data.copy() for tensor in request.output_tensors]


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
