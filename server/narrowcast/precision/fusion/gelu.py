"""Tells whether some elementwise nodes compute a GELU, by multiplying them out."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

import onnx_ir as ir

from narrowcast.precision.edits import op_of
from narrowcast.precision.fusion.nodes import operands, scalar

Terms = dict[tuple[int, int], float]  # the coefficient of each power of x and of the curve
_EXACT, _BY_TANH = "BiasGelu", "FastGelu"
_SLOPE = math.sqrt(2 / math.pi)
# Either is x / 2 * (1 + curve(argument)).
_GELU: Terms = {(1, 0): 0.5, (1, 1): 0.5}
_CURVES: dict[str, tuple[Terms, str]] = {
    "Erf": ({(1, 0): math.sqrt(0.5)}, _EXACT),
    "Tanh": ({(1, 0): _SLOPE, (3, 0): 0.044715 * _SLOPE}, _BY_TANH),
}


def gelu_op(source: ir.Value, nodes: Sequence[ir.Node]) -> str | None:
    """onnxruntime's op for what the last of `nodes`, which are in order, makes of `source`."""
    if [op_of(node) for node in nodes] == ["Gelu"]:
        return _BY_TANH if nodes[0].attributes.get_string("approximate") == "tanh" else _EXACT
    known: dict[ir.Value, Terms] = {source: {(1, 0): 1}}
    found = None
    for node in nodes:
        numbers = [scalar(value) for value in operands(node)]
        given = [
            known.get(v) or {(0, 0): n or math.nan} for v, n in zip(operands(node), numbers, strict=True)
        ]
        match op_of(node):
            case "Add":
                result = {key: sum(terms.get(key, 0) for terms in given) for key in given[0] | given[1]}
            case "Mul":
                result = _product(*given)
            case "Div" if numbers[1]:
                result = _product(given[0], {(0, 0): 1 / numbers[1]})
            case "Pow" if numbers[1] == 3:
                result = _product(given[0], _product(given[0], given[0]))
            case op if op in _CURVES and found is None and _close(given[0], _CURVES[op][0]):
                result, found = {(0, 1): 1}, _CURVES[op][1]
            case _:
                return None
        known[node.outputs[0]] = result
    return found if found and _close(known[nodes[-1].outputs[0]], _GELU) else None


def _product(first: Terms, second: Terms) -> Terms:
    terms: Terms = defaultdict(float)
    for (a, x), (b, y) in itertools.product(first.items(), second.items()):
        terms[a[0] + b[0], a[1] + b[1]] += x * y
    return terms


def _close(terms: Terms, to: Terms) -> bool:
    return terms.keys() == to.keys() and all(math.isclose(terms[key], to[key], rel_tol=1e-5) for key in to)
