"""Whether requests may share a batch: only if no row's result can depend on another row.

The graph's structure must show it, at the request's sizes, and an experiment must then agree.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from narrowcast.engines.base import Predictor, RowSizes
from narrowcast.errors import InvalidInput, NarrowcastError
from narrowcast.graph.rows import BATCH_SIZES, Coupled, Reach, RowTracker
from narrowcast.precision.compare import is_float, relative_error
from narrowcast.precision.probe import Probe
from narrowcast.precision.samples import Samples
from narrowcast.tensors import Array, Signature, Tensors

ROUNDING = 1e-3  # kernels differ by batch size, and in a quantized model that moves some values a whole step
LOUDNESS = 300
_TOGETHER = ((0, 1), (2, 0, 1))  # the rows of one batch of each of BATCH_SIZES, in changing places
_MOST_SHAPES = 8  # of the samples, proved one by one where no proof speaks for other sizes

_Axes = tuple[tuple[str, int], ...]
_Sizes = tuple[int, ...]


def independent_sizes(path: Path, signature: Signature, samples: Samples) -> RowSizes:
    """The sizes at which the model's requests may share a batch. Raises Coupled, with why, if at none."""
    for role, specs in (("input", signature.inputs), ("output", signature.outputs)):
        for spec in specs:
            if spec.optional:
                raise Coupled(f"input {spec.name!r} is optional")
            # An output's rank is often not declared, and the runs below show it.
            if (spec.shape is not None or role == "input") and isinstance((spec.shape or (1,))[0], int):
                raise Coupled(f"{role} {spec.name!r} has no free first axis")
    if not signature.inputs:
        raise Coupled("the model has no inputs")
    axes = tuple(
        (spec.name, axis)
        for spec in signature.inputs
        for axis, size in enumerate(spec.shape or ())
        if axis and not isinstance(size, int)
    )
    try:
        with closing(Probe(path)) as probe:
            return _Sizing(probe, axes).run(_rows_by_shape(samples))
    except Coupled:
        raise
    except Exception as error:  # whatever went wrong, the model still serves without batching
        cause = error if isinstance(error, NarrowcastError) else type(error).__name__
        raise Coupled(f"a trial batch failed: {cause}") from None


def batching_obstacle(path: Path, signature: Signature, samples: Samples) -> str | None:
    """Why the model's requests must run one at a time, or None if its rows are independent. Never raises."""
    try:
        independent_sizes(path, signature, samples)
    except Coupled as reason:
        return str(reason)
    return None


def rows_hold(predictor: Predictor, samples: Samples, tolerance: float) -> bool:
    """Whether a loaded variant gives each row the same result, within `tolerance`, in any company."""
    try:
        rows = _rows_by_shape(samples)[0]
        batches = [predictor.run(_joined([rows[index] for index in order])) for order in _TOGETHER]
        _experiment(predictor.run, rows, batches, tolerance)
    except (Coupled, NarrowcastError):
        return False
    return True


