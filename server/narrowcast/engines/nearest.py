"""Makes OpenVINO's casts to bf16 round to the nearest value.

Its Convert rounds half of all numbers toward zero. That shrinks a tensor by 0.14% at each cast, which adds up
over the layers to twice bf16's own error. A value that is already rounded passes through it unchanged.
"""

import numpy as np
import onnx_ir as ir

from narrowcast.engines.node_writer import NodeWriter
from narrowcast.graph.walk import op_name

_SCALE = 2.0**16  # bf16 has 16 bits fewer than fp32
# An infinity would come out as NaN. That is no loss before a sum of products, but a mask must keep its own.
_PRODUCTS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")


def round_before_casts(model: ir.Model) -> None:
    """In place. When x grows by x / 2**16 in fp32, that growth is rounded to as many bits as bf16 has."""
    for node in list(filter(_narrows_for_products, model.graph.all_nodes())):
        assert node.graph is not None
        exact, writer = node.inputs[0], NodeWriter(node)
        # Negated, because OpenVINO would spend a pass of its own on a Sub.
        grow, restore = (
            writer.constant(np.array(-factor, np.float32)) for factor in (1 + 1 / _SCALE, _SCALE)
        )
        growth = writer.add("Add", writer.add("Mul", exact, grow), exact)
        node.replace_input_with(0, writer.add("Mul", growth, restore))
        node.graph.insert_before(node, writer.nodes)


def _narrows_for_products(node: ir.Node) -> bool:
    if op_name(node) != "Cast" or (source := node.inputs[0]) is None:
        return False
    result = node.outputs[0]
    return (
        (source.dtype, node.attributes.get_int("to")) == (ir.DataType.FLOAT, ir.DataType.BFLOAT16)
        and not result.is_graph_output()
        and all(op_name(user) in _PRODUCTS for user in result.consumers())
    )
