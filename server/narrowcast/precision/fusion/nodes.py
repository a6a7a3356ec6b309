"""Steps from one node to the next, for the matchers."""

import onnx_ir as ir

from narrowcast.graph.walk import operand
from narrowcast.precision.edits import constant, op_of


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def made_by(value: ir.Value | None, *ops: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if op_of(node) in ops else None


def readers(value: ir.Value) -> list[ir.Node]:
    """The nodes that read more than its shape."""
    return [node for node in value.consumers() if op_of(node) != "Shape"]


def read_by(value: ir.Value, *ops: str) -> ir.Node | None:
    """Its only reader, if that is one of `ops` and in no subgraph."""
    found = readers(value)
    if len(found) != 1 or found[0].graph is not value.graph or value.is_graph_output():
        return None
    return found[0] if op_of(found[0]) in ops else None


def other(node: ir.Node, value: ir.Value) -> ir.Value:
    """The operand of a binary node that `value` is not."""
    first, second = operands(node)
    return second if first is value else first


def scalar(value: ir.Value | None) -> float | None:
    if value is None or value.const_value is None or value.const_value.size != 1:
        return None
    array = constant(value)
    return None if array is None or array.dtype.kind not in "biuf" else float(array.item())


def is_vector(value: ir.Value | None, length: int) -> bool:
    """Whether it is a constant with one fp32 number for each channel."""
    tensor = None if value is None or value.is_graph_input() else value.const_value
    return tensor is not None and tensor.dtype == ir.DataType.FLOAT and tensor.shape.numpy() == (length,)


def integers(node: ir.Node, name: str, position: int) -> list[int] | None:
    """A list that older opsets give as an attribute. None if it is absent or not constant."""
    given = constant(operand(node, position))
    values = node.attributes.get_ints(name) if given is None else given.ravel().tolist()
    return None if values is None else list(values)


def scaled(value: ir.Value) -> tuple[ir.Value, float] | None:
    """The value of which this one is a constant multiple, with the factor."""
    if (node := made_by(value, "Mul", "Div")) is None:
        return None
    first, second = operands(node)
    if number := scalar(second):
        return first, number if node.op_type == "Mul" else 1 / number
    return (second, number) if node.op_type == "Mul" and (number := scalar(first)) else None
