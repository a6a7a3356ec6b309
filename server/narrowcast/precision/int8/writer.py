"""Adds nodes and constants to a copy of the model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from narrowcast.precision.edits import PINNED, Names, add_constant
from narrowcast.precision.inference import opset_of
from narrowcast.tensors import Array

Operand = ir.Value | Array | np.generic


class Writer:
    """Every node that it adds is pinned: the engines fuse these patterns only if no Cast comes between."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model.clone()
        self.nodes = {str(node.name): node for node in self.model.graph.all_nodes()}
        self._names = Names(self.model)
        self._constants: dict[int, tuple[Operand, ir.Value]] = {}

    def constant(self, data: Operand) -> ir.Value:
        """One array is stored once, in the main graph, which every subgraph sees."""
        if isinstance(data, ir.Value):
            return data
        if id(data) not in self._constants:
            value = add_constant(self.model.graph, self._names.fresh("int8_constant"), np.asarray(data))
            self._constants[id(data)] = (data, value)  # holding the array keeps its id from being reused
        return self._constants[id(data)][1]

    def add(
        self,
        before: ir.Node,
        op: str,
        inputs: Sequence[Operand],
        dtype: ir.DataType = ir.DataType.FLOAT,
        **attributes: Any,
    ) -> ir.Value:
        name = self._names.fresh(f"{before.name}/{op}")
        result = ir.Value(name=self._names.fresh(f"{name}_output"), type=ir.TensorType(dtype))
        values = [self.constant(item) for item in inputs]
        node = ir.node(op, values, attributes, outputs=[result], name=name)
        pin(node)
        before.prepend(node)
        return result

    def reduce_rows(self, before: ir.Node, op: str, value: ir.Value) -> ir.Value:
        if op == "ReduceSum" or opset_of(self.model) >= 18:
            return self.add(before, op, [value, np.array([-1], np.int64)])
        return self.add(before, op, [value], axes=[-1])

    def round_trip(self, before: ir.Node, value: ir.Value, scale: float, zero: np.integer[Any]) -> ir.Value:
        """The Q/DQ pair that tells an engine to hold `value` in 8 bits."""
        grid = [np.float32(scale), zero]
        codes = self.add(before, "QuantizeLinear", [value, *grid], ir.DataType.from_numpy(zero.dtype))
        return self.add(before, "DequantizeLinear", [codes, *grid])

    def weight(self, before: ir.Node, codes: Array, scales: Array, axis: int) -> ir.Value:
        zeros = np.zeros(scales.size, np.int8)
        return self.add(before, "DequantizeLinear", [codes, scales.ravel(), zeros], axis=axis)


def pin(node: ir.Node) -> None:
    node.metadata_props[PINNED] = "int8"


def take_over(old: ir.Value, new: ir.Value) -> None:
    """`new` takes the readers and the name of `old`, which may be an output of the model."""
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    old.name, new.name, new.shape = new.name, old.name, old.shape
