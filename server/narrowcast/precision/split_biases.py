"""Moves a bias that a 16-bit type cannot hold out of its Gemm, so that the product can still be lowered."""

import onnx_ir as ir

from narrowcast.graph.walk import operand
from narrowcast.precision.edits import Names, is_fp32, op_of
from narrowcast.precision.inference import opset_of
from narrowcast.precision.ranges import constant_peak
from narrowcast.precision.slots import Half

_OPTIONAL_BIAS = 11  # the opset from which a Gemm can do without one


def split_biases(model: ir.Model, half: Half) -> ir.Model:
    """A copy, or `model` itself if it has no such bias."""

    def unfit(node: ir.Node) -> bool:
        bias = (
            operand(node, 2) if op_of(node) == "Gemm" and node.attributes.get_float("beta", 1) == 1 else None
        )
        return bias is not None and is_fp32(bias) and constant_peak(bias) > half.reach

    if opset_of(model) < _OPTIONAL_BIAS or not any(map(unfit, model.graph.all_nodes())):
        return model
    model = model.clone()
    names = Names(model)
    for node in list(filter(unfit, model.graph.all_nodes())):
        product = node.outputs[0]
        total = ir.Value(name=product.name, type=product.type, shape=product.shape)
        product.name = names.fresh(f"{total.name}_product")
        product.replace_all_uses_with(total, replace_graph_outputs=True)
        node.append(
            ir.node("Add", [product, node.inputs[2]], outputs=[total], name=names.fresh(f"{node.name}/Add"))
        )
        node.resize_inputs(2)
    return model
