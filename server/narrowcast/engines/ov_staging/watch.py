"""Guards that tell when a run on OpenVINO has left the ground on which its ops are known to be right.

It skips any op that has an empty operand, and the result then holds whatever the last run left there. And
some of its ops, such as Relu, turn a NaN into a number. A run that trips a guard is thrown away.
"""

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from narrowcast.engines.node_writer import NodeWriter
from narrowcast.engines.ov_staging.safe_ops import FLOATS
from narrowcast.graph import spans
from narrowcast.graph.facts import Facts
from narrowcast.graph.intervals import Intervals
from narrowcast.graph.spans import INF, Ends, Origin, Span
from narrowcast.graph.walk import operand

_LARGEST = 1e12  # a tensor's norm; even its cube is finite
# The safe ops that can make an empty tensor from full ones. A Conv that would, fails instead.
_SHRINKING = frozenset(
    {"AveragePool", "ConstantOfShape", "ConvTranspose", "Expand", "MaxPool", "Pad", "Range", "Resize"}
    | {"Slice", "Split", "Tile"}
)
# A mask's infinities pass through these on their way to an op that is rid of them.
_PASSING = frozenset({*spans.COPYING, "Add", "Cast", "Div", "Mul", "Pad", "Sub", "Trilu", "Where"})
_ENDING = frozenset({"Clip", "Exp", "Max", "MaxPool", "Min", "ReduceMax", "ReduceMin", "Sigmoid", "Softmax"})


def add_watches(facts: Facts) -> dict[str, str]:
    """In place. Returns the message for each new boolean output. Empty inputs are for the predictor."""
    graph, guards = facts.model.graph, {}
    shrunk, wild = list(_may_be_empty(facts)), _may_be_wild(facts)

    def finish(writer: NodeWriter, verdict: ir.Value, message: str) -> None:
        verdict.type, verdict.shape = ir.TensorType(ir.DataType.BOOL), ir.Shape([])
        graph.extend(writer.nodes)
        graph.outputs.append(verdict)
        guards[str(verdict.name)] = message

    if shrunk:
        writer = NodeWriter(graph[0], "narrowcast.full")
        sizes = writer.add("Concat", *(writer.add("Shape", value) for value in shrunk), axis=0)
        least = writer.add("ReduceMin", sizes, keepdims=0)
        verdict = writer.add("Greater", least, writer.constant(np.array(0)))
        finish(writer, verdict, "at these sizes a tensor inside the model is empty")
    if wild and len(graph):
        writer = NodeWriter(graph[0], "narrowcast.tame")
        floats = (writer.add("Cast", value, to=int(ir.DataType.FLOAT)) for value in wild)
        total = writer.add("Sum", *(writer.add("ReduceL2", value, keepdims=0) for value in floats))
        verdict = writer.add("Less", total, writer.constant(np.array(_LARGEST, np.float32)))
        finish(writer, verdict, "these values make a tensor of the model huge or not finite")
    return guards


def masks_with_infinity(facts: Facts) -> bool:
    return any(
        node.op_type == "Attention" or any(_holds_infinity(value, facts) for value in node.inputs if value)
        for node in facts.model.graph
    )


def _may_be_empty(facts: Facts) -> Iterator[ir.Value]:
    for node in facts.model.graph:
        if (
            node.op_type == "Split"
            and (sizes := facts.constant(operand(node, 1))) is not None
            and sizes.all()
        ):
            continue
        if node.op_type in _SHRINKING and (source := node.inputs[0]) is not None:
            inherited = set(facts.shape(source) or ()) - {None}
            for value in node.outputs:
                shape = facts.shape(value)
                if shape is None or not all(isinstance(size, int) or size in inherited for size in shape):
                    yield value


