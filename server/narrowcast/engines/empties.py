"""Keeps empty tensors from the kernels of onnxruntime's that would end the process on them."""

import numpy as np
import onnx_ir as ir

from narrowcast.engines.node_writer import NodeWriter
from narrowcast.graph.facts import Facts
from narrowcast.graph.walk import all_graphs, describe, op_name

# The axes of its input that each needs to be full: of steps, rows and features.
_RECURRENT = {"GRU": [0, 1], "LSTM": [1], "com.microsoft.DynamicQuantizeLSTM": [1]}


def fatal_if_empty(model: ir.Model) -> list[ir.Node]:
    nodes = (node for graph in all_graphs(model) for node in graph)
    return [node for node in nodes if op_name(node) in _RECURRENT or _contracts(node)]


def refuse_empty_sequences(model: ir.Model) -> None:
    """In place."""
    for node in fatal_if_empty(model):
        if axes := _RECURRENT.get(op_name(node)):
            writer = NodeWriter(node, "steps")
            sizes = writer.add("Gather", writer.add("Shape", node.inputs[0]), writer.constant(np.array(axes)))
            _fail_on_zero(node, writer, writer.add("ReduceProd", sizes, keepdims=0), "an empty sequence")


def bypass_empty_einsums(model: ir.Model) -> None:
    """In place, for a model without local functions. A sum of no terms is 0, so there is nothing to run."""
    nodes = list(filter(_contracts, fatal_if_empty(model)))
    if not nodes:
        return
    facts = Facts(model)
    for node in nodes:
        writer, graph, result = NodeWriter(node, "terms"), node.graph, node.outputs[0]
        assert graph is not None
        count = writer.add("Size", node.inputs[0])
        for value in node.inputs[1:]:
            count = writer.add("Min", count, writer.add("Size", value))
        equation, dtype = node.attributes.get_string("equation", "").replace(" ", ""), facts.dtype(result)
        if "." in equation or "->" not in equation or dtype is None:
            _fail_on_zero(node, writer, count, "an empty operand")
            continue
        is_empty = writer.add("Equal", count, writer.constant(np.array(0)))
        full = NodeWriter(node, "full")
        full.nodes.append(ir.node("Einsum", node.inputs, {"equation": equation}, name=node.name))
        full.nodes[0].outputs[0].name = f"{result.name}/full"
        branches = {"then_branch": _body(_zeros(node, equation, dtype)), "else_branch": _body(full)}
        choice = ir.node("If", [is_empty], branches, name=f"{result.name}/terms/If")
        ir.convenience.replace_nodes_and_values(
            graph, node, [node], [*writer.nodes, choice], [result], choice.outputs
        )


def _contracts(node: ir.Node) -> bool:
    return op_name(node) == "Einsum" and len(node.inputs) > 1


def _fail_on_zero(node: ir.Node, writer: NodeWriter, count: ir.Value, what: str) -> None:
    """The run fails just before the node, at a lookup whose name says why. That works in a body too."""
    assert node.graph is not None
    one, source = writer.constant(np.array(1)), node.inputs[0]
    is_zero = writer.add("Div", one, writer.add("Add", count, one))
    zero = writer.add("Gather", writer.constant(np.array([0])), is_zero)
    writer.nodes[-1].name = f"{describe(node)} cannot take {what} ({zero.name})"
    shape = writer.add("Add", writer.add("Shape", source), zero)
    node.replace_input_with(0, writer.add("Reshape", source, shape))
    node.graph.insert_before(node, writer.nodes)


def _zeros(node: ir.Node, equation: str, dtype: ir.DataType) -> NodeWriter:
    writer = NodeWriter(node, "zeros")
    operands, result = equation.replace(",", "").split("->")
    sizes = writer.add("Concat", *(writer.add("Shape", value) for value in node.inputs), axis=0)
    places = writer.constant(np.array([operands.find(axis) for axis in result], np.int64))
    zero = ir.tensor(np.zeros(1, dtype.numpy()))
    writer.add("ConstantOfShape", writer.add("Gather", sizes, places), value=zero)
    return writer


def _body(writer: NodeWriter) -> ir.Graph:
    result = writer.nodes[-1].outputs[0]
    return ir.Graph([], [result], nodes=writer.nodes, name=result.name)
