"""Which float kernels onnxruntime 1.32 has for CUDA, so that a machine without a GPU can convert for one.

A kernel serves the version of an op that it was written for. Where ONNX has revised the op since, the
kernel is lost from that opset on.
"""

from functools import cache

FLOATS = ("float", "float16", "bfloat16")
# The first opset with a kernel for each of FLOATS, and the ops.
_FIRST_OPSETS: dict[tuple[int, int | None, int | None], str] = {
    (1, 1, 1): """Cast Compress Concat Constant ConstantOfShape Expand Flatten Gather GatherElements Gelu
        Identity If LayerNormalization Loop Max Min Pad RandomNormalLike RandomUniformLike ReduceMean
        Reshape ReverseSequence RMSNormalization RotaryEmbedding Scan Scatter ScatterElements ScatterND
        SequenceAt SequenceConstruct Shape Size Slice Split Squeeze Sum TensorScatter Transpose Trilu
        Unsqueeze Attention""",
    (1, 1, 13): """Abs Add ArgMax ArgMin Div Dropout Erf Exp GatherND Gemm IsNaN MatMul Mod Mul Neg Pow
        ReduceSum Relu Sigmoid Softmax Sqrt Sub Tanh Tile""",
    (1, 1, 16): "Where",
    (1, 1, 22): """AveragePool Conv Cos DeformConv HardSigmoid HardSwish LpNormalization RandomNormal
        RandomUniform Sin Softplus Softsign""",
    (1, 1, 24): "TopK",
    (1, 1, None): """BatchNormalization Ceil ConvTranspose DepthToSpace Einsum Elu Floor GlobalAveragePool
        GlobalMaxPool Greater GreaterOrEqual GRU InstanceNormalization LeakyRelu Less LessOrEqual Log
        LogSoftmax LRN LSTM MaxPool NonZero PRelu Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp
        ReduceMax ReduceMin ReduceProd ReduceSumSquare Resize RNN Round Selu Shrink SpaceToDepth
        ThresholdedRelu Upsample""",
    (1, 12, None): "Clip",
    (1, 14, None): "CumSum",
    (1, 16, 22): "RoiAlign",
    (1, 19, None): "QuantizeLinear",
    (1, 20, 20): "IsInf",
    (1, None, None): "EyeLike GridSample Range",
    (11, 11, 28): "OneHot",
    (11, 11, None): "Equal",
    (13, 13, 13): "Sign",
    (19, 19, None): "DequantizeLinear",
}
_LOST_AT = {
    10: "Upsample",
    11: "Scatter",
    22: "Dropout Elu EyeLike InstanceNormalization MaxPool Selu ThresholdedRelu",
    25: "Attention",
    28: "DequantizeLinear QuantizeLinear ReduceLogSum ReduceLogSumExp",
}


def has_kernel(op: str, dtype: str, opset: int) -> bool:
    """For an op that exists at `opset`, which is 7 or later, and one of FLOATS."""
    firsts, lost = _table().get(op, ((None, None, None), None))
    first = firsts[FLOATS.index(dtype)]
    return first is not None and first <= opset and (lost is None or opset < lost)


@cache
def _table() -> dict[str, tuple[tuple[int | None, ...], int | None]]:
    lost = {op: opset for opset, ops in _LOST_AT.items() for op in ops.split()}
    return {op: (firsts, lost.get(op)) for firsts, ops in _FIRST_OPSETS.items() for op in ops.split()}
