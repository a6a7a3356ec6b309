"""Whether a model's answers depend on its padding. If they do not, it may be added, or left out.

The graph must show it, and an experiment must then agree: rows are padded to other lengths, with other rows'
tokens under the mask's zeros, and no output may move.
"""

from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import numpy as np

from narrowcast.engines.base import Padding, Predictor, RowSizes
from narrowcast.engines.buckets import bucket
from narrowcast.engines.ort import reference
from narrowcast.engines.padded import Padded, cut_back, joined
from narrowcast.engines.unpadded import cut, fits, kept_span
from narrowcast.errors import InvalidInput, NarrowcastError
from narrowcast.graph.tokens.places import Reached, Row
from narrowcast.graph.tokens.tracker import TokenTracker
from narrowcast.graph.tokens.values import LENGTHS, Values
from narrowcast.precision.compare import is_float, norm_ratio, relative_error, squares
from narrowcast.precision.evidence import shuffled
from narrowcast.precision.probe import Probe
from narrowcast.precision.samples import Samples
from narrowcast.tensors import Array, ShapeRange, Signature, Tensors

_ROWS = 12
_SHORTEST = (1, 2, 3, 5)  # real tokens, in rows that are made by cutting samples short
_BEYOND_SHORTEST = (2, 9, 20)  # the lengths in one batch of a variant's own trial
_LONGEST = 512  # or the samples' own length; a longer row fills a GPU by itself
_ROUNDING, _ELEMENT_ROUNDING = 3e-5, 1e-3  # in each trial, and of each output element over all trials
# Whether padding leads, and whether it trails; the most useful first.
_ANY_END, _TRAILING = ((True, True), (False, True), (True, False)), ((False, True),)


def has_tokens(signature: Signature) -> bool:
    return bool(_sequences(signature))


def find_padding(
    path: Path,
    signature: Signature,
    samples: Samples,
    sizes: RowSizes,
    ranges: Mapping[str, ShapeRange],
    *,
    added: bool,
) -> Padding:
    """For a model whose rows are independent at `sizes`. Raises Reached with the reason."""
    inputs = _sequences(signature)
    if other := next((name for name, axis in sizes.axes if axis != 1), None):
        raise Reached(f"input {other!r} has a free size other than its rows and its length")
    rows = _rows(samples, inputs)
    masks = [name for name in inputs if rows and all(_is_mask(row, name) for row in rows)]
    if not masks:
        raise Reached("no input is a mask of zeros and ones over the tokens of every sample")
    longest = max(_LONGEST, bucket(max(row[masks[0]].shape[1] for row in rows)))
    longest = min([longest, *(ranges[name].max[1] for name in inputs if name in ranges)])
    guesses = [Padding(mask=mask, inputs=inputs, longest=longest, added=added) for mask in masks]
    try:
        padding = _shown(path, rows[0], guesses)
        if sizes.exact or not {(size,) * len(inputs) for size in (1, 2)} <= set(sizes.shown):
            raise Reached("rows were not shown to be independent at every length")
        with closing(reference(path)) as fp32:
            return _Experiment(fp32, rows, padding).run()
    except Reached:
        raise
    except Exception as error:  # whatever went wrong, the model still serves without padding
        cause = error if isinstance(error, NarrowcastError) else type(error).__name__
        raise Reached(f"a trial at another length failed: {cause}") from None


def padding_holds(
    predictor: Predictor,
    samples: Samples,
    padding: Padding,
    ranges: Mapping[str, ShapeRange],
    tolerance: float,
) -> bool:
    """Whether a loaded variant gives rows of several lengths the same results together as alone."""
    shortest = max([1, *(ranges[name].min[1] for name in padding.inputs if name in ranges)])
    real = [_real_part(row, padding) for row in _rows(samples, padding.inputs) if row[padding.mask].any()]
    rows = [
        _repeated(row, padding, min(shortest + more, padding.longest))
        for row, more in zip(cycle(real), _BEYOND_SHORTEST, strict=False)
    ]
    try:
        alone, together = [*map(predictor.run, rows)], Padded(predictor, padding).run_each(rows)
    except NarrowcastError:
        return False
    return all(
        relative_error(expected, answer[name]) <= tolerance
        for outputs, answer in zip(alone, together, strict=True)
        for name, expected in outputs.items()
    )


def without_padding(samples: Samples, padding: Padding) -> Samples:
    def unpadded(feeds: Tensors) -> Tensors:
        if len(feeds[padding.mask]) != 1 or not fits(feeds, padding):
            return feeds
        return cut(feeds, padding, *kept_span(feeds[padding.mask][0], padding))

    return replace(samples, as_run=unpadded)


def _sequences(signature: Signature) -> tuple[str, ...]:
    return tuple(
        s.name for s in signature.inputs if s.shape and s.shape[1:] and not isinstance(s.shape[1], int)
    )


