"""Finds whole transformer layers: attention and a feed-forward block, each with its residual sum and norm."""

from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from narrowcast.graph.axes import ELEMENTWISE
from narrowcast.precision.edits import is_fp32, op_of
from narrowcast.precision.fusion.attention import Attention, attention_at
from narrowcast.precision.fusion.dense import Dense, dense_after, dense_at
from narrowcast.precision.fusion.nodes import is_vector, made_by, operands, other, read_by, readers, scalar
from narrowcast.precision.fusion.norms import Norm
from narrowcast.precision.fusion.sizes import ONE, Size, Sizes
from narrowcast.precision.fusion.views import REARRANGING, View, follow


class Residual(NamedTuple):
    """total = skip + (the product + its bias) * gain"""

    dense: Dense
    gain: ir.Value | None
    skip: ir.Value
    total: ir.Value


@dataclass(frozen=True)
class Layer:
    attention: Attention
    token: ir.Node | None  # a Gather after the attention, where only one token is read from there on
    first: Residual
    middle: Norm
    widening: Dense
    activation: list[ir.Node]
    second: Residual
    before: Norm | None
    after: Norm | None
    nodes: set[ir.Node]  # with the norm before it or the one after, whichever is its own


def find_layers(graph: ir.Graph, norms: list[Norm], sizes: Sizes) -> list[Layer]:
    attentions = (attention_at(node, sizes) for node in graph)
    order = {node: place for place, node in enumerate(graph)}
    return [layer for one in attentions if one and (layer := _layer(one, norms, order, sizes))]


def nodes_between(start: ir.Value, end: ir.Value) -> set[ir.Node]:
    """Those through which the values of `start`, and not only its shape, reach `end`."""
    needed, pending = set[ir.Node](), [end]
    while pending:
        value = pending.pop()
        if value is not start and is_fp32(value) and (node := value.producer()) and node not in needed:
            needed.add(node)
            pending += operands(node)
    found, pending = set[ir.Node](), [start]
    while pending:
        for node in needed.intersection(pending.pop().consumers()) - found:
            found.add(node)
            pending += node.outputs
    return found


def _layer(attention: Attention, norms: list[Norm], order: dict[ir.Node, int], sizes: Sizes) -> Layer | None:
    reading = {norm.input: norm for norm in norms}
    before = next((norm for norm in norms if norm.output is attention.input), None)
    if (ending := _attention_end(attention, sizes)) is None:
        return None
    token, first = ending
    if (middle := reading.get(first.total)) is None:
        return None
    products = [dense for node in readers(middle.output) if (dense := dense_at(node))]
    if len(products) != 1:
        return None
    activation = _elementwise_after(products[0].output, order)
    narrowing = dense_after(activation[-1].outputs[0]) if activation else None
    if narrowing is None or (second := _residual(narrowing, narrowing.output, sizes)) is None:
        return None
    after, pick = reading.get(second.total), made_by(first.skip, "Gather")
    stream = pick.inputs[0] if token is not None and pick is not None else first.skip
    if before is not None and stream is before.input and second.skip is first.total:
        nodes = nodes_between(before.input, second.total)
    elif after is not None and stream is attention.input and second.skip is middle.output:
        nodes = nodes_between(attention.input, after.output)
    else:
        return None
    # If something else reads the attention weights, say, they must be computed anyway.
    weights = nodes_between(attention.scores or attention.output, attention.output)
    if any(node.outputs[0].is_graph_output() for node in weights):
        return None
    return Layer(attention, token, first, middle, products[0], activation, second, before, after, nodes)


def _attention_end(attention: Attention, sizes: Sizes) -> tuple[ir.Node | None, Residual] | None:
    """The heads are joined and projected, in any arrangement that ends as [batch, tokens, channels]."""
    batch, tokens, _ = sizes.shape(attention.input) or ()
    width = Size(len(attention.projections[2].columns))
    value, token, dense = attention.output, None, None
    view: View | None = attention.layout
    while view is not None:
        plain = view == View.plain((batch, tokens, width))
        if plain and dense is not None and (residual := _residual(dense, value, sizes)):
            return token, residual
        if dense is None and (dense := dense_after(value)):
            value, view, width = dense.output, view.projected(width, Size(dense.width)), Size(dense.width)
        elif (node := read_by(value, *REARRANGING)) is None or node.inputs[0] is not value:
            return None
        elif plain and token is None and _takes_one_token(node, sizes):
            value, token, tokens, view = node.outputs[0], node, ONE, View.plain((batch, ONE, width))
        else:
            value, view = node.outputs[0], follow(view, node.outputs[:1], sizes)
    return None


def _takes_one_token(node: ir.Node, sizes: Sizes) -> bool:
    along_tokens = op_of(node) == "Gather" and node.attributes.get_int("axis", 0) in (1, -2)
    return along_tokens and sizes.shape(node.inputs[1]) == (ONE,)


def _residual(dense: Dense, value: ir.Value, sizes: Sizes) -> Residual | None:
    gain = None
    if (mul := read_by(value, "Mul")) and is_vector(other(mul, value), dense.width):
        gain, value = other(mul, value), mul.outputs[0]
    if (add := read_by(value, "Add")) is None or sizes.shape(other(add, value)) != sizes.shape(value):
        return None
    return Residual(dense, gain, other(add, value), add.outputs[0])


def _elementwise_after(source: ir.Value, order: dict[ir.Node, int]) -> list[ir.Node]:
    """The nodes that compute a function of each element of `source`, in order."""
    found, known, pending = [], {source}, {node for node in readers(source) if node in order}
    while pending:
        pending.remove(node := min(pending, key=order.__getitem__))
        if op_of(node) in ELEMENTWISE and all(v in known or scalar(v) is not None for v in operands(node)):
            found.append(node)
            known.add(node.outputs[0])
            pending.update(user for user in readers(node.outputs[0]) if user in order)
    return found
