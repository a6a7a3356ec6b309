"""Judges a variant's outputs against fp32's, row by row, and keeps only sums."""

import math
import re
from dataclasses import dataclass

import numpy as np

from narrowcast.precision.compare import is_float, norm_ratio, squares
from narrowcast.precision.report import OutputError
from narrowcast.tensors import Array, Tensors

SLICE_FACTOR = 3  # this many times the tolerance must hold on...
SLICE_SHARE = 0.95  # ...this share of the slices along each axis
TOP_CLASS_SHARE = 0.99
# Unseen inputs vary as the samples do, and the search stops at the first result that passes: two are too few.
_STANDARD_ERRORS = 3
_LIKELY_FLIPS = 0.4 * (1 - TOP_CLASS_SHARE)
_CLEAR_GAP = 0.1  # between the top two scores, as a share of the row's range
_SCORES = re.compile("logit|score|prob|class", re.IGNORECASE)


@dataclass(frozen=True)
class Verdict:
    outputs: tuple[OutputError, ...] = ()
    row_errors: tuple[float, ...] = ()  # of each row's worst output
    # What other inputs may give, since the rows are only a sample: an error, in the tolerance's terms...
    likely_at_most: float = 0.0
    likely_flips: float = 0.0  # ...and the share of two-class rows that change class
    failure: str = ""  # why there are no outputs
    emulated: bool = False

    def distance(self, tolerance: float, *, slices: bool = True) -> float:
        """The worst error over its limit. It changes smoothly, so it can rank nodes."""
        errors = [
            max(output.error, output.slice_error / SLICE_FACTOR if slices else 0) for output in self.outputs
        ]
        return math.inf if self.failure else max(errors, default=0) / tolerance

    def holds(self, tolerance: float, margin: float | None = None) -> bool:
        """With a margin, errors must be under that share of their limits, with room for chance besides."""
        if margin is not None and (self.likely_at_most > tolerance or self.likely_flips > _LIKELY_FLIPS):
            return False
        return self.distance(tolerance) <= (margin or 1) and not any(map(_changes_class, self.outputs))

    def describe(self, tolerance: float) -> str:
        if self.failure:
            return self.failure
        worst = max(self.outputs, key=lambda output: max(output.error, output.slice_error / SLICE_FACTOR))
        changed = next(filter(_changes_class, self.outputs), None)
        if changed and self.distance(tolerance) <= 1:
            return (
                f"output {changed.name!r} has an error of {changed.error:.3g}, and keeps its top class on "
                f"{changed.top_class_agreement:.1%} of clear rows, where {TOP_CLASS_SHARE:.0%} is needed"
            )
        if math.isinf(worst.error):
            return f"output {worst.name!r} has an error of inf: it is not finite where fp32's is"
        return (
            f"output {worst.name!r} has an error of {worst.error:.3g} overall and {worst.slice_error:.3g} "
            f"by slice, where the tolerance allows {tolerance:g} and {SLICE_FACTOR * tolerance:g}"
        )


def _changes_class(output: OutputError) -> bool:
    return output.top_class_agreement is not None and output.top_class_agreement < TOP_CLASS_SHARE


class Tally:
    """Takes the outputs of one request at a time."""

    def __init__(self) -> None:
        self._outputs: dict[str, _OutputTally] = {}
        self._row_errors: list[float] = []

    def add(self, expected: Tensors, actual: Tensors) -> None:
        self._outputs = self._outputs or {name: _OutputTally(name) for name in expected}
        errors = [self._outputs[name].add(array, actual[name]) for name, array in expected.items()]
        self._row_errors.append(max(errors, default=0))

    def verdict(self) -> Verdict:
        tallies = self._outputs.values()
        outputs = tuple(tally.result() for tally in tallies)
        bound = max((tally.likely_at_most() for tally in tallies), default=0)
        flips = max((tally.likely_flips() for tally in tallies), default=0)
        return Verdict(outputs, tuple(self._row_errors), bound, flips)


