"""A graph compiled by OpenVINO, which is thrown away when a run fails.

A failed run leaves some nodes sized for its own inputs, while they go on believing in the last good ones. The
next run of those shapes then fails too, or reads past its buffers.
"""

import threading
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import openvino

_AS_TYPED = {
    # The default is bf16 wherever the CPU has it, and any named precision overrides the graph's types.
    "INFERENCE_PRECISION_HINT": "dynamic",
    # By default, activations that meet 8-bit weights are quantized too.
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
}
_KNOWN_SHAPES = 4096

Shapes = tuple[tuple[int, ...], ...]  # of the inputs, in order


@cache
def _core() -> Any:
    return openvino.Core()


class Compiled:
    """With a request for each predictor."""

    def __init__(self, path: Path, threads: int, count: int) -> None:
        model = _core().read_model(path)
        # A port can carry several tensor names, but these two always hold the graph's own.
        self.inputs = [parameter.friendly_name for parameter in model.get_parameters()]
        self.outputs = [result.friendly_name.rpartition("/sink_port_")[0] for result in model.get_results()]
        # With no stream at all, it runs on the calling thread alone.
        streams = 0 if threads == 1 else count
        config = {"NUM_STREAMS": streams, "INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
        self.model = _core().compile_model(model, "CPU", _AS_TYPED | config)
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
        self._terms = path, threads, count
        self._lock = threading.Lock()
        self.compiled = Compiled(*self._terms)
        self._screen: Callable[[Shapes], str] | None = None

    def ready_for(self, shapes: Shapes) -> Compiled:
        """Compiling is slow, so after one failure, shapes that cannot fit are refused without a run."""
        with self._lock:
            if self.compiled.failed and self._screen is None:
                self._screen = _screen(self._terms[0])
            if self._screen and (cause := self._screen(shapes)):
                raise RuntimeError(cause)
            if self.compiled.failed:
                self.compiled = Compiled(*self._terms)
            return self.compiled


def _screen(path: Path) -> Callable[[Shapes], str]:
    """Gives the reason why the graph cannot take those shapes, if it can tell without the values."""
    model = _core().read_model(path)

    @lru_cache(_KNOWN_SHAPES)
    def obstacle(shapes: Shapes) -> str:
        try:
            model.reshape(dict(enumerate(map(list, shapes))))
        except RuntimeError as error:
            return str(error)
        return ""

    return obstacle
