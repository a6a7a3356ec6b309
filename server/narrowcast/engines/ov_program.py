"""A graph compiled by OpenVINO, which is thrown away when a run fails.

A failed run leaves some nodes sized for its own inputs, while they go on believing in the last good ones. The
next run of those shapes then fails too, or reads past its buffers.

OpenVINO keeps the kernels that it makes for each shape, so those caches are bounded here too.
"""

import os
import threading
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import openvino

from narrowcast.engines.mapped import drop_mapped_pages
from narrowcast.memory import return_free_memory

_AS_TYPED = {
    # The default is bf16 wherever the CPU has it, and any named precision overrides the graph's types.
    "INFERENCE_PRECISION_HINT": "dynamic",
    # By default, activations that meet 8-bit weights are quantized too.
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
}
_KNOWN_SHAPES = 4096
# Kernels of each kind that a predictor keeps. Most are under 0.3 MiB, but one that multiplies two activations
# outside a fused attention takes 0.8 MiB. A graph with such a product gets the smaller cache once it has met
# that many shapes, since only a compiled graph tells.
_KERNELS, _LARGE_KERNELS, _FEW_SHAPES = 512, 96, 48

Shapes = tuple[tuple[int, ...], ...]  # of the inputs, in order


@cache
def _core() -> Any:
    # oneDNN would keep another 1,024 kernels, which outlive their graphs.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "0")
    return openvino.Core()


def _output_name(result: Any) -> str:
    return str(result.friendly_name.rpartition("/sink_port_")[0])


def _kind(layer: Any) -> str:
    return str(layer.get_rt_info()["layerType"].astype(str))


class Compiled:
    """With a request for each predictor."""

    def __init__(self, path: Path, threads: int, count: int, kernels: int) -> None:
        model = _core().read_model(path)
        # A port can carry several tensor names, but these two always hold the graph's own.
        self.inputs = [parameter.friendly_name for parameter in model.get_parameters()]
        self.outputs = [_output_name(result) for result in model.get_results()]
        # With no stream at all, it runs on the calling thread alone.
        streams = 0 if threads == 1 else count
        config = {"NUM_STREAMS": streams, "INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
        config["CPU_RUNTIME_CACHE_CAPACITY"] = kernels
        self.model = _core().compile_model(model, "CPU", _AS_TYPED | config)
        runtime_model = self.model.get_runtime_model()
        self.has_large_kernels = any(_kind(layer) == "MatMul" for layer in runtime_model.get_ops())
        for result in runtime_model.get_results():
            name, source = _output_name(result), result.input_value(0).get_node()
            # With no layer between the two, the output can go on pointing at an earlier run's input.
            if _kind(source) == "Input" and name in self.outputs and name not in self.inputs:
                raise RuntimeError(f"it would not write the output {name!r}, which equals an input")
        self.requests = [self.model.create_infer_request() for _ in range(count)]
        # A direct call would use the stream of the calling thread, which another may be using. And where
        # OpenVINO has settled on one stream of one thread, it would hide an error and repeat the last answer.
        self.direct = count == 1 and self.model.get_property("INFERENCE_NUM_THREADS") != 1
        self.failed: set[int] = set()  # the requests whose run has failed

    def failures(self) -> set[int]:
        """Brought up to date with those whose own threads have yet to hear of it."""
        for index, request in enumerate(self.requests if len(self.requests) > 1 else ()):
            try:
                request.wait_for(0)
            except RuntimeError:
                self.failed.add(index)
        return self.failed


class Program:
    """Thread-safe. Shared by the predictors of a variant."""

    def __init__(self, path: Path, threads: int, count: int) -> None:
        self._path, self._threads, self._count, self._kernels = path, threads, count, _KERNELS
        self._lock = threading.Lock()
        self.compiled = Compiled(path, threads, count, self._kernels)
        self._first_shapes: set[Shapes] = set()
        self._screen: Callable[[Shapes], str] | None = None

    def ready_for(self, shapes: Shapes) -> Compiled:
        """Compiling is slow, so after one failure, shapes that cannot fit are refused without a run."""
        with self._lock:
            if self.compiled.failed and self._screen is None:
                self._screen = _screen(self._path)
            if self._screen and (cause := self._screen(shapes)):
                raise RuntimeError(cause)
            if self._outgrows_cache(shapes) or self.compiled.failed:
                self.compiled = Compiled(self._path, self._threads, self._count, self._kernels)
                drop_mapped_pages(self._path.parent)
                return_free_memory()
            return self.compiled

    def _outgrows_cache(self, shapes: Shapes) -> bool:
        if len(self._first_shapes) == _FEW_SHAPES:
            return False
        self._first_shapes.add(shapes)
        if len(self._first_shapes) == _FEW_SHAPES and self.compiled.has_large_kernels:
            self._kernels = _LARGE_KERNELS
            return True
        return False


def _screen(path: Path) -> Callable[[Shapes], str]:
    """Gives the reason why the graph cannot take those shapes, if it can tell without the values."""
    model = _core().read_model(path)
    # Its shape inference, unlike its kernel, leaves in place an axis that cannot be squeezed.
    squeezes = [node for node in model.get_ops() if node.get_type_name() == "Squeeze"]
    ranks = [node.get_output_partial_shape(0).rank for node in squeezes]

    @lru_cache(_KNOWN_SHAPES)
    def obstacle(shapes: Shapes) -> str:
        try:
            model.reshape(dict(enumerate(map(list, shapes))))
        except RuntimeError as error:
            return str(error)
        for node, rank in zip(squeezes, ranks, strict=True):
            if not rank.compatible(node.get_output_partial_shape(0).rank):
                return f"Squeeze {node.friendly_name!r} meets an axis whose size is not 1"
        return ""

    return obstacle
