"""Spells MaxPool in ops that have CUDA kernels.

Conv takes bf16 only from opset 22, and there MaxPool has no kernel at all. Left as it is, it would carry
a network's largest activations to the CPU and back.
"""

import numpy as np
import onnx_ir as ir

from narrowcast.engines.node_writer import NodeWriter
from narrowcast.graph.facts import Facts

_TO_THE_END = np.iinfo(np.int64).max


def replace_max_pools(model: ir.Model) -> None:
    """In place. One that gives indices, rounds its size up or pads automatically is left to the CPU."""
    pools = [node for node in model.graph.all_nodes() if _is_plain_max_pool(node)]
    if not pools:
        return
    facts = Facts(model)
    for node in pools:
        dtype = facts.dtype(node.outputs[0])
        if node.graph is not None and dtype is not None and dtype.is_floating_point():
            nodes = _spelled_out(node, dtype)
            ir.convenience.replace_nodes_and_values(
                node.graph, node, [node], nodes, node.outputs, nodes[-1].outputs
            )


def _is_plain_max_pool(node: ir.Node) -> bool:
    return (
        (node.domain, node.op_type, len(node.outputs)) == ("", "MaxPool", 1)
        and not node.attributes.get_int("ceil_mode", 0)
        and node.attributes.get_string("auto_pad", "NOTSET") in ("NOTSET", "VALID")
    )


def _spelled_out(pool: ir.Node, dtype: ir.DataType) -> list[ir.Node]:
    """Pads, then along each axis takes the maximum of one strided slice for each place in the window."""
    writer = NodeWriter(pool)

    def ints(*values: int) -> ir.Value:
        return writer.constant(np.array(values, np.int64))

    window = pool.attributes["kernel_shape"].as_ints()
    rank = len(window)
    strides, dilations = (pool.attributes.get_ints(name, [1] * rank) for name in ("strides", "dilations"))
    x = pool.inputs[0]
    if any(pads := pool.attributes.get_ints("pads", [0])):
        lowest = writer.constant(np.array(-np.inf, dtype.numpy()))
        x = writer.add("Pad", x, ints(0, 0, *pads[:rank], 0, 0, *pads[rank:]), lowest)
    for axis, (size, stride, gap) in enumerate(zip(window, strides, dilations, strict=True), start=2):
        ends = [(place + 1 - size) * gap or _TO_THE_END for place in range(size)]
        slices = [
            writer.add("Slice", x, ints(i * gap), ints(end), ints(axis), ints(stride))
            for i, end in enumerate(ends)
        ]
        x = writer.add("Max", *slices)
    return writer.nodes