class _OutputTally:
    """For other types than floats, a differing element counts 1 and each element weighs 1."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._float = True
        self._requests: list[tuple[float, float]] = []  # the sums of each
        self._misshapen = 0
        self._rows: list[Array] = []  # errors along axis 0
        self._vectors: set[int] = set()  # the lengths of outputs with one axis
        self._slices: dict[tuple[int, int], Array] = {}  # by rank and axis: [difference or size, index]
        self._clear = self._agreed = 0
        self._gaps: list[Array] = []  # of two-class rows: [fp32's gap or its error, row]

    def add(self, expected: Array, actual: Array) -> float:
        self._float = is_float(expected)
        if expected.shape != actual.shape:
            self._misshapen += 1
            return 1.0
        if self._float:
            sums = np.stack(squares(expected, actual))
            self._add_slices(sums)
            self._add_classes(expected, actual)
        else:
            sums = np.stack([expected != actual, np.ones(expected.shape, bool)])
        difference, size = float(sums[0].sum()), float(sums[1].sum())
        self._requests.append((difference, size))
        return self._error(difference, size)

    def result(self) -> OutputError:
        difference, size = np.reshape(self._requests, (-1, 2)).sum(axis=0)
        # A request whose output has another shape disagrees whole.
        misshapen = self._misshapen / (self._misshapen + len(self._requests))
        error = max(self._error(difference, size), misshapen)
        requests = self._request_errors()
        axes = [norm_ratio(*sums) for (rank, _), sums in self._slices.items() if rank > 1 or self._is_row()]
        rows = self._row_errors()
        slices = [
            np.quantile(axis, SLICE_SHARE, method="inverted_cdf") for axis in (rows, *axes) if axis.size
        ]
        return OutputError(
            name=self._name,
            error=error,
            slice_error=float(max(slices, default=0)) if self._float else error,
            worst_row=float(max(rows.max(initial=0), requests.max(initial=0))),
            top_class_agreement=self._agreed / self._clear if self._clear else None,
        )

    def likely_at_most(self) -> float:
        """An upper bound on the overall error, or on a third of the error by row, whichever is larger."""
        difference, size = np.reshape(self._requests, (-1, 2)).T
        if not size.sum() or not np.isfinite(difference).all():
            return self._error(difference.sum(), size.sum())
        # A ratio of two sums over requests, whose spread says how far it may move.
        spread = np.linalg.norm((difference - size * (difference.sum() / size.sum())) / size.sum())
        overall = self._error(difference.sum() + _STANDARD_ERRORS * spread * size.sum(), size.sum())
        if not self._float:
            return overall
        # The number of rows past a percentile is binomial. One row is excused if the percentile excuses it.
        rows = np.sort(self._row_errors())[::-1]
        past = len(rows) * (1 - SLICE_SHARE)
        excused = max(int(past - 2 * math.sqrt(past * SLICE_SHARE)), int(past >= 1))
        return max(overall, float(rows[excused]) / SLICE_FACTOR)

    def likely_flips(self) -> float:
        """With two classes every row counts as clear, and the near ties that flip are too rare to be sampled.

        So the closest rows stand in for them: gaps are taken to be spread evenly from theirs down to zero.
        """
        if not self._gaps:
            return 0.0
        gaps, errors = np.concatenate(self._gaps, axis=1)
        closest = np.argsort(gaps)[: max(len(gaps) // 10, 4)]
        return float(len(closest) / len(gaps) * errors[closest].mean() / (2 * gaps[closest].max()))

    def _is_row(self) -> bool:
        """A vector of the same length for every request is one row of channels, not as many rows."""
        return len(self._vectors) == 1 and len(self._requests) > 1 and max(self._vectors) > 1

    def _request_errors(self) -> Array:
        return np.array([self._error(*sums) for sums in self._requests] + [1.0] * self._misshapen)

    def _row_errors(self) -> Array:
        if self._is_row() or not self._float:
            return self._request_errors()
        return np.concatenate([*self._rows, np.zeros(0)])

    def _error(self, difference: float, size: float) -> float:
        ratio = float(difference / (size or 1))
        return math.sqrt(ratio) if self._float else ratio

    def _add_slices(self, sums: Array) -> None:
        if sums.ndim == 1:
            sums = sums[:, None]
        rank = sums.ndim - 1
        for axis in range(rank):
            along = sums.sum(axis=tuple(other + 1 for other in range(rank) if other != axis))
            if axis == 0:
                self._rows.append(norm_ratio(*along))
            if axis > 0 or rank == 1:
                known = self._slices.get((rank, axis), np.zeros((2, 0)))
                longer, shorter = sorted((known, along.copy()), key=lambda array: -array.shape[1])
                longer[:, : shorter.shape[1]] += shorter
                self._slices[rank, axis] = longer
        if rank == 1:
            self._vectors.add(sums.shape[1])

    def _add_classes(self, expected: Array, actual: Array) -> None:
        """Class scores are a matrix of rows, or any output that is named as scores."""
        if expected.ndim > 2 and math.prod(expected.shape[2:]) == 1:
            expected, actual = (array.reshape(array.shape[:2]) for array in (expected, actual))
        if not expected.ndim or not (expected.ndim == 2 or _SCORES.search(self._name)):
            return
        axis = 1 if expected.ndim == 4 else -1  # an image of scores has its classes first
        if expected.shape[axis] < 2 or not expected.size:
            return
        scores, given = (np.moveaxis(array, axis, -1).astype(np.float64) for array in (expected, actual))
        second, first = np.moveaxis(np.partition(scores, -2)[..., -2:], -1, 0)
        with np.errstate(invalid="ignore"):
            clear = first - second > _CLEAR_GAP * (first - scores.min(axis=-1))
            if scores.shape[-1] == 2 and clear.any():
                moved = np.abs(np.diff(given - scores)[..., 0])
                self._gaps.append(np.stack([np.asarray(first - second)[clear], moved[clear]]))
        self._clear += int(clear.sum())
        self._agreed += int((clear & (scores.argmax(axis=-1) == given.argmax(axis=-1))).sum())
