"""Cuts a graph into parts that run in turn: on OpenVINO where that is safe, and otherwise on onnxruntime.

Each node runs at the earliest turn of its engine. Constants and arithmetic on shapes belong to no turn: each
part that needs them has its own copy, so the shapes in an OpenVINO part follow from those of its inputs.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from narrowcast.engines.layers import is_heavy
from narrowcast.engines.ov_staging.safe_ops import CARRIED, objection
from narrowcast.errors import Refused
from narrowcast.graph.facts import Facts
from narrowcast.graph.integers import inexact_nodes
from narrowcast.graph.walk import describe, subgraphs

_LAST_TURN = 16  # each part has threads and caches of its own, so onnxruntime takes all that is left by then
_DOMAIN = "narrowcast"


@dataclass(frozen=True)
class Piece:
    model: ir.Model
    on_openvino: bool


class Turns:
    """Even turns are onnxruntime's, and odd ones OpenVINO's. Refused if OpenVINO would gain nothing."""

    def __init__(self, facts: Facts) -> None:
        self._facts, self._graph = facts, facts.model.graph
        if optional := next(iter(facts.optional), None):
            raise Refused(f"openvino would ignore the optional input {optional.name!r}")
        self._floating: set[ir.Value] = set(self._graph.initializers.values())
        self._reasons = self._objections()
        self._turns: dict[ir.Node, int] = {}
        self.elsewhere = set(self._reasons)  # the nodes that onnxruntime runs
        ports = (*self._graph.inputs, *self._graph.outputs)
        self._odd_ports = [port for port in ports if not self._carried(port)]
        self.whole = not self._reasons and not self._odd_ports
        if not self.whole:
            self._settle()

    def pieces(self) -> list[Piece]:
        """In the order in which they run. A graph that is whole is its own only piece."""
        if self.whole:
            return [Piece(self._facts.model, on_openvino=True)]
        last = max(self._turns.values())
        wanted: dict[int, dict[ir.Value, None]] = defaultdict(dict)
        for value in self._graph.outputs:  # those that no turn makes are left to onnxruntime
            wanted[self._turns.get(value.producer(), last + last % 2)][value] = None  # type: ignore[arg-type]
        pieces = []
        for turn in range(_LAST_TURN, -1, -1):
            if results := list(wanted[turn]):
                nodes, given = self._behind(results, turn)
                for value in given:
                    if (producer := value.producer()) is not None:
                        wanted[self._turns[producer]][value] = None
                pieces.append(Piece(self._cut(nodes, given, results), on_openvino=turn % 2 == 1))
        return pieces[::-1]

    def _carried(self, value: ir.Value) -> bool:
        return self._facts.dtype(value) in CARRIED and self._facts.shape(value) is not None

    def _objections(self) -> dict[ir.Node, str]:
        inexact, reasons = inexact_nodes(self._facts), {}
        for node in self._graph:
            if reason := inexact.get(node) or objection(node, self._facts, self._floating):
                reasons[node] = reason
            elif node.op_type in ("Shape", "Size") or self._floating.issuperset(_operands(node)):
                self._floating.update(node.outputs)
        for node in [node for node in reasons if node.op_type == "Constant"]:
            self._floating.update(node.outputs)  # whatever reads it is judged for itself
        return reasons

    def _settle(self) -> None:
        """A turn of OpenVINO's that has no product is not worth the two crossings."""
        while True:
            self._schedule()
            ours = {node: turn for node, turn in self._turns.items() if turn % 2}
            gainful = {turn for node, turn in ours.items() if is_heavy(node.op_type)}
            if not gainful:
                causes = [f"{describe(node)} {reason}" for node, reason in self._reasons.items()]
                causes += [f"it cannot carry {port.name!r} unchanged" for port in self._odd_ports]
                raise Refused(f"openvino is left no product to run: {causes[0]}")
            if not (idle := set(ours.values()) - gainful):
                break
            self.elsewhere.update(node for node, turn in ours.items() if turn == min(idle))
        self.elsewhere.update(node for node, turn in self._turns.items() if turn % 2 == 0)

    def _schedule(self) -> None:
        ready: dict[ir.Value, int] = {}
        for node in self._graph:
            turn = max((ready.get(value, 0) for value in _operands(node)), default=0)
            if node.outputs[0] not in self._floating:
                turn += (turn % 2 == 1) == (node in self.elsewhere)
                turn = self._turns[node] = min(turn, _LAST_TURN)
            ready.update(dict.fromkeys(node.outputs, turn))

    def _behind(self, results: list[ir.Value], turn: int) -> tuple[set[ir.Node], list[ir.Value]]:
        """The nodes that make the results at that turn, and the values that they must be given."""
        nodes: set[ir.Node] = set()
        given: dict[ir.Value, None] = {}
        pending = list(results)
        while pending:
            node = (value := pending.pop()).producer()
            if node is None or self._turns.get(node, turn) != turn:
                if not value.is_initializer():
                    given[value] = None
            elif node not in nodes:
                nodes.add(node)
                pending += _operands(node)
        return nodes, list(given)

    def _cut(self, nodes: set[ir.Node], given: list[ir.Value], results: list[ir.Value]) -> ir.Model:
        model = self._facts.model.clone()
        graph = model.graph
        twins = dict(zip(_values(self._graph), _values(graph), strict=True))
        unwanted = [twin for node, twin in zip(self._graph, graph, strict=True) if node not in nodes]
        graph.inputs.clear()
        graph.outputs.clear()
        for value in given:
            port = ir.Value(name=value.name)
            twins[value].replace_all_uses_with(port)
            twins[value] = port
            graph.inputs.append(port)
        graph.outputs.extend(twins[value] for value in results)
        for value in (*given, *results):
            kind, shape = self._facts.type(value), self._facts.shape(value)
            if not isinstance(kind, ir.TensorType):
                raise Refused(f"{value.name!r} cannot pass between openvino and onnxruntime")
            # Axes that share a name need not be of one size, and onnxruntime would rely on it.
            sizes = [size if isinstance(size, int) else None for size in shape or ()]
            twins[value].type, twins[value].shape = kind, None if shape is None else ir.Shape(sizes)
        graph.remove(unwanted)
        read = {value for node in graph for value in _operands(node)} | set(graph.outputs)
        for name in [name for name, value in graph.initializers.items() if value not in read]:
            del graph.initializers[name]
        return model


