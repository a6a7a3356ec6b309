"""Stops a request from asking for a tensor that would exhaust the server's memory.

Most tensors grow with the request, whose size is limited. A few ops take a size from its values instead.
"""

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
    "Range": (0, 1, 2),
    "Resize": (2, 3),
    "Tile": (1,),
}
_FIRST_OPSET = 11  # from which Resize's operands lie there
_SELECTABLE = (ir.DataType.INT32, ir.DataType.INT64, ir.DataType.FLOAT, ir.DataType.DOUBLE)
_FLOAT = int(ir.DataType.FLOAT)


def sized_by_request(model: ir.Model) -> dict[ir.Node, list[int]]:
    """Such nodes of the main graph, with the positions of the operands that a request sets."""
    model = inlined(model)
    if model.opset_imports.get("", 0) < _FIRST_OPSET:
        return {}
    held = from_request(model)
    found = {
        node: [position for position in _SIZING[op_name(node)] if operand(node, position) in held]
        for node in model.graph
        if op_name(node) in _SIZING
    }
    return {node: positions for node, positions in found.items() if positions}


def guard_sizes(model: ir.Model) -> dict[str, str]:
    """In place, for a model without local functions. Returns the message for each new boolean output.

    A size that is too large is replaced by 1, so that the run reaches its end.
    """
    guards: dict[str, str] = {}
    nodes = sized_by_request(model)
    if not nodes:
        return guards
    facts = Facts(model)
    for node, positions in nodes.items():
        read = _SIZING["Range"] if node.op_type == "Range" else positions
        sizes = {position: value for position in read if (value := node.inputs[position]) is not None}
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


def _count(writer: NodeWriter, node: ir.Node, sizes: dict[int, ir.Value]) -> ir.Value:
    """The elements of the node's result, as a float scalar, which cannot wrap around."""
    floats = [writer.add("Cast", value, to=_FLOAT) for value in sizes.values()]
    if node.op_type == "Range":
        start, end, step = floats
        floats = [writer.add("Div", writer.add("Sub", end, start), step)]
    count = writer.add("ReduceProd", floats[0], keepdims=0)
    if node.op_type in ("OneHot", "Tile") or (node.op_type == "Resize" and 2 in sizes):  # these are factors
        return writer.add("Mul", count, writer.add("Cast", writer.add("Size", node.inputs[0]), to=_FLOAT))
    return count
