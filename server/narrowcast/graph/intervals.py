"""The range of every value in a graph, in one pass over its nodes."""

import math
from collections.abc import Iterable, Mapping

import onnx_ir as ir

from narrowcast.graph import spans
from narrowcast.graph.facts import Facts
from narrowcast.graph.indices import integer_range
from narrowcast.graph.spans import INF, UNBOUNDED, Ends, Origin, Span, derive, hull
from narrowcast.graph.walk import RANDOM, op_name, operand, subgraphs

_ZERO = Span(0, 0, Origin.CONSTANT)
_SCANNED_ELEMENTS = 4096  # larger tensors of floats or bytes are weights, and not worth reading


class Intervals:
    """Holds for every request whose integer inputs lie in the given spans, whatever its sizes."""

    free_count: float = INF  # the most elements along free axes, and the most turns of a loop

    def __init__(self, facts: Facts, inputs: Mapping[ir.Value, Span]) -> None:
        self.facts = facts
        self.spans = {value: inputs.get(value) or self.whole_type(value) for value in facts.inputs}

    def __getitem__(self, value: ir.Value | None) -> Span:
        if value is None:
            return _ZERO
        if value not in self.spans:
            self.spans[value] = self._constant(value)
        return self.spans[value]

    def run(self, nodes: Iterable[ir.Node]) -> None:
        for node in nodes:
            if op_name(node) == "Constant":
                continue
            results = self._control(node) if subgraphs(node) else self._results(node)
            for value, span in zip(node.outputs, results, strict=True):
                self.spans[value] = self.settle(node, value, span)

    def operands(self, node: ir.Node) -> list[Span]:
        return [self[value] for value in node.inputs]

    def size(self) -> Span:
        """The size of an axis."""
        return Span(0, INF, Origin.SIZE)

    def settle(self, node: ir.Node, value: ir.Value, span: Span) -> Span:
        """What is left of a result once it is stored in its type."""
        limits = integer_range(self.facts.dtype(value))
        if limits is None:
            # An integer cast from a NaN could be anything, so nothing is promised of floats.
            return span if self.facts.dtype(value) == ir.DataType.BOOL else derive(UNBOUNDED, [span])
        return span if span.within(*limits) else derive(limits, [span])

    def whole_type(self, value: ir.Value, origin: Origin = Origin.REQUEST) -> Span:
        dtype = self.facts.dtype(value)
        low, high = (0, 1) if dtype == ir.DataType.BOOL else integer_range(dtype) or UNBOUNDED
        return Span(low, high, origin)

    def _constant(self, value: ir.Value) -> Span:
        tensor = self.facts.tensor(value)
        if tensor is None:
            return self.whole_type(value)
        wide_integers = tensor.dtype.is_integer() and tensor.dtype.bitwidth > 8
        if not wide_integers and (tensor.size > _SCANNED_ELEMENTS or tensor.dtype.numpy().kind not in "biuf"):
            return self.whole_type(value, Origin.CONSTANT)
        return _span_of(tensor)

    def _results(self, node: ir.Node) -> list[Span]:
        op, operands = op_name(node), self.operands(node)
        origin = Origin.REQUEST if op in RANDOM else derive((0, 0), operands).origin
        results = [self.whole_type(value, origin) for value in node.outputs]
        if op in ("Shape", "Size", "SequenceLength"):
            return [self.size()]
        if self.facts.dtype(node.outputs[0]) == ir.DataType.BOOL:
            return results
        if part := spans.COPYING.get(op) or spans.CHOOSING.get(op):
            sources = [self[value] for value in node.inputs[part]] if op in spans.COPYING else operands[part]
            chosen = derive(hull(*sources), sources)._replace(origin=origin)
            results = [chosen] * len(results) if op in spans.COPYING else [chosen, *results[1:]]
        elif (ends := self._computed(node, op, operands)) is not None:
            results[0] = derive(ends, operands)
        elif "Quantize" not in op and "QLinear" not in op:  # those saturate, by definition
            results[0] = Span(-INF, INF, origin)
        # The results that are places in the operand, or counts of its elements.
        places = {"ArgMax": 0, "ArgMin": 0, "TopK": 1}.get(op)
        if places is not None:
            axis = node.attributes.get_int("axis", -places)
            results[places] = Span(0, max(self._count(node.inputs[0], [axis]) - 1, 0), origin)
        elif (first := {"MaxPool": 1, "NonMaxSuppression": 0, "NonZero": 0, "Unique": 1}.get(op)) is not None:
            results[first:] = [Span(0, self._count(node.inputs[0], None), origin)] * (len(results) - first)
        return results

    def _computed(self, node: ir.Node, op: str, operands: list[Span]) -> Ends | None:
        whole = integer_range(self.facts.dtype(node.outputs[0])) is not None
        if rule := (spans.ELEMENTWISE_INTEGER if whole else spans.ELEMENTWISE).get(op):
            return rule(*operands)
        first = operands[0] if operands else _ZERO
        attributes = node.attributes
        match op:
            case "Cast" | "CastLike":
                finite = whole and first.magnitude < INF
                return (math.trunc(first.low), math.trunc(first.high)) if finite else first[:2]
            case "Clip":
                low, high = (
                    self[value][:2]
                    if (value := operand(node, position))
                    else (attributes.get_float(name, end),) * 2
                    for position, name, end in ((1, "min", -INF), (2, "max", INF))
                )
                return spans.clipped(first, (low[0], low[1]), (high[0], high[1]))
            case "ConstantOfShape":
                tensor = attributes.get_tensor("value")
                return (0, 0) if tensor is None else _span_of(tensor)[:2]
            case "Mod":
                return spans.remainder(
                    *operands, sign_of_dividend=bool(attributes.get_int("fmod")), whole=whole
                )
            case "Pow" if operands[1].low >= 0 and (whole or first.low >= 0):
                return spans.power(first, operands[1].high)
            case "EyeLike":
                return 0, 1
            case "Trilu":
                return hull(first, _ZERO)
            case "Pad" if whole:
                return hull(first, self[operand(node, 2)])
            case "Scatter" | "ScatterElements" | "ScatterND":
                if attributes.get_string("reduction", "none") in ("none", "min", "max"):
                    return hull(first, operands[2])
                if attributes.get_string("reduction") == "add":
                    added = Span(*spans.product(operands[2], Span(0, self._count(node.inputs[2], None))))
                    return spans.ELEMENTWISE["Add"](first, added)
            case "CumSum" | "ReduceSum" | "ReduceL1":
                terms = Span(0, first.magnitude) if op == "ReduceL1" else first
                return spans.product(terms, Span(0, self._count(node.inputs[0], self._axes(node))))
            case "ReduceProd":
                return spans.power(first, self._count(node.inputs[0], self._axes(node)))
            case "MatMul" if whole:
                return spans.product(
                    Span(*spans.product(*operands)), Span(0, self._count(node.inputs[0], [-1]))
                )
        return None

    def _axes(self, node: ir.Node) -> list[int] | None:
        axes = self.facts.constant(operand(node, 1))
        return list(node.attributes.get_ints("axes", []) if axes is None else axes.flat) or None

    def _count(self, value: ir.Value | None, axes: list[int] | None) -> float:
        """The most elements that `value` has along these axes, or along all."""
        shape = None if value is None else self.facts.shape(value)
        if value is None or shape is None:
            return self.free_count
        sizes = [self.facts.size(value, axis) for axis in (range(len(shape)) if axes is None else axes)]
        fixed = math.prod(size for size in sizes if size is not None)
        return max(fixed, self.free_count) if None in sizes else fixed

    def _control(self, node: ir.Node) -> list[Span]:
        op, bodies = op_name(node), subgraphs(node)
        for body in bodies:
            self.spans.update((value, self.whole_type(value)) for value in body.inputs)
        if op == "If":
            for body in bodies:
                self.run(body)
            branches = [[self[value] for value in body.outputs] for body in bodies]
            chooser = self[node.inputs[0]]
            return [derive(hull(*both), [*both, chooser]) for both in zip(*branches, strict=True)]
        if op not in ("Loop", "Scan") or len(bodies[0].inputs) != len(node.inputs):
            for body in bodies:
                self.run(body)
            return [self.whole_type(value) for value in node.outputs]
        body = bodies[0]
        skipped = 2 if op == "Loop" else 0  # the count of turns, and the condition
        states = len(node.inputs) - skipped - node.attributes.get_int("num_scan_inputs", 0)
        given, taken, returned = node.inputs[skipped:], body.inputs[skipped:], body.outputs[skipped // 2 :]
        if op == "Loop":
            self.spans[body.inputs[0]] = self.size()
        for index, (start, value) in enumerate(zip(given, taken, strict=True)):
            state = self._state(self[start], value, returned[index]) if index < states else self[start]
            self.spans[value] = self.settle(node, value, state)
        self.run(body)
        ends = [[self[value], *([self[given[i]]] if i < states else [])] for i, value in enumerate(returned)]
        return [derive(hull(*both), both)._replace(origin=Origin.REQUEST) for both in ends]

    def _state(self, start: Span, value: ir.Value, returned: ir.Value) -> Span:
        """A value carried round a loop: unchanged, a counter, or else anything."""
        node = returned.producer()
        while node is not None and op_name(node) == "Identity" and node.inputs[0] is not None:
            returned = node.inputs[0]
            node = returned.producer()
        if returned is value:
            return start
        if node is not None and op_name(node) in ("Add", "Sub") and node.inputs[0] is value:
            step = node.inputs[1]
            if step is not None and self.facts.tensor(step) is not None:
                total = Span(*spans.product(self[step], Span(0, self.free_count)))
                return derive(spans.ELEMENTWISE[node.op_type](start, total), [start, total])
        return self.whole_type(value)


def _span_of(tensor: ir.TensorProtocol) -> Span:
    array = tensor.numpy()
    ends = (array.min().item(), array.max().item()) if array.size else (0, 0)
    return derive(ends, [])