def _may_be_wild(facts: Facts) -> list[ir.Value]:
    """The float inputs, and each result that may not be finite though its operands are.

    An infinity in a constant or a mask is meant, so it is followed to where it should have gone.
    """
    graph, ranges = facts.model.graph, _Floats(facts, {})
    ranges.run(graph)
    inputs = [value for value in facts.inputs if _is_float(value, facts)]
    followed = {value for value in inputs if _is_mask(value)}
    watched = [value for value in inputs if value not in followed and value.uses()]
    for node in graph:
        result = node.outputs[0]
        from_request = ranges[result].origin == Origin.REQUEST
        met = [
            value
            for value in node.inputs
            if value is not None and (value in followed or _holds_infinity(value, facts))
        ]
        if node.op_type in ("Constant", "Shape", "Size") or not _is_float(result, facts):
            continue
        if _may_leave_the_reals(node, ranges):
            (watched.append if from_request else followed.add)(result)
        elif met and (node.op_type in _PASSING or not from_request):
            followed.update(node.outputs)
        elif met:
            watched += [_after_attention(result)] if node.op_type in _ENDING else met
    return list(dict.fromkeys(watched))


def _may_leave_the_reals(node: ir.Node, ranges: Intervals) -> bool:
    first, second = ranges[operand(node, 0)], ranges[operand(node, 1)]
    match node.op_type:
        case "Attention":
            return operand(node, 3) is not None  # its mask may hide a whole row
        case "Div":
            return second.holds(0)
        case "Reciprocal":
            return first.holds(0)
        case "Sqrt":
            return first.low < 0
        case "Log":
            return first.low <= 0
        case "Exp":
            return first.high > math.log(_LARGEST)
        case "Pow":
            return not (second.low == second.high and second.low in (1, 2, 3))
    return False


def _is_float(value: ir.Value, facts: Facts) -> bool:
    return facts.dtype(value) in FLOATS


def _holds_infinity(value: ir.Value, facts: Facts) -> bool:
    """Only small constants are read: weights that are not finite spoil the samples too."""
    node, tensor = value.producer(), facts.tensor(value)
    if node is not None and node.op_type == "ConstantOfShape":
        tensor = node.attributes.get_tensor("value")
    small = tensor is not None and tensor.size == 1 and _is_float(value, facts)
    return small and tensor is not None and not np.isfinite(tensor.numpy()).all()


def _is_mask(value: ir.Value, *, added: bool = False) -> bool:
    """Whether it is only ever added to the scores of a Softmax."""

    def leads_there(node: ir.Node) -> bool:
        if node.op_type in ("Add", "Cast", *spans.COPYING):
            return _is_mask(node.outputs[0], added=added or node.op_type == "Add")
        if node.op_type == "Attention":
            return value not in node.inputs[:3]
        return node.op_type == "Shape" or (node.op_type == "Softmax" and added)

    return bool(value.uses()) and all(map(leads_there, value.consumers()))


def _after_attention(weights: ir.Value) -> ir.Value:
    """The product that follows, since another reader before it would stop the engine from fusing the two."""
    value = weights
    while len(readers := [node for node in value.consumers() if node.op_type != "IsNaN"]) == 1:
        if readers[0].op_type == "MatMul":
            return readers[0].outputs[0]
        if readers[0].op_type not in ("Cast", "Where"):
            break
        value = readers[0].outputs[0]
    return value


class _Floats(Intervals):
    """Ranges that hold as long as nothing is empty or NaN, and so are known of floats too."""

    def size(self) -> Span:
        return Span(1, INF, Origin.SIZE)

    def settle(self, node: ir.Node, value: ir.Value, span: Span) -> Span:
        return span

    def _constant(self, value: ir.Value) -> Span:
        tensor = self.facts.tensor(value)
        if tensor is None or tensor.dtype != ir.DataType.BFLOAT16 or tensor.size != 1:
            return super()._constant(value)
        number = float(tensor.numpy().item())
        return spans.derive((number, number), [])

    def _computed(self, node: ir.Node, op: str, operands: list[Span]) -> Ends | None:
        first, last = operands[0], operands[-1]
        twice = len(node.inputs) == 2 and node.inputs[0] is node.inputs[1]
        if (op == "Mul" and twice) or (op == "Pow" and last[:2] == (2, 2)) or op == "ReduceL2":
            return 0, INF
        if op == "Sub" and twice:
            return 0, 0
        if op == "Sqrt":
            return math.sqrt(max(first.low, 0)), INF
        if op == "Cast" and self.facts.dtype(node.outputs[0]) == ir.DataType.FLOAT16:
            return None  # it may overflow, or round to 0
        return first[:2] if op == "ReduceMean" else super()._computed(node, op, operands)
