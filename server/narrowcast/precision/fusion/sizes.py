"""The sizes of a graph's tensors in terms of its inputs' free sizes, followed through shape arithmetic.

ONNX's own inference loses track at a computed Reshape, and what a file declares may be left from a trace.
What is found here holds for every request that runs to its end with no empty tensor.
"""

import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from narrowcast.graph.axes import ELEMENTWISE
from narrowcast.graph.facts import Facts
from narrowcast.graph.walk import operand
from narrowcast.precision.edits import constant, op_of
from narrowcast.precision.fusion.nodes import integers, operands
from narrowcast.tensors import Array, is_size_name

_LONGEST = 16  # elements; a larger tensor is no shape
_TO_THE_END = 2**31 - 1
_SAME_SHAPE = ("CastLike", "CumSum", "LayerNormalization", "Softmax", "Trilu")
_REGROUPING = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


@dataclass(frozen=True)
class Size:
    """A whole number times some free sizes, none of which is negative."""

    number: int
    free: tuple[str, ...] = ()

    @property
    def fixed(self) -> int | None:
        return None if self.free else self.number

    def __mul__(self, other: "Size") -> "Size":
        number = self.number * other.number
        return Size(number, tuple(sorted(self.free + other.free)) if number else ())

    def over(self, other: "Size") -> "Size | None":
        """None unless it always divides evenly."""
        left = Counter(self.free)
        left.subtract(other.free)
        if not other.number or self.number % other.number or min(left.values(), default=0) < 0:
            return None
        return Size(self.number // other.number, tuple(sorted(left.elements())))


ZERO, ONE = Size(0), Size(1)
Dims = tuple[Size, ...]


def product(sizes: Iterable[Size]) -> Size:
    total = ONE
    for size in sizes:
        total *= size
    return total


class Sizes:
    """For the main graph of a prepared model."""

    def __init__(self, model: ir.Model) -> None:
        self._facts = Facts(model)
        self._serial = itertools.count()
        self._shapes: dict[ir.Value, Dims] = {}
        self._contents: dict[ir.Value, Array] = {}
        self._cut_from: dict[Size, Size] = {}  # of a slice that ends at a free size, or at the table's end
        self._largest_of: dict[Size, frozenset[Size]] = {}  # of free sizes that were broadcast together
        self.origins: dict[Size, tuple[ir.Value, int]] = {}  # the first value and axis to have each size
        for value in self._facts.inputs:
            if (shape := self._facts.shape(value)) is not None:
                named = [Size(1, (f"input {dim}",)) if is_size_name(dim) else None for dim in shape]
                self._note(
                    value, tuple(a or self._fixed_or_new(b) for a, b in zip(named, shape, strict=True))
                )
        for node in model.graph:
            self.visit(node)

    def shape(self, value: ir.Value | None) -> Dims | None:
        if value is not None and value not in self._shapes and value.const_value is not None:
            return tuple(map(Size, value.const_value.shape.numpy()))
        return None if value is None else self._shapes.get(value)

    def contents(self, value: ir.Value | None) -> list[Size] | None:
        """The elements of a small tensor of whole numbers."""
        array = self._array(value)
        return None if array is None else list(array.flat)

    def agree(self, size: Size, other: Size) -> bool:
        """Whether they are equal whenever they can be broadcast together."""
        return size == other or self._cut_from.get(size) == other

    def visit(self, node: ir.Node) -> None:
        """Takes note of a node whose operands are known."""
        try:
            shapes = self._result_shapes(node)
        except (IndexError, ValueError):  # the node cannot run, which the engine will explain
            shapes = []
        for value, shape in itertools.zip_longest(node.outputs, shapes[: len(node.outputs)]):
            if shape is None and (known := self._facts.shape(value)) is not None:
                shape = tuple(map(self._fixed_or_new, known))
            if shape is not None:
                self._note(value, shape)
        try:
            if (array := self._result_contents(node)) is not None and None not in array:
                self._contents[node.outputs[0]] = array
        except (IndexError, ValueError):
            pass

    def _note(self, value: ir.Value, shape: Dims) -> None:
        self._shapes[value] = shape
        for axis, size in enumerate(shape):
            self.origins.setdefault(size, (value, axis))

    def _fixed_or_new(self, size: int | str | None = None) -> Size:
        return Size(size) if isinstance(size, int) else Size(1, (f"size {next(self._serial)}",))

    def _array(self, value: ir.Value | None) -> Array | None:
        tensor = None if value is None else value.const_value
        if tensor is not None and tensor.size <= _LONGEST and (known := constant(value)) is not None:
            return _each(lambda number: Size(int(number)), known) if known.dtype.kind in "biu" else None
        return None if value is None else self._contents.get(value)

    def _result_shapes(self, node: ir.Node) -> list[Dims]:
        op, number = op_of(node), node.attributes.get_int
        shapes = [shape for value in operands(node) if (shape := self.shape(value)) is not None]
        given = self.contents(operand(node, 0 if op == "ConstantOfShape" else 1))
        if op == "ConstantOfShape" and given is not None:
            return [tuple(given)]
        if not shapes or len(shapes) < len(operands(node)):
            return []
        first, rank = shapes[0], len(shapes[0])
        if op in _SAME_SHAPE:
            return [first]
        if op in ELEMENTWISE and "uantize" not in op:
            return [self._broadcast(*shapes)]
        match op:
            case "Shape":
                return [(Size(len(first[number("start", 0) : number("end", rank)])),)]
            case "Transpose":
                return [tuple(first[axis] for axis in node.attributes.get_ints("perm", range(rank)[::-1]))]
            case "MatMul" if min(map(len, shapes)) > 1:
                return [(*self._broadcast(first[:-2], shapes[1][:-2]), first[-2], shapes[1][-1])]
            case "Attention" if rank == 4:
                return [(*first[:-1], shapes[2][-1])]
            case "Gemm" if rank == 2:
                return [(first[number("transA", 0)], shapes[1][1 - number("transB", 0)])]
            case "Conv":
                rest = [self._facts.size(node.outputs[0], axis) for axis in range(2, rank)]
                return [(first[0], shapes[1][0], *map(self._fixed_or_new, rest))]
            case "Resize" if "axes" not in node.attributes and (sizes := self.contents(operand(node, 3))):
                stretches = node.attributes.get_string("keep_aspect_ratio_policy", "stretch") == "stretch"
                return [tuple(sizes)] if stretches else []
            case "Reshape" if given is not None:
                return [self._reshaped(first, given, copies_zero=not number("allowzero"))]
            case "Expand" if given is not None:
                return [self._broadcast(first, tuple(given))]
            case "Flatten":
                return [(product(first[: number("axis", 1)]), product(first[number("axis", 1) :]))]
            case "Unsqueeze" if axes := integers(node, "axes", 1):
                rank, rest_of = rank + len(axes), iter(first)
                return [tuple(ONE if {a, a - rank} & {*axes} else next(rest_of) for a in range(rank))]
            case "Squeeze" if axes := integers(node, "axes", 1):
                return [tuple(size for a, size in enumerate(first) if not {a, a - rank} & {*axes})]
            case "Squeeze" if len(shapes) == 1 and all(size.fixed for size in first):
                return [tuple(size for size in first if size != ONE)]
            case "ReduceMax" | "ReduceMean" if number("keepdims", 1) and (axes := integers(node, "axes", 1)):
                return [tuple(ONE if {a, a - rank} & {*axes} else size for a, size in enumerate(first))]
            case "Gather":
                axis = range(rank)[number("axis", 0)]
                return [(*first[:axis], *shapes[1], *first[axis + 1 :])]
            case "GatherElements":
                return [shapes[1]]
            case "GatherND" if not number("batch_dims") and (depth := shapes[1][-1].fixed):
                return [(*shapes[1][:-1], *first[depth:])]
            case "Concat":
                lengths = [shape[number("axis", 0)].fixed for shape in shapes]
                total = None if None in lengths else sum(length or 0 for length in lengths)
                return [_with(first, number("axis", 0), self._fixed_or_new(total))]
            case "Split" if whole := first[number("axis", 0)].fixed:
                count = len(node.outputs)
                even = [whole // count] * count if len(shapes) == 1 and not whole % count else []
                parts = integers(node, "split", 1) or even
                return [_with(first, number("axis", 0), Size(part)) for part in parts]
            case "Range" if given and [self.contents(node.inputs[at]) for at in (0, 2)] == [[ZERO], [ONE]]:
                return [tuple(given)] if given[0].number > 0 else []
            case "Slice" if (cuts := self.cuts(node)) is not None:
                for axis, start, end in cuts:
                    first = _with(first, axis, self._sliced(first[axis], start, end))
                return [first]
        return []

    def cuts(self, node: ir.Node) -> list[tuple[int, Size, Size]] | None:
        """The axis, start and end of each cut of a Slice whose steps are 1."""
        starts, ends = self.contents(operand(node, 1)), self.contents(operand(node, 2))
        if starts is None or ends is None:
            return None
        axes = integers(node, "axes", 3) if operand(node, 3) else list(range(len(starts)))
        if axes is None or (operand(node, 4) and set(integers(node, "steps", 4) or ()) != {1}):
            return None
        return list(zip(axes, starts, ends, strict=True))

    def _sliced(self, whole: Size, start: Size, end: Size) -> Size:
        if start == ZERO and (end == whole or (end.fixed or 0) >= _TO_THE_END):
            return whole
        if not (whole.free or start.free or end.free):
            return Size(len(range(whole.number)[start.number : end.number]))
        size = self._fixed_or_new()
        if start == ZERO and end.number > 0 and (whole.fixed or 0) > 1:
            self._cut_from[size] = end
        return size

    def _reshaped(self, shape: Dims, target: list[Size], *, copies_zero: bool) -> Dims:
        dims = [shape[axis] if size == ZERO and copies_zero else size for axis, size in enumerate(target)]
        rest = product(shape).over(product(size for size in dims if size.number >= 0))
        return tuple(size if size.number >= 0 else rest or self._fixed_or_new() for size in dims)

    def _broadcast(self, *shapes: Dims) -> Dims:
        columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=ONE)
        return tuple(self._largest(set(column) - {ONE}) for column in columns)[::-1]

    def _largest(self, sizes: set[Size]) -> Size:
        if fixed := [size for size in sizes if not size.free]:
            return fixed[0]
        parts = frozenset(part for size in sizes for part in self._largest_of.get(size, [size]))
        parts -= {part for part in parts if self._cut_from.get(part) in parts}
        if len(parts) < 2:
            return next(iter(parts), ONE)
        size = Size(1, (f"largest of {sorted(map(repr, parts))}",))
        self._largest_of[size] = parts
        return size

    def _result_contents(self, node: ir.Node) -> Array | None:
        op, number = op_of(node), node.attributes.get_int
        if op == "Shape" and (shape := self.shape(node.inputs[0])) is not None:
            return np.array(shape[number("start", 0) : number("end", len(shape))], object)
        arrays = [array for value in operands(node) if (array := self._array(value)) is not None]
        if not arrays or len(arrays) < len(operands(node)) or (shape := self.shape(node.outputs[0])) is None:
            return None
        if (count := product(shape)).free or count.number > _LONGEST:
            return None
        first, dims = arrays[0], [size.number for size in shape]
        if op in _REGROUPING or (op == "Cast" and number("to") == ir.DataType.INT64):
            return first.reshape(dims)
        match op:
            case "Concat":
                return np.concatenate(arrays, number("axis", 0))
            case "Gather" if (indices := constant(node.inputs[1])) is not None:
                return np.array(first.take(indices, number("axis", 0)), object)
            case "Slice" if first.ndim == 1 and (cuts := self.cuts(node)):
                _, start, end = cuts[0]
                return None if start.free or end.free else first[start.number : end.number]
            case "ConstantOfShape" if (fill := node.attributes.get_tensor("value")) is not None:
                return np.full(dims, Size(int(fill.numpy().item()))) if fill.dtype.is_integer() else None
            case "Where":
                return _each(lambda chosen, a, b: b if chosen == ZERO else a, *arrays)
            case "Add" | "Div" | "Equal" | "Mod" | "Mul" | "Sub":
                return _each(lambda a, b: _combined(op, a, b), *arrays)
        return None


def _combined(op: str, a: Size, b: Size) -> Size | None:
    fixed = not (a.free or b.free)
    match op:
        case "Mul":
            return a * b
        case "Div":
            return Size(a.number // b.number) if fixed and a.number >= 0 and b.number > 0 else a.over(b)
        case "Mod":
            return Size(a.number % b.number) if fixed and a.number >= 0 and b.number > 0 else None
        case "Equal":
            return Size(int(a == b)) if fixed or a == b or a.number * b.number < 0 else None
    return Size(a.number + (b.number if op == "Add" else -b.number)) if fixed else None


def _each(function: Any, *arrays: Array) -> Array:
    return np.array(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def _with(shape: Dims, axis: int, size: Size) -> Dims:
    dims = list(shape)
    dims[axis] = size
    return tuple(dims)
