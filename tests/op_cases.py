"""Uses of many ops, ordinary and odd, and the edge inputs to try them on.

A case takes a Builder and two float tensors of one shape, [n, 4, h, w], and gives one or more results.
"""

import itertools

import numpy as np
import onnx
from onnx import TensorProto as T
from onnx import helper, numpy_helper

from narrowcast.engines.cores import cpu_flags

words = str.split
END = 2**63 - 1
_AXES_AS_OPERAND = {"ReduceSum": 13}  # from that opset; 18 for the other reductions


class TooOld(Exception):
    """The op, or this use of it, came after the builder's opset."""


class Builder:
    """`g.Add(x, 2.0)` adds a node and gives its result's name. Numbers and arrays become constants."""

    def __init__(self, opset, seed=0):
        self.opset, self.nodes, self.constants, self.rng = opset, [], [], np.random.default_rng(seed)

    def __getattr__(self, op):
        def add(*operands, results=1, **attributes):
            if (
                op.startswith("Reduce")
                and "axes" in attributes
                and self.opset >= _AXES_AS_OPERAND.get(op, 18)
            ):
                operands = (*operands, attributes.pop("axes"))
            if not onnx.defs.has(op, self.opset) or onnx.defs.get_schema(op, self.opset).deprecated:
                raise TooOld(op)
            if attributes.keys() - onnx.defs.get_schema(op, self.opset).attributes.keys():
                raise TooOld(op)
            inputs = [self.constant(operand) for operand in operands]
            names = [f"{op}{len(self.nodes)}_{place}" for place in range(results)]
            self.nodes.append(helper.make_node(op, inputs, names, f"{op}{len(self.nodes)}", **attributes))
            return names[0] if results == 1 else names

        return add

    def constant(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def weights(self, *shape):
        """bf16 holds them exactly."""
        return self.rng.integers(-8, 9, shape) / 16

    def size(self, x, axis):
        return self.Gather(self.Shape(x), [axis])

    def last(self, x):
        return self.Transpose(x, perm=[0, 2, 3, 1])

    def first(self, x):
        return self.Transpose(x, perm=[0, 3, 1, 2])

    def tokens(self, x):
        """[n, h * w, 4]"""
        return self.Reshape(self.last(x), [0, -1, 4])

    def integers(self, x, to=T.INT64):
        return self.Cast(self.Round(self.Clip(self.Mul(x, 4.0), -50.0, 50.0)), to=to)

    def positive(self, x):
        return self.Greater(x, 0.0)

    def model(self, inputs, results):
        """`inputs` has the shape of each by name. The results' types are inferred."""
        ports = [helper.make_tensor_value_info(name, T.FLOAT, shape) for name, shape in inputs.items()]
        graph = helper.make_graph(self.nodes, "g", ports, [], self.constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)
        known = {info.name: info for info in onnx.shape_inference.infer_shapes(model).graph.value_info}
        for name in dict.fromkeys(results):
            kind = known[name].type.tensor_type
            shape = [None] * len(kind.shape.dim) if kind.HasField("shape") else None
            model.graph.output.append(helper.make_tensor_value_info(name, kind.elem_type, shape))
        return model


def results_of(case, g, x, z):
    made = case(g, x, z)
    return [made] if isinstance(made, str) else list(made)


def _on_x(op, *operands, **attributes):
    return lambda g, x, z: getattr(g, op)(x, *operands, **attributes)


def _on_both(op, prepare=lambda g, value: value):
    return lambda g, x, z: getattr(g, op)(prepare(g, x), prepare(g, z))


def _conv(op, *kernel, **attributes):
    return lambda g, x, z: getattr(g, op)(x, g.weights(*kernel), g.weights(4), **attributes)


def _attention(masked):
    def case(g, x, z):
        scores = g.Mul(g.MatMul(g.Tanh(g.last(x)), g.Transpose(g.Tanh(z), perm=[0, 2, 1, 3])), 0.5)
        seen = g.Transpose(g.positive(g.Gather(z, [0], axis=1)), perm=[0, 2, 1, 3])
        return g.Relu(g.MatMul(g.Softmax(g.Add(scores, g.Where(seen, 0.0, masked)), axis=-1), g.last(x)))

    return case


def _one_op_attention(mask=None, **attributes):
    def case(g, x, z):
        queries, keys = g.Tanh(g.last(x)), g.Concat(g.Tanh(g.last(z)), g.Tanh(g.last(x)), axis=2)
        seen = g.Greater(
            g.Slice(g.last(z), [0], [1], [3]),
            g.Transpose(g.Slice(g.last(g.Concat(x, z, axis=3)), [1], [2], [3]), perm=[0, 1, 3, 2]),
        )
        return g.Attention(queries, keys, keys, *([mask(g, seen)] if mask else []), **attributes)

    return case


def _codes(scale, zero, **attributes):
    def case(g, x, z):
        # Between the ties, which either engine may round either way.
        steps = g.Add(g.Round(x), 0.125)
        return g.DequantizeLinear(
            g.QuantizeLinear(steps, scale, zero, **attributes), scale, zero, **attributes
        )

    return case


def _recurrent(op, gates):
    def case(g, x, z):
        steps, w = g.Transpose(g.Tanh(g.ReduceSum(x, axes=[3], keepdims=0)), perm=[2, 0, 1]), g.weights
        return getattr(g, op)(steps, w(1, 4 * gates, 4), w(1, 4 * gates, 4), hidden_size=4, results=2)

    return case


def _branches(g, x, z):
    def branch(op, value):
        name = f"{op}_in_{len(g.nodes)}"
        result = helper.make_tensor_value_info(name, T.FLOAT, [None] * 4)
        return helper.make_graph([helper.make_node(op, [value], [name])], name, [], [result])

    many = g.positive(g.Cast(g.Sub(g.size(x, 2), [2]), to=T.FLOAT))
    return g.If(many, then_branch=branch("Neg", x), else_branch=branch("Abs", z))


def _boxes(g, x, z):
    corners = g.Mul(g.Tanh(g.ReduceMax(z, axes=[2, 3], keepdims=0)), 6.0)
    images = g.Range(0, g.Squeeze(g.size(x, 0), [0]), 1)
    return g.RoiAlign(x, corners, images, output_height=2, output_width=2, sampling_ratio=0)


def _named(op, cases):
    return {f"{op} {label}": case for label, case in cases.items()}


def _varied(make, op, variants):
    return {f"{op} {' '.join(f'{k}={v}' for k, v in each.items())}": make(op, **each) for each in variants}


_PLAIN = words("""Abs Ceil Cos Exp Floor HardSwish Mish Neg Reciprocal Relu Round Sigmoid Sin Softplus Sqrt
    Tanh IsNaN GlobalAveragePool GlobalMaxPool Shape Size""")
_COMPARISONS = ["Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"]
_REDUCTIONS = [f"Reduce{kind}" for kind in words("Max Min Sum Mean L1 L2 SumSquare")]
_WINDOWS = [
    {"kernel_shape": [2, 2], "strides": [2, 2], "auto_pad": "VALID"},
    {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1], "ceil_mode": 0, "auto_pad": "NOTSET"},
    {"kernel_shape": [3, 2], "strides": [1, 3], "pads": [2, 0, 0, 1], "dilations": [1, 1]},
    {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1},
    {"kernel_shape": [3, 3], "strides": [2, 3], "ceil_mode": 1, "auto_pad": "VALID"},
    {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 0, 1, 1], "ceil_mode": 1},
]
_COORDINATES = ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]
_BLENDS = [{"mode": "linear"}, {"mode": "cubic", "cubic_coeff_a": -0.75}]
_NEAREST = {"mode": "nearest", "nearest_mode": "floor"}


