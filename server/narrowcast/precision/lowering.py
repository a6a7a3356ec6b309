"""Writes the typed graph: 16-bit weights, and one Cast wherever a value crosses between the types.

A Cast stands right after its value's producer, so a captured value is cast outside the loop that reads it.
Subgraphs keep their input and output types, so carried state and sequences stay fp32.
"""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from narrowcast.precision.edits import Names, add_constant, array_of, is_constant, is_fp32, op_of
from narrowcast.precision.inference import opset_of
from narrowcast.precision.op_lists import EXACT
from narrowcast.precision.slots import Half, Slots, slots_of

_FP32 = ir.DataType.FLOAT
_WIDE_OR_BOOL = (ir.DataType.DOUBLE, ir.DataType.BOOL)
_READS_ANY_TYPE = ("Cast", "Shape", "Size")


def lower(model: ir.Model, nodes: Collection[str], half: Half, *, keep_io_types: bool = True) -> ir.Model:
    """A copy of a prepared model with those nodes in `half`. Its weights are converted as they are saved."""
    edit = _Edit(model, nodes, half)
    main = edit.model.graph
    narrow = {node.outputs[index] for node, slots in edit.slots.items() for index in slots.outputs}
    narrow_outputs = set() if keep_io_types else set(filter(is_fp32, main.outputs))
    if not keep_io_types:
        narrow.update(filter(is_fp32, main.inputs))
    for value in narrow:
        value.type = ir.TensorType(half.dtype)
        if value.const_value is not None:
            value.const_value = _rounded(value.const_value, half, half.dtype)
    for node in edit.nodes:
        wanted = edit.slots[node].inputs if node in edit.slots else ()
        for index, operand in enumerate(node.inputs):
            if operand is not None and index in wanted and operand not in narrow:
                node.replace_input_with(index, edit.narrowed(operand))
            elif operand in narrow and index not in wanted and op_of(node) not in _READS_ANY_TYPE:
                node.replace_input_with(index, edit.cast(operand, _FP32))
    for graph in edit.model.graphs():
        for value in dict.fromkeys(graph.outputs):
            if (value in narrow) != (value in narrow_outputs):
                _take_output(value, edit.cast(value, _FP32) if value in narrow else edit.narrowed(value))
    for node in edit.nodes:  # the model's own casts to `half` may now have nothing to do
        if op_of(node) == "Cast" and node.inputs[0] in narrow and node.outputs[0].dtype == half.dtype:
            for user, index in node.outputs[0].uses():
                user.replace_input_with(index, node.inputs[0])
    RemoveUnusedNodesPass()(edit.model)
    return edit.model


def emulate(model: ir.Model, nodes: Collection[str], half: Half, *, keep_io_types: bool = True) -> ir.Model:
    """An fp32 model that rounds and overflows wherever `lower`'s would on hardware that has `half`.

    Within a node it computes in fp32, as such hardware accumulates.
    """
    edit = _Edit(model, nodes, half)
    main = edit.model.graph
    rounded: set[ir.Value] = set()
    results = [] if keep_io_types else list(filter(is_fp32, main.inputs))
    for node, slots in edit.slots.items():
        (rounded.update if node.op_type in EXACT else results.extend)(node.outputs[i] for i in slots.outputs)
    for value in results:
        uses, twin = value.uses(), edit.round_trip(value)
        rounded.add(twin)
        for user, index in uses:
            user.replace_input_with(index, twin)
        if value.is_graph_output() and not value.is_graph_input():
            _take_output(value, twin)
    for node, slots in edit.slots.items():
        for index in slots.inputs:
            if (operand := node.inputs[index]) is not None and operand not in rounded:
                node.replace_input_with(index, edit.round_trip(operand))
    for value in () if keep_io_types else dict.fromkeys(main.outputs):
        if is_fp32(value) and value not in rounded and not value.is_graph_input():
            _take_output(value, edit.round_trip(value))
    RemoveUnusedNodesPass()(edit.model)
    return edit.model


