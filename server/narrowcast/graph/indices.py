"""Where a graph uses values as indices, and the bounds on its inputs that follow."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from narrowcast.graph.facts import Facts
from narrowcast.graph.walk import describe, op_name, operand
from narrowcast.tensors import IndexBound

RESHAPING = frozenset({"Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"})
_MAX_ORIGINS = 8  # keeps the work for each node constant


@dataclass(frozen=True)
class IndexUse:
    """Operand `position` of `node` selects along `axis` of `table`."""

    node: ir.Node
    position: int
    table: ir.Value
    axis: int
    negative: bool = True  # -n..-1 count from the end
    tuples: bool = False  # the last axis of the indices runs over the table's axes, from `axis` on
    length: bool = False  # it is a count, so n itself is in range
    always_checked: bool = True  # onnxruntime fails on any value out of range, whatever the other operands

    @property
    def indices(self) -> ir.Value:
        value = self.node.inputs[self.position]
        assert value is not None
        return value

    def ranges(self, facts: Facts) -> list[tuple[int, int]] | None:
        """The valid range on each axis that it selects along, if their sizes are fixed."""
        count = facts.size(self.indices, -1) if self.tuples else 1
        sizes = [facts.size(self.table, self.axis + step) for step in range(count or 0)]
        known = [size for size in sizes if size is not None]
        if not known or known != sizes:
            return None
        return [(-size if self.negative else 0, size if self.length else size - 1) for size in known]


def index_uses(node: ir.Node) -> Iterator[IndexUse]:
    def use(position: int, table: int, axis: int, **kind: bool) -> Iterator[IndexUse]:
        if operand(node, position) is not None and (value := operand(node, table)) is not None:
            yield IndexUse(node, position, value, axis, **kind)

    number = node.attributes.get_int
    match op_name(node):
        case "Gather" | "GatherElements" | "Scatter" | "ScatterElements":
            yield from use(1, 0, number("axis", 0))
        case "GatherND" | "ScatterND" | "com.microsoft.GatherND":
            yield from use(1, 0, number("batch_dims", 0), tuples=True)
        case "com.microsoft.GatherBlockQuantized":
            yield from use(1, 0, number("gather_axis", 0))
        case "com.microsoft.EmbedLayerNormalization":
            for position, table in ((0, 2), (1, 4), (8, 3)):
                yield from use(position, table, 0, negative=False)
        case "com.microsoft.QEmbedLayerNormalization":
            for position, table in ((0, 2), (1, 4)):
                yield from use(position, table, 0, negative=False)
        case "RotaryEmbedding":
            yield from use(3, 1, 0, negative=False, always_checked=False)
        case "com.microsoft.RotaryEmbedding":
            yield from use(1, 2, 0, negative=False, always_checked=False)
        case "RoiAlign":
            yield from use(2, 0, 0, negative=False)
        case "ReverseSequence":
            yield from use(1, 0, number("time_axis", 0), negative=False, length=True)
        case "GRU" | "LSTM" | "RNN":
            yield from use(4, 0, number("layout", 0), negative=False, length=True)
        case "NegativeLogLikelihoodLoss" | "SoftmaxCrossEntropyLoss":
            yield from use(1, 0, 1, always_checked=False)
        case "TopK":
            yield from use(1, 0, number("axis", -1), negative=False, length=True)


def integer_range(dtype: ir.DataType | None) -> tuple[int, int] | None:
    return (int(dtype.min), int(dtype.max)) if dtype is not None and dtype.is_integer() else None


def input_bounds(facts: Facts) -> tuple[IndexBound, ...]:
    """Bounds that only a request that is certain to fail can break.

    So each element of the input must reach a node that always runs, changed only by a constant offset.
    """
    origins = {value: {(value, 0)} for value in facts.inputs if integer_range(facts.dtype(value))}
    bounds: dict[ir.Value, IndexBound] = {}
    for node in _always_run(facts.model.graph):
        if carried := _carried(node, origins, facts):
            origins[node.outputs[0]] = carried
        for use in index_uses(node):
            if not use.always_checked or not (ranges := use.ranges(facts)):
                continue
            for source, offset in origins.get(use.indices, ()):
                low, high = min(low for low, _ in ranges) - offset, max(high for _, high in ranges) - offset
                where = node.name or describe(node)
                if old := bounds.get(source):
                    where = old.node if old.high <= high else where
                    low, high = max(low, old.low), min(high, old.high)
                bounds[source] = IndexBound(input=source.name or "", low=low, high=high, node=where)
    return tuple(bounds[value] for value in facts.inputs if value in bounds)


def _always_run(graph: ir.Graph) -> list[ir.Node]:
    """Leaves out what an engine may prune: unused results, and those read only by branches or for a shape."""
    needed = set(graph.outputs)
    nodes = []
    for node in reversed(graph):
        if needed.intersection(node.outputs) and op_name(node) not in ("Shape", "Size"):
            nodes.append(node)
            needed.update(value for value in node.inputs if value is not None)
    return nodes[::-1]


def _carried(
    node: ir.Node, origins: dict[ir.Value, set[tuple[ir.Value, int]]], facts: Facts
) -> set[tuple[ir.Value, int]]:
    """The inputs, each with an offset, whose every element is in the node's result."""
    held = [origins.get(value, set()) if value is not None else set() for value in node.inputs]
    if not any(held):
        return set()
    op = op_name(node)
    if op in RESHAPING:
        return held[0]
    if op == "Concat":
        joined = set().union(*held)
        return joined if len(joined) <= _MAX_ORIGINS else set()
    if op in ("Cast", "CastLike") and node.inputs[0] is not None:
        before, after = (integer_range(facts.dtype(value)) for value in (node.inputs[0], node.outputs[0]))
        return held[0] if before and after and after[0] <= before[0] and before[1] <= after[1] else set()
    if op in ("Add", "Sub"):
        side = 0 if held[0] or op == "Sub" else 1
        other = facts.constant(node.inputs[1 - side])
        # Narrower types wrap around at values that a request may well hold.
        if (
            other is not None
            and other.dtype.kind == "i"
            and other.itemsize >= 4
            and np.unique(other).size == 1
        ):
            step = int(other.flat[0]) * (-1 if op == "Sub" else 1)
            return {(source, offset + step) for source, offset in held[side] if abs(offset + step) < 1 << 30}
    return set()


def likely_ranges(facts: Facts) -> dict[str, tuple[int, int]]:
    """For each integer input that leads to a table, the rows of the smallest. Only a guess."""
    last_row: dict[ir.Value, int] = {}

    def lower(value: ir.Value | None, row: int) -> None:
        if value is not None and facts.dtype(value) != ir.DataType.BOOL:
            last_row[value] = min(row, last_row.get(value, row))

    for node in reversed(list(facts.model.graph.all_nodes())):
        uses = list(index_uses(node))
        for use in uses:
            if ranges := use.ranges(facts):
                lower(use.indices, min(high for _, high in ranges))
        rows = [last_row[value] for value in node.outputs if value in last_row]
        if rows and op_name(node) not in ("ArgMax", "ArgMin", "Mod", "Shape", "Size"):
            first_only = uses or op_name(node) in (*RESHAPING, "Expand", "Slice", "Tile")
            for value in node.inputs[:1] if first_only else node.inputs:
                lower(value, min(rows))
    return {value.name or "": (0, max(last_row[value], 0)) for value in facts.inputs if value in last_row}
