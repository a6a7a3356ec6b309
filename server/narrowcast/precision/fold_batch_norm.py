"""Folds an inference-time BatchNormalization into the Conv or Gemm that feeds it and nothing else.

The results are new constants, so a weight that other nodes share stays as it is.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from narrowcast.precision.edits import Names, add_constant, constant, is_constant, is_fp32, op_of


def fold_batch_norm(model: ir.Model, keep: Callable[[ir.Node], bool]) -> None:
    names = Names(model)
    for norm in model.graph.all_nodes():
        if op_of(norm) == "BatchNormalization" and not keep(norm) and (layer := _foldable_producer(norm)):
            _fold(norm, layer, names)


def _foldable_producer(norm: ir.Node) -> ir.Node | None:
    source = norm.inputs[0]
    layer = source.producer() if source is not None else None
    if source is None or layer is None or layer.graph is not norm.graph:
        return None
    if op_of(layer) not in ("Conv", "Gemm") or len(source.uses()) > 1 or source.is_graph_output():
        return None
    training = norm.attributes.get_int("training_mode", 0) or any(value.name for value in norm.outputs[1:])
    if training or not norm.attributes.get_int("spatial", 1):
        return None
    parameters = [value for value in (*layer.inputs[1:], *norm.inputs[1:]) if value is not None]
    return layer if all(is_constant(value) and is_fp32(value) for value in parameters) else None


def _fold(norm: ir.Node, layer: ir.Node, names: Names) -> None:
    scale, shift, mean, variance = (np.asarray(constant(value), np.float64) for value in norm.inputs[1:])
    factor = scale / np.sqrt(variance + norm.attributes.get_float("epsilon", 1e-5))
    layer.resize_inputs(3)
    weight, bias = np.asarray(constant(layer.inputs[1])), constant(layer.inputs[2])
    offset = 0.0 if bias is None else bias * layer.attributes.get_float("beta", 1.0)
    layer.attributes.pop("beta", None)
    channels_last = layer.op_type == "Gemm" and not layer.attributes.get_int("transB", 0)
    spread = factor if channels_last else factor.reshape(-1, *[1] * (weight.ndim - 1))
    folded = {1: weight * spread.astype(np.float32), 2: ((offset - mean) * factor + shift).astype(np.float32)}
    for index, array in folded.items():
        name = names.fresh(f"{layer.name}_{'weight' if index == 1 else 'bias'}")
        layer.replace_input_with(index, add_constant(layer.graph, name, array))
    assert norm.graph is not None
    result, source = norm.outputs[0], layer.outputs[0]
    result.replace_all_uses_with(source, replace_graph_outputs=True)
    source.name, source.type, source.shape = result.name, result.type, result.shape
    norm.graph.remove(norm, safe=True)
