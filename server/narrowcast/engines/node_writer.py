"""Builds the few nodes with which staging replaces or prepares one node."""

import onnx_ir as ir

from narrowcast.tensors import Array


class NodeWriter:
    """Names each after the output of the node that it serves, which is unique, and after its purpose."""

    def __init__(self, served: ir.Node, purpose: str = "") -> None:
        output = next((value.name for value in served.outputs if value.name), "")  # some are optional
        self._prefix = f"{output}{purpose and '/'}{purpose}"
        self.nodes: list[ir.Node] = []

    def add(
        self, op: str, *inputs: ir.Value | None, **attributes: int | tuple[int, ...] | ir.TensorProtocol
    ) -> ir.Value:
        name = f"{self._prefix}/{op}_{len(self.nodes)}"
        self.nodes.append(ir.node(op, inputs, attributes, outputs=[ir.Value(name=name)], name=name))
        return self.nodes[-1].outputs[0]

    def constant(self, array: Array) -> ir.Value:
        return self.add("Constant", value=ir.tensor(array))
