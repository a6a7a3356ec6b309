"""Decides which values around the int8 convolutions are held in 8 bits too.

Engines fuse a Q/DQ pair into the kernel that writes the value only if every reader takes the 8-bit copy.
So residual additions, pools and concatenations between int8 convolutions join them, in one region.
"""

from collections.abc import Collection

import onnx_ir as ir

from narrowcast.precision.edits import is_constant, is_fp32, op_of
from narrowcast.precision.int8.layers import readers, required, sole_reader

_CARRIERS = ("Add", "Concat", "MaxPool", "AveragePool", "GlobalAveragePool")
_ACTIVATIONS = ("Relu", "Clip")  # these fuse into the node before them


def activation_of(node: ir.Node) -> ir.Node | None:
    follower = sole_reader(node.outputs[0])
    fuses = follower and op_of(follower) in _ACTIVATIONS and follower.inputs[0] is node.outputs[0]
    return follower if fuses else None


def result_of(node: ir.Node) -> ir.Value:
    return (activation_of(node) or node).outputs[0]


def data_inputs(node: ir.Node) -> list[ir.Value]:
    return [required(node, index) for index in range(1 if node.op_type == "Conv" else len(node.inputs))]


def region(
    graph: ir.Graph, convs: Collection[ir.Node], calibrated: Collection[str] | None = None
) -> list[ir.Node]:
    """`convs`, and the carriers that lead from one of them to another, in the graph's order.

    With `calibrated`, a carrier must have all its values named there.
    """
    reached: list[ir.Node] = []
    results: set[ir.Value] = set()
    for node in graph:
        if node in convs or (_can_carry(node, calibrated) and not results.isdisjoint(node.inputs)):
            reached.append(node)
            results.add(result_of(node))
    inside = set(convs)
    for node in reversed(reached):
        result = result_of(node)
        if not needs_float(result, convs) and not inside.isdisjoint(readers(result)):
            inside.add(node)
    return [node for node in reached if node in inside]


def needs_float(value: ir.Value, convs: Collection[ir.Node]) -> bool:
    """An output, or the input of a convolution that was spared, must not be rounded on the way."""
    return value.is_graph_output() or any(op_of(n) == "Conv" and n not in convs for n in readers(value))


def _can_carry(node: ir.Node, calibrated: Collection[str] | None) -> bool:
    if op_of(node) not in _CARRIERS or len(node.outputs) > 1:
        return False
    values = [*data_inputs(node), result_of(node)]
    known = calibrated is None or all(value.name in calibrated for value in values)
    return known and all(is_fp32(value) and not is_constant(value) for value in values)
