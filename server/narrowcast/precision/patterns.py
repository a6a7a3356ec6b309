"""Groups of nodes that matter for more than their op types."""

from enum import Enum

import numpy as np
import onnx_ir as ir

from narrowcast.precision.edits import constant, is_constant, op_of
from narrowcast.precision.op_lists import GRAY, MOVES, NORMS, WHITE

_NEEDS_ALL_DIGITS = frozenset({"Ceil", "Cos", "Floor", "GridSample", "Mod", "Round", "Sin", "Tan"})
_STEEP = frozenset({"Cos", "Log", "Log1p", "Reciprocal", "Sin", "Tan"})
_STEEP_DEPTH = 3  # a residual stream is one long chain of gray nodes
_SCORE_DEPTH = 4  # scaling, masking and reshaping between attention's product and its Softmax


class Fusing(Enum):
    """Which of an engine's fused kernels are 16-bit throughout. Each includes the one before."""

    NONE = ""
    ATTENTION = "attention and GELU"
    NORMS = "norms, attention and GELU"


def position_arithmetic(model: ir.Model) -> set[ir.Node]:
    """Nodes that turn integers and constants into angles, coordinates or other integers.

    Such values stay finite in 16 bits, but lose their low digits past 256 or 2048, which short samples
    would never show.
    """
    nodes = list(model.graph.all_nodes())
    counted: set[ir.Node | None] = set()  # no float that a request gives, and no product, is behind these
    for node in nodes:
        sources = [value.producer() for value in _floats(node) if not is_constant(value)]
        if _spreads_a_number(node) or all(
            source in counted and op_of(source) not in WHITE for source in sources
        ):
            counted.add(node)
    found: set[ir.Node] = set()
    for node in reversed(nodes):
        result = node.outputs[0].dtype
        to_integer = op_of(node) == "Cast" and result is not None and result.is_integer()
        if to_integer or op_of(node) in _NEEDS_ALL_DIGITS or node in found:
            found.update(
                source for value in _floats(node) if (source := value.producer()) and source in counted
            )
    return found


def feeds_steep_op(model: ir.Model) -> set[ir.Node]:
    """The last few gray nodes before such an op, as in Log(1 - Sigmoid(x))."""
    last = {node for node in model.graph.all_nodes() if op_of(node) in _STEEP}
    found: set[ir.Node] = set()
    for _ in range(_STEEP_DEPTH):
        last = {source for node in last for source in node.predecessors() if op_of(source) in GRAY}
        found |= last
    return found


def _spreads_a_number(node: ir.Node) -> bool:
    """A product over one term, such as a time by a row of frequencies."""
    rates = node.inputs[1] if op_of(node) == "MatMul" else None
    return rates is not None and rates.shape is not None and len(rates.shape) > 1 and rates.shape[-2] == 1


def _floats(node: ir.Node) -> list[ir.Value]:
    """A value of unknown type may be one."""
    values = (value for value in node.inputs if value is not None)
    return [value for value in values if value.dtype is None or value.dtype.is_floating_point()]


def is_square(node: ir.Node) -> bool:
    """Pow by another name: in fp16 it overflows past 256."""
    return op_of(node) == "Mul" and node.inputs[0] is node.inputs[1]


def residual_sums(model: ir.Model) -> set[ir.Node]:
    """Sums of two activations that a norm reads. A transformer adds each of its layers to such a stream."""
    norms = _norm_parts(model)
    return {
        node
        for node in model.graph.all_nodes()
        if op_of(node) == "Add" and not any(map(is_constant, node.inputs)) and norms & {*node.successors()}
    }


def fusable(model: ir.Model, fusing: Fusing) -> set[ir.Node]:
    """The parts of those kernels that the lists would leave in fp32.

    An engine may run each of these as one kernel, but only if no Cast stands in the middle.
    """
    if fusing is Fusing.NONE:
        return set()
    found: set[ir.Node] = set()
    for node in model.graph.all_nodes():
        op = op_of(node)
        if is_square(node) or (op == "Pow" and _power(node) == 3):  # as in GELU's tanh form
            found.add(node)
        elif op == "Softmax" and _feeds_product(node):
            found.update([node, *_since_product(node, _SCORE_DEPTH)])
    return found | _norm_parts(model) if fusing is Fusing.NORMS else found - _norm_parts(model)


def _since_product(node: ir.Node, depth: int) -> list[ir.Node]:
    """The gray nodes that lead to it from a product, such as the one that adds an fp32 mask."""
    for source in node.predecessors() if depth else ():
        if op_of(source) in GRAY and (
            (earlier := _since_product(source, depth - 1))
            or any(op_of(one) in WHITE for one in source.predecessors())
        ):
            return [source, *earlier]
    return []


def _norm_parts(model: ir.Model) -> set[ir.Node]:
    nodes = list(model.graph.all_nodes())
    spelled_out = (part for node in nodes if op_of(node) == "Sqrt" for part in _spelled_out_norm(node))
    return {node for node in nodes if op_of(node) in NORMS}.union(spelled_out)


def _feeds_product(node: ir.Node) -> bool:
    users = list(node.successors())
    users += [later for user in users if op_of(user) in MOVES for later in user.successors()]
    return any(op_of(user) in ("MatMul", "Einsum") for user in users)


def _power(node: ir.Node) -> float | None:
    exponent = constant(node.inputs[1])
    return float(np.ravel(exponent)[0]) if exponent is not None and exponent.size == 1 else None


def _spelled_out_norm(root: ir.Node) -> list[ir.Node]:
    """Sqrt(ReduceMean(Pow(x, 2)) + epsilon), where x may be y - ReduceMean(y)."""
    mean = _source(_source(root, "Add"), "ReduceMean")
    square = _source(mean, "Pow") or _source(mean, "Mul")
    if square is None:
        return []
    centre = _source(_source(square, "Sub"), "ReduceMean")
    inverse = [user for user in root.successors() if op_of(user) == "Reciprocal"]
    return [node for node in (root, mean, square, centre, *inverse) if node is not None]


def _source(node: ir.Node | None, op: str) -> ir.Node | None:
    return None if node is None else next((one for one in node.predecessors() if op_of(one) == op), None)
