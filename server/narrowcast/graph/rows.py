"""Follows the rows of a batch through a graph, to show that no op lets one affect another.

It reads the shapes of two runs that differ only in batch size. Every tensor that depends on the inputs'
values must have exactly one axis that grows with the batch, and no op may work along it. Unlike an
experiment, this also finds a dependence that only rare values bring out.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, IntEnum

import numpy as np
import onnx_ir as ir

from narrowcast.graph.axes import AXES_BY_OPERAND, REGROUPING, SELECTING, is_bare_squeeze, worked_axes
from narrowcast.graph.facts import Facts
from narrowcast.graph.walk import RANDOM, describe, op_name, subgraphs
from narrowcast.tensors import Array

BATCH_SIZES = (2, 3)
BATCH = "narrowcast.batch"  # the name that the caller gives axis 0 of every input

Dims = tuple[int, ...]
# Operands that only set the result's shape, so that the batch size may go into them.
_SHAPE_OPERANDS = {"ConstantOfShape": 0, "Expand": 1, "Reshape": 1, "Resize": 3, "Tile": 1, "CastLike": 1}


class Coupled(Exception):
    """Rows may affect each other. The message says where."""


class Reach(IntEnum):
    """Which sizes of the inputs' other free axes a proof speaks for, beside those of its own runs."""

    NONE = 0
    # A split by a fixed number may suit these sizes by chance. It suits all if it also suits the next ones,
    # which have no factor in common with them.
    WITH_THE_NEXT = 1
    ALL = 2  # that are 1 where its own are, and above 1 elsewhere


class _Kind(Enum):
    FIXED = "the same whatever the batch"
    SIZES = "sizes from a shape, or their products, with the batch size in some"
    COUNT = "computed from the batch size or from places in the batch"


@dataclass(frozen=True)
class _Rows:
    """Place i along `axis` belongs to row (i // run) % batch size."""

    axis: int
    run: int


_State = _Kind | _Rows


def request_values(facts: Facts) -> tuple[set[ir.Value], set[ir.Value]]:
    """The values that depend on what the inputs hold; and those that follow from shapes or name axes."""
    held, sized = set(facts.inputs), set[ir.Value]()

    def visit(graph: ir.Graph) -> None:
        for node in graph:
            reads = {value for value in node.inputs if value is not None}
            for body in subgraphs(node):
                visit(body)
                reads.update(body.outputs, *(inner.outputs for inner in body))
            if not reads.isdisjoint(held) and op_name(node) not in ("Shape", "Size"):
                held.update(node.outputs)
                if op_name(node) in AXES_BY_OPERAND:
                    sized.update(value for value in reads - held if facts.tensor(value) is None)
            elif not (reads.isdisjoint(held) and reads.isdisjoint(sized)):
                sized.update(node.outputs)

    visit(facts.model.graph)
    return held, sized


