"""The arithmetic in each node: multiply-adds for products and convolutions, else one per element."""

import math

import onnx_ir as ir

from narrowcast.precision.edits import is_constant
from narrowcast.precision.op_lists import MOVES

Shape = tuple[int, ...]

_FREE = MOVES | {"Cast", "CastLike", "Constant", "ConstantOfShape", "If", "Loop", "Scan", "Shape", "Size"}


def node_costs(model: ir.Model, shapes: dict[str, Shape]) -> dict[str, int]:
    """By node name. `shapes` are the observed ones; elsewhere a free size counts as 1."""

    def shape(value: ir.Value | None) -> Shape:
        if value is not None and value.name in shapes:
            return shapes[value.name]
        if value is None or value.shape is None:
            return ()
        return tuple(dim if isinstance(dim, int) and dim >= 0 else 1 for dim in value.shape)

    return {
        str(node.name): _cost(node, [shape(value) for value in node.inputs], shape(node.outputs[0]))
        for node in model.graph.all_nodes()
    }


def _cost(node: ir.Node, inputs: list[Shape], output: Shape) -> int:
    op = node.op_type
    if op in _FREE:
        return 0
    sizes = [math.prod(shape) for shape in inputs]
    count = math.prod(output)
    if "Conv" in op and len(inputs) > 1:
        work = (sizes[0] if op == "ConvTranspose" else count) * math.prod(inputs[1][1:])
    elif op == "Gemm":
        work = sizes[0] * (output[-1] if output else 1)
    elif "MatMul" in op:
        work = count * (inputs[0][-1] if inputs[0] else 1)
    elif op == "Einsum":
        terms = node.attributes["equation"].as_string().partition("->")[0].replace(" ", "").split(",")
        labelled = (
            zip(term[::-1], shape[::-1], strict=False) for term, shape in zip(terms, inputs, strict=True)
        )
        work = math.prod({label: size for pairs in labelled for label, size in pairs}.values())
    elif op in ("RNN", "GRU", "LSTM"):
        work = math.prod(inputs[0][:2]) * sum(sizes[1:3])
    elif op == "Attention" and node.domain and len(output) == 3:  # onnxruntime's projects its input too
        work = count * (3 * inputs[1][0] + 2 * output[1])
    elif op == "Attention" and len(inputs[1]) > 1:
        work = 2 * sizes[0] * inputs[1][-2]
    else:
        work = count
    # Each weight is used at least once, even where no shape is known.
    weights = sum(size for value, size in zip(node.inputs, sizes, strict=True) if is_constant(value))
    return max(work, weights, *sizes, 1)
