"""Adds nodes to a graph, and puts their results in the place of old values."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from narrowcast.precision.edits import Names, add_constant, op_of
from narrowcast.precision.fusion.sizes import Size, Sizes
from narrowcast.precision.inference import opset_of, schema_of
from narrowcast.tensors import Array

DOMAIN = "com.microsoft"
_FLOAT = ir.DataType.FLOAT
_RESULT_TYPES = {"Shape": ir.DataType.INT64} | dict.fromkeys(("Equal", "Greater", "IsNaN"), ir.DataType.BOOL)


class Writer:
    """Nothing old changes until `finish`, so matches stay valid, and a node that goes unused costs nothing.

    Asking twice for the same node or constant gives the same value.
    """

    def __init__(self, model: ir.Model, sizes: Sizes) -> None:
        self.sizes = sizes
        self.leaders: set[str] = set()  # nodes to lower whatever their op and their operands' types
        # The old values that a new one holds or computes on the way. The first has as many elements.
        self.stands_for: dict[str, list[str]] = {}
        self._model, self._names = model, Names(model)
        self._made: dict[Hashable, ir.Value] = {}
        self._replaced: dict[ir.Value, ir.Value] = {}

    def add(
        self, op: str, *inputs: ir.Value | None, name: str = "fused", lead: bool = False, **attributes: Any
    ) -> ir.Value:
        """A standard op. Its `axes` go wherever the opset wants them."""
        schema = schema_of(op, opset_of(self._model))
        if "axes" in attributes and schema is not None and "axes" not in schema.attributes:
            inputs = (*inputs, self.constant(attributes.pop("axes"), np.int64))
        key = op, inputs, repr(attributes)
        if key not in self._made:
            typed = inputs[op == "Where"]
            assert typed is not None
            dtype = ir.DataType(attributes["to"]) if op == "Cast" else _RESULT_TYPES.get(op, typed.dtype)
            result = self._value(f"{name}/{op}_result", dtype)
            self._append(ir.node(op, inputs, attributes, outputs=[result]), f"{name}/{op}")
            self._made[key] = result
        if lead:
            self.lead(self._made[key])
        return self._made[key]

    def like(self, node: ir.Node, *inputs: ir.Value | None) -> ir.Value:
        """The same op on other operands."""
        result = self.add(op_of(node), *inputs, **{name: a.value for name, a in node.attributes.items()})
        result.type = node.outputs[0].type
        return result

    def fused(
        self, op: str, inputs: Sequence[ir.Value | None], name: str, results: int = 1, **attributes: Any
    ) -> Sequence[ir.Value]:
        """One of onnxruntime's own ops. Of several results, those between the first and last are left out."""
        ends = (0, results - 1)
        outputs = [
            self._value(f"{name}/{op}_result", _FLOAT) if at in ends else ir.Value(name="")
            for at in range(results)
        ]
        given = list(inputs)
        while given[-1] is None:
            given.pop()
        self._append(ir.node(op, given, attributes, domain=DOMAIN, outputs=outputs), f"{name}/{op}")
        self._model.opset_imports.setdefault(DOMAIN, 1)
        self.lead(outputs[0])
        return outputs

    def lead(self, value: ir.Value) -> None:
        if (node := value.producer()) is not None:
            self.leaders.add(str(node.name))

    def constant(self, numbers: Any, dtype: Any = np.float32) -> ir.Value:
        array = np.array(numbers, dtype)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._made:
            self._made[key] = add_constant(self._model.graph, self._names.fresh("fused/constant"), array)
        return self._made[key]

    def size(self, size: Size) -> ir.Value:
        """A tensor of one element, for a size that is fixed or that some tensor has."""
        if not size.free:
            return self.constant([size.number], np.int64)
        value, axis = self.sizes.origins[size]
        return self.add("Gather", self.add("Shape", value), self.constant([axis], np.int64))

    def weight(self, key: Hashable, shape: Sequence[int], compute: Callable[[], Array]) -> ir.Value:
        """It is computed whenever it is read, so that it holds no memory. Equal keys share one."""
        if key not in self._made:
            tensor = ir.LazyTensor(
                lambda: ir.Tensor(np.ascontiguousarray(compute())), _FLOAT, ir.Shape(shape)
            )
            self._made[key] = add_constant(self._model.graph, self._names.fresh("fused/weight"), tensor)
        return self._made[key]

    def replace(self, old: ir.Value, new: ir.Value, *inner: ir.Value) -> None:
        """`new` takes the name and the readers of `old`. It computes the `inner` values on the way."""
        self._replaced[old] = new
        self.stands_for[str(old.name)] = [str(value.name) for value in (old, *inner)]

    def finish(self) -> None:
        for old, new in self._replaced.items():
            old.replace_all_uses_with(new, replace_graph_outputs=True)
            name, old.name = old.name, self._names.fresh("replaced")
            new.name, new.shape = name, old.shape
        self._model.graph.sort()
        RemoveUnusedNodesPass()(self._model)

    def _value(self, name: str, dtype: ir.DataType | None) -> ir.Value:
        return ir.Value(name=self._names.fresh(name), type=None if dtype is None else ir.TensorType(dtype))

    def _append(self, node: ir.Node, name: str) -> None:
        node.name = self._names.fresh(name)
        self._model.graph.append(node)
        self.sizes.visit(node)