def outline(model: ir.Model) -> ir.Model:
    """The model's inputs and outputs around one node, which stands for its parts."""
    ports = {
        value: ir.Value(name=value.name, type=value.type, shape=value.shape)
        for value in (*model.graph.inputs, *model.graph.outputs)
    }
    inputs, outputs = ([ports[value] for value in side] for side in (model.graph.inputs, model.graph.outputs))
    made = [value for value in dict.fromkeys(outputs) if value not in inputs]
    node = ir.node("Parts", inputs, domain=_DOMAIN, outputs=made)
    opsets = {**model.opset_imports, _DOMAIN: 1}
    graph = ir.Graph(inputs, outputs, nodes=[node], opset_imports=opsets, name=model.graph.name)
    return ir.Model(graph, ir_version=model.ir_version)


def _operands(node: ir.Node) -> list[ir.Value]:
    """With what its bodies read from around it."""
    found = [value for value in node.inputs if value is not None]
    for body in subgraphs(node):
        read = [*(value for inner in body for value in _operands(inner)), *body.outputs]
        own = set(_values(body))
        found += [value for value in read if value not in own]
    return found


def _values(graph: ir.Graph) -> Iterator[ir.Value]:
    yield from graph.inputs
    yield from graph.initializers.values()
    for node in graph:
        yield from node.outputs
