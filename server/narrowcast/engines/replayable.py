"""Which graphs may be recorded: those whose launches follow from the shapes of their inputs alone.

A replay repeats the GPU's work and none of the host's, so whatever the host decided is frozen in it.
"""

from collections.abc import Iterator

import onnx_ir as ir

from narrowcast.graph.axes import ELEMENTWISE
from narrowcast.graph.walk import describe, from_request, op_name, operand

_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
# The operands that onnxruntime's CUDA kernels read on the host: sizes, axes and a few scalars.
_HOST_OPERANDS = {
    "ConstantOfShape": (0,),
    "OneHot": (1, 2),
    "Range": (0, 1, 2),
    "Slice": (1, 2, 3, 4),
    **dict.fromkeys(("Pad", "Resize"), (1, 2, 3)),
    **dict.fromkeys(("CumSum", "Expand", "Reshape", "Split", "Squeeze", "Tile", "TopK"), (1,)),
    **dict.fromkeys(("Trilu", "Unsqueeze", "Upsample"), (1,)),
    **dict.fromkeys((f"Reduce{name}" for name in _REDUCTIONS.split()), (1,)),
}
# These read nothing on the host, draw no random numbers, and keep nothing from one run for the next.
_STANDARD = """ArgMax ArgMin Attention AveragePool BatchNormalization Concat Constant Conv ConvTranspose
    DepthToSpace Einsum Flatten Gather GatherElements GatherND Gemm GlobalAveragePool GlobalMaxPool GridSample
    GroupNormalization InstanceNormalization LayerNormalization LogSoftmax LpNormalization LRN MatMul MaxPool
    RMSNormalization RotaryEmbedding ScatterElements ScatterND Shape SimplifiedLayerNormalization Size Softmax
    SpaceToDepth Transpose"""
_FUSED = """Attention BiasAdd BiasSplitGelu EmbedLayerNormalization FusedMatMul GroupNorm MultiHeadAttention
    RotaryEmbedding SkipLayerNormalization SkipSimplifiedLayerNormalization"""
_KNOWN = {
    *ELEMENTWISE,
    *_HOST_OPERANDS,
    *_STANDARD.split(),
    *(f"com.microsoft.{op}" for op in _FUSED.split()),
}


def host_operands(node: ir.Node) -> tuple[int, ...]:
    return _HOST_OPERANDS.get(op_name(node), ())


def replay_obstacle(model: ir.Model) -> str:
    """Why the model must be launched node by node, or nothing. For a model without local functions."""
    return next(_obstacles(model), "")


def _obstacles(model: ir.Model) -> Iterator[str]:
    for value in model.graph.inputs:
        if value.is_initializer() and model.ir_version >= 4:
            yield f"the input {value.name!r} is optional"
    held = from_request(model, [value for value in model.graph.inputs if not value.is_initializer()])
    for node in model.graph:
        if op_name(node) not in _KNOWN and not _is_idle_dropout(node):
            yield f"{describe(node)} is not known to launch the same work on every run"
        if any(operand(node, position) in held for position in host_operands(node)):
            yield f"{describe(node)} takes a size from the request's values"


def _is_idle_dropout(node: ir.Node) -> bool:
    return op_name(node) == "Dropout" and operand(node, 2) is None
