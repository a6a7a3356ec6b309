"""A plug-in device that shows where a transport put each input."""

import numpy as np

from narrowcast.engines.cpu import CpuDevice
from narrowcast.errors import Exhausted

REFUSED_SIZES = range(3_000_000, 3_100_000)


class Lending(CpuDevice):
    """Computes as the CPU does, and logs for each large input whether it lay in memory that was lent."""

    def __init__(self):
        super().__init__(1)
        self._lent = []

    def input_memory(self, size):
        if size in REFUSED_SIZES:
            raise Exhausted("no memory to lend")
        self._lent.append(np.full(size, 0xFF, np.uint8))
        return self._lent[-1]

    def load_pool(self, graph, count=None):
        pool = super().load_pool(graph, count)
        for predictor in pool:
            predictor.run = self._watched(predictor.run)
        return pool

    def _watched(self, run):
        def watched(feeds):
            lent, self._lent = self._lent, []
            in_place = [name for name in feeds if any(np.shares_memory(feeds[name], one) for one in lent)]
            assert all(array.flags.aligned for array in feeds.values())
            print(f"lent {len(lent)} for {sorted(in_place)}", flush=True)
            return run(feeds)

        return watched