class RowTracker:
    """Takes both runs' shapes of the main graph's request values, and the contents of the sized ones."""

    def __init__(
        self, facts: Facts, shapes: Mapping[ir.Value, list[Dims]], arrays: Mapping[ir.Value, list[Array]]
    ) -> None:
        self._facts, self._observed = facts, shapes
        self._arrays: dict[ir.Value | None, list[Array]] = dict(arrays.items())
        self._held, self._sized = request_values(facts)
        self._states: dict[ir.Value, _State] = dict.fromkeys(facts.inputs, _Rows(0, 1))
        self._visited: set[ir.Graph] = set()
        self._input_dims = {dim for value in facts.inputs for dim in facts.shape(value) or ()} - {None}
        self._reach = Reach.ALL

    def check(self) -> Reach:
        """Raises Coupled."""
        graph = self._facts.model.graph
        for node in graph.all_nodes():
            if op_name(node) in RANDOM:
                raise Coupled(f"{describe(node)} draws random numbers")
        self._visit(graph)
        for value in graph.outputs:
            state = self._state(value)
            if not isinstance(state, _Rows) or state.axis or self._shapes(value)[0][0] != BATCH_SIZES[0]:
                raise Coupled(f"output {value.name!r} does not have one row for each input row")
        return self._reach

    def _state(self, value: ir.Value | None) -> _State:
        return self._states.get(value, _Kind.FIXED) if value is not None else _Kind.FIXED

    def _visit(self, graph: ir.Graph) -> None:
        for node in graph:
            for index, value in enumerate(node.outputs):
                if value in self._held or value in self._sized:
                    if not value.uses() and not value.is_graph_output():
                        continue
                    try:
                        self._states[value] = self._result(node, index)
                    except Coupled:
                        if value in self._held:
                            raise
                        self._states[value] = _Kind.COUNT  # harmless unless it meets a request's values

    def _result(self, node: ir.Node, index: int) -> _State:
        op, value = op_name(node), node.outputs[index]
        if subgraphs(node):
            return self._branches(node, index)
        states = [self._state(operand) for operand in node.inputs]
        if op in ("Shape", "Size"):
            if not isinstance(states[0], _Rows):
                return states[0] if states[0] is not _Kind.SIZES else _Kind.FIXED
            return self._selected(value) if op == "Shape" else _Kind.COUNT
        shaped = _SHAPE_OPERANDS.get(op, len(states))
        if shaped < len(states) and (op == "CastLike" or not isinstance(states[shaped], _Rows)):
            follows_batch = op != "CastLike" and states[shaped] is not _Kind.FIXED
            states[shaped] = _Kind.FIXED
            if follows_batch and all(state is _Kind.FIXED for state in states):
                return self._repeated(node)
        kinds = set(states)
        if kinds <= {_Kind.FIXED}:
            return _Kind.FIXED
        if (
            op in SELECTING
            and kinds <= {_Kind.FIXED, _Kind.SIZES}
            and (op == "Concat" or _Kind.SIZES not in states[1:])
        ):
            return self._selected(value)
        if kinds <= {_Kind.FIXED, _Kind.SIZES} and self._multiplies_sizes(node):
            return self._selected(value)
        if op in ("Gather", "GatherND") and isinstance(states[0], _Rows) and states[1] is _Kind.COUNT:
            return self._gathered(node, states[0])
        if kinds & {_Kind.SIZES, _Kind.COUNT}:
            raise Coupled(f"{describe(node)} uses the batch size, or a row's place in the batch")
        return self._carried(
            node, value, {i: state for i, state in enumerate(states) if isinstance(state, _Rows)}
        )

    def _selected(self, value: ir.Value) -> _State:
        seen = self._arrays.get(value)
        return _Kind.FIXED if seen and np.array_equal(seen[0], seen[1]) else _Kind.SIZES

    def _multiplies_sizes(self, node: ir.Node) -> bool:
        """Whether the result is again a number times a power of the batch size, which two runs pin down."""
        if op_name(node) != "Div":
            return op_name(node) in ("Mul", "ReduceProd")
        quotients = self._arrays.get(node.outputs[0])
        if (
            quotients is None
            or quotients[0].dtype.kind != "i"
            or (abs(quotients[0]) > abs(quotients[1])).any()
        ):
            return False
        a, b = (
            self._arrays[value] if value in self._arrays else [self._constant(value)] * 2
            for value in node.inputs
        )
        return all(y is not None and np.all(x == q * y) for x, y, q in zip(a, b, quotients, strict=True))

    def _constant(self, value: ir.Value | None) -> Array | None:
        if value in self._arrays and self._state(value) is _Kind.FIXED:
            return self._arrays[value][0]
        return self._facts.constant(value)

    def _repeated(self, node: ir.Node) -> _State:
        """A fixed tensor, stretched to a shape that holds the batch size."""
        if node.op_type not in ("ConstantOfShape", "Expand", "Tile"):
            raise Coupled(f"{describe(node)} uses the batch size")
        axis = self._batch_axis(node, node.outputs[0])
        run = self._shapes(node.outputs[0])[0][axis] // BATCH_SIZES[0]
        if node.op_type == "Tile" and run > 1:
            raise Coupled(f"{describe(node)} repeats several rows along the batch")
        return _Rows(axis, run)

    def _carried(self, node: ir.Node, value: ir.Value, rows: dict[int, _Rows]) -> _Rows:
        axis, after = self._batch_axis(node, value), self._shapes(value)[0]
        across = Coupled(f"{describe(node)} works across the rows of a batch")
        if op_name(node) in REGROUPING and list(rows) == [0]:
            # In memory a row's elements stay together in blocks of this length.
            block = rows[0].run * math.prod(self._shapes(node.inputs[0])[0][rows[0].axis + 1 :])
            run, rest = divmod(block, max(math.prod(after[axis + 1 :]), 1))
            if rest or not run or after[axis] % (run * BATCH_SIZES[0]):
                raise across
            self._reach = min(self._reach, self._regrouping_reach(node, rows[0].axis, axis))
            return _Rows(axis, run)
        if node.op_type in ("GatherElements", "ScatterElements", "Scatter") and len(rows) < 2:
            raise across  # a fixed operand would be read by the row's place
        for position, state in rows.items():
            before = self._shapes(node.inputs[position])[0]
            worked = worked_axes(node, position, len(before), self._facts.opset, self._constant)
            if state.axis in worked or before[state.axis] != after[axis]:
                raise across
        runs = {state.run for state in rows.values()}
        if len(runs) > 1:
            raise across
        return _Rows(axis, runs.pop())

    def _regrouping_reach(self, node: ir.Node, before: int, after: int) -> Reach:
        assert node.inputs[0] is not None
        shape = self._facts.shape(node.inputs[0]) or (None,)
        if is_bare_squeeze(node):  # a size that the graph computes may be 1 at any size of the inputs
            return (
                Reach.ALL if all(isinstance(n, int) or n in self._input_dims for n in shape) else Reach.NONE
            )
        if node.op_type != "Reshape" or (shape[0] == BATCH and all(isinstance(n, int) for n in shape[1:])):
            return Reach.ALL
        targets = self._arrays.get(node.inputs[1])
        names_the_batch = targets is not None and targets[0][0] != targets[1][0]
        return Reach.ALL if names_the_batch and not before and not after else Reach.WITH_THE_NEXT

    def _gathered(self, node: ir.Node, table: _Rows) -> _Rows:
        """A lookup by row number, as masks are built. Each row must read the same places of its own."""
        across = Coupled(f"{describe(node)} reads from other rows of the batch")
        indices = node.inputs[1]
        if indices not in self._arrays or node.attributes.get_int("batch_dims"):
            raise across
        axis = self._batch_axis(node, node.outputs[0])
        places = []
        for batch, shape, chosen in zip(
            BATCH_SIZES, self._shapes(node.inputs[0]), self._arrays[indices], strict=True
        ):
            numbers = np.arange(math.prod(shape)).reshape(shape)
            if node.op_type == "Gather":
                read = numbers.take(chosen, node.attributes.get_int("axis", 0))
            else:
                read = numbers[tuple(np.moveaxis(chosen, -1, 0))]
            read = np.moveaxis(read, axis, 0).reshape(batch, -1)
            block = table.run * math.prod(shape[table.axis + 1 :])
            if (read // block % batch != np.arange(batch)[:, np.newaxis]).any():
                raise across
            places += list(read // (block * batch) * block + read % block)
        if any(not np.array_equal(place, places[0]) for place in places):
            raise across
        self._reach = min(self._reach, Reach.WITH_THE_NEXT)
        return _Rows(axis, self._shapes(node.outputs[0])[0][axis] // BATCH_SIZES[0])

    def _branches(self, node: ir.Node, index: int) -> _State:
        bodies = subgraphs(node)
        if op_name(node) != "If":
            raise Coupled(f"rows cannot be followed through {describe(node)}")
        if self._state(node.inputs[0]) is not _Kind.FIXED:
            raise Coupled(f"{describe(node)} takes one branch for the whole batch")
        for body in bodies:
            if body not in self._visited:
                self._visited.add(body)
                self._visit(body)
        states = {self._state(body.outputs[index]) for body in bodies}
        if len(states) > 1:
            raise Coupled(f"the branches of {describe(node)} lay out their rows differently")
        return states.pop()

    def _shapes(self, value: ir.Value | None) -> list[Dims]:
        assert value is not None
        if value in self._observed:
            return self._observed[value]
        # Nothing can be observed inside a branch, so its shapes must follow from the inputs'.
        shape = self._facts.shape(value)
        if shape is None or not all(isinstance(dim, int) or dim in self._input_dims for dim in shape):
            raise Coupled(f"rows cannot be followed through {value.name!r}, whose shape is unknown")
        # A free size stands in as a prime, which no fixed size is likely to be taken for.
        return [
            tuple(dim if isinstance(dim, int) else batch if dim == BATCH else 1009 for dim in shape)
            for batch in BATCH_SIZES
        ]

    def _batch_axis(self, node: ir.Node, value: ir.Value) -> int:
        (small, large), (few, more) = self._shapes(value), BATCH_SIZES
        grown = [axis for axis, (a, b) in enumerate(zip(small, large, strict=False)) if a != b]
        if len(small) != len(large) or len(grown) != 1 or small[grown[0]] * more != large[grown[0]] * few:
            raise Coupled(f"{describe(node)} combines the rows of a batch")
        return grown[0]
