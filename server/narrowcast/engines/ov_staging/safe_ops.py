"""The ops, types and attributes on which OpenVINO is known to agree with onnxruntime.

tests/engines/test_agreement.py runs every entry on both, and fails on an entry that it does not run. An op
need only agree on tensors that are not empty and hold no NaN, since `watch.py` declines any other request.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from narrowcast.engines.cores import cpu_flags
from narrowcast.graph.facts import Facts
from narrowcast.graph.walk import op_name, operand

FIRST_OPSET = 13
ANY = None

_T = ir.DataType
FLOATS = frozenset({_T.FLOAT, _T.BFLOAT16, _T.FLOAT16})
_NUMBERS = FLOATS | {_T.INT32, _T.INT64}
_CODES = frozenset({_T.INT8, _T.UINT8})
_BOOL = frozenset({_T.BOOL})
CARRIED = _NUMBERS | _CODES | _BOOL

Attributes = Mapping[str, Collection[object] | None]


@dataclass(frozen=True)
class Rule:
    types: frozenset[ir.DataType]  # of its first result, or for a comparison, its first operand
    attributes: Attributes = field(default_factory=dict)  # those that it may have, with their values
    # Operands that must follow from shapes alone, so that no run fails, or changes shape, by its values.
    sizes: tuple[int, ...] = ()
    fixed: tuple[int, ...] = ()  # operands that must be constants
    holds: Callable[[ir.Node, Facts], bool] = lambda node, facts: True


def _rank(node: ir.Node, facts: Facts, position: int = 0) -> int:
    value = operand(node, position)
    return len(facts.shape(value) or ()) if value is not None else 0


def _windows_start_inside(node: ir.Node, facts: Facts) -> bool:
    """OpenVINO keeps a last window that starts in the padding, and ONNX drops it."""
    kernel = node.attributes.get_ints("kernel_shape", ())
    pads = node.attributes.get_ints("pads", [0] * 2 * len(kernel))
    strides = node.attributes.get_ints("strides", [1] * len(kernel))
    if set(node.attributes.get_ints("dilations", ())) - {1} or len(node.outputs) > 1:
        return False
    if not node.attributes.get_int("ceil_mode"):
        return True
    ends = zip(kernel, strides, pads[len(kernel) :], strict=False)
    return not node.attributes.get_int("count_include_pad") and all(p + s <= k for k, s, p in ends)


def _one_result(node: ir.Node, facts: Facts) -> bool:
    return len(node.outputs) == 1


def _is_idle(node: ir.Node, facts: Facts) -> bool:
    """OpenVINO gives the result's name to the operand, so an input would lose its own."""
    return _one_result(node, facts) and operand(node, 2) is None and node.inputs[0] not in facts.inputs


def _normalizes_last_axis(node: ir.Node, facts: Facts) -> bool:
    return _one_result(node, facts) and node.attributes.get_int("axis", -1) in (-1, _rank(node, facts) - 1)


def _knows_its_axes(node: ir.Node, facts: Facts) -> bool:
    shape = facts.shape(node.inputs[0]) if node.inputs[0] is not None else None
    return operand(node, 1) is not None or all(isinstance(size, int) for size in shape or [None])


def _plain_attention(node: ir.Node, facts: Facts) -> bool:
    return _one_result(node, facts) and not any(node.inputs[4:]) and _rank(node, facts) == 4


def _resizes_alike(node: ir.Node, facts: Facts) -> bool:
    """Where a size or a place falls on a tie, the two engines' rounding errors settle it differently."""
    text, given = node.attributes.get_string, operand(node, 2)
    by_scale = given is not None and facts.shape(given) != (0,)
    scales = facts.constant(given)
    if _rank(node, facts) != 4 or (by_scale and (scales is None or (scales * 8 % 1).any())):
        return False
    if text("mode", "nearest") != "nearest":
        return True
    whole = by_scale and scales is not None and not (scales % 1).any()
    aligned = text("coordinate_transformation_mode") == "align_corners"
    return not aligned and (whole or text("nearest_mode") == "floor")


def _is_only_added(node: ir.Node, facts: Facts) -> bool:
    """As in GELU. OpenVINO's Erf is off by 3e-7, which near zero is all of it."""
    readers = node.outputs[0].consumers()
    return bool(readers) and all(
        one.op_type == "Add" or (one.op_type == "Cast" and _is_only_added(one, facts)) for one in readers
    )


