"""For each op, the axes of an operand along which it combines or moves elements.

An op that is not listed here is taken to combine them all.
"""

from collections.abc import Callable, Container

import onnx_ir as ir

from narrowcast.graph.walk import op_name, operand
from narrowcast.tensors import Array


def _ops(names: str, domain: str = "") -> frozenset[str]:
    return frozenset(f"{domain}.{name}" if domain else name for name in names.split())


ELEMENTWISE = _ops("""
    Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast
    CastLike Ceil Celu Clip Cos Cosh DequantizeLinear Div Elu Equal Erf Exp Floor Gelu Greater
    GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min
    Mish Mod Mul Neg Not Or Pow PRelu QuantizeLinear Reciprocal RegexFullMatch Relu Round Selu Shrink
    Sigmoid Sign Sin Sinh Softplus Softsign Sqrt StringConcat Sub Sum Swish Tan Tanh ThresholdedRelu Where
    Xor
""") | _ops(
    "BiasGelu DequantizeLinear FastGelu Gelu QLinearAdd QLinearLeakyRelu QLinearMul QLinearSigmoid "
    "QuantizeLinear QuickGelu",
    "com.microsoft",
)
# These change where an axis is, or drop the axes that they work along. Either shows in the result's shape.
_EVIDENT = _ops("""
    ArgMax ArgMin Expand OneHot ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSum ReduceSumSquare Transpose
""")
# Axis 0 of every operand that has a batch is the batch, by the op's definition.
_BATCH_FIRST = (
    _ops("""
        AffineGrid Attention AveragePool Col2Im Conv ConvInteger ConvTranspose DeformConv DepthToSpace
        GlobalAveragePool GlobalLpPool GlobalMaxPool GridSample GroupNormalization InstanceNormalization
        LpPool LRN QLinearConv RotaryEmbedding SpaceToDepth STFT
    """)
    | _ops(
        "Attention BiasAdd BiasSplitGelu EmbedLayerNormalization FusedConv GroupNorm MultiHeadAttention "
        "QLinearAveragePool QLinearGlobalAveragePool RotaryEmbedding SkipLayerNormalization "
        "SkipSimplifiedLayerNormalization",
        "com.microsoft",
    )
    | _ops(
        "Binarizer Imputer LabelEncoder LinearClassifier LinearRegressor Normalizer OneHotEncoder Scaler "
        "SVMClassifier SVMRegressor TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor",
        "ai.onnx.ml",
    )
)
# The positions of the left and right matrices.
_PRODUCTS = {
    **dict.fromkeys(("MatMul", "MatMulInteger", "com.microsoft.MatMulIntegerToFloat"), (0, 1)),
    "com.microsoft.MatMulNBits": (0, 1),
    "QLinearMatMul": (0, 3),
}
_ONE_AXIS = {"Concat": 0, "LpNormalization": -1, "Split": 0, "TopK": -1}  # with its default
# Ops whose axes are an operand, which exporters often compute from constants.
AXES_BY_OPERAND = frozenset({"CumSum", "Pad", "Slice"})
REGROUPING = _ops("Flatten Reshape Squeeze Unsqueeze")  # they leave the elements in their order
SELECTING = _ops("Cast Concat Gather Identity Slice Split") | REGROUPING


def is_bare_squeeze(node: ir.Node) -> bool:
    """Whether it drops whichever axes have size 1, so that its result's rank follows the request."""
    return op_name(node) == "Squeeze" and operand(node, 1) is None and not node.attributes.get_ints("axes")


def worked_axes(
    node: ir.Node, position: int, rank: int, opset: int, constant: Callable[[ir.Value | None], Array | None]
) -> Container[int]:
    op, number = op_name(node), node.attributes.get_int
    every = range(rank)

    def only(*axes: int) -> list[int]:
        return [axis % rank for axis in axes]

    def parameter(index: int, name: str) -> list[int] | None:
        """A list that older opsets give as an attribute. None if it is absent or not constant."""
        given = constant(operand(node, index))
        values = node.attributes.get_ints(name) if given is None else given.flat
        return None if values is None else [int(value) for value in values]

    if op in ELEMENTWISE or op in _EVIDENT:
        return ()
    if op in _BATCH_FIRST:
        return every if op.startswith("ai.onnx.ml") and rank == 1 and "Encoder" not in op else every[1:]
    if op in _ONE_AXIS:
        return only(number("axis", _ONE_AXIS[op]))
    if op in _PRODUCTS:
        left, right = _PRODUCTS[op]
        return only(-1) if position == left else only(-min(rank, 2)) if position == right else ()
    match op:
        case "Softmax" | "LogSoftmax" | "Hardmax":
            return only(number("axis", -1)) if opset >= 13 else every[number("axis", 1) :]
        case "LayerNormalization" | "RMSNormalization" | "SimplifiedLayerNormalization":
            return every[number("axis", -1) :]
        case "BatchNormalization":
            return every if number("training_mode") or len(node.outputs) > 1 else every[1:]
        case "MaxPool":  # its indices count through the whole batch
            return every if any(v.uses() or v.is_graph_output() for v in node.outputs[1:]) else every[1:]
        case "Dropout":
            training = operand(node, 2)
            mode = constant(training)
            return () if training is None or (mode is not None and not mode.any()) else every
        case "Gemm":
            return ([1 - number("transA", 0)], [number("transB", 0)], [])[position]
        case "Gather" | "com.microsoft.GatherBlockQuantized":
            return only(number("axis", number("gather_axis", 0))) if position == 0 else ()
        case "GatherElements" | "ScatterElements" | "Scatter":
            return only(number("axis", 0))
        case "GatherND":
            return every[number("batch_dims", 0) :] if position == 0 else only(-1)
        case "ai.onnx.ml.ArrayFeatureExtractor":
            return only(-1) if position == 0 else ()
        case "Trilu":
            return every[-2:]
        case "CumSum" if (axis := parameter(1, "axis")) is not None:
            return only(*axis)
        case "MeanVarianceNormalization":
            return only(*node.attributes.get_ints("axes", (0, 2, 3)))
        case "GRU" | "LSTM" | "RNN" if position in (0, 4, 5, 6):
            batch = 0 if position == 4 or number("layout") else 1
            return [axis for axis in every if axis != batch]
        case "Slice":
            starts, ends = parameter(1, "starts"), parameter(2, "ends")
            axes = parameter(3, "axes")
            if axes is None and operand(node, 3) is None:
                axes = list(every[: len(starts) if starts else rank])
            steps = parameter(4, "steps") if operand(node, 4) else [1] * rank
            if axes is None:
                return every
            parts = zip(starts or (), ends or (), steps or (), axes, strict=False)
            whole = [axis for start, end, step, axis in parts if (start, step) == (0, 1) and end >= 2**31 - 1]
            return set(only(*axes)) - set(only(*whole))
        case "Pad" if (pads := parameter(1, "pads")) is not None and operand(node, 3) is None:
            return [axis for axis in every if pads[axis] or pads[axis + rank]]
        case "Resize" | "Upsample" | "Tile" if position == 0:
            # Only with a region of interest can an axis change and keep its size, which is checked apart.
            cropped = node.attributes.get_string("coordinate_transformation_mode") == "tf_crop_and_resize"
            return every if cropped else ()
        case "Einsum":
            terms, _, result = node.attributes.get_string("equation", "").replace(" ", "").partition("->")
            term = terms.split(",")[position]
            letters = term.replace("...", "." * (rank - len(term) + 3))
            return [axis for axis, letter in enumerate(letters) if letter not in result]
    return every
