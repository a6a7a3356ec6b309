"""Chooses how the input rows of matrix products are brought to 8 bits.

A row has one scale, so a few large channels leave the rest little resolution. Dividing those channels, and
multiplying their weights, shares the loss between the two (SmoothQuant: Xiao et al., 2022). Whatever is
chosen here, the scale is taken from each row as it comes, so no input is ever clipped.
"""

from dataclasses import dataclass, replace

import numpy as np

from narrowcast.precision.int8.rotation import rotate_rows, rotate_weights
from narrowcast.precision.int8.rounding import steps
from narrowcast.tensors import Array

MIDDLE = 128
LEAST_SCALE = np.float32(1e-36)  # for a row of zeros
_ZEROS = (MIDDLE, 96, 64, 32, 16)  # after GELU or ReLU, few codes are needed below zero
_STRENGTHS = (0.3, 0.5, 0.7, 0.9)
_FEW_ROWS, _TRIAL_ROWS, _TRIAL_COLUMNS = 16, 512, 128
_LOUD = 2  # times the median row's length
# Shares of the noise's power: what is left of the weights' once rounding is compensated, and of all of it
# where smoothing pays for the pass that it may take.
_AFTER_COMPENSATION, _WORTH_A_PASS = 0.4, 0.85
_WORTH_ROTATING = 0.7  # and where rotation pays for its own
_BEYOND_CHANCE = 0.1  # for smoothing, where any spread would fit the few rows that there are
_FAINT, _MOST_SPREAD = 1 / 8, 1e4


@dataclass(frozen=True, eq=False)
class RowFormat:
    """A row x is coded as (x - centre) / spread, perhaps rotated, over its own scale, plus `zero`."""

    zero: int = MIDDLE
    spread: Array | None = None
    centre: Array | None = None
    rotated: bool = False

    def smooth(self, rows: Array) -> Array:
        return rotate_rows(self.level(rows)) if self.rotated else self.level(rows)

    def level(self, rows: Array) -> Array:
        """The part that treats each channel by itself."""
        rows = rows if self.centre is None else rows - self.centre
        return rows if self.spread is None else rows / self.spread

    def absorb(self, matrices: Array) -> Array:
        matrices = matrices if self.spread is None else matrices * self.spread[:, None]
        return rotate_weights(matrices) if self.rotated else matrices

    def rounded(self, smoothed: Array) -> Array:
        scales = _row_scales(smoothed.min(axis=1), smoothed.max(axis=1), self.zero)[:, None]
        return np.asarray(np.rint(smoothed / scales) * scales)


def evened(rows: Array) -> Array:
    """Turns loud rows down to a usual length, so that nothing is fitted to them alone."""
    lengths = np.linalg.norm(rows.astype(np.float64), axis=1, keepdims=True)
    if not lengths.any():
        return rows
    usual = _LOUD * np.median(lengths[lengths > 0])
    return np.asarray(rows * (usual / np.maximum(lengths, usual)).astype(np.float32))


def choose_format(
    rows: Array,
    matrices: list[Array],
    partners: Array | None,
    *,
    centred: bool,
    symmetric: bool,
    may_rotate: bool,
) -> RowFormat:
    """The format with the least expected noise in the products of `rows` and each matrix.

    `centred` allows an offset, which is safe only after a norm: it would drown a row that is much smaller.
    """
    if not rows.any():
        return RowFormat()
    few = len(rows) < _FEW_ROWS  # these can show an outlier, and nothing finer
    centre = rows.mean(axis=0) if centred and not few else None
    zeros = _ZEROS[:1] if symmetric or few else _ZEROS
    plain = evened(rows[:_TRIAL_ROWS]).astype(np.float64)
    columns = np.concatenate([one[:, :, :: -(-one.shape[2] // _TRIAL_COLUMNS)] for one in matrices], axis=2)

    def trial(smoothing: RowFormat) -> tuple[float, RowFormat]:
        smoothed, weights = smoothing.smooth(plain), smoothing.absorb(columns).astype(np.float64)
        low, high = smoothed.min(axis=1), smoothed.max(axis=1)
        grids = {zero: np.mean(_row_scales(low, high, zero) ** 2) for zero in zeros}
        zero = min(grids, key=grids.__getitem__)
        from_rows = grids[zero] * np.sum(weights**2)
        from_weights = np.sum(steps(weights, partners) ** 2) * np.sum(smoothed**2) / len(smoothed)
        return float(from_rows + _AFTER_COMPENSATION * from_weights), replace(smoothing, zero=zero)

    powers = np.square(_relative(np.abs(evened(rows if centre is None else rows - centre))))
    reach = _relative(_reach(matrices), 0.25)

    def best(rotated: bool) -> tuple[float, RowFormat]:
        # The fourth moment follows a channel's peaks, which rotation removes. A maximum is less steady.
        sizes = powers.mean(axis=0) ** 0.5 if rotated else np.square(powers).mean(axis=0) ** 0.25
        spreads = (_relative(sizes, 0.25) ** strength / reach ** (1 - strength) for strength in _STRENGTHS)
        trials = (trial(RowFormat(MIDDLE, spread.astype(np.float32), centre, rotated)) for spread in spreads)
        smoothed, unsmoothed = min(trials, key=lambda pair: pair[0]), trial(RowFormat(rotated=rotated))
        pays = smoothed[0] < (_BEYOND_CHANCE if few else _WORTH_A_PASS) * unsmoothed[0]
        return smoothed if pays else unsmoothed

    noise, form = best(rotated=False)
    if may_rotate and (mixed := best(rotated=True))[0] < _WORTH_ROTATING * noise:
        return mixed[1]
    return form


def expecting_outliers(form: RowFormat, matrices: list[Array]) -> RowFormat:
    """For when no real rows can tell: a channel with far fainter weights than the rest may be far louder.

    It is divided until its weights are half the usual size, which does no harm if it is not.
    """
    reach = _reach([replace(form, rotated=False).absorb(one) for one in matrices])
    usual = np.median(reach)
    faint = reach < _FAINT * usual
    if not faint.any():
        return form
    spread = np.where(faint, usual / 2 / np.maximum(reach, usual / _MOST_SPREAD), 1).astype(np.float32)
    return replace(form, spread=spread if form.spread is None else spread * form.spread)


def _reach(matrices: list[Array]) -> Array:
    """The size of each channel's weights."""
    return np.asarray(np.max([np.linalg.norm(one[0], axis=1) for one in matrices], axis=0))


def _relative(sizes: Array, floor: float = 0.0) -> Array:
    """Over their mean. The floor keeps a channel that the samples left idle from being magnified."""
    mean = sizes.mean(dtype=np.float64)
    return np.asarray(np.maximum(sizes / np.float32(mean), floor)) if mean > 0 else np.ones_like(sizes)


def _row_scales(low: Array, high: Array, zero: int) -> Array:
    return np.asarray(np.maximum(np.maximum(high / (255 - zero), low / -zero), LEAST_SCALE))
