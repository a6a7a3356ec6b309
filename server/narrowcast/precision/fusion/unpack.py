"""Takes the projection out of a fused attention again, so that an emulation can round its result."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from narrowcast.graph.walk import operand
from narrowcast.precision.edits import op_of
from narrowcast.precision.fusion.nodes import operands
from narrowcast.precision.fusion.sizes import Sizes
from narrowcast.precision.fusion.writer import DOMAIN, Writer


def unpack_attention(model: ir.Model, nodes: Collection[str]) -> tuple[ir.Model, set[str]]:
    """A copy in which the attentions among `nodes` are in parts; and `nodes` with those parts."""
    model = model.clone()
    writer = Writer(model, Sizes(model))
    for node in list(model.graph):
        if op_of(node) != f"{DOMAIN}.Attention" or node.name not in nodes:
            continue
        tokens, weights, bias, *_ = operands(node)
        assert bias.const_value is not None
        projected = writer.add("Add", writer.add("MatMul", tokens, weights, lead=True), bias, lead=True)
        thirds = np.arange(bias.const_value.size).reshape(3, -1)
        parts = [writer.add("Gather", projected, writer.constant(one, np.int64), axis=2) for one in thirds]
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        inputs = [*parts, None, None, operand(node, 5)]
        (context,) = writer.fused("MultiHeadAttention", inputs, str(node.name), **attributes)
        writer.replace(node.outputs[0], context)
    writer.finish()
    return model, {*nodes, *writer.leaders}