class _Edit:
    """A copy of the model, and the one twin of each value in each other type."""

    def __init__(self, model: ir.Model, lowered: Collection[str], half: Half) -> None:
        self.model = model.clone()
        self.nodes = list(self.model.graph.all_nodes())
        self.slots: dict[ir.Node, Slots] = {
            node: slots
            for node in self.nodes
            if node.name in lowered and (slots := slots_of(node, opset_of(model), half))
        }
        self._half = half
        self._names = Names(self.model)
        self._twins: dict[tuple[ir.Value, ir.DataType], ir.Value] = {}

    def narrowed(self, value: ir.Value) -> ir.Value:
        if is_constant(value):
            return self._constant(value, self._half.dtype)
        producer = value.producer()
        if producer is not None and op_of(producer) == "Cast" and (source := producer.inputs[0]) is not None:
            # One cast does for two, from any plain type.
            if source.dtype == self._half.dtype and not (value.is_graph_output()):
                return source
            plain = source.dtype is not None and (source.dtype.is_integer() or source.dtype in _WIDE_OR_BOOL)
            if plain and source.graph is value.graph:
                return self.cast(source, self._half.dtype)
        return self.cast(value, self._half.dtype)

    def round_trip(self, value: ir.Value) -> ir.Value:
        if is_constant(value):
            return self._constant(value, _FP32)
        return self.cast(self.cast(value, self._half.dtype), _FP32)

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        if (value, dtype) not in self._twins:
            name = self._twin_name(value, dtype)
            twin = ir.Value(name=name, type=ir.TensorType(dtype), shape=value.shape)
            node = ir.node("Cast", [value], {"to": int(dtype)}, outputs=[twin])
            node.name = self._names.fresh(f"{name}/Cast")
            graph, producer = value.graph, value.producer()
            assert graph is not None
            if producer is not None:
                graph.insert_after(producer, node)
            elif len(graph):
                graph.insert_before(graph[0], node)
            else:
                graph.append(node)
            self._twins[value, dtype] = twin
        return self._twins[value, dtype]

    def _constant(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        if (value, dtype) not in self._twins:
            assert value.const_value is not None
            tensor = _rounded(value.const_value, self._half, dtype)
            self._twins[value, dtype] = add_constant(value.graph, self._twin_name(value, dtype), tensor)
        return self._twins[value, dtype]

    def _twin_name(self, value: ir.Value, dtype: ir.DataType) -> str:
        return self._names.fresh(f"{value.name}_{'fp32' if dtype == _FP32 else self._half.precision}")


def _take_output(value: ir.Value, twin: ir.Value) -> None:
    """Makes `twin` the graph output that `value` was, under the same name."""
    graph = value.graph
    assert graph is not None
    for index, output in enumerate(graph.outputs):
        if output is value:
            graph.outputs[index] = twin
    name, spare = value.name, twin.name
    twin.name = f"{spare} "  # two initializers cannot share a name, even in passing
    value.name, twin.name, twin.shape = spare, name, value.shape


def _rounded(tensor: ir.TensorProtocol, half: Half, dtype: ir.DataType) -> ir.TensorProtocol:
    def convert() -> ir.TensorProtocol:
        array = array_of(tensor)
        with np.errstate(over="ignore"):
            narrow = array.astype(half.dtype.numpy())
        if max(array.max(initial=0), -array.min(initial=0)) > half.largest:
            edge = np.isinf(narrow) & (np.abs(array, dtype=np.float64) <= half.reach)
            narrow = np.where(edge, np.copysign(half.largest, array), narrow).astype(narrow.dtype)
        return ir.Tensor(np.asarray(narrow.astype(dtype.numpy(), copy=False)), dtype)

    return ir.LazyTensor(convert, dtype, ir.Shape(tensor.shape.numpy()))
