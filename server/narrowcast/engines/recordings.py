"""The recorded runs of one predictor, and the choice of which shapes to record."""

from collections import Counter
from typing import NamedTuple

from narrowcast.engines.buffers import Slot
from narrowcast.engines.streams import Replay

Shapes = tuple[tuple[str, tuple[int, ...]], ...]  # of each input, by name

_MOST_RECORDINGS = 512
_MOST_COUNTED = 4096


class Recording(NamedTuple):
    inputs: dict[str, Slot]
    outputs: dict[str, Slot]
    replay: Replay


class Recordings:
    """Recording costs several runs, so it is only for shapes that recur, and ever rarer where it fails."""

    def __init__(self) -> None:
        self.kept: dict[Shapes, Recording] = {}
        self._misses = Counter[Shapes]()
        self._misses_needed = 2

    def missed(self, shapes: Shapes) -> bool:
        """Counts a batch that had no recording, and says whether to make one now."""
        if len(self._misses) >= _MOST_COUNTED:
            self._misses.clear()
        self._misses[shapes] += 1
        misses = self._misses[shapes]
        return misses >= self._misses_needed and misses.bit_count() == 1

    def keep(self, shapes: Shapes, recording: Recording) -> None:
        if len(self.kept) >= _MOST_RECORDINGS:  # start again with the traffic of today, and be choosier
            self.kept.clear()
            self._misses_needed *= 2
        self.kept[shapes] = recording
        del self._misses[shapes]
