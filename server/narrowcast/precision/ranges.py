"""Finds the nodes whose values a 16-bit type cannot hold. They stay fp32: nothing is clamped to fit."""

import functools

import numpy as np
import onnx_ir as ir

from narrowcast.precision.edits import array_of, constant, is_fp32, op_of
from narrowcast.precision.op_lists import BOUNDED, GRAY
from narrowcast.precision.slots import Half
from narrowcast.tensors import Array

_HEADROOM = 4  # unseen inputs may be this much larger or smaller than the samples
# A huge operand of these is a limit or a divisor, and does not reach the result.
_ABSORBS = {"Clip": (1, 2), "Div": (1,), "Max": (0, 1), "Min": (0, 1)}
_PASSES_ON = (GRAY - BOUNDED) | {"Cast", "CastLike"}
_BIASES = {"Add": (0, 1), "BatchNormalization": (2, 3), "Conv": (2,), "ConvTranspose": (2,), "Gemm": (2,)}


def out_of_range(model: ir.Model, half: Half, peaks: dict[str, tuple[float, float]]) -> dict[str, str]:
    """The reason for each such node, by name.

    A huge constant, such as an attention mask's, also rules out the elementwise nodes that it flows
    through, whether or not the samples happened to select it.
    """
    peak_of = functools.cache(constant_peak)
    carries: dict[ir.Value, str] = {}
    reasons: dict[str, str] = {}
    for node in model.graph.all_nodes():
        op, found = op_of(node), []
        for index, value in enumerate(node.inputs):
            if value is None or not is_fp32(value):
                continue
            peak = peak_of(value)
            huge = f"the constant {peak:.3g} is beyond {half.precision}" if peak > half.reach else ""
            if huge := huge or carries.get(value, ""):
                found.append(huge)
                # A mask's product is zero or huge. One seen to be neither is a small value scaled up.
                seen = peaks.get(str(node.outputs[0].name), (0, np.inf))[1]
                scales = op == "Mul" and value not in carries and seen < half.largest
                if op in _PASSES_ON and index not in _ABSORBS.get(op, ()) and not scales:
                    carries.update(dict.fromkeys(node.outputs, huge))
            elif 0 < peak < half.smallest * _HEADROOM and not _is_small_bias(
                value, index in _BIASES.get(op, ())
            ):
                found.append(f"the constant {peak:.3g} is too small for {half.precision}")
        if op == "ConstantOfShape" and (fill := node.attributes.get_tensor("value")) is not None:
            peak = _peak(fill.numpy()) if is_fp32(node.outputs[0]) else 0
            if peak > half.reach:
                carries[node.outputs[0]] = f"the constant {peak:.3g} is beyond {half.precision}"
        for value in (*node.inputs, *node.outputs):
            low, high = peaks.get(str(value.name), (1, 1)) if value is not None else (1, 1)
            if high * _HEADROOM > half.largest:
                found.append(f"its values can reach {high:.3g}, going by the samples")
            elif low < half.smallest * _HEADROOM:
                found.append(f"its values stay under {low:.3g} on some samples")
        if found:
            reasons[str(node.name)] = found[0]
    return reasons


def has_edge_constant(node: ir.Node, half: Half) -> bool:
    """Whether it reads a scalar that rounds to `half`'s largest as a weight, but overflows in a Cast."""
    scalars = (value for value in node.inputs if value and is_fp32(value) and value.shape in ([], [1]))
    return any(half.largest < constant_peak(value) <= half.reach for value in scalars)


def constant_peak(value: ir.Value) -> float:
    return 0.0 if value.const_value is None else _peak(array_of(value.const_value))


def _peak(array: Array) -> float:
    """The largest finite magnitude. Infinities are the same in every float type."""
    peak = max(float(array.max(initial=0)), -float(array.min(initial=0)))
    return peak if np.isfinite(peak) else _peak(array[np.isfinite(array)])


def _is_small_bias(value: ir.Value, added: bool) -> bool:
    """A learnt bias near zero can vanish harmlessly. An epsilon, one value throughout, cannot."""
    array = constant(value)
    return added and array is not None and array.min() != array.max()
