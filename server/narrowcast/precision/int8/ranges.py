"""What the samples show of an activation's range, and the 8-bit grid that follows from it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from narrowcast.tensors import Array

_MAX_HEADROOM = 3.0
_ENOUGH_SAMPLES = 8


@dataclass(frozen=True)
class Grid:
    """The 256 values that an activation can take. Anything beyond them is clipped."""

    scale: float
    zero: np.integer[Any]

    def rounded(self, values: Array) -> Array:
        return np.asarray(np.rint(values / np.float32(self.scale)) * np.float32(self.scale))


@dataclass(frozen=True, eq=False)
class Range:
    ends: Array  # the lowest and the highest element of each channel, as [2, channels]
    # How near one sample comes to each channel's peak, on average. Close to 1 for pixels and edges, whose
    # range any few images show; low for features that only some images excite, which new ones will exceed.
    steadiness: float

    @classmethod
    def over(cls, samples: list[Array]) -> "Range | None":
        """From the `channel_ends` of each sample. None if any is not finite."""
        if len({ends.shape for ends in samples}) > 1:  # axis 1 varies, so it holds no channels
            samples = [np.array([[ends.min(initial=0)], [ends.max(initial=0)]]) for ends in samples]
        ends = np.stack(samples)
        if not np.isfinite(ends).all():
            return None
        peaks = np.abs(ends, dtype=np.float64).max(axis=1)
        # A few samples always come near their own peaks, so a silent one is counted too, and fewer still
        # are trusted less again.
        steadiness = peaks.sum() / (len(peaks) + 1) / (peaks.max(axis=0).sum() or 1)
        steadiness *= min(1, len(peaks) / _ENOUGH_SAMPLES) ** 0.5
        return cls(np.stack([ends.min(axis=(0, 1)), ends.max(axis=(0, 1))]), float(steadiness) or 1.0)

    @property
    def peaks(self) -> Array:
        return np.asarray(np.abs(self.ends).max(axis=0))

    def divided(self, factors: Array) -> "Range":
        return replace(self, ends=self.ends / factors)

    def grid(self, *, symmetric: bool) -> Grid:
        headroom = min(self.steadiness**-0.5, _MAX_HEADROOM)
        low, high = headroom * float(self.ends.min(initial=0)), headroom * float(self.ends.max(initial=0))
        if symmetric:
            return Grid(max(high, -low) / 127 or 1.0, np.int8(0))
        scale = (high - low) / 255 or 1.0
        return Grid(scale, np.uint8(round(-low / scale)))


def channel_ends(image: Array) -> Array:
    """The lowest and the highest element along axis 1, with zero always between them."""
    axes = tuple(axis for axis in range(image.ndim) if axis != 1)
    return np.stack([image.min(axes, initial=0), image.max(axes, initial=0)]).reshape(2, -1)
