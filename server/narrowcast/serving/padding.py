"""Whether a model's answers depend on its padding. If they do not, it need not be computed.

An input is taken for a mask by its name, but only an experiment on the upload decides: rows are padded to
other lengths, with other rows' tokens under the mask's zeros, and no output may move.
"""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from narrowcast.engines.base import Padding, Predictor
from narrowcast.engines.ort import reference
from narrowcast.engines.unpadded import cut, fits, kept_span
from narrowcast.errors import InvalidInput
from narrowcast.precision.compare import relative_error
from narrowcast.precision.evidence import shuffled
from narrowcast.precision.samples import Samples
from narrowcast.tensors import Signature, Tensors

_ROWS = 16
_ROUNDING = 3e-5
_LENGTHS = (128, 256, 512)  # tried beyond the samples' own, since a model may change its ways with length


def find_padding(path: Path, signature: Signature, samples: Samples) -> Padding | None:
    """For a model whose rows are independent."""
    if not all("FP" in spec.datatype or spec.datatype == "BF16" for spec in signature.outputs):
        return None  # a label or an index may stay the same by chance
    rows = [{name: array[:1] for name, array in feeds.items()} for feeds in shuffled(samples)[:_ROWS]]
    for guess in _guesses(signature, rows):
        with closing(reference(path)) as fp32:
            if found := _Experiment(fp32, rows, guess).run():
                return found
    return None


def without_padding(samples: Samples, padding: Padding) -> Samples:
    """The samples as a variant will see them."""

    def unpadded(feeds: Tensors) -> Tensors:
        if len(feeds[padding.mask]) != 1 or not fits(feeds, padding):
            return feeds
        return cut(feeds, padding, *kept_span(feeds[padding.mask][0], padding))

    return replace(samples, feeds=[unpadded(feeds) for feeds in samples.feeds])


def _guesses(signature: Signature, rows: list[Tensors]) -> Iterator[Padding]:
    sequences = [s for s in signature.inputs if s.shape and s.shape[1:] and not isinstance(s.shape[1], int)]
    for spec in sequences:
        masks = [row[spec.name] for row in rows]
        if "mask" in spec.name.lower() and all(
            mask.ndim == 2 and np.isin(mask, (0, 1)).all() and mask.any() for mask in masks
        ):
            inputs = tuple(
                other.name
                for other in sequences
                if all(row[other.name].shape[:2] == row[spec.name].shape for row in rows)
                and len({row[other.name].shape[2:] for row in rows}) == 1
            )
            longest = max(mask.shape[1] for mask in masks)
            yield Padding(mask=spec.name, inputs=inputs, longest=longest, leading=False, trailing=False)


class _Experiment:
    def __init__(self, fp32: Predictor, rows: list[Tensors], guess: Padding) -> None:
        self._fp32, self._rows, self._guess = fp32, rows, guess
        self._rng = np.random.default_rng(0)
        self._tokens = {name: np.concatenate([row[name] for row in rows], axis=1) for name in guess.inputs}

    def run(self) -> Padding | None:
        ends = {"leading": False, "trailing": False}
        for end in ends:
            one_end = self._guess.model_copy(update={end: True})
            ends[end] = all(self._holds(row, one_end, 1 + 2 * i) for i, row in enumerate(self._rows))
        if not any(ends.values()):
            return None
        padding = self._guess.model_copy(update=ends)
        row = self._rows[0]
        for length in (length for length in _LENGTHS if length > padding.longest):
            if not self._holds(row, padding, length - row[padding.mask].shape[1]):
                break
            padding = padding.model_copy(update={"longest": length})
        return padding

    def _holds(self, row: Tensors, padding: Padding, more: int) -> bool:
        """Whether the row gives one answer as it is, with no padding, and with `more` places of it."""
        before = more // 2 if padding.leading and padding.trailing else more * padding.leading
        padded = dict(row)
        places = self._rng.integers(self._tokens[padding.mask].shape[1], size=more)
        for name in padding.inputs:
            filler = self._tokens[name][:, places]
            filler = np.zeros_like(filler) if name == padding.mask else filler
            padded[name] = np.concatenate([filler[:, :before], row[name], filler[:, before:]], axis=1)
        bare = cut(row, padding, *kept_span(row[padding.mask][0], padding))
        try:
            expected = self._fp32.run(bare)
            return all(
                relative_error(expected[name], array) <= _ROUNDING
                for feeds in (padded, row)
                for name, array in self._fp32.run(feeds).items()
            )
        except InvalidInput:
            return False
