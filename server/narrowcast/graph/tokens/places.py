"""A tensor's token axes, with a cell for each place of one short row that stands for every row.

The row holds each kind of place, and each pair of kinds in each order that can occur. A cell holds for all
places of its kind; with two token axes, for all pairs of its kinds that come in its order.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import product
from typing import NamedTuple

from narrowcast.graph.tokens.cells import (
    ACTIVATION,
    EITHER,
    ORDINARY,
    ZERO,
    Cell,
    after,
    elementwise,
    hull,
    total,
)

REAL, HOLE, PAD = "R", "H", "P"  # a mask of 1; of 0, in both runs; of 0, in the padded run alone
_SHUT = -5 * ORDINARY  # a score this low gets no weight beside an ordinary one
_SEALED = -1e30  # and this low, none beside any whose square is finite

Index = tuple[int, ...]


class Reached(Exception):
    """Padding may change the answer. The message says where."""


class Places(NamedTuple):
    axes: tuple[int, ...]  # none, one or two, in rising order
    cells: dict[Index, Cell]

    def at(self, index: Index, among: Sequence[int]) -> Cell:
        """The cell that `index` reads, where this tensor's axes are those numbers of the index."""
        return self.cells[tuple(index[position] for position in among)]


def uniform(cell: Cell) -> Places:
    return Places((), {(): cell})


class Row:
    """Does what ops along a token axis do. `where` names the node, for a cell's cause."""

    def __init__(self, leading: bool, trailing: bool, holes: bool, *, float_inputs: bool) -> None:
        """With float inputs a request sets the size of the scores, so none can be taken for ordinary."""
        self._shut = _SEALED if float_inputs else _SHUT
        self.leading, self.trailing = leading, trailing
        self.kinds = 2 * leading * PAD + 2 * (holes * HOLE + REAL) + 2 * trailing * PAD

    def filled(self, axes: Iterable[int], cell: Callable[[Index], Cell]) -> Places:
        axes = tuple(axes)
        indices = product(range(len(self.kinds)), repeat=len(axes))
        return Places(axes, {index: cell(index) for index in indices})

    def own(self, places: Places) -> list[Cell]:
        """The cells that both runs have."""
        return [cell for index, cell in places.cells.items() if all(self.kinds[i] != PAD for i in index)]

    def summed(self, terms: Places, along: int, axes: Iterable[int], where: str) -> Places:
        def cell(index: Index) -> Cell:
            line = self._line(terms, along, index)
            result = total(*(term for kind, term in line if kind != PAD))
            if any(kind == PAD and term != ZERO for kind, term in line):
                return after(ACTIVATION, [result, _changed(f"{where} sums over the padding")])
            return result

        return self.filled(axes, cell)

    def running_sum(self, terms: Places, reverse: bool, where: str) -> Places:
        starts_in_padding = self.trailing if reverse else self.leading
        whole = self.summed(terms, 0, (), where).cells[()] if starts_in_padding else total(*self.own(terms))
        return self.filled(terms.axes, lambda _: after(ACTIVATION, [whole]))

    def picked(self, places: Places, along: int, axes: Iterable[int]) -> Places:
        """The place at an end that has no padding."""
        return self.filled(
            axes,
            lambda index: hull(*(cell for kind, cell in self._line(places, along, index) if kind != PAD)),
        )

    def softmax(self, scores: Places, along: int, where: str) -> Places:
        def weight(index: Index) -> Cell:
            query = index[:along] + index[along + 1 :]
            line = self._line(scores, along, query)
            if any(kind == PAD and score.high > self._shut for kind, score in line):
                return _changed(f"{where} gives weight to the padding")
            # Every row has a real place. If even that is masked, all places weigh alike.
            sure = [[score for kind, score in line if kind == REAL]]
            if query and self.kinds[query[0]] == REAL:
                sure.append([scores.cells[query * 2]])
            if not any(all(score.low >= -ORDINARY for score in keys) for keys in sure):
                return _changed(f"{where} may find every place masked")
            if scores.cells[index].high <= self._shut:
                return ZERO
            return after(EITHER, (score for _, score in line if score.high > self._shut))

        return self.filled(scores.axes, weight)

    def triangle(self, places: Places, upper: bool, diagonal: float, longest: int) -> Places:
        def cell(index: Index) -> Cell:
            down, across = (Cell(0, longest, place=place) for place in index)
            distance = elementwise("Sub", None, across, down)
            kept = elementwise(
                "GreaterOrEqual" if upper else "LessOrEqual", None, distance, Cell(diagonal, diagonal)
            )
            return elementwise("Where", None, kept, places.cells[index], ZERO)

        return self.filled(places.axes, cell)

    def _line(self, places: Places, along: int, rest: Index) -> list[tuple[str, Cell]]:
        """What may lie along one axis, for any place of the kind that `rest` has on the other."""
        return [
            (self.kinds[index[along]], cell)
            for index, cell in places.cells.items()
            if not rest or self.kinds[index[1 - along]] == self.kinds[rest[0]]
        ]


def _changed(cause: str) -> Cell:
    return EITHER._replace(cause=cause)
