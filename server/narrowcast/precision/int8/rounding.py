"""Rounds weights to int8, with one scale for each output channel.

Given sample rows, the error of each rounded input is made up for in the inputs not yet rounded, as far as
the two move together (GPTQ: Frantar et al., 2022; in the form of Chee et al., 2023, which needs no inverse).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from narrowcast.precision.int8.layers import Layer
from narrowcast.tensors import Array

_PEAK = 127
# Without VNNI, x86 adds the products of two neighbouring inputs in 16 bits: 255 * 128 is the most that fits.
_PAIR_PEAK = 128
_OPERATIONS = 4e11  # to spend on compensation over a whole model: some ten seconds of one core
_WINDOWS = (2048, 1024, 512, 256, 128)
_SHRINKAGE, _DAMPING = 0.25, 0.01
_STRIDE = 32  # inputs rounded between two updates of the rest


@dataclass(frozen=True, eq=False)
class Weights:
    codes: Array  # int8, [groups, inputs, outputs]
    scales: Array  # [groups, 1, outputs]

    def restored(self) -> Array:
        return np.asarray(self.codes * self.scales)


@dataclass(frozen=True)
class Rounder:
    saturates: bool  # whether the device needs the bound on pairs
    window: int  # how many inputs make up for each other; 0 rounds each to its nearest
    _codes: dict[object, Array] = field(default_factory=dict)

    @classmethod
    def for_layers(cls, layers: Sequence[Layer], *, saturates: bool) -> "Rounder":
        """Takes the widest window that the model's size leaves time for."""

        def cost(window: int) -> float:
            total = 0.0
            for layer in layers:
                inputs = layer.width // layer.groups
                span = min(window, inputs)
                # Covariance, factorisation and updates, and the interpreter's time for each input.
                total += span * (layer.width * (4096 + span) + math.prod(layer.shape)) + 1e6 * inputs
            return total

        return cls(saturates, next((window for window in _WINDOWS if cost(window) <= _OPERATIONS), 0))

    def partners(self, layer: Layer) -> Array | None:
        """For each input, the one whose product is added to its own in 16 bits. None if none is.

        An input that is its own partner is held to 7 bits, which is safe beside any other.
        """
        channels, taps = layer.shape[1 if layer.is_conv else 0], layer.taps
        depthwise = layer.is_conv and layer.groups == layer.shape[0] > 1 and channels == 1
        if not self.saturates or depthwise:  # depthwise kernels widen before they add
            return None
        index = np.arange(channels * taps).reshape(channels, taps)
        return index.ravel() if channels % 2 else index[np.arange(channels) ^ 1].ravel()

    def round(self, layer: Layer, matrices: Array, rows: Array, floor: Array | float = 0.0) -> Weights:
        """`rows` is [count, groups * inputs], and may be empty. No scale is below `floor`."""
        partners = self.partners(layer)
        scales = np.maximum(steps(matrices, partners), floor).astype(np.float32)
        scales[scales < np.finfo(np.float32).tiny] = 1
        exact = np.divide(matrices, scales, order="C")
        if layer.shared or not self.window or not rows.any():
            return Weights(np.rint(exact).astype(np.int8), scales)
        groups, inputs, _ = exact.shape
        rows = (rows / np.abs(rows).max()).reshape(len(rows), groups, inputs).transpose(1, 0, 2)
        codes = np.zeros(exact.shape, np.int8)
        for part in np.array_split(np.arange(inputs), -(-inputs // self.window)):
            order, feedback = _feedback(rows[:, :, part[0] : part[-1] + 1])
            _round_in_turn(exact, codes, part[order], feedback, partners)
        return Weights(codes, scales)

    def stored_once(self, layer: Layer, codes: Array) -> Array:
        """The same array for layers that share a weight, unless they read it differently."""
        first = self._codes.setdefault(layer.node.inputs[1], codes)
        return first if first is codes or np.array_equal(first, codes) else codes


def steps(matrices: Array, partners: Array | None) -> Array:
    """The finest scales at which the weights, rounded to their nearest, keep within both bounds."""
    finest = np.abs(matrices).max(axis=1, keepdims=True) / _PEAK
    if partners is not None:  # two roundings add at most 1 to a pair
        pairs = np.abs(matrices + matrices[:, partners]).max(axis=1, keepdims=True)
        finest = np.maximum(finest, pairs / (_PAIR_PEAK - 1))
    return np.asarray(finest)


def _feedback(rows: Array) -> tuple[Array, Array]:
    """The inputs from the weakest to the strongest, and [group, i, j]: how much of j's error i takes on."""
    _, count, inputs = rows.shape
    moments = rows.transpose(0, 2, 1) @ rows
    power = np.einsum("gii->gi", moments)
    order = np.argsort(power.sum(axis=0))
    # The fewer the rows, the more of what looks like correlation is chance.
    power *= 1 + _SHRINKAGE * inputs / count
    power += _DAMPING * power.mean(axis=1, keepdims=True) + 1e-12
    factor = np.linalg.cholesky(moments[:, order][:, :, order])
    return order, np.ascontiguousarray((factor / np.einsum("gii->gi", factor)[:, None]).transpose(0, 2, 1))


def _round_in_turn(exact: Array, codes: Array, order: Array, feedback: Array, partners: Array | None) -> None:
    """Fills `codes` for the inputs in `order`, last first."""
    errors = np.zeros((len(exact), len(order), exact.shape[2]), np.float32)
    for stop in range(len(order), 0, -_STRIDE):
        start = max(0, stop - _STRIDE)
        targets = exact[:, order[start:stop]] + feedback[:, start:stop, stop:] @ errors[:, stop:]
        for place in range(stop - 1, start - 1, -1):
            index = order[place]
            recent = feedback[:, place : place + 1, place + 1 : stop] @ errors[:, place + 1 : stop]
            code = np.rint(targets[:, place - start] + recent[:, 0])
            limit = _PEAK
            if partners is not None and partners[index] == index:
                limit = _PAIR_PEAK // 2
            elif partners is not None:  # a partner still to be rounded counts as zero, and yields in its turn
                other = codes[:, partners[index]].astype(np.float32)
                code = np.minimum(np.maximum(code, -_PAIR_PEAK - other), _PAIR_PEAK - other)
            codes[:, index] = code = np.minimum(np.maximum(code, -limit), limit)
            errors[:, place] = exact[:, index] - code
