"""Finds tensors that hold one number throughout, whatever the request, such as a mask that hides nothing."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from narrowcast.precision.edits import constant, op_of
from narrowcast.precision.fusion.nodes import operands, scalar
from narrowcast.precision.fusion.sizes import Sizes
from narrowcast.precision.fusion.views import REARRANGING, counting
from narrowcast.tensors import Array

_SELECTING = (*REARRANGING, "GatherElements")
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "And": np.logical_and,
    "Equal": np.equal,
    "Mul": np.multiply,
    "Not": np.logical_not,
    "Sub": np.subtract,
}


class Uniform:
    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._known: dict[ir.Value, Array | None] = {}

    def __call__(self, value: ir.Value) -> Array | None:
        """That number, in the value's type."""
        if value not in self._known:
            self._known[value] = self._sole_number(value)
        return self._known[value]

    def _sole_number(self, value: ir.Value) -> Array | None:
        if (array := constant(value)) is not None:
            same = array.size and array.dtype.kind in "biuf" and (array == array.flat[0]).all()
            return np.array(array.flat[0]) if same else None
        if (node := value.producer()) is None or value.dtype is None:
            return None
        op, given = op_of(node), operands(node)
        if op == "ConstantOfShape":
            fill = node.attributes.get_tensor("value")
            return np.zeros((), np.float32) if fill is None else fill.numpy().reshape(())
        if op == "GreaterOrEqual" and scalar(given[1]) == 0 and counting(given[0], self._sizes):
            return np.array(True)
        if op not in (*_SELECTING, *_ARITHMETIC, "Cast", "Where"):
            return None
        if (first := self(given[0])) is None or op in _SELECTING:
            return first
        if op == "Where":
            return self(given[1 if first else 2])
        if op == "Cast":
            return first.astype(value.dtype.numpy())
        numbers = [self(one) for one in given]
        with np.errstate(all="ignore"):
            return None if any(n is None for n in numbers) else np.array(_ARITHMETIC[op](*numbers))
