"""Stops a request from asking for a tensor that would exhaust the server's memory.

Most tensors grow with the request, whose size is limited. A few ops take a size from its values instead.
"""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from narrowcast.engines.guarded import TOO_LARGE
from narrowcast.engines.node_writer import NodeWriter
from narrowcast.graph.facts import Facts
from narrowcast.graph.walk import describe, from_request, inlined, op_name, operand

MAX_ELEMENTS = 1 << 28
# The operands that set each op's size.
_SIZING = {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "OneHot": (1,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Resize": (3, 2),  # its sizes, or without them its scales
    "Tile": (1,),
}
_FIRST_OPSET = 11  # from which Resize's operands lie there
_SELECTABLE = (ir.DataType.INT32, ir.DataType.INT64, ir.DataType.FLOAT, ir.DataType.DOUBLE)
_MAX_RANK = 32
_FLOAT = int(ir.DataType.FLOAT)


def sized_by_request(model: ir.Model, sources: Collection[ir.Value] | None = None) -> list[ir.Node]:
    """Such nodes of the main graph. With `sources`, only those that these inputs reach."""
    model = inlined(model)
    if model.opset_imports.get("", 0) < _FIRST_OPSET:
        return []
    held = from_request(model, sources)
    return [node for node in model.graph if not held.isdisjoint(_sizes(node).values())]


def guard_sizes(model: ir.Model) -> dict[str, str]:
    """In place, for a model without local functions. Returns the message for each new boolean output.

    A size that is too large is replaced by 1, so that the run reaches its end.
    """
    guards: dict[str, str] = {}
    nodes = sized_by_request(model)
    if not nodes:
        return guards
    facts = Facts(model)
    for node in nodes:
        sizes = _sizes(node)
        dtype = facts.dtype(next(iter(sizes.values())))
        if dtype is None or dtype not in _SELECTABLE:
            continue
        writer = NodeWriter(node)
        limit = writer.constant(np.array(MAX_ELEMENTS, np.float32))
        fits = writer.add("Not", writer.add("Greater", _count(writer, node, sizes), limit))
        fits.name = name = f"{TOO_LARGE}.{len(guards)}"
        fits.type, fits.shape = ir.TensorType(ir.DataType.BOOL), ir.Shape([])
        one = writer.constant(np.array(1, dtype.numpy()))
        for position, value in sizes.items():
            node.replace_input_with(position, writer.add("Where", fits, value, one))
        model.graph.insert_before(node, writer.nodes)
        model.graph.outputs.append(fits)
        guards[name] = f"the request's values ask {describe(node)} for over {MAX_ELEMENTS:,} elements"
    return guards


def _sizes(node: ir.Node) -> dict[int, ir.Value]:
    """By position. An empty operand only holds a place."""
    given = [
        (position, value)
        for position in _SIZING.get(op_name(node), ())
        if (value := operand(node, position)) is not None and value.shape != [0]
    ]
    return dict(given if node.op_type == "Range" else given[:1])


def _count(writer: NodeWriter, node: ir.Node, sizes: dict[int, ir.Value]) -> ir.Value:
    """The elements of the node's result, as a float scalar, which cannot wrap around."""
    add, op, source = writer.add, node.op_type, node.inputs[0]

    def floats(value: ir.Value) -> ir.Value:
        return add("Cast", value, to=_FLOAT)

    def integers(*values: int) -> ir.Value:
        return writer.constant(np.array(values))

    def ones(count: int) -> ir.Value:
        return writer.constant(np.ones(count, np.float32))

    def right_aligned(shape: ir.Value) -> ir.Value:
        longer = add("Concat", ones(_MAX_RANK), shape, axis=0)
        return add("Slice", longer, integers(-_MAX_RANK), integers(2 * _MAX_RANK))

    first, *others = map(floats, sizes.values())
    if op == "Range":
        first = add("Div", add("Sub", others[0], first), others[1])
    elif op == "Expand":
        first = add("Max", right_aligned(first), right_aligned(floats(add("Shape", source))))
    elif op == "Pad":
        shape, axes = floats(add("Shape", source)), operand(node, 3)
        before = add("Max", shape if axes is None else add("Gather", shape, axes), ones(1))
        added = add("MatMul", ones(2), add("Reshape", first, integers(2, -1)))
        first = add("Div", add("Add", before, added), before)
    count = add("ReduceProd", first, keepdims=0)
    if op in ("OneHot", "Pad", "Tile") or (op == "Resize" and 2 in sizes):  # the count is a factor
        return add(
            "Mul", count, add("Max", floats(add("Size", source)), writer.constant(np.array(1, np.float32)))
        )
    return count