def _resize(op, to, **attributes):
    def case(g, x, z):
        if isinstance(to[0], float):
            return g.Resize(x, "", [1.0, 1.0, *to], **attributes)
        return g.Resize(x, "", "", g.Concat(g.size(x, 0), [4, *to], axis=0), **attributes)

    return case


_RESIZES = [
    {"to": to, "coordinate_transformation_mode": coordinates, **sampling}
    for to, coordinates, sampling in [
        *itertools.product([(0.5, 1.5), (7, 1)], _COORDINATES, _BLENDS),
        *itertools.product([(0.5, 1.5), (19, 1)], _COORDINATES[:3], [_NEAREST]),
        *itertools.product([(2.0, 3.0)], _COORDINATES[:3], [{"nearest_mode": "round_prefer_floor"}]),
    ]
]

# OpenVINO must take each of these whole.
SHARED = {
    **{op: _on_x(op) for op in _PLAIN},
    "Log of a magnitude": lambda g, x, z: g.Log(g.Abs(x)),
    **{op: _on_both(op) for op in ["Add", "Sub", "Mul", "Div", "Max", "Min", "Sum", "Pow", *_COMPARISONS]},
    **{
        f"{op} of integers": _on_both(op, Builder.integers)
        for op in ["Add", "Sub", "Mul", "Max", "Min", *_COMPARISONS]
    },
    **{op: _on_both(op, Builder.positive) for op in ("And", "Or", "Xor")},
    **{f"Pow {power}": _on_x("Pow", power) for power in (2.0, 3.0, 0.5, -1.0, 0.0, 1.5)},
    "Relu after a root": lambda g, x, z: g.Relu(g.Sqrt(x)),
    "Relu after a logarithm": lambda g, x, z: g.Relu(g.Log(g.Add(x, 4.0))),
    "Relu after 0 / 0": lambda g, x, z: g.Relu(g.Div(x, g.ReduceL2(x, axes=[1]))),
    "Max after inf - inf": lambda g, x, z: g.Max(g.Sub(g.Exp(g.Mul(x, 64.0)), g.Exp(g.Mul(x, 128.0))), z),
    "Relu after a division by a size": lambda g, x, z: g.Relu(
        g.Mul(x, g.Reciprocal(g.Cast(g.Sub(g.size(x, 2), [1]), to=T.FLOAT)))
    ),
    "Add broadcast": lambda g, x, z: g.Add(g.ReduceMax(x, axes=[2]), g.ReduceMin(z, axes=[1, 3])),
    "Add of unequal sizes": lambda g, x, z: g.Add(x, g.Transpose(z, perm=[0, 1, 3, 2])),
    "integer arithmetic": lambda g, x, z: [
        *(op(g.integers(x, T.INT32)) for op in (g.Abs, g.Neg)),
        *(g.Div(g.integers(x), divisor) for divisor in (3, -2)),
        g.Clip(g.integers(x), -3, 5),
        g.Where(g.positive(z), g.integers(x), 7),
        g.CumSum(g.integers(x), 1),
        *(op(g.integers(x), axes=[1]) for op in (g.ReduceSum, g.ReduceMax, g.ReduceMin)),
        g.Trilu(g.integers(x)) if g.opset > 13 else g.Identity(x),
    ],
    "size arithmetic": lambda g, x, z: [g.Div(g.Sub(g.Shape(x), 3), 2), g.ReduceProd(g.Shape(x))],
    "Erf in GELU": lambda g, x, z: g.Mul(x, g.Add(g.Erf(g.Mul(x, 0.75)), 1.0)),
    "Dropout": lambda g, x, z: g.Dropout(g.Neg(x), 0.5),
    "Identity": lambda g, x, z: g.Identity(g.Neg(x)),
    "Not": lambda g, x, z: g.Not(g.positive(x)),
    "Where": lambda g, x, z: g.Where(g.positive(z), x, -2.0),
    "Cast": lambda g, x, z: [
        g.Cast(x, to=T.BOOL),
        g.Cast(g.positive(x), to=T.FLOAT),
        g.Cast(g.Clip(x, -100.0, 100.0), to=T.INT32),
        g.Cast(g.Clip(x, 0.0, 255.0), to=T.UINT8),
        g.Cast(g.integers(x), to=T.FLOAT),
        g.Cast(g.integers(x), to=T.BOOL),
    ],
    "Cast saturate": lambda g, x, z: g.Cast(g.positive(x), to=T.INT64, saturate=1),
    **_varied(_on_x, "Elu", [{}, {"alpha": 0.25}]),
    **_varied(_on_x, "LeakyRelu", [{}, {"alpha": 2.0}, {"alpha": -0.5}]),
    **_varied(_on_x, "HardSigmoid", [{}, {"alpha": 0.5, "beta": 0.25}]),
    **_varied(_on_x, "Gelu", [{"approximate": "none"}, {"approximate": "tanh"}]),
    "PRelu by channel": lambda g, x, z: g.PRelu(x, g.weights(4, 1, 1)),
    "PRelu by the last axis": lambda g, x, z: g.PRelu(g.last(x), g.weights(4)),
    **_named(
        "Clip",
        {
            "both": _on_x("Clip", 0.0, 6.0),
            "above": _on_x("Clip", "", 0.5),
            "crossed": _on_x("Clip", 1.0, -1.0),
        },
    ),
    **{f"{op} {axis}": _on_x(op, axis=axis) for op in ("Softmax", "LogSoftmax") for axis in (0, 1, -1)},
    **{
        name: case
        for op in _REDUCTIONS
        for name, case in _varied(_on_x, op, [{"axes": [-1]}, {"axes": [1, 2], "keepdims": 0}, {}]).items()
    },
    **{
        f"{op} with no no-op": _on_x(op, axes=[0], noop_with_empty_axes=0)
        for op in [*_REDUCTIONS, "ReduceProd"]
    },
    "ReduceProd": lambda g, x, z: g.ReduceProd(g.Tanh(x), axes=[1], keepdims=0),
    "CumSum": _on_x("CumSum", -1),
    "CumSum backwards": _on_x("CumSum", 2, exclusive=1, reverse=1),
    "LayerNormalization": lambda g, x, z: g.LayerNormalization(g.last(x), g.weights(4), g.weights(4)),
    "LayerNormalization bare": lambda g, x, z: g.LayerNormalization(
        g.last(x), g.weights(4), axis=3, epsilon=1e-12, stash_type=1
    ),
    "RMSNormalization": lambda g, x, z: g.RMSNormalization(
        g.last(x), g.weights(4), axis=-1, epsilon=1e-6, stash_type=1
    ),
    "InstanceNormalization": lambda g, x, z: g.InstanceNormalization(
        x, g.weights(4), g.weights(4), epsilon=1e-3
    ),
    "BatchNormalization": lambda g, x, z: g.BatchNormalization(
        x, *g.weights(3, 4), g.weights(4) + 1, epsilon=1e-3, momentum=0.5, training_mode=0
    ),
    **_varied(_on_x, "MaxPool", [*_WINDOWS, {"kernel_shape": [1, 2], "storage_order": 0}]),
    **_varied(
        _on_x, "AveragePool", [*_WINDOWS, *({**_WINDOWS[1], "count_include_pad": on} for on in (0, 1))]
    ),
    "Conv 1x1": _conv("Conv", 4, 4, 1, 1, kernel_shape=[1, 1], auto_pad="NOTSET"),
    "Conv padded": _conv("Conv", 4, 4, 3, 3, pads=[1, 1, 1, 1]),
    "Conv valid": _conv("Conv", 4, 4, 3, 2, auto_pad="VALID", strides=[2, 3]),
    "Conv dilated": _conv("Conv", 4, 2, 2, 2, dilations=[2, 3], pads=[0, 3, 2, 1], group=2),
    "Conv depthwise": _conv("Conv", 4, 1, 3, 3, pads=[1, 1, 1, 1], strides=[2, 2], group=4),
    "Conv in its padding": _conv("Conv", 4, 4, 1, 1, pads=[2, 0, 1, 3]),
    **{
        f"Conv {pad}": _conv("Conv", 4, 4, 2, 3, auto_pad=pad, strides=[1, 2])
        for pad in ("SAME_UPPER", "SAME_LOWER")
    },
    "Conv SAME with gaps": _conv("Conv", 4, 4, 1, 2, auto_pad="SAME_UPPER", strides=[3, 4]),
    "three dimensions": lambda g, x, z: g.MaxPool(
        g.Conv(g.Unsqueeze(x, [2]), g.weights(4, 4, 3, 3, 3), pads=[1] * 6), kernel_shape=[1, 2, 1]
    ),
    "pools in one dimension": lambda g, x, z: [
        pool(g.Reshape(x, [0, 4, -1]), kernel_shape=[3], strides=[2], ceil_mode=1)
        for pool in (g.MaxPool, g.AveragePool)
    ],
    "Conv in one dimension": lambda g, x, z: g.Conv(
        g.Reshape(x, [0, 4, -1]), g.weights(4, 4, 3), strides=[2]
    ),
    "ConvTranspose": _conv(
        "ConvTranspose", 4, 4, 2, 2, strides=[2, 2], kernel_shape=[2, 2], auto_pad="NOTSET"
    ),
    "ConvTranspose cropped": _conv(
        "ConvTranspose", 4, 2, 3, 2, strides=[2, 1], pads=[1, 1, 1, 1], output_padding=[1, 0], group=2
    ),
    "ConvTranspose dilated": _conv("ConvTranspose", 4, 4, 2, 2, dilations=[2, 1], strides=[3, 3]),
    "MatMul": lambda g, x, z: g.first(g.MatMul(g.last(x), g.weights(4, 4))),
    "MatMul of two": lambda g, x, z: g.MatMul(x, g.Transpose(g.Tanh(z), perm=[0, 1, 3, 2])),
    "MatMul by a vector": lambda g, x, z: g.MatMul(g.last(x), g.weights(4)),
    "MatMul of unequal sizes": lambda g, x, z: g.MatMul(x, g.Tanh(z)),
    "Gemm": lambda g, x, z: g.Gemm(g.Flatten(g.last(x), axis=3), g.weights(3, 4), g.weights(3), transB=1),
    "Gemm scaled": lambda g, x, z: g.Gemm(
        g.Flatten(g.last(x), axis=3), g.Flatten(g.last(z), axis=3), 1.0, transA=1, alpha=0.5, beta=-2.0
    ),
    "Einsum": lambda g, x, z: g.Einsum(x, g.Tanh(z), equation="nchw,ndhw->ncd"),
    "Einsum with a weight": lambda g, x, z: g.Einsum(x, g.weights(4, 4), equation="nchw,dc->ndhw"),
    **{f"attention masked by {value}": _attention(value) for value in (-1e4, -np.inf)},
    "attention as one op": _one_op_attention(scale=0.5, is_causal=0, softcap=0.0, qk_matmul_output_mode=0),
    "attention as one op, causal": _one_op_attention(is_causal=1),
    "attention as one op, with flags": _one_op_attention(lambda g, seen: seen),
    "attention as one op, with a bias": _one_op_attention(lambda g, seen: g.Where(seen, 0.0, -1e4)),
    "GroupNormalization": lambda g, x, z: g.GroupNormalization(
        x, g.weights(4), g.weights(4), num_groups=2, epsilon=1e-3
    ),
    "Mod of integers": lambda g, x, z: [
        g.Mod(g.integers(x), 3, fmod=0),
        g.Mod(g.integers(x), -4),
        g.Mod(g.Neg(g.Shape(x)), 4),
    ],
    "codes": _codes(0.5, np.uint8(100)),
    "codes by channel": _codes([0.5, 1.0, 0.25, 0.5], np.zeros(4, np.int8), axis=1),
    **_varied(_resize, "Resize", _RESIZES),
    "Resize with its defaults named": _resize(
        "Resize",
        (2.0, 2.0),
        antialias=0,
        exclude_outside=0,
        extrapolation_value=0.0,
        keep_aspect_ratio_policy="stretch",
    ),
    **{
        f"Resize {mode} with channels last": lambda g, x, z, mode=mode: g.Resize(
            g.last(x), "", [1.0, 2.0, 2.0, 1.0], mode=mode
        )
        for mode in ("nearest", "linear")
    },
    "Constant": lambda g, x, z: [
        g.Add(x, g.Constant(value=numpy_helper.from_array(np.float32(2)))),
        g.Add(g.Add(g.last(x), g.Constant(value_float=0.5)), g.Constant(value_floats=[1.0, 2.0, 3.0, 4.0])),
        g.Add(g.Add(g.Shape(x), g.Constant(value_int=1)), g.Constant(value_ints=[1, 2, 3, 4])),
    ],
    "ConstantOfShape": lambda g, x, z: g.ReduceSum(
        g.ConstantOfShape(g.Sub(g.Shape(x), [0, 0, 1, 0]), value=numpy_helper.from_array(np.float32([2]))),
        axes=[2],
    ),
    "Range": lambda g, x, z: [g.Range(1, g.Size(x), 3), g.Range(g.Squeeze(g.size(x, 2), [0]), 1, -2)],
    "Shape in part": _on_x("Shape", start=1, end=-1),
    "Concat": lambda g, x, z: g.Concat(x, z, x, axis=-2),
    **{f"Flatten {axis}": _on_x("Flatten", axis=axis) for axis in (0, 2, -1)},
    "Gather": _on_x("Gather", [[-1, 0], [2, 2]], axis=2),
    "Gather by value": lambda g, x, z: g.Gather(g.weights(9, 2), g.integers(x)),
    "GatherElements": lambda g, x, z: g.GatherElements(x, g.Clip(g.integers(z), -2, 2), axis=3),
    "GatherND": _on_x("GatherND", [[0, -1], [0, 2]], batch_dims=0),
    "Transpose": lambda g, x, z: [g.Transpose(x), g.Transpose(g.positive(x), perm=[0, 1, 3, 2])],
    "Reshape": _on_x("Reshape", [0, -1, 8], allowzero=0),
    "Reshape by shape": lambda g, x, z: g.Reshape(x, g.Shape(g.last(z)), allowzero=1),
    "Squeeze": _on_x("Squeeze", [-1]),
    "Squeeze a size": lambda g, x, z: g.Add(g.Shape(z), g.Squeeze(g.size(x, 2))),
    "Squeeze what is 1": lambda g, x, z: g.Squeeze(g.Unsqueeze(x, [-1, 1]), [1]),
    "Expand": lambda g, x, z: g.Expand(g.ReduceMax(x, axes=[2]), g.Shape(z)),
    "Expand by less": lambda g, x, z: g.ReduceSum(
        g.Expand(g.ReduceMax(x, axes=[3]), g.Sub(g.size(z, 3), [1])), axes=[3]
    ),
    "Tile": _on_x("Tile", [1, 1, 2, 3]),
    "Tile by a size": lambda g, x, z: g.Tile(x, g.Concat([1, 1, 1], g.Sub(g.size(x, 2), [1]), axis=0)),
    "Slice": _on_x("Slice", [1, -3], [END, -1], [2, 3]),
    "Slice backwards": _on_x("Slice", [-1, 9], [-END, 0], [2, -1], [-1, -2]),
    "Slice and sum": lambda g, x, z: g.ReduceSum(g.Slice(x, [1], [END], [2]), axes=[2]),
    "Slice and pad": lambda g, x, z: g.Pad(g.Slice(x, [0], [-1], [3]), [0, 0, 0, 1, 0, 0, 0, 0]),
    "Slice and multiply": lambda g, x, z: g.MatMul(
        g.Slice(x, [1], [END], [3]), g.Transpose(g.Slice(g.Tanh(z), [1], [END], [3]), perm=[0, 1, 3, 2])
    ),
    "Slice and resize": lambda g, x, z: _resize("Resize", (3, 3), mode="linear")(
        g, g.Slice(x, [2], [END], [2]), z
    ),
    "Slice and convolve": lambda g, x, z: g.Conv(
        g.Slice(x, [1], [END], [2]), g.weights(4, 4, 1, 1), pads=[1] * 4
    ),
    "Slice and pool": lambda g, x, z: g.GlobalAveragePool(g.Softmax(g.Slice(x, [1], [END], [3]))),
    "Split": _on_x("Split", [1, 3], axis=1, results=2),
    "Split by size": lambda g, x, z: g.Split(
        x, g.Concat([1], g.Sub(g.size(x, 2), [1]), axis=0), axis=2, results=2
    ),
    "Split evenly": _on_x("Split", axis=1, num_outputs=2, results=2),
    **{
        f"Pad {mode}": _on_x("Pad", [0, 0, 1, 0, 0, 0, 2, 1], mode=mode)
        for mode in ("constant", "edge", "reflect")
    },
    "Pad and crop": _on_x("Pad", [0, 0, -1, 2, 0, 0, 0, -1], 1.5),
    "Trilu": _on_x("Trilu", 1),
    "Trilu lower": _on_x("Trilu", -1, upper=0),
    **{f"DepthToSpace {mode}": _on_x("DepthToSpace", blocksize=2, mode=mode) for mode in ("DCR", "CRD")},
    "SpaceToDepth": _on_x("SpaceToDepth", blocksize=2),
}

