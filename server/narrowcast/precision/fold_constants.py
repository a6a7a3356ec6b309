"""Computes nodes whose inputs are all constants, once, in their own precision.

Only cheap, deterministic ops are folded, and never into something much larger than their inputs:
that would undo a model's own compression, such as fp16 weights behind a Cast.
"""

import math

import numpy as np
import onnx_ir as ir

from narrowcast.precision.edits import Names, add_constant, constant, is_constant, op_of
from narrowcast.tensors import Array

_FOLDED = frozenset(
    """Abs Add Cast Concat ConstantOfShape Cos Div Equal Exp Expand Flatten Gather Log Mul Neg Not Pow
    Range Reciprocal ReduceL2 Reshape Shape Sin Size Slice Split Sqrt Squeeze Sub Tile Transpose Unsqueeze
    Where""".split()  # noqa: SIM905
)
_GROWTH_BYTES = 1 << 16


def fold_constants(model: ir.Model) -> None:
    names = Names(model)
    for node in model.graph.all_nodes():
        if op_of(node) not in _FOLDED or any(value.is_graph_output() for value in node.outputs):
            continue
        if not all(value is None or is_constant(value) for value in node.inputs):
            continue
        results = _evaluate(node, model.opset_imports)
        if results is None:
            continue
        assert node.graph is not None
        for output, result in zip(node.outputs, results, strict=True):
            output.replace_all_uses_with(
                add_constant(node.graph, names.fresh(f"{output.name}_folded"), result)
            )
        node.graph.remove(node, safe=True)


def _evaluate(node: ir.Node, opsets: dict[str, int]) -> list[Array] | None:
    from onnx.reference import ReferenceEvaluator  # slow to import, and many models have nothing to fold

    feeds = {str(value.name): np.asarray(constant(value)) for value in node.inputs if value is not None}
    allowed = sum(array.nbytes for array in feeds.values()) + _GROWTH_BYTES
    if any(array.dtype.kind not in "biuf" for array in feeds.values()):
        return None
    if node.op_type in ("ConstantOfShape", "Expand", "Tile"):  # known to be too large before it is made
        shape = constant(node.inputs[-1])
        if shape is not None and math.prod(shape.ravel().tolist()) > allowed:
            return None
    try:
        with np.errstate(all="ignore"):
            evaluator = ReferenceEvaluator(ir.serde.serialize_node(node), opsets=dict(opsets))
            results = [np.asarray(result) for result in evaluator.run(None, feeds)]
    except Exception:  # it raises all kinds; the node may sit in a branch that never runs
        return None
    typed = len(results) == len(node.outputs) and all(
        result.dtype.kind in "biuf" and output.dtype in (None, ir.DataType.from_numpy(result.dtype))
        for output, result in zip(node.outputs, results, strict=True)
    )
    return results if typed and sum(result.nbytes for result in results) <= allowed else None
