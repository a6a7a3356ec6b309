"""Spares the work on tokens that nothing reads.

A classifier keeps only the first or the last token of its final layer. Where the nodes before that choice
treat each token by itself, it is made earlier, and they compute one token instead of all.
"""

import numpy as np
import onnx_ir as ir

from narrowcast.graph.axes import ELEMENTWISE
from narrowcast.graph.walk import op_name, operand
from narrowcast.precision.edits import Names, add_constant, constant, is_constant

_MARK = "narrowcast.token"
_NEGATIVE_INDICES = 11  # the opset from which Gather takes them


def drops_tokens(model: ir.Model) -> bool:
    return any(_MARK in node.metadata_props for node in model.graph)


def drop_unread_tokens(model: ir.Model) -> None:
    """For a model whose ranks have been inferred."""
    if model.opset_imports.get("", 1) < _NEGATIVE_INDICES:
        return
    names, order = Names(model), {node: place for place, node in enumerate(model.graph)}
    for pick in order:
        if choice := _choice(pick):
            axis, index = choice
            spared = _tokenwise_before(pick, axis, order)
            if any(node.op_type == "MatMul" for node in spared):
                _choose_before(spared, axis, index, names)


def _choice(node: ir.Node) -> tuple[int, int] | None:
    """The axis, counted from the end, and the index, where `node` takes only its first or last place.

    Those two stay valid once the axis has a size of 1, and on an operand that is broadcast along it.
    """
    if op_name(node) != "Gather" or (rank := _rank(node.inputs[0])) is None:
        return None
    index, axis = constant(node.inputs[1]), node.attributes.get_int("axis", 0) % max(rank, 1) - rank
    if index is None or index.size != 1 or index.item() not in (0, -1) or axis == -1:
        return None
    return axis, int(index.item())


def _tokenwise_before(pick: ir.Node, axis: int, order: dict[ir.Node, int]) -> list[ir.Node]:
    """The nodes whose results reach nothing but `pick`, last first."""
    inside = {pick: None}
    pending = {node for node in pick.predecessors() if node in order}
    while pending:
        pending.remove(node := max(pending, key=order.__getitem__))  # all of its readers are settled
        result = node.outputs[0]
        private = not result.is_graph_output() and all(user in inside for user in result.consumers())
        if private and len(node.outputs) == 1 and _has_axis(result, axis) and _is_tokenwise(node, axis):
            inside[node] = None
            pending.update(source for source in node.predecessors() if source in order)
    return list(inside)[1:]


def _is_tokenwise(node: ir.Node, axis: int) -> bool:
    op, ranks = op_name(node), [_rank(value) for value in node.inputs if value is not None]
    rank = ranks[0] if ranks else None
    if rank is None or None in ranks:
        return False
    if op == "MatMul":
        return is_constant(node.inputs[1]) and ranks[1] == 2
    if op in ("LayerNormalization", "RMSNormalization"):
        return node.attributes.get_int("axis", -1) in (-1, rank - 1)
    if op == "ReduceMean":  # of a norm that is spelled out
        given = constant(operand(node, 1))
        axes = node.attributes.get_ints("axes", []) if given is None else given.tolist()
        return list(axes) in ([-1], [rank - 1]) and bool(node.attributes.get_int("keepdims", 1))
    return op in ELEMENTWISE and "uantize" not in op  # those may have a scale for each token


def _choose_before(nodes: list[ir.Node], axis: int, index: int, names: Names) -> None:
    graph = nodes[0].graph
    assert graph is not None
    indices = add_constant(graph, names.fresh("token"), np.array([index]))
    chosen: dict[ir.Value, ir.Value] = {}
    for node in reversed(nodes):
        for position, value in enumerate(node.inputs[:1] if node.op_type == "MatMul" else node.inputs):
            if value is None or not _has_axis(value, axis):
                continue
            if value not in chosen:
                name = names.fresh(f"{value.name}_token")
                chosen[value] = ir.Value(name=name, type=value.type, shape=_single(value, axis))
                gather = ir.node("Gather", [value, indices], {"axis": axis}, outputs=[chosen[value]])
                gather.name = names.fresh(f"{name}/Gather")
                gather.metadata_props[_MARK] = str(index)
                graph.insert_before(node, gather)
            node.replace_input_with(position, chosen[value])
        node.outputs[0].shape = _single(node.outputs[0], axis)


def _rank(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def _has_axis(value: ir.Value, axis: int) -> bool:
    """Whether it may have more than one place along `axis`."""
    return value.shape is not None and len(value.shape) >= -axis and value.shape[axis] != 1


def _single(value: ir.Value, axis: int) -> ir.Shape:
    assert value.shape is not None
    dims = list(value.shape)
    dims[axis] = 1
    return ir.Shape(dims)
