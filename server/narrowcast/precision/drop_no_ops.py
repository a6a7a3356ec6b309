"""Removes nodes that hand their input on: Dropout at inference, casts to the same type, Identity."""

import onnx_ir as ir
from onnx_ir.passes.common import IdentityEliminationPass

from narrowcast.precision.edits import constant, op_of


def drop_no_ops(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        if _does_nothing(node):
            node.op_type = "Identity"
            node.attributes.clear()
            node.resize_inputs(1)
            node.resize_outputs(1)
    IdentityEliminationPass()(model)


def _does_nothing(node: ir.Node) -> bool:
    if op_of(node) in ("Cast", "CastLike"):
        source = node.inputs[0]
        return source is not None and source.dtype is not None and source.dtype == node.outputs[0].dtype
    if op_of(node) != "Dropout" or any(mask.uses() or mask.is_graph_output() for mask in node.outputs[1:]):
        return False
    if len(node.inputs) < 3 or node.inputs[2] is None:
        return True
    training = constant(node.inputs[2])
    return training is not None and not training.any()
