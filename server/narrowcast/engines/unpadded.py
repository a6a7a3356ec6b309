"""Runs each row without its padding, for a model whose answers were shown not to depend on it."""

from collections import defaultdict

import numpy as np

from narrowcast.engines.base import Padding, Predictor
from narrowcast.engines.wrapper import Wrapper
from narrowcast.tensors import Array, Tensors


class Unpadded(Wrapper):
    """Rows of one length run together. Lengths are rounded up to `step`, so that there are fewer runs.

    What a row keeps depends on that row alone, so it gets the same answer in any company.
    """

    def __init__(self, inner: Predictor, padding: Padding, step: int) -> None:
        super().__init__(inner)
        self._padding, self._step = padding, step

    def run(self, feeds: Tensors) -> Tensors:
        padding = self._padding
        if not fits(feeds, padding):
            return self.inner.run(feeds)
        groups: dict[tuple[int, int], list[int]] = defaultdict(list)
        for row, mask in enumerate(feeds[padding.mask]):
            groups[kept_span(mask, padding, self._step)].append(row)
        parts = [
            self.inner.run(cut({name: array[rows] for name, array in feeds.items()}, padding, *span))
            for span, rows in groups.items()
        ]
        if len(parts) == 1:
            return parts[0]
        order = np.argsort(np.concatenate(list(groups.values())))
        return {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}


def mask_of(feeds: Tensors, padding: Padding) -> Array | None:
    """None unless the request's shapes are of the kind that padding was shown to leave alone."""
    mask = feeds[padding.mask]
    for name, array in feeds.items():
        if len(array) != len(mask) or (name in padding.inputs and array.shape[1] != mask.shape[1]):
            return None
    return mask if mask.shape[1] <= padding.longest else None


def fits(feeds: Tensors, padding: Padding) -> bool:
    """Whether the request has padding that may be left out. Any other runs as it is."""
    mask = mask_of(feeds, padding)
    return mask is not None and bool(not mask.all() and ((mask == 0) | (mask == 1)).all())


def kept_span(mask: Array, padding: Padding, step: int = 1) -> tuple[int, int]:
    """Of one row. A row that is all padding stays whole: it attends to every place alike."""
    real = np.flatnonzero(mask)
    if not len(real):
        return 0, len(mask)
    start, end = int(real[0]) * padding.leading, int(real[-1]) + 1 if padding.trailing else len(mask)
    if not padding.holes and end - start > len(real):
        return 0, len(mask)
    return start // step * step, min(-(-end // step) * step, len(mask))


def cut(feeds: Tensors, padding: Padding, start: int, end: int) -> Tensors:
    return feeds | {name: feeds[name][:, start:end] for name in padding.inputs}
