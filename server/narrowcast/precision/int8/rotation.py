"""Spreads a row's few large values over their neighbours, so that its scale can be finer.

Smoothing helps only where the same channels are large in every row. After GELU, each row has its own. An
orthogonal mix of each block of channels evens out both the rows and the weights, and leaves their product as
it was (QuaRot: Ashkboos et al., 2024).
"""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import onnx_ir as ir

from narrowcast.precision.int8.layers import Layer
from narrowcast.precision.int8.writer import Writer
from narrowcast.tensors import Array

BLOCK = 32  # 16 left 8% more error, and 128 little less, for four times the work
_LEAST_OUTPUTS = 8 * BLOCK  # the mix is in fp32, and must be cheap beside the products that it serves
# Hadamard's matrix. Without the signs, a block's common level would pile up in its first channel.
_SIGNS = np.where(np.random.default_rng(0).random((BLOCK, 1)) < 0.5, -1, 1)
_MIX = (_SIGNS * reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 5) / BLOCK**0.5).astype(np.float32)


def can_rotate(products: Sequence[Layer]) -> bool:
    """`products` read the same rows."""
    wide = sum(layer.shape[1] for layer in products) >= _LEAST_OUTPUTS
    return wide and products[0].width % BLOCK == 0 and not any(layer.shared for layer in products)


def rotate_rows(rows: Array) -> Array:
    return np.asarray((rows.reshape(-1, BLOCK) @ _MIX).reshape(rows.shape))


def rotate_weights(matrices: Array) -> Array:
    """Of shape [groups, inputs, outputs]."""
    return np.asarray((_MIX.T @ matrices.reshape(-1, BLOCK, matrices.shape[2])).reshape(matrices.shape))


def write_rotation(writer: Writer, before: ir.Node, rows: ir.Value, width: int) -> ir.Value:
    """Only the last axis is split. A size of 0 tells Reshape to keep that axis, so empty inputs pass too."""
    integers = ir.DataType.INT64
    shape = writer.add(before, "Shape", [rows], integers)
    outer = writer.add(before, "Slice", [shape, np.array([0]), np.array([-1])], integers)
    split = writer.add(before, "Concat", [outer, np.array([width // BLOCK, BLOCK])], integers, axis=0)
    mixed = writer.add(before, "MatMul", [writer.add(before, "Reshape", [rows, split]), _MIX])
    return writer.add(before, "Reshape", [mixed, shape])
