"""Gets numbers that are computed from shapes onto the GPU without a copy.

onnxruntime computes them on the host, and copies one over wherever a kernel needs it as data. Such a copy
cannot be recorded, since it reads memory that is gone after the run. But Range takes its start as a launch
argument, which a recording keeps: a range of one element carries a number across.
"""

import math

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from narrowcast.engines.node_writer import NodeWriter
from narrowcast.engines.replayable import host_operands
from narrowcast.graph.facts import Facts
from narrowcast.graph.walk import op_name, operand

_RANGE_OPSET = 11
_FAR = 1 << 61  # from any start within this of zero, one step of twice as much passes it
_MOST_ELEMENTS = 8  # each costs a launch
_SMALL_CONSTANT = 1000  # elements: beside a larger one, onnxruntime computes on the GPU
_INT64 = ir.DataType.INT64
_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def carry_across(model: ir.Model) -> None:
    """In place, for a model with no replay obstacle. A value that it cannot carry is left to be copied."""
    if model.opset_imports.get("", 0) < _RANGE_OPSET:
        return
    graph = model.graph
    for node in [node for node in graph if op_name(node) == "Size"]:
        # The host waits for the GPU before it reads what any op but Shape gave, and a capture cannot wait.
        writer = NodeWriter(node)
        size = writer.add("ReduceProd", writer.add("Shape", node.inputs[0]), keepdims=0)
        ir.convenience.replace_nodes_and_values(graph, node, [node], writer.nodes, node.outputs, [size])
    carrier = _Carrier(Facts(model))
    for node in [node for node in graph if node.outputs[0] not in carrier.on_host]:
        for position, value in enumerate(node.inputs):
            if position not in host_operands(node):
                node.replace_input_with(position, value and carrier.on_gpu(value))
    for position, value in enumerate(graph.outputs):
        if (twin := carrier.on_gpu(value)) is not value:
            twin.type, twin.shape = value.type, value.shape
            value.name, twin.name = twin.name, value.name
            graph.outputs[position] = twin
    graph.sort()
    RemoveUnusedNodesPass()(model)


class _Carrier:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._twins: dict[ir.Value, ir.Value] = {}
        self.on_host = _computed_on_host(facts)

    def on_gpu(self, value: ir.Value) -> ir.Value:
        node = value.producer()
        if node is None or value not in self.on_host or len(node.outputs) > 1:
            return value
        if value not in self._twins:
            writer = NodeWriter(node, "carried")
            self._twins[value] = self._twin(node, writer)
            self._facts.model.graph.extend(writer.nodes)
        return self._twins[value]

    def _twin(self, node: ir.Node, writer: NodeWriter) -> ir.Value:
        value, add = node.outputs[0], writer.add
        dtype, shape = self._facts.dtype(value), self._facts.shape(value)
        if dtype is not None and dtype.is_floating_point():  # no range could start at infinity
            sizes = host_operands(node)
            operands = [one if i in sizes else one and self.on_gpu(one) for i, one in enumerate(node.inputs)]
            twin = add(node.op_type, *operands)
            writer.nodes[-1].attributes.update(node.attributes)
            return twin
        fixed = [size for size in shape or () if isinstance(size, int)]
        if dtype is None or tuple(fixed) != shape or not 0 < math.prod(fixed) <= _MOST_ELEMENTS:
            return value

        def integers(numbers: int | list[int]) -> ir.Value:
            return writer.constant(np.array(numbers, np.int64))

        def carried(number: ir.Value) -> ir.Value:
            return add("Range", number, integers(_FAR), integers(2 * _FAR))

        flat = add("Reshape", add("Cast", value, to=_INT64), integers([-1]))
        elements = [carried(add("Gather", flat, integers(place))) for place in range(math.prod(fixed))]
        joined = add("Concat", *elements, axis=0) if len(elements) > 1 else elements[0]
        return add("Cast", add("Reshape", joined, integers(fixed)), to=dtype)


def _computed_on_host(facts: Facts) -> set[ir.Value]:
    """As onnxruntime places them: what follows from shapes and small constants, and what sets a size."""
    graph = facts.model.graph
    sizing: set[ir.Value | None] = set()
    for node in reversed(graph):
        sizing.update(operand(node, position) for position in host_operands(node))
        if op_name(node) != "Shape" and sizing.intersection(node.outputs):
            sizing.update(node.inputs)
    on_host: set[ir.Value] = set()
    fixed = {name for name, value in graph.initializers.items() if _is_small(value.const_value)}
    for node in graph:
        operands = [value for value in node.inputs if value is not None]
        varying = [value for value in operands if value.name not in fixed]
        if not varying:
            fixed.update(str(one.name) for one in node.outputs if _is_small(facts.tensor(one)))
        elif (
            op_name(node) == "Shape"
            or sizing.intersection(node.outputs)
            or (
                on_host.issuperset(varying)
                and on_host.isdisjoint(operand(node, position) for position in host_operands(node))
                and all(facts.dtype(value) not in _HALVES for value in operands)
            )
        ):
            on_host.update(node.outputs)
    return on_host


def _is_small(tensor: ir.TensorProtocol | None) -> bool:
    """What is computed from small constants counts as one."""
    return tensor is None or tensor.size < _SMALL_CONSTANT
