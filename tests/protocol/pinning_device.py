"""A plug-in device that shows where each input lay when it was run."""

import numpy as np

from narrowcast.engines.cpu import CpuDevice


class Pinning(CpuDevice):
    """Computes as the CPU does, and logs which inputs lay in memory that it was given to pin."""

    pins_inputs = True

    def __init__(self):
        super().__init__(1)
        self._pinned = []

    def pin(self, memory):
        self._pinned.append(memory)

    def load_pool(self, graph, count=None):
        pool = super().load_pool(graph, count)
        for predictor in pool:
            predictor.run = self._watched(predictor.run)
        return pool

    def _watched(self, run):
        def watched(feeds):
            pinned = [
                name for name in feeds if any(np.shares_memory(feeds[name], one) for one in self._pinned)
            ]
            assert all(array.flags.aligned for array in feeds.values())
            print(f"pinned: {sorted(pinned)}", flush=True)
            return run(feeds)

        return watched