def _rows(samples: Samples, inputs: tuple[str, ...]) -> list[Tensors]:
    agreeing = [feeds for feeds in shuffled(samples) if len({feeds[name].shape[1] for name in inputs}) == 1]
    return [{name: array[:1] for name, array in feeds.items()} for feeds in agreeing[:_ROWS]]


def _is_mask(row: Tensors, name: str) -> bool:
    return bool(row[name].ndim == 2 and np.isin(row[name], (0, 1)).all() and row[name].any())


def _real_part(row: Tensors, padding: Padding) -> Tensors:
    return row | {name: row[name][:, row[padding.mask][0] == 1] for name in padding.inputs}


def _repeated(row: Tensors, padding: Padding, length: int) -> Tensors:
    return row | {name: row[name].take(np.arange(length), 1, mode="wrap") for name in padding.inputs}


def _shown(path: Path, row: Tensors, guesses: list[Padding]) -> Padding:
    """The first guess that the graph bears out, with the most padding that it allows."""
    reasons = []
    with closing(Probe(path)) as probe:
        for guess in guesses:
            floats = any(is_float(array) for name, array in row.items() if name != guess.mask)
            token = cut(_real_part(row, guess), guess, 0, 1)
            seen = probe.watch(joined([token], guess, length) for length in LENGTHS)
            for padding in _forms(guess):
                kinds = Row(padding.leading, padding.trailing, padding.holes, float_inputs=floats)
                tracker = TokenTracker(Values(probe.facts, seen.shapes, seen.arrays), kinds, padding.longest)
                try:
                    outputs = tracker.check(padding.mask)
                    if outputs and not padding.added:
                        raise Reached(f"output {next(iter(outputs))!r} has a value for every token")
                    return padding.model_copy(update={"outputs": outputs, "longest": tracker.rules.longest})
                except Reached as reason:
                    if not padding.leading and not padding.holes:
                        reasons.append(reason)
    raise reasons[0]


def _forms(guess: Padding) -> Iterator[Padding]:
    for holes in (True, False):
        for leading, trailing in _TRAILING if guess.added else _ANY_END:
            yield guess.model_copy(update={"leading": leading, "trailing": trailing, "holes": holes})


class _Experiment:
    def __init__(self, fp32: Predictor, rows: list[Tensors], padding: Padding) -> None:
        self._fp32, self._padding = fp32, padding
        self._rng = np.random.default_rng(0)
        rows = [_real_part(row, padding) for row in rows]
        self._tokens = {name: np.concatenate([row[name] for row in rows], axis=1) for name in padding.inputs}
        self._rows = [*(cut(rows[0], padding, 0, length) for length in _SHORTEST), *rows]

    def run(self) -> Padding:
        """Raises Reached."""
        longest = self._longest()
        trials = [(self._rows[0], longest - 1)]
        for place, row in enumerate(self._rows):
            row = cut(row, self._padding, 0, longest - 1)
            trials.append((row, min(1 + 2 * place, longest - row[self._padding.mask].shape[1])))
        sums: Tensors = {}
        for row, more in trials:
            for name, (bare, padded) in self._both(row, more).items():
                if not relative_error(bare, padded) <= _ROUNDING:
                    raise _moved(name)
                if is_float(bare):
                    # Summed over the tokens, so that rows of all lengths give each element its scale.
                    both = np.stack(
                        [part.sum(self._padding.outputs.get(name, ())) for part in squares(bare, padded)]
                    )
                    sums[name] = sums.get(name, 0) + both
        for name, both in sums.items():
            if not (norm_ratio(*both) <= _ELEMENT_ROUNDING).all():
                raise _moved(name)
        return self._padding.model_copy(update={"longest": longest})

    def _longest(self) -> int:
        """A table of positions may end sooner than the graph's slices show."""
        works, fails, length = LENGTHS[-1], self._padding.longest + 1, self._padding.longest
        while works + 1 < fails:
            try:
                self._fp32.run(joined(self._rows[:1], self._padding, length))
                works = length
            except InvalidInput:
                fails = length
            length = (works + fails) // 2
        return fails - 1

    def _both(self, row: Tensors, more: int) -> dict[str, tuple[Array, Array]]:
        """The row's outputs by itself, and with that many more places."""
        padding, length = self._padding, row[self._padding.mask].shape[1]
        before = more // 2 if padding.leading and padding.trailing else more * padding.leading
        places, longer = self._rng.integers(self._tokens[padding.mask].shape[1], size=more), dict(row)
        for name in padding.inputs:
            filler = self._tokens[name][:, places]
            filler = np.zeros_like(filler) if name == padding.mask else filler
            longer[name] = np.concatenate([filler[:, :before], row[name], filler[:, before:]], axis=1)
        bare, padded = self._fp32.run(row), self._fp32.run(longer)
        return {
            name: (bare[name], cut_back(array, padding.outputs.get(name, ()), 0, 1, length))
            for name, array in padded.items()
        }


def _moved(output: str) -> Reached:
    return Reached(f"output {output!r} changed with the padding in a trial")
