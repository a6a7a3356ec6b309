"""MatMul and Gemm in int8, with one scale for each input row, found as the model runs.

    x -> smooth -> rotate -> / scale(x) -> Q -> DQ -> MatMul(DQ(weights)) -> * scale(x) -> + bias

No row affects another. Products of the same input, such as attention's Q, K and V, share its codes.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from narrowcast.graph.walk import operand
from narrowcast.precision.compare import relative_error
from narrowcast.precision.edits import constant, op_of
from narrowcast.precision.int8.layers import Layer, readers, required, sole_reader
from narrowcast.precision.int8.observe import Observations, split_rows
from narrowcast.precision.int8.rotation import can_rotate, write_rotation
from narrowcast.precision.int8.rounding import Rounder
from narrowcast.precision.int8.smoothing import (
    LEAST_SCALE,
    RowFormat,
    choose_format,
    evened,
    expecting_outliers,
)
from narrowcast.precision.int8.writer import Writer, take_over
from narrowcast.tensors import Array

Slot = tuple[ir.Node, int]  # an input of a node


@dataclass(frozen=True, eq=False)
class Product:
    name: str
    rows: RowFormat
    codes: Array  # [inputs, outputs]
    scales: Array
    bias: Array | None
    correction: Array | None  # puts back what centring the rows took away
    harm: float


def plan_products(
    groups: Iterable[list[Layer]],
    seen: Observations,
    rounder: Rounder,
    *,
    symmetric: bool,
    generated: bool,
    rotate: bool,
) -> Iterator[Product]:
    """The products of each group read the same rows."""
    for group in groups:
        source = group[0].source
        rows, trial = split_rows(seen.take_rows(group[0]))
        form, matrices = RowFormat(), [layer.matrices() for layer in group]
        shared = any(layer.shared for layer in group)
        if not shared:
            # Centring gains too little to be worth a pass of its own.
            centred = _folding_slots(source, [layer.node for layer in group], group[0].width)[1] is not None
            partners = rounder.partners(group[0])
            may_rotate = rotate and can_rotate(group)
            form = choose_format(
                rows, matrices, partners, centred=centred, symmetric=symmetric, may_rotate=may_rotate
            )
        if shared or generated or not len(rows):
            form = expecting_outliers(form, matrices)
        rows, rounded = evened(form.smooth(rows)), form.rounded(form.smooth(trial))
        for layer, exact in zip(group, matrices, strict=True):
            weights = rounder.round(layer, form.absorb(exact), rows)
            codes = rounder.stored_once(layer, weights.codes[0])
            correction = None if form.centre is None else form.centre @ exact[0]
            actual = rounded @ weights.restored()[0] + (0 if correction is None else correction)
            harm = relative_error(trial @ exact[0], actual)
            yield Product(layer.name, form, codes, weights.scales, layer.bias, correction, harm)


def write_products(writer: Writer, products: Collection[Product], *, symmetric: bool) -> None:
    """`products` come in the graph's order."""
    groups: dict[object, list[Product]] = defaultdict(list)
    for product in products:
        node = writer.nodes[product.name]
        groups[node.graph, node.inputs[0]].append(product)
    for group in groups.values():
        nodes = [writer.nodes[product.name] for product in group]
        form = group[0].rows
        rows = _level(writer, nodes, form)
        if form.rotated:
            rows = write_rotation(writer, nodes[0], rows, len(group[0].codes))
        scale = _row_scale(writer, nodes[0], rows, form.zero)
        zero = np.int8(0) if symmetric else np.uint8(form.zero)
        scaled = writer.add(nodes[0], "Mul", [rows, writer.add(nodes[0], "Reciprocal", [scale])])
        coded = writer.round_trip(nodes[0], scaled, 1.0, zero)
        for node, product in zip(nodes, group, strict=True):
            _replace(writer, node, product, coded, scale)


