"""A branch that no sample takes cannot be measured, so it is either made to run or left in fp32."""

import numpy as np
import onnx_ir as ir

from narrowcast.precision.edits import op_of
from narrowcast.tensors import Tensors


def conditions(model: ir.Model) -> dict[ir.Node, ir.Value]:
    """Each If whose condition is a value of the main graph. Others cannot be watched."""
    return {
        node: condition
        for node in model.graph.all_nodes()
        if op_of(node) == "If"
        and (condition := node.inputs[0]) is not None
        and condition.graph is model.graph
    }


def with_switches_flipped(model: ir.Model, feeds: list[Tensors]) -> list[Tensors]:
    """Copies of the feeds that go the other way, where an input picks a branch and never varies."""
    names = {str(value.name) for value in conditions(model).values() if value.is_graph_input()}
    fixed = {name for name in names if len({feed[name].tobytes() for feed in feeds if name in feed}) == 1}
    flipped = [{name: np.asarray(~a) if name in fixed else a for name, a in feed.items()} for feed in feeds]
    return flipped if fixed else []


def unreached(model: ir.Model, outcomes: dict[str, set[bool]]) -> frozenset[str]:
    """The nodes of branches never taken, given the values that each condition was seen to have."""
    return frozenset(
        str(inner.name)
        for node, condition in conditions(model).items()
        for taken, branch in ((True, "then_branch"), (False, "else_branch"))
        if taken not in outcomes.get(str(condition.name), {taken})
        for inner in node.attributes[branch].as_graph().all_nodes()
    )
