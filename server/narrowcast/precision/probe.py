"""Runs a model so as to see the shape of every request value, and all that is computed from shapes."""

from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import onnx_ir as ir

from narrowcast.engines.ort import reference
from narrowcast.graph.facts import Facts
from narrowcast.graph.files import load_model, save_model
from narrowcast.graph.rows import BATCH, Dims, request_values
from narrowcast.graph.walk import add_tap, inline_functions
from narrowcast.tensors import Array, Tensors


class Seen(NamedTuple):
    """Each list has an entry for each run."""

    shapes: dict[ir.Value, list[Dims]]
    arrays: dict[ir.Value, list[Array]]
    outputs: list[Tensors]


class Probe:
    """For a model whose inputs all have a free first axis."""

    def __init__(self, path: Path) -> None:
        model = load_model(path)
        inline_functions(model)
        for value in model.graph.inputs:
            assert value.shape is not None
            free = (
                dim if isinstance(dim, int) or dim.value else f"{value.name}.{i}"
                for i, dim in enumerate(value.shape)
            )
            value.shape = ir.Shape([BATCH, *list(free)[1:]])
        self.facts = facts = Facts(model)
        self._names = [value.name or "" for value in model.graph.outputs]
        self._held, self._sized = request_values(facts)

        probe = model.clone()
        self._watched: dict[ir.Value, str] = {}
        for value, copy in zip(_values(model.graph), _values(probe.graph), strict=True):
            if copy.producer() is not None:
                copy.shape = None  # a shape left by a trace must not be folded into the answer
            is_tensor = isinstance(facts.type(value), ir.TensorType | None)
            if value.name and is_tensor and (value in self._held or value in self._sized):
                self._watched[value] = name = f"narrowcast.probe.{len(self._watched)}"
                op = "Shape" if value in self._held else "Identity"
                probe.graph.outputs.append(add_tap(probe.graph, op, copy, name))
        probe.opset_imports.setdefault("", 13)

        self._folder = TemporaryDirectory(prefix="narrowcast-")
        try:
            save_model(probe, path := Path(self._folder.name, "model.onnx"))
            self._predictor = reference(path, tapped=True)
        except BaseException:
            self._folder.cleanup()
            raise

    def run(self, feeds: Tensors) -> Tensors:
        return self._own(self._predictor.run(feeds))

    def watch(self, requests: Iterable[Tensors]) -> Seen:
        runs = [self._predictor.run(feeds) for feeds in requests]
        taps = {value: [outputs[name] for outputs in runs] for value, name in self._watched.items()}
        shapes = {
            value: [tuple(array.tolist()) if value in self._held else array.shape for array in arrays]
            for value, arrays in taps.items()
        }
        return Seen(
            shapes, {value: taps[value] for value in taps.keys() & self._sized}, [*map(self._own, runs)]
        )

    def close(self) -> None:
        self._predictor.close()
        self._folder.cleanup()

    def _own(self, outputs: Tensors) -> Tensors:
        return {name: outputs[name] for name in self._names}


def _values(graph: ir.Graph) -> list[ir.Value]:
    return [*graph.inputs, *(value for node in graph for value in node.outputs)]
