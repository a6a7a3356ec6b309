"""How large integers may get on an engine that narrows wide types without saying so.

OpenVINO stores int64 as int32, runs fp64 as fp32, takes some integer ops through fp32 (which ones depends on
its fusions, so all are assumed to), saturates where other engines wrap around, and rounds some quotients.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import onnx_ir as ir

from narrowcast.errors import Refused
from narrowcast.graph import spans
from narrowcast.graph.facts import Facts
from narrowcast.graph.indices import input_bounds, integer_range
from narrowcast.graph.intervals import Intervals
from narrowcast.graph.spans import INF, Origin, Span
from narrowcast.graph.walk import describe, inlined, op_name, subgraphs

STORED = 2**31 - 1  # the largest magnitude that survives a copy
COMPUTED = 2**24  # and that survives arithmetic
# Requests are not limited in size, so two things are assumed: that one sum, search or loop covers at most
# FREE_COUNT elements, and that arithmetic on sizes alone gives sizes if it does so at NOMINAL_SIZE.
FREE_COUNT = 2**20
NOMINAL_SIZE = 16

_CONVERTING = frozenset({"Cast", "CastLike", "DequantizeLinear"})
_SATURATING = frozenset({"Clip", "Max", "Min"})  # a constant that is out of range still bounds nothing
_UNMERGED = frozenset({"Concat", "CumSum", "Gather", "Range", "Shape", "Size"})
_ON_SIZES = frozenset({"Div", "Log", "Pow", "Reciprocal", "ReduceProd"})


class _Fault(NamedTuple):
    node: ir.Node
    problem: str
    sources: int


def inexact_nodes(facts: Facts) -> dict[ir.Node, str]:
    """The nodes that no limit on the inputs would make exact, each with its problem."""
    ranges = _Narrowed(facts)
    return {fault.node: fault.problem for fault in reversed(ranges.faults([1] * len(ranges.limited)))}


def exact_limits(model: ir.Model, elsewhere: Collection[ir.Node] = ()) -> dict[str, int]:
    """The largest magnitude of each integer input for which every result is exact.

    Leaves out the inputs that their type or their index bounds confine enough, and those that reach only the
    nodes `elsewhere`, which another engine runs. Raises Refused, naming the node, if no limit would do.
    """
    ranges = _Narrowed(Facts(inlined(model)), elsewhere)
    limited = ranges.limited
    if fault := next(iter(ranges.faults([1] * len(limited))), None):
        raise Refused(f"{describe(fault.node)} {fault.problem}")

    # Inputs that meet in an op share a limit. The groups are independent, so one pass tries a limit for each.
    groups = _merged(fault.sources for fault in ranges.faults([STORED] * len(limited)))
    search = dict.fromkeys(groups, (1, STORED))

    def limits(chosen: Mapping[int, int]) -> list[int]:
        return [
            next((limit for group, limit in chosen.items() if group >> bit & 1), STORED)
            for bit in range(len(limited))
        ]

    while any(bad - good > 1 for good, bad in search.values()):
        middles = {group: (good + bad) // 2 for group, (good, bad) in search.items()}
        failed = 0
        for fault in ranges.faults(limits(middles)):
            failed |= fault.sources
        search = {
            group: (good, middles[group]) if failed & group else (middles[group], bad)
            for group, (good, bad) in search.items()
        }
    found = limits({group: good for group, (good, _) in search.items()})
    return {value.name or "": limit for value, limit in zip(limited, found, strict=True)}


def _merged(masks: Iterator[int]) -> list[int]:
    groups: list[int] = []
    for mask in set(masks):
        joined = mask | sum(group for group in groups if group & mask)
        groups = [*(group for group in groups if not group & mask), joined]
    return groups


class _Narrowed(Intervals):
    """Follows the true values, and notes each place where the engine's would differ."""

    free_count = FREE_COUNT

    def __init__(self, facts: Facts, elsewhere: Collection[ir.Node] = ()) -> None:
        bounds = {bound.input: Span(bound.low, bound.high) for bound in input_bounds(facts)}
        confined = {value: bounds[value.name] for value in facts.inputs if value.name in bounds}
        super().__init__(facts, confined)
        self._elsewhere = {
            inner
            for node in elsewhere
            for inner in (node, *(inner for body in subgraphs(node) for inner in body.all_nodes()))
        }
        felt: set[ir.Value | None] = set()
        for node in reversed(list(facts.model.graph.all_nodes())):
            if node not in self._elsewhere or not felt.isdisjoint(node.outputs):
                felt.update(node.inputs, *(inner.inputs for body in subgraphs(node) for inner in body))
        if not elsewhere:
            felt.update(facts.inputs)  # the engine carries even those that it only hands back
        self.limited = [
            value
            for value in facts.inputs
            if value in felt
            and value not in confined
            and (integer_range(facts.dtype(value)) or (0, 0))[1] >= STORED
        ]
        self._nodes = list(facts.model.graph)
        self._faults: list[_Fault] = []
        self._reduced: set[ir.Value | None] = set()

    def faults(self, limits: list[int]) -> list[_Fault]:
        """After the first call, only those that the limits have a say in."""
        for bit, (value, limit) in enumerate(zip(self.limited, limits, strict=True)):
            self.spans[value] = Span(max(-limit, self.whole_type(value).low), limit, Origin.REQUEST, 1 << bit)
        self._faults = []
        self.run(self._nodes)
        for value in self.facts.model.graph.outputs:
            too_large = integer_range(self.facts.dtype(value)) and self[value].magnitude > STORED
            if too_large and (producer := value.producer()) is not None:
                self._fault(
                    producer, f"gives the output {value.name!r}, which needs over 32 bits", self[value]
                )
        self._nodes = [
            node
            for node in self._nodes
            if subgraphs(node) or any(self[value].sources for value in node.inputs)
        ]
        return self._faults

    def size(self) -> Span:
        return Span(0, NOMINAL_SIZE, Origin.SIZE)

    def operands(self, node: ir.Node) -> list[Span]:
        found = super().operands(node)
        if op_name(node) in spans.COPYING or all(span.origin < Origin.REQUEST for span in found):
            return found
        return [_full_size(span) if span.origin == Origin.SIZE else span for span in found]

    def settle(self, node: ir.Node, value: ir.Value, span: Span) -> Span:
        op, operands = op_name(node), self.operands(node)
        span = _rescaled(op, value, span, operands)
        at_run_time = span.origin > Origin.CONSTANT
        for position, (source, operand) in enumerate(zip(node.inputs, operands, strict=True)):
            if source is not None:
                self._check(node, source, operand, _operand_limit(node, position, operand, span), at_run_time)
        self._check(node, value, span, _result_limit(node, span), at_run_time)

        dtype = self.facts.dtype(value)
        if dtype is None or (limits := integer_range(dtype)) is None:
            # Once no limit can bound a float, later passes need not follow it.
            hopeless = any(operand.magnitude == INF and not operand.sources for operand in operands)
            return span._replace(sources=0) if hopeless and span[:2] == spans.UNBOUNDED else span
        if not span.within(*limits):
            self._fault(node, f"may wrap around in {dtype.name.lower()}, where the engine saturates", span)
        if op in ("Div", "Mod") and operands[1].origin == Origin.REQUEST and operands[1].holds(0):
            self._fault(node, "may divide an integer by zero, which the engine lets pass", operands[1])
        # The engine merges a reduction with the elementwise ops after it, and keeps fractions between them.
        merged = op not in _UNMERGED and not self._reduced.isdisjoint(node.inputs)
        if merged or op.startswith(("Reduce", "MatMul")):
            self._reduced.add(value)
        if op == "Div" and at_run_time and (merged or dtype.bitwidth == 8):
            self._fault(node, "divides integers where the engine rounds instead of truncating", span)
        return span

    def _check(self, node: ir.Node, value: ir.Value, span: Span, largest: float, at_run_time: bool) -> None:
        dtype = self.facts.dtype(value)
        if dtype == ir.DataType.STRING:
            self._fault(node, "handles strings, which the engine does not", span)
        elif dtype == ir.DataType.DOUBLE and at_run_time:
            self._fault(node, "is in fp64, which the engine would run as fp32", span)
        elif integer_range(dtype) and span.magnitude > largest:
            reach = "have no bound" if span.magnitude >= 2**63 - 1 else f"may reach {int(span.magnitude):,}"
            self._fault(node, f"has integers that {reach}; the engine is exact up to {int(largest):,}", span)

    def _fault(self, node: ir.Node, problem: str, span: Span) -> None:
        if node not in self._elsewhere:
            self._faults.append(_Fault(node, problem, span.sources))