class _Sizing:
    """Proves rows independent at the samples' sizes, and then at each other kind of size."""

    def __init__(self, probe: Probe, axes: _Axes) -> None:
        self._probe, self._axes = probe, axes

    def run(self, shapes: list[list[Tensors]]) -> RowSizes:
        rows, own = shapes[0], self._sizes(shapes[0])
        reach = self._prove(rows)
        # Axes of one size change together, since the model may need them equal.
        usual = {size: max(size, 2) for size in own}
        kinds = [usual, *(usual | {size: 1} for size in usual), dict.fromkeys(usual, 1)]
        tried: dict[_Sizes, Reach | None] = {own: reach}
        for kind in kinds:
            if (sizes := tuple(kind[size] for size in own)) not in tried:
                tried[sizes] = self._reach(self._resized(rows, sizes))
        general = [
            sizes for sizes, found in tried.items() if found is not None and self._extends(rows, sizes, found)
        ]
        if own in general:
            shown = {tuple(min(size, 2) for size in sizes) for sizes in general}
            return RowSizes(axes=self._axes, shown=tuple(sorted(shown)), exact=False)
        proved = [self._sizes(other) for other in shapes[1:_MOST_SHAPES] if self._reach(other) is not None]
        return RowSizes(axes=self._axes, shown=(own, *proved), exact=True)

    def _extends(self, rows: list[Tensors], sizes: _Sizes, reach: Reach) -> bool:
        if reach is Reach.ALL or max(sizes, default=1) == 1:
            return True
        # The model may take nothing larger than its samples.
        nearby = (tuple(size + step if size > 1 else size for size in sizes) for step in (1, -1))
        return reach is Reach.WITH_THE_NEXT and any(
            other.count(1) == sizes.count(1) and self._reach(self._resized(rows, other)) for other in nearby
        )

    def _reach(self, rows: list[Tensors]) -> Reach | None:
        try:
            return self._prove(rows)
        except (Coupled, NarrowcastError):
            return None

    def _prove(self, rows: list[Tensors]) -> Reach:
        seen = self._probe.watch(_joined([rows[index] for index in order]) for order in _TOGETHER)
        reach = RowTracker(self._probe.facts, seen.shapes, seen.arrays).check()
        _experiment(self._probe.run, rows, seen.outputs, ROUNDING)
        return reach

    def _sizes(self, rows: list[Tensors]) -> _Sizes:
        return tuple(rows[0][name].shape[axis] for name, axis in self._axes)

    def _resized(self, rows: list[Tensors], sizes: _Sizes) -> list[Tensors]:
        rows = [dict(row) for row in rows]
        for row in rows:
            for (name, axis), size in zip(self._axes, sizes, strict=True):
                row[name] = row[name].take(np.arange(size), axis, mode="wrap")
        return rows


def _rows_by_shape(samples: Samples) -> list[list[Tensors]]:
    """For each shape, the most common first, as many single rows as the largest trial batch needs."""
    by_shape: dict[object, list[Tensors]] = defaultdict(list)
    for feed in samples.feeds:
        if not all(array.ndim and len(array) for array in feed.values()):
            raise Coupled("a sample has no rows")
        row = {name: array[:1] for name, array in feed.items()}
        by_shape[tuple(array.shape for array in row.values())].append(row)
    if not by_shape:
        raise Coupled("there are no samples to try")
    return [
        [rows[index % len(rows)] for index in range(max(BATCH_SIZES))]
        for rows in sorted(by_shape.values(), key=len, reverse=True)
    ]


def _joined(rows: Sequence[Tensors]) -> Tensors:
    return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}


def _experiment(
    run: Callable[[Tensors], Tensors], rows: list[Tensors], batches: list[Tensors], tolerance: float
) -> None:
    alone = [run(row) for row in rows]
    trials: list[tuple[Sequence[int], Tensors]] = list(zip(_TOGETHER, batches, strict=True))
    if any(map(is_float, rows[1].values())):
        try:
            loud = {name: _louder(array) for name, array in rows[1].items()}
            trials.append(((-1, 0), run(_joined([loud, rows[0]]))))
        except InvalidInput:
            pass  # the model takes no such row, and a batch that fails is run again row by row
    for order, outputs in trials:
        for place, index in enumerate(order):
            for name, expected in alone[index].items() if index >= 0 else ():
                actual = outputs[name]
                if actual.shape != (len(order), *expected.shape[1:]) or expected.shape[:1] != (1,):
                    raise Coupled(f"output {name!r} does not have one row for each input row")
                if not _difference(expected, actual[place : place + 1]) <= tolerance:
                    raise Coupled(f"output {name!r} changes with the other rows of its batch")


def _louder(array: Array) -> Array:
    if not is_float(array):
        return array
    largest = float(np.finfo(np.float16).max) if array.dtype == np.float16 else 1e38
    with np.errstate(over="ignore"):
        return np.clip(array.astype(np.float64) * LOUDNESS, -largest, largest).astype(array.dtype)


def _difference(expected: Array, actual: Array) -> float:
    if not is_float(expected):
        return float(np.mean(expected != actual)) if expected.size else 0.0
    finite = np.isfinite(expected)
    if not np.array_equal(finite, np.isfinite(actual)):
        return np.inf
    return relative_error(expected[finite], actual[finite])
