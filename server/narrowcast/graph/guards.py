"""Index checks, written into the graph for engines that make none of their own."""

import numpy as np
import onnx_ir as ir

from narrowcast.errors import Refused
from narrowcast.graph.facts import Facts
from narrowcast.graph.indices import IndexUse, index_uses, input_bounds
from narrowcast.graph.intervals import Intervals
from narrowcast.graph.spans import Origin, Span
from narrowcast.graph.walk import all_graphs, describe, inline_functions, op_name, operand, subgraphs

PREFIX = "narrowcast.guard"
_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64
# Operands that address memory in ways that no range on one axis describes.
_UNGUARDABLE = {"MaxUnpool": 1, "TensorScatter": 2}


def add_guards(model: ir.Model) -> dict[str, str]:
    """Adds a boolean output, false when an index is out of range, for each index that a request could break.

    Returns the message for each by output name. A wrong index is also replaced by 0 before its use, so that
    the run reaches its end. Assumes that Signature.bounds are checked first. Inlines local functions.
    """
    inline_functions(model)
    facts = Facts(model)
    bounds = {bound.input: Span(bound.low, bound.high) for bound in input_bounds(facts)}
    ranges = Intervals(facts, {value: bounds[value.name] for value in facts.inputs if value.name in bounds})
    ranges.run(model.graph)
    uses = []
    for node in model.graph.all_nodes():
        _check_guardable(node, ranges)
        uses += [use for use in index_uses(node) if not _is_safe(use, ranges)]
    if not uses:
        return {}
    inputs_behind = _inputs_behind(facts)
    messages = [_message(use, facts, inputs_behind) for use in uses]
    writer = _Writer(model, facts)
    guards = {}
    for use, message in zip(uses, messages, strict=True):
        guards[writer.guard(use)] = message
    return guards


def _check_guardable(node: ir.Node, ranges: Intervals) -> None:
    indices = operand(node, _UNGUARDABLE[node.op_type]) if op_name(node) in _UNGUARDABLE else None
    if indices is not None and ranges[indices].origin > Origin.CONSTANT:
        producer = indices.producer()
        if producer is None or op_name(producer) != "MaxPool":
            raise Refused(f"the indices of {describe(node)} cannot be checked, and this engine checks none")


def _is_safe(use: IndexUse, ranges: Intervals) -> bool:
    facts, span = ranges.facts, ranges[use.indices]
    if known := use.ranges(facts):
        return all(span.within(low, high) for low, high in known)
    # Reading one size from a shape: ranks do not vary where those of the inputs are fixed.
    producer = use.table.producer()
    reads_shape = producer is not None and op_name(producer) == "Shape" and span.origin == Origin.CONSTANT
    return reads_shape and all(value.shape is not None for value in facts.inputs)


def _inputs_behind(facts: Facts) -> dict[ir.Value, int]:
    """For each value, a bit for each input whose values or shape it depends on."""
    behind = {value: 1 << bit for bit, value in enumerate(facts.inputs)}

    def visit(graph: ir.Graph) -> None:
        for node in graph:
            mask = 0
            for value in node.inputs:
                mask |= behind.get(value, 0) if value else 0
            for body in subgraphs(node):
                behind.update(dict.fromkeys(body.inputs, mask))
                visit(body)
                for value in body.outputs:
                    mask |= behind.get(value, 0)
            behind.update(dict.fromkeys(node.outputs, mask))

    visit(facts.model.graph)
    return behind


def _message(use: IndexUse, facts: Facts, behind: dict[ir.Value, int]) -> str:
    def names(value: ir.Value) -> str:
        mask = behind.get(value, 0)
        return ", ".join(repr(source.name) for bit, source in enumerate(facts.inputs) if mask >> bit & 1)

    what = "the count" if use.length else "each index"
    if sources := names(use.indices):
        what += f" that comes from the values or shape of {sources}"
    elif (constant := facts.constant(use.indices)) is not None and constant.size == 1:
        what = f"the {'count' if use.length else 'index'} {constant.item()}"
    if known := use.ranges(facts):
        expected = "lie in " + ", ".join(f"{low}..{high}" for low, high in known)
    else:
        table = f"a tensor whose size follows {names(use.table)}" if names(use.table) else "its table"
        expected = f"fit within {'the axes' if use.tuples else f'axis {use.axis}'} of {table}"
    return f"index out of range at {describe(use.node)}: {what} must {expected}"


