"""Pads requests to a few lengths, so that they share batches and recordings, and cuts the answers back."""

from collections.abc import Sequence

import numpy as np

from narrowcast.engines.base import Padding, Predictor
from narrowcast.engines.buckets import bucket
from narrowcast.engines.unpadded import mask_of
from narrowcast.engines.wrapper import Wrapper
from narrowcast.errors import Exhausted, InvalidInput, TooLarge
from narrowcast.tensors import Array, Tensors

_STEP = 8  # attention kernels need a multiple of this


def padded_length(feeds: Tensors, padding: Padding) -> int:
    """The length to pad a request to, or 0 if it must run as it is."""
    mask = mask_of(feeds, padding)
    if mask is None or not mask.size:
        return 0
    real = mask == 1
    if np.count_nonzero(real) < mask.size and not (
        padding.holes and (real | (mask == 0)).all() and real.any(axis=1).all()
    ):
        return 0
    return min(bucket(mask.shape[1], _STEP), padding.longest)


def joined(parts: Sequence[Tensors], padding: Padding, length: int) -> Tensors:
    """A row is filled with its own first real token, which is a valid index and of an ordinary size."""
    rows = sum(len(part[padding.mask]) for part in parts)
    batch = {
        name: np.zeros((rows, length, *a.shape[2:]), a.dtype)
        for name, a in parts[0].items()
        if name in padding.inputs
    }
    ends, start = np.empty((rows, 1), int), 0
    for part in parts:
        count, own = part[padding.mask].shape
        for name, array in batch.items():
            array[start : start + count, :own] = part[name]
        ends[start : start + count] = own
        start += count
    added = np.arange(length) >= ends
    first = np.arange(rows)[:, np.newaxis], (batch[padding.mask] != 0).argmax(axis=1, keepdims=True)
    for name, array in batch.items():
        if name != padding.mask:
            np.copyto(array, array[first], where=added.reshape(rows, length, *[1] * (array.ndim - 2)))
    return batch | {
        name: np.concatenate([part[name] for part in parts]) for name in parts[0].keys() - batch.keys()
    }


def cut_back(array: Array, axes: Sequence[int], start: int, rows: int, length: int) -> Array:
    index = [slice(start, start + rows), *[slice(None)] * (array.ndim - 1)]
    for axis in axes:
        index[axis] = slice(length)
    return np.ascontiguousarray(array[tuple(index)])


class Padded(Wrapper):
    """For a model whose answers were shown not to depend on padding at the end of a row."""

    def __init__(self, inner: Predictor, padding: Padding) -> None:
        super().__init__(inner)
        self._padding = padding

    def run(self, feeds: Tensors) -> Tensors:
        return self.run_each([feeds])[0]

    def run_each(self, parts: Sequence[Tensors]) -> list[Tensors]:
        padding = self._padding
        lengths = [padded_length(part, padding) for part in parts]
        if not all(lengths) or all(part[padding.mask].shape[1] == max(lengths) for part in parts):
            return self.inner.run_each(parts)
        try:
            outputs = self.inner.run(joined(parts, padding, max(lengths)))
        except (Exhausted, InvalidInput, TooLarge):
            if len(parts) > 1:
                raise  # for the scheduler to find the request at fault
            return self.inner.run_each(parts)
        answers, start = [], 0
        for part in parts:
            rows, length = part[padding.mask].shape
            answers.append(
                {
                    name: cut_back(a, padding.outputs.get(name, ()), start, rows, length)
                    for name, a in outputs.items()
                }
            )
            start += rows
        if all(map(_finite, outputs.values())):
            return answers
        # A weight of zero does not stop a NaN or an infinity, which may have come from the padding.
        return [
            answer if all(map(_finite, answer.values())) else self.inner.run(part)
            for part, answer in zip(parts, answers, strict=True)
        ]

    def warm_up(self, feeds: Tensors, batch_limit: int) -> None:
        length = padded_length(feeds, self._padding)
        self.inner.warm_up(joined([feeds], self._padding, length) if length else feeds, batch_limit)


def _finite(array: Array) -> bool:
    return array.dtype.kind in "biuO" or bool(np.isfinite(array).all())
