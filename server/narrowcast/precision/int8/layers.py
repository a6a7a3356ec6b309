"""Finds the nodes that can run in int8, and sees each as a product of input rows and a weight matrix."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view

from narrowcast.graph.walk import operand
from narrowcast.precision.edits import constant, is_constant, is_fp32, op_of
from narrowcast.precision.patterns import position_arithmetic
from narrowcast.tensors import Array

_WITHOUT_KERNELS = ("ConvTranspose", "Einsum", "Attention", "LSTM", "GRU", "RNN")
_SHAPE_OPS = ("Shape", "Size")


@dataclass(eq=False)
class Layer:
    """A MatMul, Gemm or Conv with constant weights. It reads them from the node each time."""

    node: ir.Node
    shared: bool = False  # another layer has the same weight, so it cannot be fitted to this one's inputs

    @property
    def name(self) -> str:
        return str(self.node.name)

    @property
    def is_conv(self) -> bool:
        return self.node.op_type == "Conv"

    @property
    def source(self) -> ir.Value:
        return required(self.node, 0)

    @property
    def groups(self) -> int:
        return self.node.attributes.get_int("group", 1)

    @property
    def weight(self) -> Array:
        """A convolution's kernels, or a product's [inputs, outputs] matrix."""
        weight = _stored(required(self.node, 1))
        assert weight is not None
        return weight.T if self.node.attributes.get_int("transB", 0) else weight

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """That of `weight`, which may be copied each time that it is read."""
        return self.weight.shape

    @property
    def taps(self) -> int:
        """The positions that a kernel covers."""
        return math.prod(self.shape[2:])

    @property
    def width(self) -> int:
        """The length of one input row."""
        return self.shape[1] * self.taps * self.groups if self.is_conv else self.shape[0]

    @property
    def bias(self) -> Array | None:
        bias = constant(operand(self.node, 2))
        return None if bias is None else bias * np.float32(self.node.attributes.get_float("beta", 1.0))

    def matrices(self) -> Array:
        """The weights as [groups, inputs, outputs]."""
        weight = self.weight
        if self.is_conv:
            return weight.reshape(self.groups, len(weight) // self.groups, -1).transpose(0, 2, 1)
        return weight[None] * np.float32(self.node.attributes.get_float("alpha", 1.0))

    def draw_rows(self, tensor: Array, count: int, rng: np.random.Generator) -> Array:
        """Up to `count` of the rows that `matrices` multiplies when the input is `tensor`."""
        rows = self._patches(tensor) if self.is_conv else np.atleast_2d(tensor)
        places = rows.shape[: tensor.ndim - 1] or (1,)
        total = math.prod(places)
        chosen = rng.choice(total, min(count, total), replace=False)
        return rows[np.unravel_index(chosen, places)].reshape(len(chosen), self.width)

    def _patches(self, image: Array) -> Array:
        """A view of shape [batch, *positions, channels, *kernel]."""
        attributes, kernel = self.node.attributes, self.shape[2:]
        rank = len(kernel)
        strides, dilations = (attributes.get_ints(key, [1] * rank) for key in ("strides", "dilations"))
        spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
        pads = attributes.get_ints("pads", [0] * 2 * rank)
        if attributes.get_string("auto_pad", "").startswith("SAME"):  # near enough for statistics
            pads = [(span - 1) // 2 for span in spans] + [span // 2 for span in spans]
        if any(pads):
            image = np.pad(image, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
        windows = sliding_window_view(image, tuple(spans), tuple(range(2, 2 + rank)))
        steps = (slice(None, None, step) for step in (1, 1, *strides, *dilations))
        return np.moveaxis(windows[tuple(steps)], 1, 1 + rank)


def find_layers(model: ir.Model) -> tuple[list[Layer], dict[str, str]]:
    """The layers, and the reason for each other heavy node."""
    layers, skipped = [], {}
    positions = position_arithmetic(model)
    for node in model.graph.all_nodes():
        if op_of(node) in _WITHOUT_KERNELS:
            skipped[str(node.name)] = f"{node.op_type} has no int8 form"
        elif op_of(node) in ("MatMul", "Gemm", "Conv"):
            if node in positions:
                skipped[str(node.name)] = "it computes positions, which need all their digits"
            elif reason := _obstacle(node, model):
                skipped[str(node.name)] = reason
            else:
                layers.append(Layer(node))
    counts = Counter(layer.node.inputs[1] for layer in layers)
    for layer in layers:
        layer.shared = counts[layer.node.inputs[1]] > 1
    return layers, skipped


def by_input(layers: Iterable[Layer]) -> list[list[Layer]]:
    groups: dict[ir.Value, list[Layer]] = defaultdict(list)
    for layer in layers:
        groups[layer.source].append(layer)
    return list(groups.values())


def required(node: ir.Node, position: int) -> ir.Value:
    value = node.inputs[position]
    assert value is not None
    return value


def readers(value: ir.Value) -> list[ir.Node]:
    """The nodes that depend on a value's elements, not just on its shape."""
    return [node for node in value.consumers() if op_of(node) not in _SHAPE_OPS]


def sole_reader(value: ir.Value) -> ir.Node | None:
    """The one node that sees the value's elements, if it is in the same graph."""
    found = readers(value)
    alone = len(found) == 1 and not value.is_graph_output() and found[0].graph is value.graph
    return found[0] if alone and found[0].inputs.count(value) == 1 else None


def _stored(value: ir.Value) -> Array | None:
    """A constant, or its transpose: a language model's head often reads the embedding table that way."""
    producer = value.producer()
    if producer and op_of(producer) == "Transpose" and (table := constant(producer.inputs[0])) is not None:
        return table.transpose(producer.attributes.get_ints("perm"))
    return constant(value)


def _obstacle(node: ir.Node, model: ir.Model) -> str | None:
    value, bias = required(node, 1), operand(node, 2)
    if any(op_of(x.producer()) == "DequantizeLinear" for x in node.inputs[:2] if x is not None):
        return "it is quantized already"
    weight = _stored(value)
    if weight is None:
        return "its second operand is not a constant weight"
    if not is_fp32(value):
        return "its weight is not fp32"
    if bias is not None and not is_constant(bias):
        return "its bias is not a constant"
    if not weight.size or not np.isfinite(weight).all():
        return "its weight is empty or not finite"
    if node.op_type == "Conv":
        return None if node.graph is model.graph else "a convolution inside a subgraph cannot be calibrated"
    if weight.ndim != 2:
        return "its weight is not a single matrix"
    return "its input is transposed" if node.attributes.get_int("transA", 0) else None
