"""Turns op names as users type them into ONNX's."""

import difflib

from narrowcast.errors import InvalidInput

# Paddle's names, with the ONNX ops that paddle2onnx writes for each. Where Paddle and ONNX share a
# name (`mul`, `sum`, `mean`), it means the ONNX op, so that a normalised list parses to itself.
_PADDLE = {
    "assign": "Identity",
    "batch_norm": "BatchNormalization",
    "bicubic_interp_v2": "Resize",
    "bilinear_interp": "Resize",
    "bilinear_interp_v2": "Resize",
    "bmm": "MatMul",
    "conv2d": "Conv",
    "conv2d_transpose": "ConvTranspose",
    "conv3d": "Conv",
    "conv3d_transpose": "ConvTranspose",
    "depthwise_conv2d": "Conv",
    "divide": "Div",
    "elementwise_add": "Add",
    "elementwise_div": "Div",
    "elementwise_max": "Max",
    "elementwise_min": "Min",
    "elementwise_mod": "Mod",
    "elementwise_mul": "Mul",
    "elementwise_pow": "Pow",
    "elementwise_sub": "Sub",
    "embedding": "Gather",
    "expand_v2": "Expand",
    "fc": "Gemm MatMul",
    "fill_constant": "ConstantOfShape",
    "flatten2": "Flatten",
    "flatten_contiguous_range": "Flatten",
    "gather_nd": "GatherND",
    "group_norm": "GroupNormalization",
    "hard_sigmoid": "HardSigmoid",
    "hard_swish": "HardSwish",
    "instance_norm": "InstanceNormalization",
    "layer_norm": "LayerNormalization",
    "leaky_relu": "LeakyRelu",
    "linear": "Gemm MatMul",
    "log_softmax": "LogSoftmax",
    "lookup_table": "Gather",
    "lookup_table_v2": "Gather",
    "matmul_v2": "Gemm MatMul",
    "maximum": "Max",
    "minimum": "Min",
    "multiply": "Mul",
    "nearest_interp": "Resize",
    "nearest_interp_v2": "Resize",
    "p_norm": "LpNormalization ReduceL1 ReduceL2",
    "pad2d": "Pad",
    "pad3d": "Pad",
    "pool2d": "AveragePool GlobalAveragePool GlobalMaxPool MaxPool",
    "pool3d": "AveragePool GlobalAveragePool GlobalMaxPool MaxPool",
    "reduce_max": "ReduceMax",
    "reduce_mean": "ReduceMean",
    "reduce_min": "ReduceMin",
    "reduce_prod": "ReduceProd",
    "reduce_sum": "ReduceSum",
    "relu6": "Clip",
    "reshape2": "Reshape",
    "rms_norm": "RMSNormalization",
    "rsqrt": "Reciprocal Sqrt",
    "scale": "Mul",
    "silu": "Sigmoid",
    "softmax_with_cross_entropy": "SoftmaxCrossEntropyLoss",
    "square": "Pow",
    "squeeze2": "Squeeze",
    "stack": "Concat",
    "strided_slice": "Slice",
    "subtract": "Sub",
    "top_k": "TopK",
    "top_k_v2": "TopK",
    "transpose2": "Transpose",
    "unsqueeze2": "Unsqueeze",
}


def onnx_ops(name: str) -> list[str]:
    """The ONNX ops that `name` stands for, in any letter case."""
    from onnx import defs  # here, because most recipes name no op and onnx is slow to import

    known = _PADDLE | {schema.name.lower(): schema.name for schema in defs.get_all_schemas()}
    if ops := known.get(name.lower()):
        return ops.split()
    [nearest] = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0)
    raise InvalidInput(
        f"unknown op {name!r}; the nearest is {nearest if nearest in _PADDLE else known[nearest]!r}"
    )