class _Writer:
    """Uses only ops that mean the same from opset 7 on."""

    def __init__(self, model: ir.Model, facts: Facts) -> None:
        self._main, self._facts = model.graph, facts
        self._owners = {body: node for node in model.graph.all_nodes() for body in subgraphs(node)}
        self._taken = {
            name
            for graph in all_graphs(model)
            for name in (*graph.initializers, *(v.name for v in graph.inputs), *(node.name for node in graph))
        } | {value.name for node in model.graph.all_nodes() for value in node.outputs}
        self._serial = 0
        self._pending: list[ir.Node] = []

    def guard(self, use: IndexUse) -> str:
        node, graph = use.node, use.node.graph
        assert graph is not None
        if self._facts.opset < 7:
            raise Refused(f"the indices of {describe(node)} cannot be checked in a model older than opset 7")
        valid = self._valid(use)
        # A constant needs to stay one, and the ops that take these are safe with any value.
        if self._facts.tensor(use.indices) is None or not (use.length or op_name(node) == "Gather"):
            node.replace_input_with(use.position, self._zeroed(use.indices, valid))
        wrong = self._total(self._op("Cast", self._op("Not", valid), to=_FLOAT))
        graph.insert_before(node, self._take())
        while graph is not self._main:
            owner = self._owners[graph]
            wrong = self._total(self._passed_out(wrong, graph, owner))
            graph = owner.graph
            assert graph is not None
            graph.insert_after(owner, self._take())
        verdict = self._op("Less", wrong, self._constant(0.5, _FLOAT))
        verdict.type, verdict.shape = ir.TensorType(ir.DataType.BOOL), ir.Shape([])
        graph.extend(self._take())
        graph.outputs.append(verdict)
        return verdict.name or ""

    def _valid(self, use: IndexUse) -> ir.Value:
        """True for each index that is in range."""
        kind = _INT64 if self._facts.opset >= 9 else _FLOAT  # Less took only floats before
        indices = self._op("Cast", use.indices, to=kind)
        if known := use.ranges(self._facts):
            sizes = [high + (not use.length) for _, high in known]
            size = self._constant(sizes if use.tuples else sizes[0], kind)
        else:
            axes = self._op("Gather", self._op("Shape", use.table), self._axes(use))
            size = self._op("Cast", axes, to=kind)
        zero = self._constant(0, kind)
        below = self._op("Less", indices, self._op("Sub", zero, size) if use.negative else zero)
        under = (
            self._op("Not", self._op("Less", size, indices))
            if use.length
            else self._op("Less", indices, size)
        )
        valid = self._op("And", self._op("Not", below), under)
        if (ignored := use.node.attributes.get_int("ignore_index")) is not None:
            valid = self._op("Or", valid, self._op("Equal", indices, self._constant(ignored, kind)))
        return valid

    def _axes(self, use: IndexUse) -> ir.Value:
        """The axes of the table that the indices select along."""
        if not use.tuples:
            return self._constant(use.axis, _INT64)
        if (count := self._facts.size(use.indices, -1)) is not None:
            return self._constant(list(range(use.axis, use.axis + count)), _INT64)
        count_now = self._op("Gather", self._op("Shape", use.indices), self._constant(-1, _INT64))
        first = self._constant(use.axis, _INT64)
        return self._op("Range", first, self._op("Add", first, count_now), self._constant(1, _INT64))

    def _zeroed(self, indices: ir.Value, valid: ir.Value) -> ir.Value:
        dtype = self._facts.dtype(indices)
        if dtype is None:
            raise Refused(f"the indices {indices.name!r} cannot be checked, since their type is unknown")
        if self._facts.opset < 9:
            return self._op("Mul", indices, self._op("Cast", valid, to=dtype))
        return self._op("Where", valid, indices, self._constant(0, dtype))

    def _passed_out(self, count: ir.Value, body: ir.Graph, owner: ir.Node) -> ir.Value:
        """Makes `count` a result of the node that owns `body`: of a loop, one for each turn."""
        if op_name(owner) not in ("If", "Loop", "Scan") or (
            owner.op_type == "Scan" and self._facts.opset < 9
        ):
            raise Refused(
                f"the indices inside {describe(owner)} cannot be checked, and this engine checks none"
            )
        for branch in subgraphs(owner):
            result = count if branch is body else self._constant(0, _FLOAT)
            result.type, result.shape = ir.TensorType(_FLOAT), ir.Shape([])
            branch.extend(self._take())
            branch.outputs.append(result)
        for name in owner.attributes.keys() & {"scan_output_axes", "scan_output_directions"}:
            owner.attributes[name] = ir.AttrInt64s(name, [*owner.attributes[name].as_ints(), 0])
        owner.resize_outputs(len(owner.outputs) + 1)
        owner.outputs[-1].name = self._name()
        return owner.outputs[-1]

    def _total(self, counts: ir.Value) -> ir.Value:
        return self._op(
            "ReduceSum", counts, keepdims=0
        )  # 0 for an empty tensor, where a minimum is undefined

    def _constant(self, value: float | list[int], dtype: ir.DataType) -> ir.Value:
        return self._op("Constant", value=ir.Tensor(np.array(value, dtype.numpy())))

    def _op(self, op: str, *inputs: ir.Value, **attributes: int | ir.TensorProtocol) -> ir.Value:
        node = ir.node(op, inputs, attributes, name=self._name())
        node.outputs[0].name = node.name
        self._pending.append(node)
        return node.outputs[0]

    def _take(self) -> list[ir.Node]:
        nodes, self._pending = self._pending, []
        return nodes

    def _name(self) -> str:
        self._serial += 1
        while f"{PREFIX}.{self._serial}" in self._taken:
            self._serial += 1
        return f"{PREFIX}.{self._serial}"
