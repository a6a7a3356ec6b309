"""Finds a product with a constant matrix, and its bias."""

from dataclasses import dataclass

import onnx_ir as ir

from narrowcast.precision.edits import array_of, is_constant, is_fp32, op_of
from narrowcast.precision.fusion.nodes import is_vector, made_by, operands, other, read_by
from narrowcast.tensors import Array


@dataclass(frozen=True)
class Dense:
    node: ir.Node  # the MatMul or Gemm
    output: ir.Value  # with the bias added
    weight: ir.Value
    transposed: bool
    bias: ir.Value | None
    width: int  # of the output

    @property
    def input(self) -> ir.Value:
        return operands(self.node)[0]

    def matrix(self) -> Array:
        """A row for each input channel."""
        assert self.weight.const_value is not None
        array = array_of(self.weight.const_value)
        return array.T if self.transposed else array


def dense_at(node: ir.Node | None) -> Dense | None:
    if node is None or op_of(node) not in ("Gemm", "MatMul"):
        return None
    (_, weight, *given), output = operands(node), node.outputs[0]
    if weight.const_value is None or not is_constant(weight) or not is_fp32(weight):
        return None
    shape, transposed = weight.const_value.shape.numpy(), bool(node.attributes.get_int("transB"))
    plain = all(node.attributes.get_float(name, 1) == 1 for name in ("alpha", "beta"))
    if len(shape) != 2 or not plain or node.attributes.get_int("transA"):
        return None
    width, bias = shape[0 if transposed else 1], next(iter(given), None)
    if bias is None and (add := read_by(output, "Add")) and is_vector(other(add, output), width):
        bias, output = other(add, output), add.outputs[0]
    return (
        Dense(node, output, weight, transposed, bias, width) if not bias or is_vector(bias, width) else None
    )


def dense_behind(value: ir.Value) -> Dense | None:
    add = made_by(value, "Add")
    found = (dense_at(node) for node in (add.predecessors() if add else [value.producer()]))
    return next((dense for dense in found if dense is not None and dense.output is value), None)


def dense_after(value: ir.Value) -> Dense | None:
    dense = dense_at(read_by(value, "Gemm", "MatMul"))
    return dense if dense is not None and dense.input is value else None
