"""Simplifies what leads up to the layers, where a GPU would launch needless kernels or wait for the host."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from narrowcast.precision.edits import Names, add_constant, constant, is_constant, is_fp32, op_of
from narrowcast.precision.fold_constants import fold_constants
from narrowcast.precision.fusion.nodes import made_by, operands
from narrowcast.precision.fusion.sizes import ONE, Size, Sizes
from narrowcast.precision.fusion.uniform import Uniform
from narrowcast.precision.fusion.writer import Writer

_SHAPE_OPERANDS = {"Expand": 1, "Reshape": 1, "Resize": 3}


def fold_fixed_sizes(model: ir.Model) -> None:
    """Makes constants of the sizes that no request changes, and of what follows, such as a scale."""
    sizes, names = Sizes(model), Names(model)
    for node in model.graph:
        for value in node.outputs:
            known, shape = sizes.contents(value), sizes.shape(value)
            if known and shape is not None and value.dtype and not any(size.free for size in known):
                numbers = np.array([size.number for size in known], value.dtype.numpy())
                array = numbers.reshape([size.number for size in shape])
                for user, position in value.uses():
                    user.replace_input_with(position, add_constant(model.graph, names.fresh("size"), array))
    fold_constants(model)


def settle_shapes(nodes: list[ir.Node], writer: Writer) -> None:
    """Writes each computed shape operand as a constant, or as constants beside the inputs' own sizes."""
    sizes = writer.sizes

    def of_input(size: Size) -> bool:
        return size in sizes.origins and sizes.origins[size][0].is_graph_input()

    for node in nodes:
        position = _SHAPE_OPERANDS.get(op_of(node), len(node.inputs))
        if position >= len(node.inputs) or is_constant(node.inputs[position]):
            continue
        if not (target := sizes.contents(node.inputs[position])):
            continue
        shape = sizes.shape(node.outputs[0]) or ()
        if node.op_type == "Reshape" and sum(not size.fixed for size in shape) == 1:
            settled = writer.constant([size.fixed or -1 for size in shape], np.int64)
        elif all(of_input(size) for size in target if size.free):
            settled = writer.add("Concat", *map(writer.size, target), axis=0)
        else:
            continue
        node.replace_input_with(position, settled)


def embedding_terms(
    add: ir.Node, writer: Writer, keep: Callable[[ir.Node], bool]
) -> tuple[list[ir.Value], ir.Value | None]:
    """The two terms of a sum, and a third as a bias if it looks up the same row for every token.

    A model that takes no token types looks up the first type so.
    """
    uniform = Uniform(writer.sizes)
    for inner, outer in (operands(add), operands(add)[::-1]):
        earlier = made_by(inner, "Add")
        terms = [] if earlier is None or keep(earlier) else [*operands(earlier), outer]
        for place, term in enumerate(terms):
            lookup = made_by(term, "Gather")
            if lookup is None or keep(lookup) or lookup.attributes.get_int("axis"):
                continue
            table, row = constant(lookup.inputs[0]), uniform(operands(lookup)[1])
            channels = (writer.sizes.shape(add.outputs[0]) or ())[-1].number
            if (
                table is not None
                and table.shape[1:] == (channels,)
                and row is not None
                and 0 <= row < len(table)
            ):
                return terms[:place] + terms[place + 1 :], writer.constant(table[row])
    return operands(add), None


def without_class_token(value: ir.Value, writer: Writer) -> tuple[ir.Value, ir.Value] | None:
    """Writes Concat(a constant token for each row, patches) as two terms to add: the patches, padded, and it.

    The CUDA Concat of unequal parts copies a table from the host on every run.
    """
    node, shape = made_by(value, "Concat"), writer.sizes.shape(value)
    if node is None or shape is None or node.attributes.get_int("axis") not in (1, -2) or shape[1].free:
        return None
    *firsts, patches = operands(node)
    repeats = [made_by(first, "Expand") for first in firsts]
    tokens = [token for one in repeats if one and (token := constant(one.inputs[0])) is not None]
    wanted = [(ONE, *(writer.sizes.shape(first) or ())[1:]) for first in firsts]
    if (
        not tokens
        or not is_fp32(value)
        or [one and writer.sizes.shape(one.inputs[0]) for one in repeats] != wanted
    ):
        return None
    count = sum(token.shape[1] for token in tokens)
    padded = writer.add("Pad", patches, writer.constant([0, count, 0, 0, 0, 0], np.int64))
    dims, rest = (1, shape[1].number, shape[2].number), ((0, 0), (0, shape[1].number - count), (0, 0))
    return padded, writer.weight(value, dims, lambda: np.pad(np.concatenate(tokens, axis=1), rest))