# These must be left to onnxruntime.
UNSHARED = {
    **{
        op: _on_x(op)
        for op in words("Atan Erf Hardmax IsInf NonZero Selu Sign Softsign Squeeze ReduceLogSumExp")
    },
    "MaxPool with a window in the padding": _on_x(
        "MaxPool", kernel_shape=[2, 2], strides=[2, 2], pads=[1] * 4, ceil_mode=1
    ),
    "MaxPool with places": _on_x("MaxPool", kernel_shape=[1, 1], results=2),
    "Resize to the nearest of aligned places": _resize(
        "Resize", (3.0, 3.0), coordinate_transformation_mode="align_corners", **_NEAREST
    ),
    "Resize by 0.7": _resize("Resize", (0.7, 1.3), **_NEAREST),
    "Einsum of three": lambda g, x, z: g.Einsum(x, g.Tanh(z), g.weights(4), equation="nchw,ndhw,d->nc"),
    "TopK": _on_x("TopK", [3], axis=1, results=2),
    "ArgMax": _on_x("ArgMax", axis=1, select_last_index=1),
    "ArgMin": _on_x("ArgMin", axis=-1, keepdims=0),
    "LpNormalization": _on_x("LpNormalization", axis=1),
    "LRN": _on_x("LRN", size=3),
    "Mod": lambda g, x, z: g.Mod(x, 0.75, fmod=1),
    "OneHot": lambda g, x, z: g.OneHot(g.integers(x), 3, [0.0, 1.0]),
    "Compress": lambda g, x, z: g.Compress(g.Reshape(x, [-1]), g.Reshape(g.positive(z), [-1]), axis=0),
    "GridSample": lambda g, x, z: g.GridSample(x, g.Slice(g.last(g.Tanh(z)), [0], [2], [3])),
    "ScatterElements": lambda g, x, z: g.ScatterElements(
        x, g.Clip(g.integers(z), 0, 3), z, axis=1, reduction="max"
    ),
    "Slice by value": lambda g, x, z: g.Slice(
        x, g.Reshape(g.ReduceMax(g.Cast(g.positive(z), to=T.INT64)), [1]), [END], [2]
    ),
    "fp64": lambda g, x, z: g.Cast(
        g.Sub(g.Add(g.Cast(x, to=T.DOUBLE), g.Cast(1e6, to=T.DOUBLE)), g.Cast(1e6, to=T.DOUBLE)), to=T.FLOAT
    ),
    "wide integers": lambda g, x, z: g.Mul(g.integers(x), 1700000000123),
    "sequences": lambda g, x, z: g.ConcatFromSequence(g.SequenceConstruct(x, z), axis=2),
    "If": _branches,
    "RoiAlign": _boxes,
    **{op: _recurrent(op, gates) for op, gates in (("GRU", 3), ("LSTM", 4), ("RNN", 1))},
}
if "avx512f" not in cpu_flags():
    UNSHARED |= {name: SHARED.pop(name) for name in ("GroupNormalization", "InstanceNormalization")}