def _rescaled(op: str, value: ir.Value, span: Span, operands: list[Span]) -> Span:
    """The span of a result, where plain interval arithmetic misjudges sizes or accumulators."""
    if op in _ON_SIZES and span.origin == Origin.SIZE and span.magnitude == INF:
        largest = max(NOMINAL_SIZE, *(operand.magnitude for operand in operands))
        return span._replace(low=-largest, high=largest)
    if op in ("ConvInteger", "MatMulInteger") and _only_scaled(value):
        return span._replace(low=-COMPUTED // 2, high=COMPUTED // 2)  # its rounding is float rounding
    copied = operands[spans.COPYING.get(op, slice(0))]
    if span.origin == Origin.REQUEST and any(operand.origin == Origin.SIZE for operand in copied):
        return _full_size(span)
    return span


def _result_limit(node: ir.Node, result: Span) -> float:
    op = op_name(node)
    if op in spans.COPYING or op in ("Shape", "Size") or subgraphs(node):
        return INF  # judged where it is used
    if op in _CONVERTING:
        return INF if result.origin == Origin.CONSTANT else STORED  # constants are folded first
    return COMPUTED if result.origin == Origin.REQUEST else STORED  # arithmetic on sizes stays in int32


def _operand_limit(node: ir.Node, position: int, operand: Span, result: Span) -> float:
    op = op_name(node)
    # Slice and Loop take the ends of int64 for "no limit", and the engine keeps that meaning.
    passed_on = op in ("Concat", "Slice") or (position == 0 and (op in spans.COPYING or op == "Loop"))
    if passed_on and operand.origin < Origin.REQUEST:
        return INF
    if op in _SATURATING and operand.origin == Origin.CONSTANT and operand.low == operand.high:
        return INF
    limit = _result_limit(node, result)
    return limit if op in _CONVERTING else min(limit, STORED)


def _full_size(span: Span) -> Span:
    """A size at its real scale, for where it meets a request's values."""
    return span._replace(
        low=span.low if span.low >= 0 else min(span.low, -FREE_COUNT), high=max(span.high, FREE_COUNT)
    )


def _only_scaled(value: ir.Value, *, biased: bool = False) -> bool:
    """Whether an integer accumulator, perhaps with a bias added, is used only as a float."""

    def scales(node: ir.Node) -> bool:
        if op_name(node) == "Add" and not biased:
            return _only_scaled(node.outputs[0], biased=True)
        to = node.attributes.get_int("to", ir.DataType.FLOAT)
        return op_name(node) in ("Cast", "DequantizeLinear") and ir.DataType(to).is_floating_point()

    return not value.is_graph_output() and all(map(scales, value.consumers()))
