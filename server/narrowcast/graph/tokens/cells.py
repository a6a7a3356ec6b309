"""What is known of a tensor's elements at one kind of place in a row of tokens, and what ops make of it.

Two runs are compared: a row by itself, and the same row with padding.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import onnx_ir as ir

from narrowcast.graph import spans
from narrowcast.graph.indices import integer_range
from narrowcast.graph.spans import INF, UNBOUNDED, Ends, Span
from narrowcast.tensors import Array

# Activations are taken to stay within this. It is the one thing assumed and not shown, and serves only to
# tell that a score which a mask has lowered by 10,000 gets no weight.
ORDINARY = 1e3

_WIDE = (ir.DataType.INT32, ir.DataType.INT64, ir.DataType.FLOAT, ir.DataType.DOUBLE)
_LOGIC = {"And": min, "Or": max}
# The ops whose result moves by no more than an operand does.
_STEADY = frozenset({"Abs", "Add", "Max", "Min", "Neg", "Relu", "Sub", "Sum"})
# The signs of a - b for which each is true.
_COMPARISONS = {
    "Equal": {0},
    "Greater": {1},
    "GreaterOrEqual": {0, 1},
    "Less": {-1},
    "LessOrEqual": {-1, 0},
}


class Cell(NamedTuple):
    """Every element lies in low..high, give or take an ordinary activation if `rough`."""

    low: float
    high: float
    rough: bool = False
    cause: str = ""  # why the two runs may differ here; empty if they cannot
    place: int | None = None  # the element is `low` plus the position of this place in its row

    @property
    def number(self) -> float | None:
        return self.low if self.low == self.high and not self.rough else None

    @property
    def span(self) -> Span:
        return Span(self.low, self.high)


ZERO, ONE, EITHER = Cell(0, 0), Cell(1, 1), Cell(0, 1)
ACTIVATION, ANYTHING = Cell(0, 0, rough=True), Cell(*UNBOUNDED)


def cell_of(array: Array) -> Cell:
    if not array.size or array.dtype.kind in "OSUc":
        return ANYTHING
    return _within((float(array.min()), float(array.max())))


def after(cell: Cell, sources: Iterable[Cell]) -> Cell:
    """`cell`, for a result that changes whenever one of the sources does."""
    cause = next((source.cause for source in sources if source.cause), "")
    if cell.number is not None or not cause:
        return cell
    return cell._replace(cause=cause, place=None)


def hull(*cells: Cell) -> Cell:
    if len(set(cells)) == 1:
        return cells[0]
    return after(Cell(*spans.hull(*(cell.span for cell in cells)), any(cell.rough for cell in cells)), cells)


def total(*terms: Cell) -> Cell:
    """A sum of any number of each."""
    return ZERO if all(term.number == 0 for term in terms) else after(ACTIVATION, terms)


def elementwise(op: str, dtype: ir.DataType | None, *cells: Cell) -> Cell:
    """`dtype` is the result's."""
    first = cells[0]
    if op == "Identity":
        return first
    if op in ("Cast", "CastLike"):
        return _cast(first, dtype)
    if op == "Where":
        chosen = _truth(first).number
        return after(hull(*cells[1:]), cells) if chosen is None else cells[1 if chosen else 2]
    if op in _COMPARISONS:
        gap = elementwise("Sub", dtype, *cells)
        low, high = UNBOUNDED if gap.rough else gap[:2]
        signs = [sign for sign, met in ((-1, low < 0), (0, low <= 0 <= high), (1, high > 0)) if met]
        return after(hull(*(ONE if sign in _COMPARISONS[op] else ZERO for sign in signs)), [gap])
    if op in _LOGIC:
        lows, highs = zip(*(_truth(cell)[:2] for cell in cells), strict=True)
        return after(Cell(_LOGIC[op](lows), _LOGIC[op](highs)), cells)
    if op == "Not":
        return elementwise("Sub", dtype, ONE, _truth(first))
    if op == "IsNaN":
        return after(EITHER if first.number is None else ZERO, cells)
    if op in ("Add", "Sub") and (moved := _of_positions(op, *cells)):
        return moved
    return after(_computed(op, integer_range(dtype) is not None, cells), cells)


def _of_positions(op: str, a: Cell, b: Cell) -> Cell | None:
    if op == "Add" and a.place is None:
        a, b = b, a
    if a.place is None:
        return None
    if b.number is not None and abs(b.number) <= ORDINARY and b.number % 1 == 0:
        step = b.number if op == "Add" else -b.number
        return a._replace(low=a.low + step, high=a.high + step)
    if op == "Sub" and b.place is not None:  # padding before a row moves both alike
        offset, far = a.low - b.low, a.high - a.low
        low, high = (0, 0) if a.place == b.place else (1, far) if a.place > b.place else (-far, -1)
        return Cell(low + offset, high + offset)
    return None


def _computed(op: str, whole: bool, cells: tuple[Cell, ...]) -> Cell:
    # Zero times infinity is a NaN, which shows in the outputs.
    if (op == "Mul" and ZERO in cells) or (op == "Div" and cells[0] == ZERO):
        return ZERO
    rough = any(cell.rough for cell in cells)
    if rule := (spans.ELEMENTWISE_INTEGER if whole else spans.ELEMENTWISE).get(op):
        if not rough or op in _STEADY or _scales_gently(op, cells):
            return _within(rule(*(cell.span for cell in cells)), rough)
        ends = rule(*(ANYTHING.span if cell.rough else cell.span for cell in cells))
        if all(map(math.isfinite, ends)):
            return Cell(*ends)
    return ACTIVATION if all(cell.span.magnitude <= ORDINARY for cell in cells) else ANYTHING


def _scales_gently(op: str, cells: tuple[Cell, ...]) -> bool:
    if op == "Div":
        return not cells[1].rough and cells[1].low >= 1
    return op == "Mul" and any(not cell.rough and cell.span.magnitude <= 1 for cell in cells)


def _within(ends: Ends, rough: bool = False) -> Cell:
    return Cell(*ends, rough) if ends[0] <= ends[1] else ANYTHING  # false for a NaN


def _truth(cell: Cell) -> Cell:
    if cell.number is not None:
        return ONE if cell.number else ZERO
    return after(EITHER if cell.rough or cell.span.holds(0) else ONE, [cell])


def _cast(cell: Cell, dtype: ir.DataType | None) -> Cell:
    if dtype == ir.DataType.BOOL:
        return _truth(cell)
    if cell.place is not None and dtype in _WIDE:
        return cell
    if limits := integer_range(dtype):
        fits = cell.span.within(*limits)
        return after(
            Cell(math.trunc(cell.low), math.trunc(cell.high), cell.rough) if fits else ANYTHING, [cell]
        )
    kept = dtype in (*_WIDE, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
    return cell._replace(place=None) if kept else after(Cell(-INF, INF), [cell])
