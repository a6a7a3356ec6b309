"""Whether a model's answers depend on its padding. If they do not, it need not be computed.

An input is taken for a mask by its name, but only an experiment on the upload decides: rows are padded to
other lengths, with other rows' tokens under the mask's zeros, and no output may move. An experiment cannot
speak for an op that chooses by value, such as a maximum that padding wins only now and then.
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
from narrowcast.graph.files import load_model
from narrowcast.graph.walk import from_request, inlined
from narrowcast.precision.compare import norm_ratio, relative_error, squares
from narrowcast.precision.evidence import shuffled
from narrowcast.precision.samples import Samples
from narrowcast.tensors import Signature, Tensors

_ROWS = 12
_SHORTEST = (1, 2, 3, 5)  # real tokens, in rows that are made by cutting samples short
_LENGTHS = (128, 256, 512)  # tried beyond the samples' own, since a model may change its ways with length
_ROUNDING, _ELEMENT_ROUNDING = 3e-5, 1e-3  # in each trial, and of each output element over all trials
_CHOOSING = frozenset(
    """ArgMax ArgMin Compress GlobalMaxPool Hardmax If Loop MaxPool NonZero ReduceMax ReduceMin Scan TopK
    Unique""".split()  # noqa: SIM905
)


def find_padding(path: Path, signature: Signature, samples: Samples) -> Padding | None:
    """For a model whose rows are independent."""
    if not all("FP" in spec.datatype or spec.datatype == "BF16" for spec in signature.outputs):
        return None  # a label or an index may stay the same by chance
    rows = [{name: array[:1] for name, array in feeds.items()} for feeds in shuffled(samples)[:_ROWS]]
    for guess in _guesses(signature, rows):
        if not _chooses_by_value(path, guess.mask):
            with closing(reference(path)) as fp32:
                if found := _Experiment(fp32, rows, guess).run():
                    return found
    return None


def without_padding(samples: Samples, padding: Padding) -> Samples:
    def unpadded(feeds: Tensors) -> Tensors:
        if len(feeds[padding.mask]) != 1 or not fits(feeds, padding):
            return feeds
        return cut(feeds, padding, *kept_span(feeds[padding.mask][0], padding))

    return replace(samples, as_run=unpadded)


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


def _chooses_by_value(path: Path, mask: str) -> bool:
    model = inlined(load_model(path))
    held = from_request(model, [value for value in model.graph.inputs if value.name != mask])
    return any(n.op_type in _CHOOSING and not held.isdisjoint(n.inputs) for n in model.graph.all_nodes())


class _Experiment:
    def __init__(self, fp32: Predictor, rows: list[Tensors], guess: Padding) -> None:
        self._fp32, self._guess = fp32, guess
        self._rng = np.random.default_rng(0)
        self._tokens = {name: np.concatenate([row[name] for row in rows], axis=1) for name in guess.inputs}
        first = int(rows[0][guess.mask].argmax())
        self._rows = [*rows, *(cut(rows[0], guess, first, first + length) for length in _SHORTEST)]

    def run(self) -> Padding | None:
        trials = [(row, 1 + 2 * place) for place, row in enumerate(self._rows)]
        ends = {
            end: self._holds(self._guess.model_copy(update={end: True}), trials)
            for end in ("leading", "trailing")
        }
        if not any(ends.values()):
            return None
        padding, row = self._guess.model_copy(update=ends), self._rows[0]
        for length in (length for length in _LENGTHS if length > padding.longest):
            # Two short trials beside it give each element a scale.
            if not self._holds(padding, [(row, length - row[padding.mask].shape[1]), *trials[1:3]]):
                break
            padding = padding.model_copy(update={"longest": length})
        return padding

    def _holds(self, padding: Padding, trials: list[tuple[Tensors, int]]) -> bool:
        """Whether each row gives one answer with no padding, and with its own and that many more places."""
        sums: Tensors = {}
        for row, more in trials:
            try:
                bare = self._fp32.run(cut(row, padding, *kept_span(row[padding.mask][0], padding)))
                padded = self._fp32.run(self._padded(row, padding, more))
            except InvalidInput:
                return False
            for name, expected in padded.items():
                if not relative_error(expected, bare[name]) <= _ROUNDING:
                    return False
                both = np.stack(squares(expected, bare[name]))
                if sums.setdefault(name, np.zeros_like(both)).shape != both.shape:
                    return False
                sums[name] += both
        return all((norm_ratio(*both) <= _ELEMENT_ROUNDING).all() for both in sums.values())

    def _padded(self, row: Tensors, padding: Padding, more: int) -> Tensors:
        before = more // 2 if padding.leading and padding.trailing else more * padding.leading
        places, padded = self._rng.integers(self._tokens[padding.mask].shape[1], size=more), dict(row)
        for name in padding.inputs:
            filler = self._tokens[name][:, places]
            filler = np.zeros_like(filler) if name == padding.mask else filler
            padded[name] = np.concatenate([filler[:, :before], row[name], filler[:, before:]], axis=1)
        return padded