def _plain_einsum(node: ir.Node, facts: Facts) -> bool:
    terms = node.attributes.get_string("equation", "").replace(" ", "").replace("->", ",").split(",")
    return len(node.inputs) == 2 and len(terms) == 3 and all(len(set(t)) == len(t) for t in terms)


def _each(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


def _any(names: str) -> dict[str, None]:
    return dict.fromkeys(names.split(), ANY)


_WINDOW: Attributes = {**_any("kernel_shape pads strides dilations"), "auto_pad": ("NOTSET", "VALID")}
_COORDINATES = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
_REDUCING = _any("axes keepdims") | {"noop_with_empty_axes": (0,)}
COMPARING = frozenset({"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "IsNaN", "Shape", "Size"})

RULES: dict[str, Rule] = {
    # Products.
    "MatMul": Rule(FLOATS),
    "Gemm": Rule(FLOATS, _any("alpha beta transA transB")),
    "Einsum": Rule(FLOATS, _any("equation"), holds=_plain_einsum),
    "Conv": Rule(
        FLOATS, {**_WINDOW, "group": ANY, "auto_pad": ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")}
    ),
    "ConvTranspose": Rule(FLOATS, {**_WINDOW, **_any("group output_padding"), "auto_pad": ("NOTSET",)}),
    "Attention": Rule(
        FLOATS,
        {"scale": ANY, "is_causal": (0, 1), "softcap": (0.0,), "qk_matmul_output_mode": (0,)},
        holds=_plain_attention,
    ),
    "QuantizeLinear": Rule(_CODES, _any("axis"), fixed=(1, 2)),
    "DequantizeLinear": Rule(FLOATS, _any("axis"), fixed=(1, 2)),
    # Element by element.
    **_each("Abs Add Div Max Min Mul Neg Sub", Rule(_NUMBERS)),
    **_each("Ceil Cos Exp Floor HardSwish Log Mish Pow Reciprocal Relu Round", Rule(FLOATS)),
    **_each("Sigmoid Sin Softplus Sqrt Sum Tanh", Rule(FLOATS)),
    **_each("Elu LeakyRelu", Rule(FLOATS, _any("alpha"))),
    "Mod": Rule(_NUMBERS - FLOATS, {"fmod": (0,)}),
    "Erf": Rule(FLOATS, holds=_is_only_added),
    "HardSigmoid": Rule(FLOATS, _any("alpha beta")),
    "Gelu": Rule(FLOATS, {"approximate": ("none", "tanh")}),
    "PRelu": Rule(FLOATS, fixed=(1,)),
    "Clip": Rule(_NUMBERS, fixed=(1, 2)),
    **_each("Equal Greater GreaterOrEqual Less LessOrEqual", Rule(_NUMBERS)),
    "IsNaN": Rule(FLOATS),
    **_each("And Not Or Xor", Rule(_BOOL)),
    "Where": Rule(_NUMBERS | _BOOL),
    "Cast": Rule(CARRIED, _any("to saturate")),
    # Along axes.
    **_each("Softmax LogSoftmax", Rule(FLOATS, _any("axis"))),
    **_each("ReduceMax ReduceMin ReduceProd", Rule(_NUMBERS, _REDUCING, fixed=(1,))),
    "ReduceSum": Rule(_NUMBERS, {"keepdims": ANY, "noop_with_empty_axes": (0,)}, fixed=(1,)),
    **_each("ReduceL1 ReduceL2 ReduceMean ReduceSumSquare", Rule(FLOATS, _REDUCING, fixed=(1,))),
    "CumSum": Rule(_NUMBERS, _any("exclusive reverse"), fixed=(1,)),
    "LayerNormalization": Rule(FLOATS, _any("axis epsilon stash_type"), holds=_normalizes_last_axis),
    "RMSNormalization": Rule(FLOATS, _any("axis epsilon stash_type"), holds=_normalizes_last_axis),
    "BatchNormalization": Rule(FLOATS, _any("epsilon momentum") | {"training_mode": (0,)}, holds=_one_result),
    **_each("GlobalAveragePool GlobalMaxPool", Rule(FLOATS)),
    "MaxPool": Rule(
        FLOATS, {**_WINDOW, "ceil_mode": (0, 1), "storage_order": (0,)}, holds=_windows_start_inside
    ),
    "AveragePool": Rule(
        FLOATS, {**_WINDOW, "ceil_mode": (0, 1), "count_include_pad": (0, 1)}, holds=_windows_start_inside
    ),
    "Resize": Rule(
        FLOATS,
        {
            "mode": ("nearest", "linear", "cubic"),
            "coordinate_transformation_mode": _COORDINATES,
            "nearest_mode": ("floor", "round_prefer_floor"),
            "cubic_coeff_a": ANY,
            "antialias": (0,),
            "exclude_outside": (0,),
            "extrapolation_value": (0.0,),
            "keep_aspect_ratio_policy": ("stretch",),
        },
        sizes=(2, 3),
        holds=_resizes_alike,
    ),
    # Moves and shapes.
    "Constant": Rule(CARRIED, _any("value value_float value_floats value_int value_ints")),
    "ConstantOfShape": Rule(CARRIED, _any("value"), sizes=(0,)),
    "Range": Rule(_NUMBERS - FLOATS, sizes=(0, 1), fixed=(2,)),
    "Shape": Rule(CARRIED, _any("start end")),
    **_each("Identity Size", Rule(CARRIED)),
    **_each("Concat Flatten Gather GatherElements", Rule(CARRIED, _any("axis"))),
    "Dropout": Rule(FLOATS, holds=_is_idle),
    "GatherND": Rule(CARRIED, {"batch_dims": (0,)}),
    "Transpose": Rule(CARRIED, _any("perm")),
    "Reshape": Rule(CARRIED, {"allowzero": (0, 1)}, sizes=(1,)),
    **_each("Squeeze Unsqueeze", Rule(CARRIED, fixed=(1,), holds=_knows_its_axes)),
    **_each("Expand Tile", Rule(CARRIED, sizes=(1,))),
    "Slice": Rule(CARRIED, sizes=(1, 2), fixed=(3, 4)),
    "Split": Rule(CARRIED, _any("axis num_outputs"), sizes=(1,)),
    "Pad": Rule(FLOATS, {"mode": ("constant", "edge", "reflect")}, sizes=(1,), fixed=(2, 3)),
    "Trilu": Rule(_NUMBERS | _BOOL, _any("upper"), sizes=(1,)),
    "DepthToSpace": Rule(FLOATS, {"blocksize": ANY, "mode": ("DCR", "CRD")}),
    "SpaceToDepth": Rule(FLOATS, _any("blocksize")),
}
if "avx512f" in cpu_flags():  # its AVX2 kernel for these crashes, unless a Conv comes just before
    RULES["GroupNormalization"] = Rule(FLOATS, _any("epsilon num_groups"))
    RULES["InstanceNormalization"] = Rule(FLOATS, _any("epsilon"))


def objection(node: ir.Node, facts: Facts, from_shapes: Collection[ir.Value]) -> str:
    """Why OpenVINO must not run the node, or "". `from_shapes` includes the constants."""
    op = op_name(node)
    if (rule := RULES.get(op)) is None:
        return "is not known to mean the same there"
    if facts.opset < FIRST_OPSET:
        return f"is older than opset {FIRST_OPSET}"
    for value in filter(None, (*node.inputs, *node.outputs)):
        shape, dtype = facts.shape(value), facts.dtype(value)
        if shape is None or dtype not in CARRIED or isinstance(facts.type(value), ir.SequenceType):
            return f"handles {value.name!r}, whose type or rank is not known to be safe there"
        # Resize takes an empty constant for an operand that is left out.
        if 0 in shape and not (op == "Resize" and value is not node.inputs[0] and value in node.inputs):
            return f"handles {value.name!r}, which is empty"
    typed = node.inputs[0] if op in COMPARING else node.outputs[0]
    if typed is None or facts.dtype(typed) not in rule.types:
        return "is not known to mean the same there in this type"
    for name, attribute in node.attributes.items():
        known = rule.attributes.get(name, ())
        if known is not None and attribute.value not in known:
            return f"is not known to mean the same there with this {name}"
    if any(size not in from_shapes for place in rule.sizes if (size := operand(node, place))):
        return "takes a size from a request's values"
    if any(facts.tensor(one) is None for place in rule.fixed if (one := operand(node, place))):
        return "has an operand that must be a constant there"
    return "" if rule.holds(node, facts) else "is not known to mean the same there in this form"
