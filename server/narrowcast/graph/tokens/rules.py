"""The ops that may work along a token axis, or make one, and what each needs to keep the padding out."""

import math
from collections.abc import Collection, Sequence
from itertools import pairwise

import numpy as np
import onnx_ir as ir

from narrowcast.graph.axes import REGROUPING, is_bare_squeeze, worked_axes
from narrowcast.graph.tokens import cells
from narrowcast.graph.tokens.cells import (
    ZERO,
    Cell,
    after,
    cell_of,
    total,
)
from narrowcast.graph.tokens.places import Index, Places, Reached, Row
from narrowcast.graph.tokens.values import LENGTHS, Values
from narrowcast.graph.walk import describe, op_name, operand
from narrowcast.tensors import Array

_SUMS = frozenset({"ReduceL1", "ReduceL2", "ReduceSum", "ReduceSumSquare"})


class Rules:
    def __init__(self, values: Values, row: Row, longest: int) -> None:
        self._values, self._row = values, row
        self.longest = longest  # lowered to where a slice would run out
        self._corners: dict[ir.Value, Array] = {}  # the constants that these are the first places of

    def apply(self, node: ir.Node, value: ir.Value) -> Places | None:
        """None where no rule fits, so that the node must treat each token by itself."""
        op, where, number = op_name(node), describe(node), node.attributes.get_int
        axes = self._values.axes(value)
        if op == "Range":
            return self._positions(node, axes)
        source = node.inputs[0] if node.inputs else None
        first = self._values.places(source, where)
        if op in REGROUPING:
            return self._regrouped(node, first, axes)
        match op:
            case "Transpose":
                order = node.attributes.get_ints("perm") or range(self._values.rank(source))[::-1]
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
                rank = self._values.rank(source)
                worked = worked_axes(node, 0, rank, self._values.facts.opset, self._values.constant)
                along = [axis for axis in range(rank) if axis in worked]
                if len(along) == 1 and along[0] in first.axes:
                    return self._row.softmax(first, first.axes.index(along[0]), where)
            case "CumSum" if (axis := self._values.constant(node.inputs[1])) is not None:
                if first.axes == (axis.item() % self._values.rank(source),):
                    return self._row.running_sum(first, bool(number("reverse")), where)
            case "Trilu" if first.axes == tuple(range(self._values.rank(source)))[-2:]:
                diagonal = self._values.places(operand(node, 1), where).cells[()].number
                if diagonal is not None:
                    return self._row.triangle(first, bool(number("upper", 1)), diagonal, self.longest)
        return None

    def _shifted(self, node: ir.Node) -> str:
        return f"{describe(node)} counts places from the start" if self._row.leading else ""

    def _positions(self, node: ir.Node, axes: tuple[int, ...]) -> Places | None:
        start, step = self._values.constant(node.inputs[0]), self._values.constant(node.inputs[2])
        if start is None or step != 1 or start % 1 or not self._values.numbers(node.inputs[1]) or not axes:
            return None
        low, cause = float(start.item()), self._shifted(node)
        return self._row.filled(axes, lambda index: Cell(low, low + self.longest, False, cause, index[0]))

    def _regrouped(self, node: ir.Node, data: Places, axes: tuple[int, ...]) -> Places:
        def between(value: ir.Value | None, axes: tuple[int, ...]) -> list[int]:
            assert value is not None
            shape = self._values.shapes[value][0]
            return [math.prod(shape[a + 1 : b]) for a, b in pairwise((-1, *axes, len(shape)))]

        if is_bare_squeeze(node):
            raise Reached(f"{describe(node)} drops the token axis at length 1")
        if (target := operand(node, 1)) in self._values.shapes and not self._values.numbers(target):
            raise across(node)
        if (data.axes or axes) and (
            not data.axes or between(node.inputs[0], data.axes) != between(node.outputs[0], axes)
        ):
            raise across(node)
        return data._replace(axes=axes)

    def _sliced(self, node: ir.Node, data: Places, axes: tuple[int, ...]) -> Places | None:
        source = node.inputs[0]
        assert source is not None
        starts, ends = self._values.numbers(operand(node, 1)), self._values.numbers(operand(node, 2))
        if starts is None or ends is None:
            return None
        count, rank = starts[0].size, self._values.rank(source)
        chosen = self._values.constant(node.inputs[3]) if operand(node, 3) else np.arange(count)
        steps = self._values.constant(node.inputs[4]) if operand(node, 4) else np.ones(count)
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
                    self._values.shapes[source][0][axis]
                    if source in self._values.shapes
                    else self._values.facts.size(source, int(axis))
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
        table = self._corners.get(source, self._values.facts.constant(source)) if from_start else None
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
        indices = self._values.places(chooser, where)
        if not data.axes and op != "GatherElements":
            return None
        axis = node.attributes.get_int("axis", 0) % self._values.rank(
            source if data.axes else node.outputs[0]
        )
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
            last = self._values.rank(chooser) - 1
            if joined.attributes.get_int("axis") not in (-1, last):
                return None
            if len(joined.inputs) != self._values.shapes[chooser][0][last]:
                return None
            parts, axis = [self._values.places(part, where) for part in joined.inputs], 0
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
        parts = [self._values.places(read, describe(node)) for read in reads]
        labelled = self._labels(node, [self._values.rank(read) for read in reads])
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
            given = self._values.constant(operand(node, 1))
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
        where, rank, bias = describe(node), self._values.rank(value), operand(node, 3)
        queries, keys, values = (self._values.places(read, where) for read in node.inputs[:3])
        plain = (
            value is node.outputs[0] and not any(node.inputs[4:]) and not node.attributes.get_float("softcap")
        )
        if not plain or {queries.axes, keys.axes, values.axes, axes} != {(rank - 2,)}:
            return None
        mask = self._values.places(bias, where)
        among = [axis + 2 - self._values.rank(bias) for axis in mask.axes]
        if bias is not None and (1 not in among or min(among) < 0):  # a mask that is too short is filled up
            return None
        shut = Cell(-math.inf, -math.inf)

        def score(index: Index) -> Cell:
            if node.attributes.get_int("is_causal") and index[1] > index[0]:
                return shut
            added = mask.at(index, among)
            if bias is not None and self._values.facts.dtype(bias) == ir.DataType.BOOL:
                added = cells.elementwise("Where", None, added, ZERO, shut)
            product = _product([queries.cells[index[:1]], keys.cells[index[1:]]])
            return cells.elementwise("Add", None, product, added)

        weights = self._row.softmax(self._row.filled((0, 1), score), 1, where)
        terms = self._row.filled((0, 1), lambda i: _product([weights.cells[i], values.cells[i[1:]]]))
        return self._row.summed(terms, 1, axes, where)


def _product(factors: Collection[Cell]) -> Cell:
    return ZERO if ZERO in factors else total(*factors)


def across(node: ir.Node) -> Reached:
    return Reached(f"{describe(node)} works across the tokens")
