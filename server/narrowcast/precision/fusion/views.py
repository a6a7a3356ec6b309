"""Where each element of a rearranged tensor lies in its source.

Exporters split heads and spread masks through many different chains of Reshape, Transpose, Expand and Gather.
Chains that move the elements alike give equal views, so the matchers need not know any spelling.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from narrowcast.precision.edits import constant, op_of
from narrowcast.precision.fusion.nodes import made_by, operands, scalar
from narrowcast.precision.fusion.sizes import ONE, ZERO, Dims, Size, Sizes, product

_REGROUPING = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
REARRANGING = (*_REGROUPING, "Expand", "Gather", "GatherND", "Slice", "Split", "Transpose")


class Run(NamedTuple):
    length: Size
    stride: Size  # zero where one element is repeated


Runs = tuple[Run, ...]  # like nested loops, the outermost first


def joined(runs: Iterable[Run]) -> Runs:
    """The same loops, in the one shortest form."""
    found: list[Run] = []
    for run in runs:
        if found and found[-1].stride == run.length * run.stride:
            found[-1] = Run(found[-1].length * run.length, run.stride)
        elif run.length != ONE:
            found.append(run)
    return tuple(found)


@dataclass(frozen=True)
class View:
    axes: tuple[Runs, ...]
    offset: int = 0

    @classmethod
    def plain(cls, shape: Dims) -> "View":
        return cls(tuple(joined([Run(size, product(shape[at + 1 :]))]) for at, size in enumerate(shape)))

    @property
    def shape(self) -> Dims:
        return tuple(product(run.length for run in axis) for axis in self.axes)

    def runs(self, axes: slice = slice(None)) -> Runs:
        return joined(run for axis in self.axes[axes] for run in axis)

    def covers(self, shape: Dims) -> bool:
        """Whether, repeats apart, it reads all of a source of that shape in order."""
        once = joined(run for run in self.runs() if run.stride != ZERO)
        return not self.offset and once == View.plain(shape).runs()

    def transposed(self, order: Iterable[int]) -> "View":
        return View(tuple(self.axes[axis] for axis in order), self.offset)

    def reshaped(self, shape: Dims) -> "View | None":
        left, axes = list(self.runs()), []
        for size in reversed(shape):
            axis: list[Run] = []
            while size != ONE and left:
                run = left.pop()
                if rest := size.over(run.length):
                    axis.insert(0, run)
                    size = rest
                elif outer := run.length.over(size):
                    axis.insert(0, Run(size, run.stride))
                    left.append(Run(outer, run.stride * size))
                    size = ONE
                else:
                    return None
            axes.append(tuple(axis))
        view = View(tuple(axes[::-1]), self.offset)
        return view if view.shape == shape and not left else None

    def expanded(self, shape: Dims) -> "View | None":
        axes = ((),) * (len(shape) - len(self.axes)) + self.axes
        repeats = (joined([Run(size, ZERO)]) for size in shape)
        view = View(tuple(axis or repeat for axis, repeat in zip(axes, repeats, strict=False)), self.offset)
        return view if view.shape == shape else None

    def cut(self, axis: int, start: int, length: Size) -> "View | None":
        """`start` may count from the end."""
        axes, whole = list(self.axes), self.shape[axis]
        if length == whole:
            return self
        if len(axes[axis]) != 1 or whole.free or (stride := axes[axis][0].stride).free:
            return None
        axes[axis] = joined([Run(length, stride)])
        skipped = max(start + whole.number, 0) if start < 0 else start
        return View(tuple(axes), self.offset + skipped * stride.number)

    def projected(self, width: Size, to: Size) -> "View | None":
        """After a product turns the source's rows of that width into rows of another."""
        if self.offset or self.axes[-1:] != View.plain((width,)).axes:
            return None
        axes = []
        for axis in self.axes[:-1]:
            rows = [run.stride.over(width) for run in axis]
            axes.append(tuple(Run(run.length, row * to) for run, row in zip(axis, rows, strict=True) if row))
        view = View((*axes, *View.plain((to,)).axes))
        return view if view.shape[:-1] == self.shape[:-1] else None


def behind(value: ir.Value) -> list[ir.Value]:
    """`value` and those of which it may be a view, the earliest first."""
    chain = [value]
    while node := made_by(chain[0], *REARRANGING):
        chain.insert(0, operands(node)[0])
    return chain