def _row_scale(writer: Writer, node: ir.Node, rows: ir.Value, zero: int) -> ir.Value:
    high, low, total = (writer.reduce_rows(node, op, rows) for op in ("ReduceMax", "ReduceMin", "ReduceSum"))
    above = writer.add(node, "Mul", [high, np.float32(1 / (255 - zero))])
    below = writer.add(node, "Mul", [low, np.float32(-1 / zero)])
    scale = writer.add(node, "Max", [above, below, LEAST_SCALE])
    # Codes cannot hold a NaN, and a maximum may skip it. This is NaN for such a row, and otherwise zero.
    taint = writer.add(node, "Sub", [total, total])
    return writer.add(node, "Add", [scale, taint])


def _level(writer: Writer, nodes: list[ir.Node], form: RowFormat) -> ir.Value:
    rows = required(nodes[0], 0)
    if form.spread is None:
        return rows
    gain, shift = _folding_slots(rows, nodes, len(form.spread))
    if gain:
        _set(writer, gain, _array(gain) / form.spread)
        if shift:
            _set(writer, shift, form.level(_array(shift)))
        return rows
    if form.centre is not None:
        rows = writer.add(nodes[0], "Sub", [rows, form.centre])
    return writer.add(nodes[0], "Mul", [rows, 1 / form.spread])


def _replace(writer: Writer, node: ir.Node, product: Product, coded: ir.Value, scale: ir.Value) -> None:
    weight = writer.weight(node, product.codes, product.scales, axis=1)
    whole = writer.add(node, "MatMul", [coded, weight])
    result = writer.add(node, "Mul", [whole, scale])
    terms = [term for term in (product.bias, product.correction) if term is not None]
    follower = sole_reader(node.outputs[0])
    if terms and (slot := _constant_slot(follower, "Add", product.codes.shape[1])):
        _set(writer, slot, sum(terms, _array(slot)))
    elif terms:
        result = writer.add(node, "Add", [result, sum(terms[1:], terms[0])])
    take_over(node.outputs[0], result)
    # The product keeps its name, by which reports and engines know it.
    kernel = whole.producer()
    assert kernel is not None and node.graph is not None
    node.graph.remove(node, safe=True)
    kernel.name = product.name


def _folding_slots(value: ir.Value, nodes: list[ir.Node], width: int) -> tuple[Slot | None, Slot | None]:
    """The constant gain and shift of a norm, fused or spelled out, that makes `value` for `nodes` alone."""
    node = value.producer()
    if node is None or value.is_graph_output() or set(readers(value)) != set(nodes):
        return None, None
    if op_of(node) in ("LayerNormalization", "RMSNormalization"):
        gain, shift = ((node, i) if _is_vector(operand(node, i), width) else None for i in (1, 2))
        return (gain, shift) if gain and (shift or operand(node, 2) is None) else (None, None)
    if shift := _constant_slot(node, "Add", width):
        scaled = required(node, 1 - shift[1])
        node = scaled.producer() if sole_reader(scaled) else None
    gain = _constant_slot(node, "Mul", width)
    if gain and shift and not _divides_by_root(required(gain[0], 1 - gain[1])):
        return None, None
    return (gain, shift) if gain else (None, None)


def _divides_by_root(value: ir.Value) -> bool:
    node = value.producer()
    return node is not None and op_of(node) == "Div" and op_of(required(node, 1).producer()) == "Sqrt"


def _constant_slot(node: ir.Node | None, op: str, width: int) -> Slot | None:
    if node is None or op_of(node) != op:
        return None
    return next(((node, index) for index in (1, 0) if _is_vector(node.inputs[index], width)), None)


def _array(slot: Slot) -> Array:
    return np.asarray(constant(required(*slot)))


def _set(writer: Writer, slot: Slot, array: Array) -> None:
    slot[0].replace_input_with(slot[1], writer.constant(array))


def _is_vector(value: ir.Value | None, width: int) -> bool:
    array = constant(value)
    return array is not None and array.shape == (width,) and array.dtype == np.float32
