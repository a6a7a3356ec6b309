"""Puts the channels of convolutions last, as tensor cores read them.

Otherwise cuDNN transposes around every one. Here each gets explicit transposes, which onnxruntime cancels
against those of its neighbours as it loads the graph. Its own `prefer_nhwc` would do the same, but it also
moves the arithmetic on shapes to the GPU, and then no run can be recorded.
"""

import onnx_ir as ir

from narrowcast.engines.node_writer import NodeWriter
from narrowcast.graph.walk import op_name

_DOMAIN = "com.microsoft"
_TO_LAST, _TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def put_channels_last(model: ir.Model, precision: str) -> None:
    """In place. There is no such kernel for bf16, and without tensor cores fp32 gains nothing."""
    dtype = ir.DataType.FLOAT if precision == "tf32" else ir.DataType.FLOAT16
    for node in [node for node in model.graph if _is_plain_conv(node, dtype)]:
        writer = NodeWriter(node, "channels_last")
        image, weights = (writer.add("Transpose", value, perm=_TO_LAST) for value in node.inputs[:2])
        result = writer.add("NhwcConv", image, weights, *node.inputs[2:])
        conv = writer.nodes[-1]
        conv.domain, conv.name = _DOMAIN, node.name
        conv.attributes.update(node.attributes)
        result = writer.add("Transpose", result, perm=_TO_FIRST)
        ir.convenience.replace_nodes_and_values(
            model.graph, node, [node], writer.nodes, node.outputs, [result]
        )
        model.opset_imports.setdefault(_DOMAIN, 1)


def _is_plain_conv(node: ir.Node, dtype: ir.DataType) -> bool:
    """Two-dimensional, with fixed weights, and padded alike on opposite sides, as cuDNN needs."""
    weights = node.inputs[1] if op_name(node) == "Conv" else None
    if weights is None or weights.const_value is None or weights.is_graph_input():
        return False
    pads = node.attributes.get_ints("pads", [0] * 4)
    return (
        (weights.const_value.dtype, len(weights.const_value.shape)) == (dtype, 4)
        and node.attributes.get_string("auto_pad", "NOTSET") in ("NOTSET", "VALID")
        and pads[:2] == pads[2:]
    )
