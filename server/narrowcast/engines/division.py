"""Makes integer division safe on a CPU.

Dividing the lowest 32- or 64-bit integer by -1 traps in the processor, and onnxruntime does not check for
it, so one request could end the server.
"""

import numpy as np
import onnx_ir as ir

from narrowcast.engines.node_writer import NodeWriter
from narrowcast.graph.facts import Facts
from narrowcast.graph.walk import from_request, inlined, op_name

_TRAPPING = (ir.DataType.INT32, ir.DataType.INT64)


def unsafe_divisions(model: ir.Model) -> dict[ir.Node, ir.DataType]:
    """Div and Mod nodes whose divisor may be -1. Arithmetic on shapes alone is left as it is."""
    model = inlined(model)
    held = from_request(model)
    divisions = (node for node in model.graph.all_nodes() if op_name(node) in ("Div", "Mod"))
    suspects = [node for node in divisions if node.outputs[0] in held]
    if not suspects:
        return {}
    facts = Facts(model)
    unsafe = {}
    for node in suspects:
        dtype, divisor = facts.dtype(node.outputs[0]), facts.constant(node.inputs[1])
        if dtype is not None and dtype in _TRAPPING and (divisor is None or (divisor == -1).any()):
            unsafe[node] = dtype
    return unsafe


def defuse_divisions(model: ir.Model) -> None:
    """In place, for a model without local functions. It divides by 1 instead, and negates a quotient."""
    for node, dtype in unsafe_divisions(model).items():
        assert node.graph is not None
        dividend, divisor = node.inputs
        writer = NodeWriter(node)
        one, two, minus_one = (writer.constant(np.array(number, dtype.numpy())) for number in (1, 2, -1))
        is_minus_one = writer.add("Cast", writer.add("Equal", divisor, minus_one), to=int(dtype))
        sign = writer.add("Sub", one, writer.add("Mul", is_minus_one, two))
        node.replace_input_with(1, writer.add("Mul", divisor, sign))
        if node.op_type == "Div":
            node.replace_input_with(0, writer.add("Mul", dividend, sign))
        node.graph.insert_before(node, writer.nodes)
