"""Follows the tokens of one row through a graph, to show that padding cannot change its answer.

It reads the shapes of two runs that differ only in length. Sizes may pass only through ops that keep them
linear in the length, so those two runs tell every other. An op may work along a token axis only where a rule
here shows that the mask keeps the padding out; any other op that does is an obstacle.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import pairwise

import numpy as np
import onnx_ir as ir

from narrowcast.graph import cells, spans
from narrowcast.graph.axes import ELEMENTWISE, REGROUPING, SELECTING, is_bare_squeeze, worked_axes
from narrowcast.graph.cells import ACTIVATION, ANYTHING, EITHER, ONE, ZERO, Cell, after, cell_of, hull, total
from narrowcast.graph.facts import Facts
from narrowcast.graph.places import REAL, Index, Places, Reached, Row, uniform
from narrowcast.graph.rows import Dims
from narrowcast.graph.walk import describe, op_name, operand, subgraphs
from narrowcast.tensors import Array

LENGTHS = (5, 7)

_SUMS = frozenset({"ReduceL1", "ReduceL2", "ReduceSum", "ReduceSumSquare"})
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
_SCANNED_ELEMENTS = 1 << 22  # a larger constant is a weight


class _Sizes:
    """Numbers that are linear in the length, and do not all stay the same."""


_State = Places | _Sizes | Reached  # an obstacle is harmless until an output needs its result


class TokenTracker:
    """For a batch of one row, whose only free size is its length.

    Takes both runs' shapes of the main graph's request values, and the contents of the sized ones.
    """

    def __init__(
        self,
        facts: Facts,
        shapes: Mapping[ir.Value, list[Dims]],
        arrays: Mapping[ir.Value, list[Array]],
        row: Row,
        longest: int,
    ) -> None:
        self._facts, self._shapes, self._arrays, self._row = facts, shapes, arrays, row
        self.longest = longest  # lowered to where a slice would run out
        self._states: dict[ir.Value, _State] = {}
        self._corners: dict[ir.Value, Array] = {}  # the constants that these are the first places of

    def check(self, mask: str) -> dict[str, tuple[int, ...]]:
        """The token axes of the outputs that have any. Raises Reached."""
        graph = self._facts.model.graph
        for value in self._facts.inputs:
            self._states[value] = self._row.filled(self._axes(value), partial(self._given, value, mask))
        for node in graph:
            for value in node.outputs:
                if (value.uses() or value.is_graph_output()) and self._facts.tensor(value) is None:
                    try:
                        self._states[value] = self._result(node, value)
                    except Reached as obstacle:
                        self._states[value] = obstacle
        found = {}
        for value in graph.outputs:
            places = self._places(value, f"output {value.name!r}")
            if cause := after(EITHER, self._row.own(places)).cause:
                raise Reached(cause)
            if places.axes:
                found[value.name or ""] = places.axes
        return found

    def _given(self, value: ir.Value, mask: str, index: Index) -> Cell:
        if value.name == mask:
            return ONE if self._row.kinds[index[0]] == REAL else ZERO
        return EITHER if value.dtype == ir.DataType.BOOL else ANYTHING

    def _state(self, value: ir.Value) -> Places | _Sizes:
        if value not in self._states:
            tensor = self._facts.tensor(value)
            weight = tensor is not None and tensor.size > _SCANNED_ELEMENTS
            cell = ACTIVATION if weight else ANYTHING if tensor is None else cell_of(tensor.numpy())
            self._states[value] = uniform(cell)
        if isinstance(state := self._states[value], Reached):
            raise Reached(str(state))
        return state

    def _places(self, value: ir.Value | None, where: str) -> Places:
        state = uniform(ZERO) if value is None else self._state(value)
        if isinstance(state, _Sizes):
            raise Reached(f"{where} uses the length as a number")
        return state

    def _axes(self, value: ir.Value) -> tuple[int, ...]:
        short, long = self._shapes.get(value, [(), ()])
        grown = {axis: pair for axis, pair in enumerate(zip(short, long, strict=False)) if pair[0] != pair[1]}
        if len(short) != len(long) or len(grown) > 2 or set(grown.values()) - {LENGTHS}:
            node = value.producer()
            raise Reached(f"{describe(node) if node else value.name} moves or merges the tokens")
        return tuple(grown)

    def _rank(self, value: ir.Value | None) -> int:
        assert value is not None
        shape = self._shapes[value][0] if value in self._shapes else self._facts.shape(value)
        if shape is None:
            raise Reached(f"tokens cannot be followed past {value.name!r}, whose shape is unknown")
        return len(shape)

    def _numbers(self, value: ir.Value | None) -> list[Array] | None:
        """What both runs hold, where that follows from the length alone."""
        if value is None:
            return None
        state = self._state(value)
        if isinstance(state, Places) and state.axes:
            return None
        if value in self._arrays:
            return self._arrays[value]
        if (constant := self._facts.constant(value)) is not None:
            return [constant] * 2
        number = state.cells[()].number if isinstance(state, Places) else None
        single = all(size == 1 for size in self._facts.shape(value) or ())
        return [np.array(number)] * 2 if number is not None and single else None

    def _constant(self, value: ir.Value | None) -> Array | None:
        numbers = self._numbers(value)
        return numbers[0] if numbers and np.array_equal(numbers[0], numbers[1]) else None

    def _result(self, node: ir.Node, value: ir.Value) -> Places | _Sizes:
        op, where = op_name(node), describe(node)
        states = [self._state(read) for read in _reads(node)]
        has_sizes = any(isinstance(state, _Sizes) for state in states)
        has_tokens = any(isinstance(state, Places) and state.axes for state in states)
        axes = self._axes(value)
        if op == "Shape" or (not has_tokens and not axes and value in self._arrays):
            if has_sizes and op != "Shape" and not self._stays_linear(node, value):
                raise Reached(f"{where} uses the length as a number")
            short, long = self._arrays.get(value) or [np.array(np.nan)] * 2
            return uniform(cell_of(short)) if np.array_equal(short, long, equal_nan=True) else _Sizes()
        if op in ELEMENTWISE:
            rule = partial(cells.elementwise, op, self._dtype(node, value))
            return self._broadcast(node, node.inputs[: 1 if op == "CastLike" else None], rule)
        if op in ("ConstantOfShape", "Expand", "Tile") and self._numbers(node.inputs[-1]):
            if op != "ConstantOfShape":
                return self._broadcast(node, node.inputs[:1], hull)
            tensor = node.attributes.get_tensor("value")
            return self._row.filled(axes, lambda _: ZERO if tensor is None else cell_of(tensor.numpy()))
        special = self._along_tokens(node, value) if has_tokens or has_sizes else None
        places = special or self._by_token(node, value)
        if value in self._arrays and not axes and (cause := places.cells[()].cause):
            raise Reached(cause)  # such as a sum of positions, which must not pass for a size
        return places

    def _dtype(self, node: ir.Node, value: ir.Value) -> ir.DataType | None:
        target = node.attributes.get_int("to") if node.op_type == "Cast" else None
        return ir.DataType(target) if target else self._facts.dtype(value)

    def _stays_linear(self, node: ir.Node, value: ir.Value) -> bool:
        op, result = op_name(node), self._arrays[value]
        moving = [read is not None and isinstance(self._state(read), _Sizes) for read in node.inputs]
        if op == "Cast":
            source = self._numbers(node.inputs[0])
            return source is not None and source[0].dtype.kind == "i" and result[0].dtype.itemsize >= 4
        if op in SELECTING:
            return op == "Concat" or not any(moving[1:])
        if op in ("Add", "Sub", "Mul", "Where"):
            return not (all(moving) if op == "Mul" else op == "Where" and moving[0])
        if op not in ("Div", "Equal"):
            return False
        a, b = map(self._numbers, node.inputs)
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
        axes, parts = self._axes(value), []
        for read in reads:
            places = self._places(read, describe(node))
            moved = [axis + self._rank(value) - self._rank(read) for axis in places.axes]
            if not set(moved) <= set(axes):
                raise _across(node)
            parts.append((places, [axes.index(axis) for axis in moved]))
        return self._row.filled(axes, lambda index: rule(*(one.at(index, among) for one, among in parts)))

    def _by_token(self, node: ir.Node, value: ir.Value) -> Places:
        """Any op that leaves the token axes alone."""
        op, axes = op_name(node), self._axes(value)
        reads = _reads(node)
        parts = [self._places(read, describe(node)) for read in reads]
        if {len(part.axes) for part in parts} - {0} != {len(axes)} - {0}:
            raise _across(node)
        for position, read in enumerate(node.inputs):
            if (own := self._places(read, "").axes) and op not in _BY_TOKEN:
                worked = worked_axes(node, position, self._rank(read), self._facts.opset, self._constant)
                if op in _BY_POSITION or any(axis in worked for axis in own):
                    raise _across(node)
        if axes and subgraphs(node):
            raise Reached(f"tokens cannot be followed through {describe(node)}")

        def cell(index: Index) -> Cell:
            here = [part.cells[index[: len(part.axes)]] for part in parts]
            return after(hull(*here[spans.COPYING[op]]) if op in spans.COPYING else ACTIVATION, here)

        return self._row.filled(axes, cell)

    def _along_tokens(self, node: ir.Node, value: ir.Value) -> Places | None:
        """The ops that may work along a token axis, or make one. None leaves the node to the general rule."""
        op, where, number = op_name(node), describe(node), node.attributes.get_int
        axes = self._axes(value)
        if op == "Range":
            return self._positions(node, axes)
        source = node.inputs[0] if node.inputs else None
        first = self._places(source, where)
        if op in REGROUPING:
            return self._regrouped(node, first, axes)
        match op:
            case "Transpose":
                order = node.attributes.get_ints("perm") or range(self._rank(source))[::-1]
                among = [axes.index(list(order).index(axis)) for axis in first.axes]
                return self._row.filled(axes, lambda index: first.at(index, among))
            case "Slice":
                return self._sliced(node, first, axes)
            case "Gather" | "GatherElements" | "GatherND":
                return self._gathered(node, first, axes)
            case "MatMul" | "Einsum" | "ReduceL1" | "ReduceL2" | "ReduceSum" | "ReduceSumSquare":
                return self._contracted(node, axes)
            case "Attention":
                return self._attended(node, value, axes)
            case "Softmax":
                rank = self._rank(source)
                worked = worked_axes(node, 0, rank, self._facts.opset, self._constant)
                along = [axis for axis in range(rank) if axis in worked]
                if len(along) == 1 and along[0] in first.axes:
                    return self._row.softmax(first, first.axes.index(along[0]), where)
            case "CumSum" if (axis := self._constant(node.inputs[1])) is not None:
                if first.axes == (axis.item() % self._rank(source),):
                    return self._row.running_sum(first, bool(number("reverse")), where)
            case "Trilu" if first.axes == tuple(range(self._rank(source)))[-2:]:
                diagonal = self._places(operand(node, 1), where).cells[()].number
                if diagonal is not None:
                    return self._row.triangle(first, bool(number("upper", 1)), diagonal, self.longest)
        return None

    def _shifted(self, node: ir.Node) -> str:
        return f"{describe(node)} counts places from the start" if self._row.leading else ""

    def _positions(self, node: ir.Node, axes: tuple[int, ...]) -> Places | None:
        start, step = self._constant(node.inputs[0]), self._constant(node.inputs[2])
        if start is None or step != 1 or start % 1 or not self._numbers(node.inputs[1]) or not axes:
            return None
        low, cause = float(start.item()), self._shifted(node)
        return self._row.filled(axes, lambda index: Cell(low, low + self.longest, False, cause, index[0]))

    def _regrouped(self, node: ir.Node, data: Places, axes: tuple[int, ...]) -> Places:
        def between(value: ir.Value | None, axes: tuple[int, ...]) -> list[int]:
            assert value is not None
            shape = self._shapes[value][0]
            return [math.prod(shape[a + 1 : b]) for a, b in pairwise((-1, *axes, len(shape)))]

        if is_bare_squeeze(node):
            raise Reached(f"{describe(node)} drops the token axis at length 1")
        if (target := operand(node, 1)) in self._shapes and not self._numbers(target):
            raise _across(node)
        if (data.axes or axes) and (
            not data.axes or between(node.inputs[0], data.axes) != between(node.outputs[0], axes)
        ):
            raise _across(node)
        return data._replace(axes=axes)

    def _sliced(self, node: ir.Node, data: Places, axes: tuple[int, ...]) -> Places | None:
        source = node.inputs[0]
        assert source is not None
        starts, ends = self._numbers(operand(node, 1)), self._numbers(operand(node, 2))
        if starts is None or ends is None:
            return None
        count, rank = starts[0].size, self._rank(source)
        chosen = self._constant(node.inputs[3]) if operand(node, 3) else np.arange(count)
        steps = self._constant(node.inputs[4]) if operand(node, 4) else np.ones(count)
        if chosen is None or steps is None:
            return None
        made, ended, from_start = [], [], True
        for position, (axis, step) in enumerate(zip(chosen.ravel() % rank, steps.ravel(), strict=True)):
            start, end = (tuple(int(one.flat[position]) for one in pair) for pair in (starts, ends))
            fixed = start[0] == start[1] and end[0] == end[1]
            if fixed and axis not in data.axes:
                from_start = False
            elif step != 1 or start[0] != start[1]:
                return None
            elif axis not in data.axes:  # as many entries of a table as there are tokens
                if start[0] < 0 or (end[0] - start[0], end[1] - start[0]) != LENGTHS:
                    return None
                size = (
                    self._shapes[source][0][axis]
                    if source in self._shapes
                    else self._facts.size(source, int(axis))
                )
                if size is None:
                    return None
                self.longest, from_start = min(self.longest, size - start[0]), from_start and not start[0]
                made.append(axis)
            elif start[0] == 0 and (end == LENGTHS or (fixed and end[0] >= LENGTHS[1])):
                self.longest = min(self.longest, end[0]) if fixed else self.longest
            elif (
                fixed
                and self._is_bare_end(start[0])
                and (end[0] == 1 if start[0] == 0 else end[0] >= 2**31 - 1)
            ):
                ended.append(data.axes.index(axis))
            else:
                return None
        if len(axes) != len(data.axes) + len(made) - len(ended) or (ended and (made or ended[1:])):
            return None
        if ended:
            return self._row.picked(data, ended[0], axes)
        table = self._corners.get(source, self._facts.constant(source)) if from_start else None
        if table is not None:
            self._corners[node.outputs[0]] = table
        if not made:
            return data
        shift, among = Cell(0, 1, cause=self._shifted(node)), [axes.index(axis) for axis in data.axes]
        if table is not None and len(axes) == 2:  # such as a causal mask that was stored whole
            square = np.moveaxis(table, axes, (0, 1))
            order = np.sign(np.subtract.outer(*map(np.arange, square.shape[:2])))
            parts = {sign: after(cell_of(square[order == sign]), [shift]) for sign in (-1, 0, 1)}
            return self._row.filled(axes, lambda index: parts[int(np.sign(index[0] - index[1]))])
        return self._row.filled(axes, lambda index: after(data.at(index, among), [shift]))

    def _is_bare_end(self, place: float | None) -> bool:
        return (place == 0 and not self._row.leading) or (place == -1 and not self._row.trailing)

    def _gathered(self, node: ir.Node, data: Places, axes: tuple[int, ...]) -> Places | None:
        op, where, source, chooser = node.op_type, describe(node), node.inputs[0], node.inputs[1]
        assert chooser is not None
        indices = self._places(chooser, where)
        if not data.axes and op != "GatherElements":
            return None
        axis = node.attributes.get_int("axis", 0) % self._rank(source if data.axes else node.outputs[0])
        if op == "GatherElements":
            if data.axes or indices.axes != (axis,):
                return None
            return self._row.filled(axes, lambda index: after(data.cells[()], [indices.cells[index]]))
        if op == "Gather" and axis in data.axes and not indices.axes:
            if not self._is_bare_end(indices.cells[()].number):
                raise Reached(f"{where} picks a place that padding would move or fill")
            return self._row.picked(data, data.axes.index(axis), axes)

        # What is left is a lookup of each token by its own position, as masks are built.
        parts = [indices]
        if op == "GatherND":
            joined = chooser.producer()
            if joined is None or op_name(joined) != "Concat" or node.attributes.get_int("batch_dims"):
                return None
            last = self._rank(chooser) - 1
            if joined.attributes.get_int("axis") not in (-1, last):
                return None
            if len(joined.inputs) != self._shapes[chooser][0][last]:
                return None
            parts, axis = [self._places(part, where) for part in joined.inputs], 0
        if len(data.axes) != 1 or not 0 <= data.axes[0] - axis < len(parts) or len(axes) != len(indices.axes):
            return None
        positions = parts.pop(data.axes[0] - axis)
        if any(cell.place is None or cell.low for cell in positions.cells.values()):
            return None
        return self._row.filled(
            axes,
            lambda index: after(
                data.cells[(positions.cells[index].place or 0,)], [part.cells[index] for part in parts]
            ),
        )

    def _contracted(self, node: ir.Node, axes: tuple[int, ...]) -> Places | None:
        """Sums of products. Each axis gets a label, and those that the result lacks are summed over."""
        reads = node.inputs[:1] if node.op_type in _SUMS else node.inputs
        parts = [self._places(read, describe(node)) for read in reads]
        labelled = self._labels(node, [self._rank(read) for read in reads])
        if labelled is None:
            return None
        terms, result = labelled
        owned = [[term[axis] for axis in part.axes] for term, part in zip(terms, parts, strict=True)]
        kept = [label for label in result if any(label in own for own in owned)]
        summed = list({label for own in owned for label in own} - set(kept))
        labels = kept + summed
        if len(labels) > 2 or len(summed) > 1 or len(kept) != len(axes):
            return None

        def term(index: Index) -> Cell:
            pairs = zip(parts, owned, strict=True)
            return _product([part.at(index, [labels.index(label) for label in own]) for part, own in pairs])

        products = self._row.filled(range(len(labels)), term)
        if summed:
            return self._row.summed(products, len(kept), axes, describe(node))
        return products._replace(axes=axes)

    def _labels(
        self, node: ir.Node, ranks: list[int]
    ) -> tuple[list[Sequence[int | str]], Sequence[int | str]] | None:
        if node.op_type in _SUMS:
            given = self._constant(operand(node, 1))
            along = node.attributes.get_ints("axes") if given is None else given.ravel().tolist()
            every = range(ranks[0])
            return (
                ([every], [a for a in every if a not in along and a - ranks[0] not in along])
                if along
                else None
            )
        equation = node.attributes.get_string("equation", "").replace(" ", "")
        if node.op_type == "MatMul":
            left, right = "...ij" if ranks[0] > 1 else "j", "...jk" if ranks[1] > 1 else "j"
            equation = f"{left},{right}->...ik"
        given_terms, arrow, result = equation.partition("->")

        def spelled(term: str, rank: int) -> list[int | str]:
            before, dots, behind = term.partition("...")
            return [*before, *range(len(before + behind) - rank if dots else 0, 0), *behind]

        terms: list[Sequence[int | str]] = list(map(spelled, given_terms.split(","), ranks))
        return (terms, spelled(result, len(result) + max(ranks))) if arrow else None

    def _attended(self, node: ir.Node, value: ir.Value, axes: tuple[int, ...]) -> Places | None:
        where, rank, bias = describe(node), self._rank(value), operand(node, 3)
        queries, keys, values = (self._places(read, where) for read in node.inputs[:3])
        plain = (
            value is node.outputs[0] and not any(node.inputs[4:]) and not node.attributes.get_float("softcap")
        )
        if not plain or {queries.axes, keys.axes, values.axes, axes} != {(rank - 2,)}:
            return None
        mask = self._places(bias, where)
        among = [axis + 2 - self._rank(bias) for axis in mask.axes]
        if bias is not None and (1 not in among or min(among) < 0):  # a mask that is too short is filled up
            return None
        shut = Cell(-math.inf, -math.inf)

        def score(index: Index) -> Cell:
            if node.attributes.get_int("is_causal") and index[1] > index[0]:
                return shut
            added = mask.at(index, among)
            if bias is not None and self._facts.dtype(bias) == ir.DataType.BOOL:
                added = cells.elementwise("Where", None, added, ZERO, shut)
            product = _product([queries.cells[index[:1]], keys.cells[index[1:]]])
            return cells.elementwise("Add", None, product, added)

        weights = self._row.softmax(self._row.filled((0, 1), score), 1, where)
        terms = self._row.filled((0, 1), lambda i: _product([weights.cells[i], values.cells[i[1:]]]))
        return self._row.summed(terms, 1, axes, where)


def _reads(node: ir.Node) -> list[ir.Value]:
    """Its operands, and what its subgraphs take from outside."""
    inner = [one for body in subgraphs(node) for one in body.all_nodes()]
    given = [value for body in subgraphs(node) for value in body.outputs]
    outer = [value for value in (*(v for one in inner for v in one.inputs), *given) if value is not None]
    return [value for value in node.inputs if value is not None] + [v for v in outer if v.graph is node.graph]


def _product(factors: Collection[Cell]) -> Cell:
    return ZERO if ZERO in factors else total(*factors)


def _line(short: Array, long: Array) -> tuple[Array, Array]:
    """The growth for each token, and the value at length 1."""
    slope = (long - short) / (LENGTHS[1] - LENGTHS[0])
    return slope, short - slope * (LENGTHS[0] - 1)


def _across(node: ir.Node) -> Reached:
    return Reached(f"{describe(node)} works across the tokens")
