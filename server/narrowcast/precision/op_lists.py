"""Which ops may be 16-bit.

White ops are lowered. Gray ops follow their producers. Black ops, and ops in no list, stay fp32.
"""

from dataclasses import dataclass

from narrowcast.precision.recipe import Recipe


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


WHITE = _ops("Attention Conv ConvTranspose Einsum Gemm MatMul")

# These only move elements about.
MOVES = _ops(
    """Concat DepthToSpace Dropout Expand Flatten Gather GatherElements GatherND Identity Pad Reshape Slice
    SpaceToDepth Split Squeeze Tile Transpose Trilu Unsqueeze Where"""
)
# These never round: each result is one of their inputs, or zero, or its negative.
EXACT = MOVES | _ops("Abs Clip GlobalMaxPool Max MaxPool Min Neg ReduceMax ReduceMin Relu")
# Their results are small, however large their inputs.
BOUNDED = _ops("Erf HardSigmoid Sigmoid Tanh")

GRAY = (
    EXACT
    | BOUNDED
    | _ops(
        """Add AveragePool BatchNormalization Div Elu Gelu HardSwish LeakyRelu Mul PRelu Resize Selu Sub Sum
        Swish"""
    )
)

NORMS = _ops("GroupNormalization InstanceNormalization LayerNormalization RMSNormalization")
_BLACK = {
    "it is a norm": NORMS | _ops("LRN LpNormalization MeanVarianceNormalization"),
    "it sums many terms": _ops(
        """CumProd CumSum GlobalAveragePool GlobalLpPool Mean ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp
        ReduceMean ReduceProd ReduceSum ReduceSumSquare"""
    ),
    "it spans a wide range": _ops(
        """Exp Expm1 Log Log1p LogSoftmax Mish NegativeLogLikelihoodLoss Pow Reciprocal Softmax
        SoftmaxCrossEntropyLoss Softplus Sqrt"""
    ),
}
BLACK = {op: reason for reason, ops in _BLACK.items() for op in ops}


@dataclass(frozen=True)
class OpLists:
    white: frozenset[str]
    gray: frozenset[str]
    black: dict[str, str]  # with the reason for each

    @classmethod
    def of(cls, recipe: Recipe) -> "OpLists":
        """The defaults, with each custom entry moved out of whichever list held it."""
        custom = {*recipe.white_list, *recipe.black_list}
        black = {op: f"on the default black list: {why}" for op, why in BLACK.items() if op not in custom}
        black |= dict.fromkeys(recipe.black_list, "on the recipe's black list")
        return cls((WHITE - custom) | set(recipe.white_list), GRAY - custom, black)
