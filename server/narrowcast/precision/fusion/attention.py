"""Finds self-attention, from its Softmax or from ONNX's own op outwards."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from narrowcast.precision.edits import op_of
from narrowcast.precision.fusion.dense import Dense, dense_behind
from narrowcast.precision.fusion.nodes import made_by, operands, read_by, readers, scalar, scaled
from narrowcast.precision.fusion.sizes import ONE, Dims, Size, Sizes, product
from narrowcast.precision.fusion.views import REARRANGING, Run, View, behind, follow, joined

_MOST_MASKS = 2  # a bias for relative positions, and the padding's
_LAST_AXIS_BY_DEFAULT = 13  # the opset
_PLAIN_ATTRIBUTES = ("scale", "softmax_precision")


class Projection(NamedTuple):
    """The queries, keys or values: some columns of a product, head after head."""

    dense: Dense
    columns: tuple[int, ...]


class Fill(NamedTuple):
    """A mask that sets the scores of hidden keys to a number."""

    switch: ir.Value
    hides: bool  # whether a key is hidden where the switch is true
    level: float


@dataclass(frozen=True)
class Attention:
    input: ir.Value  # [batch, tokens, channels]
    projections: tuple[Projection, ...]
    heads: int
    scale: float
    masks: tuple[ir.Value | Fill, ...]  # what is added to the scores or filled into them, in order
    zeroes_nan: bool  # a query with every key at minus infinity gets zeros
    node: ir.Node  # its Softmax, or ONNX's own Attention
    scores: ir.Value | None  # before any mask, where they are a value of the graph
    output: ir.Value
    layout: View  # of `output`, within [batch, tokens, heads * head size]


class _Core(NamedTuple):
    """Attention on heads that are already apart."""

    operands: Sequence[ir.Value]  # queries, keys and values
    scale: float | None  # None for one over the root of the head size
    masks: tuple[ir.Value | Fill, ...]
    zeroes_nan: bool
    scores: ir.Value | None
    output: ir.Value


class _Heads(NamedTuple):
    input: ir.Value
    projection: Projection
    shape: Dims  # the axes that hold the batch and the heads; then tokens and head size
    scale: float


def attention_at(node: ir.Node, sizes: Sizes) -> Attention | None:
    op = op_of(node)
    core = _spelled_out(node, sizes) if op == "Softmax" else _whole(node) if op == "Attention" else None
    if core is None:
        return None
    query, value = _heads(core.operands[0], sizes), _heads(core.operands[2], sizes)
    key = _heads(core.operands[1], sizes, transposed=op == "Softmax")
    if query is None or key is None or value is None:
        return None
    if any((part.input, part.shape) != (query.input, query.shape) for part in (key, value)):
        return None
    (batch, tokens, _), size = sizes.shape(query.input) or (), query.shape[-1]
    heads = len(query.projection.columns) // size.number
    scale = (size.number**-0.5 if core.scale is None else core.scale) * query.scale * key.scale
    # The result has another shape if a mask stretches the scores.
    if sizes.shape(core.output) != query.shape or value.scale != 1 or scale <= 0:
        return None
    if (core.masks or op == "Attention") and query.shape[:-2] != (batch, Size(heads)):
        return None
    layout = View.plain((batch, tokens, Size(heads), size)).transposed([0, 2, 1, 3]).reshaped(query.shape)
    if layout is None:
        return None
    return Attention(
        input=query.input,
        projections=(query.projection, key.projection, value.projection),
        heads=heads,
        scale=scale,
        masks=core.masks,
        zeroes_nan=core.zeroes_nan,
        node=node,
        scores=core.scores,
        output=core.output,
        layout=layout,
    )


def _whole(node: ir.Node) -> _Core | None:
    changed = any(one.value for name, one in node.attributes.items() if name not in _PLAIN_ATTRIBUTES)
    if changed or any(node.inputs[4:]) or any(value.name for value in node.outputs[1:]):
        return None
    given = operands(node)
    masks = (Fill(mask, False, -math.inf) if mask.dtype == ir.DataType.BOOL else mask for mask in given[3:])
    return _Core(given[:3], node.attributes.get_float("scale"), tuple(masks), True, None, node.outputs[0])


def _spelled_out(softmax: ir.Node, sizes: Sizes) -> _Core | None:
    masked, weights = operands(softmax)[0], softmax.outputs[0]
    rank = len(sizes.shape(masked) or ())
    default = -1 if softmax.graph and softmax.graph.opset_imports[""] >= _LAST_AXIS_BY_DEFAULT else 1
    if softmax.attributes.get_int("axis", default) not in (-1, rank - 1):
        return None
    zeroed = _without_nan(weights)
    mixing, unmasked = read_by(zeroed or weights, "MatMul"), _unmasked(masked, _MOST_MASKS)
    if unmasked is None or mixing is None or mixing.inputs[0] is not (zeroed or weights):
        return None
    scores, masks = unmasked
    comparing, scale = _unscaled(scores)
    assert comparing is not None
    given = [*operands(comparing), operands(mixing)[1]]
    return _Core(given, scale, masks, zeroed is not None, scores, mixing.outputs[0])


def _unmasked(value: ir.Value, most: int) -> tuple[ir.Value, tuple[ir.Value | Fill, ...]] | None:
    """The scaled product behind `value`, and the masks on the way."""
    if _unscaled(value)[0] is not None:
        return value, ()
    if not most or (node := made_by(value, "Add", "Where")) is None:
        return None
    *switch, first, second = operands(node)
    for scores, term in ((first, second), (second, first)):
        level = scalar(term)
        mask = term if not switch else None if level is None else Fill(switch[0], term is first, level)
        if mask is not None and (earlier := _unmasked(scores, most - 1)):
            return earlier[0], (*earlier[1], mask)
    return None


def _unscaled(scores: ir.Value) -> tuple[ir.Node | None, float]:
    scale = 1.0
    while step := scaled(scores):
        scores, scale = step[0], scale * step[1]
    return made_by(scores, "MatMul"), scale


def _without_nan(weights: ir.Value) -> ir.Value | None:
    """Where(IsNaN(weights), 0, weights)"""
    users = sorted(readers(weights), key=op_of)
    if [op_of(user) for user in users] != ["IsNaN", "Where"]:
        return None
    test, (condition, fill, kept) = users[0], users[1].inputs
    return users[1].outputs[0] if (condition, scalar(fill), kept) == (test.outputs[0], 0, weights) else None


def _heads(value: ir.Value, sizes: Sizes, *, transposed: bool = False) -> _Heads | None:
    chain: list[ir.Value] = []
    scale = 1.0
    while (dense := dense_behind(value)) is None:
        if step := scaled(value):
            value, scale = step[0], scale * step[1]
        elif node := made_by(value, *REARRANGING):
            chain.insert(0, value)
            value = operands(node)[0]
        else:
            return None
    # Some models put tokens first for the product, and rearrange its result to suit.
    earlier, width = behind(dense.input), Size(dense.width)
    for start in reversed(range(len(earlier))):
        if len(shape := sizes.shape(earlier[start]) or ()) != 3:
            continue
        rows = follow(View.plain(shape), earlier[start + 1 :], sizes)
        view = follow(rows and rows.projected(shape[2], width), chain, sizes)
        if view is None or len(view.axes) < 3:
            continue
        if transposed:
            view = view.transposed([*range(len(view.axes) - 2), -1, -2])
        if columns := _columns(view, shape[0], shape[1], width):
            return _Heads(earlier[start], Projection(dense, columns), view.shape, scale)
    return None


def _columns(view: View, batch: Size, tokens: Size, width: Size) -> tuple[int, ...] | None:
    """The columns of [batch, tokens, width] that a view of [batch, heads, tokens, head size] reads."""
    size, heads, outer = view.shape[-1], product(view.shape[:-2]).over(batch), view.runs(slice(-2))
    step = outer[-1].stride if outer and heads != ONE else ONE
    if heads is None or heads.free or size.free or step.free:
        return None
    wanted = joined([Run(batch, tokens * width), Run(heads, step)]), joined([Run(tokens, width)])
    if (outer, *view.axes[-2:]) != (*wanted, joined([Run(size, ONE)])):
        return None
    starts = [view.offset + head * step.number for head in range(heads.number)]
    columns = tuple(start + place for start in starts for place in range(size.number))
    return columns if columns and columns[-1] < width.number else None
