"""Finds self-attention, from its Softmax outwards."""

from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from narrowcast.precision.edits import op_of
from narrowcast.precision.fusion.dense import Dense, dense_behind
from narrowcast.precision.fusion.nodes import made_by, operands, read_by, readers, scalar, scaled
from narrowcast.precision.fusion.sizes import ONE, Dims, Size, Sizes, product
from narrowcast.precision.fusion.views import REARRANGING, Run, View, behind, follow, joined


class Projection(NamedTuple):
    """The queries, keys or values: some columns of a product, head after head."""

    dense: Dense
    columns: tuple[int, ...]


@dataclass(frozen=True)
class Attention:
    input: ir.Value  # [batch, tokens, channels]
    projections: tuple[Projection, ...]
    heads: int
    scale: float
    scores: ir.Value  # before any mask
    masking: ir.Node | None  # the Add or Where that reads them
    softmax: ir.Node
    zeroes_nan: bool  # a query with every key at minus infinity gets zeros
    output: ir.Value
    layout: View  # of `output`, within [batch, tokens, heads * head size]


class _Heads(NamedTuple):
    input: ir.Value
    projection: Projection
    shape: Dims  # the axes that hold the batch and the heads; then tokens and head size
    scale: float


def attention_at(softmax: ir.Node, sizes: Sizes) -> Attention | None:
    masked, weights = operands(softmax)[0], softmax.outputs[0]
    shape = sizes.shape(masked)
    if shape is None or softmax.attributes.get_int("axis", -1) not in (-1, len(shape) - 1):
        return None
    masking = made_by(masked, "Add", "Where")
    sides = [masked] if masking is None else operands(masking)[-2:]
    found = [(side, *origin) for side in sides if (origin := _product_behind(side))]
    zeroed = _without_nan(weights)
    mixing = read_by(zeroed or weights, "MatMul")
    if len(found) != 1 or mixing is None or mixing.inputs[0] is not (zeroed or weights):
        return None
    scores, comparing, scale = found[0]
    query, value = _heads(operands(comparing)[0], sizes), _heads(operands(mixing)[1], sizes)
    key = _heads(operands(comparing)[1], sizes, transposed=True)
    if query is None or key is None or value is None:
        return None
    if any((part.input, part.shape) != (query.input, query.shape) for part in (key, value)):
        return None
    (batch, tokens, _), size = sizes.shape(query.input) or (), query.shape[-1]
    heads, scale = len(query.projection.columns) // size.number, scale * query.scale * key.scale
    # The mask must not stretch the scores, and no other operand may be hidden in the scale.
    if sizes.shape(mixing.outputs[0]) != query.shape or value.scale != 1 or scale <= 0:
        return None
    if masking is not None and query.shape[:-2] != (batch, Size(heads)):
        return None
    layout = View.plain((batch, tokens, Size(heads), size)).transposed([0, 2, 1, 3]).reshaped(query.shape)
    if layout is None:
        return None
    return Attention(
        input=query.input,
        projections=(query.projection, key.projection, value.projection),
        heads=heads,
        scale=scale,
        scores=scores,
        masking=masking,
        softmax=softmax,
        zeroes_nan=zeroed is not None,
        output=mixing.outputs[0],
        layout=layout,
    )


def _product_behind(scores: ir.Value) -> tuple[ir.Node, float] | None:
    scale = 1.0
    while step := scaled(scores):
        scores, scale = step[0], scale * step[1]
    node = made_by(scores, "MatMul")
    return None if node is None else (node, scale)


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
