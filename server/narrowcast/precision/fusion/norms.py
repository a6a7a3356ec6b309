"""Finds a layer norm over the last axis, as one op or spelled out."""

from dataclasses import dataclass

import onnx_ir as ir

from narrowcast.graph.walk import operand
from narrowcast.precision.edits import op_of
from narrowcast.precision.fusion.nodes import integers, is_vector, made_by, operands, other, read_by, scalar
from narrowcast.precision.fusion.sizes import Sizes


@dataclass(frozen=True)
class Norm:
    input: ir.Value
    output: ir.Value
    gain: ir.Value
    shift: ir.Value | None
    epsilon: float


def find_norms(graph: ir.Graph, sizes: Sizes) -> list[Norm]:
    """Those over the channels of [batch, tokens, channels]."""
    norms = []
    for node in graph:
        op = op_of(node)
        norm = _whole(node) if op == "LayerNormalization" else _spelled_out(node) if op == "Div" else None
        if norm is None or len(shape := sizes.shape(norm.input) or ()) != 3 or not (width := shape[2].fixed):
            continue
        if is_vector(norm.gain, width) and (norm.shift is None or is_vector(norm.shift, width)):
            norms.append(norm)
    return norms


def _whole(node: ir.Node) -> Norm | None:
    if node.attributes.get_int("axis", -1) not in (-1, 2) or any(value.name for value in node.outputs[1:]):
        return None
    source, gain, *_ = operands(node)
    return Norm(source, node.outputs[0], gain, operand(node, 2), node.attributes.get_float("epsilon", 1e-5))


def _spelled_out(division: ir.Node) -> Norm | None:
    """(x - mean) / Sqrt(mean of squares + epsilon) * gain + shift"""
    centred, deviation = operands(division)
    source, root = _centred(centred), made_by(deviation, "Sqrt")
    if source is None or root is None or (padded := made_by(root.inputs[0], "Add")) is None:
        return None
    variance, epsilon = sorted(operands(padded), key=lambda value: scalar(value) is not None)
    square, number = made_by(_averaged(variance), "Mul", "Pow"), scalar(epsilon)
    if square is None or number is None or (stretch := read_by(division.outputs[0], "Mul")) is None:
        return None
    base, second = operands(square)
    if _centred(base) is not source or not (
        scalar(second) == 2 if square.op_type == "Pow" else second is base
    ):
        return None
    gain, output = other(stretch, division.outputs[0]), stretch.outputs[0]
    if (add := read_by(output, "Add")) is None:
        return Norm(source, output, gain, None, number)
    return Norm(source, add.outputs[0], gain, other(add, output), number)


def _centred(value: ir.Value) -> ir.Value | None:
    node = made_by(value, "Sub")
    return node.inputs[0] if node is not None and _averaged(operands(node)[1]) is node.inputs[0] else None


def _averaged(value: ir.Value) -> ir.Value | None:
    node = made_by(value, "ReduceMean")
    if node is None or integers(node, "axes", 1) not in ([-1], [2]):
        return None
    return node.inputs[0] if node.attributes.get_int("keepdims", 1) else None
