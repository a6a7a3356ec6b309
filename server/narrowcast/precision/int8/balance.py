"""Evens out the channels of convolutions' activations, which must share one scale.

A channel can be divided by any positive factor in the convolutions that write it, and multiplied back in
those that read it, if only ReLUs, pools and residual additions lie between. The model computes the same.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from narrowcast.graph.walk import operand
from narrowcast.precision.edits import Names, add_constant, constant, op_of
from narrowcast.precision.int8.layers import Layer, readers
from narrowcast.precision.int8.ranges import Range
from narrowcast.tensors import Array

_PROPORTIONAL = ("Relu", "LeakyRelu", "MaxPool", "AveragePool", "GlobalAveragePool", "Add")
_QUIETEST = 1 / 16  # of the loudest channel
_STEADY = 0.65  # channels whose peaks are this steady are evened out fully


@dataclass
class _Stream:
    """Values whose channels can only be rescaled together."""

    values: dict[ir.Value, None] = field(default_factory=dict)
    writers: list[Layer] = field(default_factory=list)
    readers: list[Layer] = field(default_factory=list)
    exits: list[ir.Value] = field(default_factory=list)  # pooled to one pixel, and so cheap to scale back
    closed: bool = True  # nothing else writes or reads them


def balance_channels(model: ir.Model, layers: Sequence[Layer], ranges: dict[str, Range]) -> dict[str, Array]:
    """Changes `model` and `ranges`. Returns, by layer, what its input's channels were divided by."""
    names, divisors = Names(model), {}

    def scale_input(node: ir.Node, index: int, factors: Array) -> None:
        if (array := constant(operand(node, index))) is not None:
            name = names.fresh(f"{node.name}_balanced")
            node.replace_input_with(index, add_constant(model.graph, name, array * factors))

    for stream in list(_streams(layers)):
        factors = _factors(stream, ranges)
        if factors is None:
            continue
        for layer in stream.writers:
            scale_input(layer.node, 1, _along(1 / factors, len(layer.shape) - 1))
            scale_input(layer.node, 2, 1 / factors)
        for layer in stream.readers:
            by_output = np.repeat(factors.reshape(layer.groups, -1), layer.shape[0] // layer.groups, 0)
            scale_input(layer.node, 1, _along(by_output, len(layer.shape) - 2))
            divisors[layer.name] = factors
        for value in stream.values:
            if value.name in ranges:
                ranges[value.name] = ranges[value.name].divided(factors)
        for pooled in stream.exits:
            _scale_back(model, names, pooled, _along(factors, len(stream.writers[0].shape) - 2), ranges)
    return divisors


def _streams(layers: Sequence[Layer]) -> Iterator[_Stream]:
    convs = {layer.node: layer for layer in layers if not layer.shared}
    done: set[ir.Value] = set()
    for layer in convs.values():
        if layer.source not in done:
            stream = _flood(layer.source, convs)
            done.update(stream.values)
            if stream.closed:
                yield stream


def _flood(start: ir.Value, convs: dict[ir.Node, Layer]) -> _Stream:
    stream = _Stream()
    pending: list[ir.Value | None] = [start]
    while pending:
        value = pending.pop()
        if value is None or value in stream.values:
            continue
        stream.values[value] = None
        producer = value.producer()
        if producer in convs:
            stream.writers.append(convs[producer])
        elif producer and op_of(producer) in _PROPORTIONAL:
            pending.extend(producer.inputs)
        else:
            stream.closed = False
        if op_of(producer) == "GlobalAveragePool" and not any(node in convs for node in readers(value)):
            stream.exits.append(value)
            stream.closed &= not any(op_of(node) in _PROPORTIONAL for node in readers(value))
            continue
        stream.closed &= not value.is_graph_output()
        for node in readers(value):
            if node in convs:
                stream.readers.append(convs[node])
            elif op_of(node) in _PROPORTIONAL and node.graph is value.graph:
                pending.append(node.outputs[0])
            else:
                stream.closed = False
    return stream


def _factors(stream: _Stream, ranges: dict[str, Range]) -> Array | None:
    shapes = {(layer.shape[0], len(layer.shape)) for layer in stream.writers}
    read = [ranges[str(layer.source.name)] for layer in stream.readers]
    peaks = [found.peaks / found.peaks.max() for found in read if found.peaks.any()]
    if len(shapes) != 1 or not peaks:  # an addition broadcasts, or nothing was ever active
        return None
    # Only as far as the peaks can be trusted: a channel that was quiet on the samples may not stay so.
    strength = min(1, *(found.steadiness / _STEADY for found in read)) ** 2
    return np.asarray(np.maximum(np.max(peaks, axis=0), _QUIETEST) ** strength, np.float32)


def _scale_back(
    model: ir.Model, names: Names, pooled: ir.Value, factors: Array, ranges: dict[str, Range]
) -> None:
    pool = pooled.producer()
    assert pool is not None
    restored = ir.Value(name=names.fresh(f"{pooled.name}_balanced"), type=pooled.type, shape=pooled.shape)
    pooled.replace_all_uses_with(restored, replace_graph_outputs=True)
    ranges.pop(str(pooled.name), None)  # no region goes on past the Mul
    pooled.name, restored.name = restored.name, pooled.name
    inputs = [pooled, add_constant(model.graph, names.fresh(f"{pool.name}_factors"), factors)]
    pool.append(ir.node("Mul", inputs, outputs=[restored], name=names.fresh(f"{pool.name}/Mul")))


def _along(factors: Array, trailing: int) -> Array:
    return factors.reshape(*factors.shape, *[1] * trailing)
