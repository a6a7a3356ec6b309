"""Rebuilds a mask without its repeats, and without the parts of it that are the same for every request."""

from functools import cache

import onnx_ir as ir

from narrowcast.precision.edits import op_of
from narrowcast.precision.fusion.nodes import operands
from narrowcast.precision.fusion.sizes import ONE, ZERO
from narrowcast.precision.fusion.uniform import Uniform
from narrowcast.precision.fusion.views import View, behind, follow
from narrowcast.precision.fusion.writer import Writer

RANK = 4  # batch, heads, queries, keys
Layout = tuple[int | None, ...]  # for each of those, the axis of a value that lies there, from its end

# The ops that masks are computed with. Each broadcasts all of its operands together.
_BROADCASTING = ("Add", "And", "Cast", "Equal", "Greater", "Less", "Mul", "Neg", "Not", "Or", "Sub", "Where")


class Compactor:
    def __init__(self, writer: Writer) -> None:
        self._writer, self._sizes = writer, writer.sizes
        self._placed = cache(self._place)
        self._uniform = Uniform(writer.sizes)

    def __call__(self, value: ir.Value) -> ir.Value | None:
        """A scalar, or a tensor of four axes, that broadcasts to the same. None if its shape is unknown."""
        shape = self._sizes.shape(value)
        return None if shape is None or len(shape) > RANK else self._placed(value, tuple(range(-RANK, 0)))

    def _place(self, value: ir.Value, layout: Layout) -> ir.Value | None:
        if (number := self._uniform(value)) is not None:
            return self._writer.constant(number, number.dtype)
        node, shape = value.producer(), self._sizes.shape(value)
        if shape is None:
            return None
        layout = tuple(None if a is None or a < -len(shape) or shape[a] == ONE else a for a in layout)
        return (
            (node and self._through(node, layout))
            or self._from_source(value, layout)
            or self._as_it_is(value, len(shape), layout)
        )

    def _through(self, node: ir.Node, layout: Layout) -> ir.Value | None:
        op, given = op_of(node), operands(node)
        if op == "Expand":
            return self._placed(given[0], layout)
        if op == "And" and len(varying := [value for value in given if not self._uniform(value)]) == 1:
            return self._placed(varying[0], layout)
        if op not in _BROADCASTING:
            return None
        placed = [self._placed(value, layout) for value in given]
        return None if None in placed else self._writer.like(node, *placed)

    def _from_source(self, value: ir.Value, layout: Layout) -> ir.Value | None:
        """Skips nodes that only add, drop and repeat axes."""
        chain = behind(value)
        for start, source in enumerate(chain[:-1]):
            shape = self._sizes.shape(source)
            if shape is None or not (view := follow(View.plain(shape), chain[start + 1 :], self._sizes)):
                continue
            axes = {runs: at - len(shape) for at, runs in enumerate(View.plain(shape).axes) if runs}
            read = [() if axis is None else view.axes[axis] for axis in layout]
            if view.covers(shape) and all(r in axes or all(run.stride == ZERO for run in r) for r in read):
                return self._placed(source, tuple(map(axes.get, read)))
        return None

    def _as_it_is(self, value: ir.Value, rank: int, layout: Layout) -> ir.Value:
        if dropped := [axis for axis in range(rank) if axis - rank not in layout]:
            value = self._writer.add("Squeeze", value, axes=dropped)
        added = [place for place, axis in enumerate(layout) if axis is None]
        return self._writer.add("Unsqueeze", value, axes=added) if added else value
