"""Convolutions in int8, with static activation scales from real samples, as Q/DQ pairs."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from narrowcast.precision.compare import relative_error
from narrowcast.precision.int8.layers import Layer, sole_reader
from narrowcast.precision.int8.observe import Observations, split_rows
from narrowcast.precision.int8.ranges import Grid
from narrowcast.precision.int8.regions import activation_of, data_inputs, needs_float, region, result_of
from narrowcast.precision.int8.rounding import Rounder
from narrowcast.precision.int8.writer import Writer, pin
from narrowcast.tensors import Array

_MAX_BIAS_CODE = 1 << 30  # engines add the bias to the products in int32


@dataclass(frozen=True, eq=False)
class Convolution:
    name: str
    codes: Array
    scales: Array
    bias: Array
    harm: float


def plan_convolutions(
    layers: Sequence[Layer],
    seen: Observations,
    divisors: Mapping[str, Array],
    grids: Mapping[str, Grid],
    rounder: Rounder,
) -> Iterator[Convolution]:
    for layer in layers:
        rows = seen.take_rows(layer)
        if layer.name in divisors:
            rows /= np.repeat(divisors[layer.name], layer.taps)
        rows, trial = split_rows(rows)
        grid, exact = grids[str(layer.source.name)], layer.matrices()
        bias = np.zeros(layer.shape[0], np.float32) if layer.bias is None else layer.bias
        mean = rows.mean(axis=0, keepdims=True) if len(rows) else np.zeros_like(trial[:1])
        floor = np.abs(bias).reshape(layer.groups, 1, -1) / (grid.scale * _MAX_BIAS_CODE)
        # The bias takes up the mean of the error, so the weights need only follow the rest.
        weights = rounder.round(layer, exact, rows - mean, floor)
        restored = weights.restored()
        corrected = bias + _convolve(mean, exact - restored)[0]
        expected = _convolve(trial, exact) + bias
        harm = relative_error(expected, _convolve(grid.rounded(trial), restored) + corrected)
        codes = np.ascontiguousarray(weights.codes.transpose(0, 2, 1)).reshape(layer.shape)
        yield Convolution(layer.name, rounder.stored_once(layer, codes), weights.scales, corrected, harm)


def write_convolutions(
    writer: Writer, plans: Collection[Convolution], grids: Mapping[str, Grid], *, float_results: bool
) -> None:
    """`float_results` says that the engine's int8 kernels can write floats, and add them to a residual."""
    convs = {writer.nodes[plan.name]: plan for plan in plans}
    inside = dict.fromkeys(region(writer.model.graph, convs, grids))
    held: dict[ir.Value, Grid] = {}
    for node in reversed(inside):
        result = result_of(node)
        if not float_results or node not in convs:
            held.setdefault(result, grids[str(result.name)])
        if not float_results or node.op_type != "Add":
            for value in data_inputs(node):
                # A maximum of codes is the code of the maximum, so one grid serves both sides.
                pooled = node.op_type == "MaxPool" and sole_reader(value)
                held.setdefault(value, held[result] if pooled else grids[str(value.name)])
    written = {result_of(node) for node in inside}
    for node in inside:
        pin(node)
        if activation := activation_of(node):
            pin(activation)
    for value, grid in held.items():
        everywhere = value in written and not (float_results and needs_float(value, convs))
        _hold(writer, value, grid, None if everywhere else inside)
    for node, plan in convs.items():
        node.resize_inputs(3)
        node.replace_input_with(1, writer.weight(node, plan.codes, plan.scales, axis=0))
        node.replace_input_with(2, writer.constant(plan.bias))


def _hold(writer: Writer, value: ir.Value, grid: Grid, only: Collection[ir.Node] | None) -> None:
    """Passes `value` through 8 bits on its way to the nodes in `only`, or to everything."""
    uses = [use for use in value.uses() if only is None or use.node in only]
    beside = uses[0].node if only else value.producer()
    assert beside is not None
    held = writer.round_trip(beside, value, grid.scale, grid.zero)
    for node, index in uses:
        node.replace_input_with(index, held)
    if only is None and value.is_graph_output():
        outputs = writer.model.graph.outputs
        for index, output in enumerate(outputs):
            if output is value:
                outputs[index] = held
        value.name, held.name, held.shape = held.name, value.name, value.shape


def _convolve(rows: Array, matrices: Array) -> Array:
    grouped = rows.reshape(len(rows), len(matrices), -1).transpose(1, 0, 2)
    return np.asarray((grouped @ matrices).transpose(1, 0, 2).reshape(len(rows), -1))