def follow(view: View | None, values: Sequence[ir.Value], sizes: Sizes) -> View | None:
    """`view` describes what the first of `values` is made from, and each is made from the one before."""
    for value in values:
        node, shape = value.producer(), sizes.shape(value)
        if view is None or node is None or shape is None:
            return None
        view = _step(view, node, value, shape, sizes)
    return view


def _step(view: View, node: ir.Node, value: ir.Value, shape: Dims, sizes: Sizes) -> View | None:
    op, axis = op_of(node), node.attributes.get_int("axis", 0)
    if op in _REGROUPING:
        return view.reshaped(shape)
    match op:
        case "Transpose":
            return view.transposed(node.attributes.get_ints("perm", range(len(shape))[::-1]))
        case "Expand":
            return view.expanded(shape)
        case "Split":
            earlier = [sizes.shape(part) or shape for part in node.outputs[: value.index()]]
            free = any(part[axis].free for part in (*earlier, shape))
            return None if free else view.cut(axis, sum(part[axis].number for part in earlier), shape[axis])
        case "Slice" if (cuts := sizes.cuts(node)) is not None:
            part: View | None = view
            for axis, start, _ in cuts:
                part = None if part is None or start.free else part.cut(axis, start.number, shape[axis])
            return part
        case "Gather" if len(shape) < len(view.axes) and (index := scalar(node.inputs[1])) is not None:
            part = view.cut(axis, int(index), ONE)
            return part and part.reshaped(shape)
        case "Gather" | "GatherND" if view == View.plain(view.shape):
            places = _places(node, view.shape, sizes)
            return places.reshaped(shape) if places is not None and places.covers(view.shape) else None
    return None


def _places(lookup: ir.Node, table: Dims, sizes: Sizes) -> View | None:
    """Which single element of its table a lookup reads at each place."""
    indices = operands(lookup)[1]
    if lookup.op_type == "Gather":
        single = not lookup.attributes.get_int("axis", 0) and product(table[1:]) == ONE
        return counting(indices, sizes) if single else None
    parts = made_by(indices, "Concat")
    if parts is None or len(parts.inputs) != len(table) or lookup.attributes.get_int("batch_dims"):
        return None
    terms = []
    for axis, part in enumerate(operands(parts)):
        term = counting(part, sizes)
        if term is None or term.shape[-1:] != (ONE,) or not term.covers(table[axis : axis + 1]):
            return None
        terms.append(_times(term, product(table[axis + 1 :])))
    return _sum(terms, terms[0].shape)


def counting(value: ir.Value, sizes: Sizes) -> View | None:
    """Whole numbers made from ranges, as the places that they would select. None of them is negative."""
    node, shape = value.producer(), sizes.shape(value)
    if shape is None or value.dtype != ir.DataType.INT64:
        return None
    if (array := constant(value)) is not None:
        return View.plain(shape) if np.array_equal(array.ravel(), np.arange(array.size)) else None
    if node is None:
        return None
    given = operands(node)
    match op_of(node):
        case "Range" if (sizes.contents(given[0]), sizes.contents(given[2])) == ([ZERO], [ONE]):
            return View.plain(shape)
        case "Add":
            return _sum([counting(term, sizes) for term in given], shape)
        case "Mul":
            for term, factor in (given, given[::-1]):
                by, view = sizes.contents(factor), counting(term, sizes)
                if by and len(by) == 1 and by[0].number > 0 and view is not None:
                    return _times(view, by[0]).expanded(shape)
        case op if op in REARRANGING:
            view = follow(counting(given[0], sizes), [value], sizes)
            return None if view is None or view.offset else view
    return None


def _times(view: View, factor: Size) -> View:
    return View(tuple(tuple(Run(run.length, run.stride * factor) for run in axis) for axis in view.axes))


def _sum(terms: Sequence[View | None], shape: Dims) -> View | None:
    """None unless they count along different axes."""
    spread = [view for term in terms if term is not None and (view := term.expanded(shape)) is not None]
    if len(spread) < len(terms):
        return None
    axes = []
    for along in zip(*(view.axes for view in spread), strict=True):
        moving = [axis for axis in along if any(run.stride != ZERO for run in axis)]
        if len(moving) > 1:
            return None
        axes.append((moving or along)[0])
    return View(tuple(axes))
