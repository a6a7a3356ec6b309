"""What is known of each value of a graph, as its tokens are followed."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from narrowcast.graph.facts import Facts
from narrowcast.graph.rows import Dims
from narrowcast.graph.tokens.cells import (
    ACTIVATION,
    ANYTHING,
    ZERO,
    cell_of,
)
from narrowcast.graph.tokens.places import Places, Reached, uniform
from narrowcast.graph.walk import describe
from narrowcast.tensors import Array

LENGTHS = (5, 7)  # of the two runs
_SCANNED_ELEMENTS = 1 << 22  # a larger constant is a weight


class Sizes:
    """Numbers that are linear in the length, and do not all stay the same."""


class Values:
    """Takes both runs' shapes of the main graph's request values, and the contents of the sized ones."""

    def __init__(
        self, facts: Facts, shapes: Mapping[ir.Value, list[Dims]], arrays: Mapping[ir.Value, list[Array]]
    ) -> None:
        self.facts, self.shapes, self.arrays = facts, shapes, arrays
        # An obstacle is harmless until an output needs its result.
        self.states: dict[ir.Value, Places | Sizes | Reached] = {}

    def state(self, value: ir.Value) -> Places | Sizes:
        if value not in self.states:
            tensor = self.facts.tensor(value)
            weight = tensor is not None and tensor.size > _SCANNED_ELEMENTS
            cell = ACTIVATION if weight else ANYTHING if tensor is None else cell_of(tensor.numpy())
            self.states[value] = uniform(cell)
        if isinstance(state := self.states[value], Reached):
            raise Reached(str(state))
        return state

    def places(self, value: ir.Value | None, where: str) -> Places:
        state = uniform(ZERO) if value is None else self.state(value)
        if isinstance(state, Sizes):
            raise Reached(f"{where} uses the length as a number")
        return state

    def axes(self, value: ir.Value) -> tuple[int, ...]:
        short, long = self.shapes.get(value, [(), ()])
        grown = {axis: pair for axis, pair in enumerate(zip(short, long, strict=False)) if pair[0] != pair[1]}
        if len(short) != len(long) or len(grown) > 2 or set(grown.values()) - {LENGTHS}:
            node = value.producer()
            raise Reached(f"{describe(node) if node else value.name} moves or merges the tokens")
        return tuple(grown)

    def rank(self, value: ir.Value | None) -> int:
        assert value is not None
        shape = self.shapes[value][0] if value in self.shapes else self.facts.shape(value)
        if shape is None:
            raise Reached(f"tokens cannot be followed past {value.name!r}, whose shape is unknown")
        return len(shape)

    def numbers(self, value: ir.Value | None) -> list[Array] | None:
        """What both runs hold, where that follows from the length alone."""
        if value is None:
            return None
        state = self.state(value)
        if isinstance(state, Places) and state.axes:
            return None
        if value in self.arrays:
            return self.arrays[value]
        if (constant := self.facts.constant(value)) is not None:
            return [constant] * 2
        number = state.cells[()].number if isinstance(state, Places) else None
        single = all(size == 1 for size in self.facts.shape(value) or ())
        return [np.array(number)] * 2 if number is not None and single else None

    def constant(self, value: ir.Value | None) -> Array | None:
        numbers = self.numbers(value)
        return numbers[0] if numbers and np.array_equal(numbers[0], numbers[1]) else None
