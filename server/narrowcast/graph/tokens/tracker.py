"""Follows the tokens of one row through a graph, to show that padding cannot change its answer.

It reads the shapes of two runs that differ only in length. Sizes may pass only through ops that keep them
linear in the length, so those two runs tell every other. An op may work along a token axis only where a rule
shows that the mask keeps the padding out; any other op that does is an obstacle.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from narrowcast.graph import spans
from narrowcast.graph.axes import ELEMENTWISE, SELECTING, worked_axes
from narrowcast.graph.tokens import cells
from narrowcast.graph.tokens.cells import (
    ACTIVATION,
    ANYTHING,
    EITHER,
    ONE,
    ZERO,
    Cell,
    after,
    cell_of,
    hull,
)
from narrowcast.graph.tokens.places import REAL, Index, Places, Reached, Row, uniform
from narrowcast.graph.tokens.rules import Rules, across
from narrowcast.graph.tokens.values import LENGTHS, Sizes, Values
from narrowcast.graph.walk import describe, op_name, subgraphs
from narrowcast.tensors import Array

# `worked_axes` speaks only of the first axis of these. They treat each token by itself too.
_BY_TOKEN = frozenset(
    {
        "RotaryEmbedding",
        "com.microsoft.SkipLayerNormalization",
        "com.microsoft.SkipSimplifiedLayerNormalization",
    }
)
# These can move elements along an axis, or pair them with fixed ones by position, and keep its size.
_BY_POSITION = frozenset({"GatherElements", "Resize", "Scatter", "ScatterElements", "Upsample"})


class TokenTracker:
    """For a batch of one row, whose only free size is its length."""

    def __init__(self, values: Values, row: Row, longest: int) -> None:
        self._values, self._row = values, row
        self.rules = Rules(values, row, longest)

    def check(self, mask: str) -> dict[str, tuple[int, ...]]:
        """The token axes of the outputs that have any. Raises Reached."""
        graph = self._values.facts.model.graph
        for value in self._values.facts.inputs:
            self._values.states[value] = self._row.filled(
                self._values.axes(value), partial(self._given, value, mask)
            )
        for node in graph:
            for value in node.outputs:
                if (value.uses() or value.is_graph_output()) and self._values.facts.tensor(value) is None:
                    try:
                        self._values.states[value] = self._result(node, value)
                    except Reached as obstacle:
                        self._values.states[value] = obstacle
        found = {}
        for value in graph.outputs:
            places = self._values.places(value, f"output {value.name!r}")
            if cause := after(EITHER, self._row.own(places)).cause:
                raise Reached(cause)
            if places.axes:
                found[value.name or ""] = places.axes
        return found

    def _given(self, value: ir.Value, mask: str, index: Index) -> Cell:
        if value.name == mask:
            return ONE if self._row.kinds[index[0]] == REAL else ZERO
        return EITHER if value.dtype == ir.DataType.BOOL else ANYTHING

    def _result(self, node: ir.Node, value: ir.Value) -> Places | Sizes:
        op, where = op_name(node), describe(node)
        states = [self._values.state(read) for read in _reads(node)]
        has_sizes = any(isinstance(state, Sizes) for state in states)
        has_tokens = any(isinstance(state, Places) and state.axes for state in states)
        axes = self._values.axes(value)
        if op == "Shape" or (not has_tokens and not axes and value in self._values.arrays):
            if has_sizes and op != "Shape" and not self._stays_linear(node, value):
                raise Reached(f"{where} uses the length as a number")
            short, long = self._values.arrays.get(value) or [np.array(np.nan)] * 2
            return uniform(cell_of(short)) if np.array_equal(short, long, equal_nan=True) else Sizes()
        if op in ELEMENTWISE:
            rule = partial(cells.elementwise, op, self._dtype(node, value))
            return self._broadcast(node, node.inputs[: 1 if op == "CastLike" else None], rule)
        if op in ("ConstantOfShape", "Expand", "Tile") and self._values.numbers(node.inputs[-1]):
            if op != "ConstantOfShape":
                return self._broadcast(node, node.inputs[:1], hull)
            tensor = node.attributes.get_tensor("value")
            return self._row.filled(axes, lambda _: ZERO if tensor is None else cell_of(tensor.numpy()))
        special = self.rules.apply(node, value) if has_tokens or has_sizes else None
        places = special or self._by_token(node, value)
        if value in self._values.arrays and not axes and (cause := places.cells[()].cause):
            raise Reached(cause)  # such as a sum of positions, which must not pass for a size
        return places

    def _dtype(self, node: ir.Node, value: ir.Value) -> ir.DataType | None:
        target = node.attributes.get_int("to") if node.op_type == "Cast" else None
        return ir.DataType(target) if target else self._values.facts.dtype(value)

    def _stays_linear(self, node: ir.Node, value: ir.Value) -> bool:
        op, result = op_name(node), self._values.arrays[value]
        moving = [read is not None and isinstance(self._values.state(read), Sizes) for read in node.inputs]
        if op == "Cast":
            source = self._values.numbers(node.inputs[0])
            return source is not None and source[0].dtype.kind == "i" and result[0].dtype.itemsize >= 4
        if op in SELECTING:
            return op == "Concat" or not any(moving[1:])
        if op in ("Add", "Sub", "Mul", "Where"):
            return not (all(moving) if op == "Mul" else op == "Where" and moving[0])
        if op not in ("Div", "Equal"):
            return False
        a, b = map(self._values.numbers, node.inputs)
        if a is None or b is None or result[0].dtype.kind == "f":
            return False
        if op == "Div":
            slope, first = _line(*a)
            return not moving[1] and not (slope % b[0]).any() and not (first % b[0]).any()
        slope, first = _line(a[0] - b[0], a[1] - b[1])
        return bool(((slope == 0) | (slope * first > 0)).all())  # the two never meet

    def _broadcast(
        self, node: ir.Node, reads: Sequence[ir.Value | None], rule: Callable[..., Cell]
    ) -> Places:
        value = node.outputs[0]
        axes, parts = self._values.axes(value), []
        for read in reads:
            places = self._values.places(read, describe(node))
            moved = [axis + self._values.rank(value) - self._values.rank(read) for axis in places.axes]
            if not set(moved) <= set(axes):
                raise across(node)
            parts.append((places, [axes.index(axis) for axis in moved]))
        return self._row.filled(axes, lambda index: rule(*(one.at(index, among) for one, among in parts)))

    def _by_token(self, node: ir.Node, value: ir.Value) -> Places:
        """Any op that leaves the token axes alone."""
        op, axes = op_name(node), self._values.axes(value)
        reads = _reads(node)
        parts = [self._values.places(read, describe(node)) for read in reads]
        if {len(part.axes) for part in parts} - {0} != {len(axes)} - {0}:
            raise across(node)
        for position, read in enumerate(node.inputs):
            if (own := self._values.places(read, "").axes) and op not in _BY_TOKEN:
                worked = worked_axes(
                    node, position, self._values.rank(read), self._values.facts.opset, self._values.constant
                )
                if op in _BY_POSITION or any(axis in worked for axis in own):
                    raise across(node)
        if axes and subgraphs(node):
            raise Reached(f"tokens cannot be followed through {describe(node)}")

        def cell(index: Index) -> Cell:
            here = [part.cells[index[: len(part.axes)]] for part in parts]
            return after(hull(*here[spans.COPYING[op]]) if op in spans.COPYING else ACTIVATION, here)

        return self._row.filled(axes, cell)


def _reads(node: ir.Node) -> list[ir.Value]:
    """Its operands, and what its subgraphs take from outside."""
    inner = [one for body in subgraphs(node) for one in body.all_nodes()]
    given = [value for body in subgraphs(node) for value in body.outputs]
    outer = [value for value in (*(v for one in inner for v in one.inputs), *given) if value is not None]
    return [value for value in node.inputs if value is not None] + [v for v in outer if v.graph is node.graph]


def _line(short: Array, long: Array) -> tuple[Array, Array]:
    """The growth for each token, and the value at length 1."""
    slope = (long - short) / (LENGTHS[1] - LENGTHS[0])
    return slope, short - slope * (LENGTHS[0] - 1)