PORTS = {name: ["n", 4, "h", "w"] for name in "xz"}
USUAL_SHAPE = (2, 4, 6, 6)
ODD_SHAPES = [
    *(
        (n, 4, h, w)
        for n, h, w in [(1, 1, 1), (1, 1, 6), (3, 5, 1), (1, 2, 2), (1, 5, 5), (2, 3, 8), (1, 19, 7)]
    ),
    *((n, 4, h, w) for n, h, w in [(0, 6, 6), (1, 0, 0), (2, 0, 3), (1, 4, 0)]),
]
_SPECIAL = np.float32([0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 3, -3, 20, -20, 90, -110])
VALUES = {
    "usual": lambda rng, shape: rng.standard_normal(shape),
    "ties": lambda rng, shape: rng.integers(-1, 2, shape),
    "zeros": lambda rng, shape: np.zeros(shape),
    "negative": lambda rng, shape: -1 - rng.random(shape),
    "special": lambda rng, shape: rng.choice(_SPECIAL, shape),
    "small": lambda rng, shape: 3e-6 * rng.standard_normal(shape),
    "tiny": lambda rng, shape: 1e-15 * rng.standard_normal(shape),
    "large": lambda rng, shape: 1e3 * rng.standard_normal(shape),
    "huge": lambda rng, shape: 1e9 * rng.standard_normal(shape),
    "overflowing": lambda rng, shape: 3e38 * rng.uniform(-1, 1, shape),
    "not finite": lambda rng, shape: rng.choice([1, -2, 0.5, np.inf, -np.inf, np.nan], shape),
}


def tensor(rng, shape, kind="usual"):
    """With 8 bits of precision, so that bf16 holds it exactly."""
    bits = np.asarray(VALUES[kind](rng, shape), np.float32).view(np.uint32)
    return (bits & np.uint32(0xFFFF0000)).view(np.float32)
