"""An accelerator whose answers come from onnxruntime on the CPU, and whose time from a model of a GPU's."""

from collections import Counter
from types import SimpleNamespace

from narrowcast.engines.base import Device, Predictor
from narrowcast.engines.ort import SessionPredictor, open_session, session_options
from narrowcast.errors import Exhausted, Refused

# In milliseconds. fp16 launches more, for its casts, and computes fastest.
LAUNCHES = {"fp32": 3.0, "tf32": 2.0, "fp16": 4.0}
ROW = {"fp32": 0.1, "tf32": 0.05, "fp16": 0.02}
REPLAYED = 0.25  # of the launches' cost
PLANNING = 100.0  # at each change of shape


class Accelerator(Device):
    """Time passes only while it runs. `paces` scales each engine's times; fp32 has only the first engine."""

    name = "accelerator"
    partitions = True

    def __init__(self, monkeypatch, paces=None, room=9, most_rows=1000, row_scale=1):
        self.paces = paces or {"plain": 1}
        self.room, self.most_rows, self.row_scale = room, most_rows, row_scale
        self.now = 0.0
        self.loads = []  # every predictor that it has made
        monkeypatch.setattr("narrowcast.precision.pace.time", SimpleNamespace(perf_counter=lambda: self.now))
        monkeypatch.setattr("narrowcast.precision.contest._TOO_QUICK", 0)

    def supports(self, op, dtype, opset):
        return True

    def checks_indices(self, engine):
        return True

    def engines(self, precision):
        if precision not in ROW:
            raise Refused(f"there is no {precision} here")
        return list(self.paces)[: 1 if precision == "fp32" else None]

    def load(self, graph):
        if sum(one.open for one in self.loads) >= self.room:
            raise Exhausted("out of memory")
        if isinstance(pace := self.paces[graph.plan.engine], Exception):
            raise pace
        self.loads.append(Simulated(self, graph, pace))
        return self.loads[-1]


class Simulated(Predictor):
    def __init__(self, device, graph, pace):
        self.plan, self.open = graph.plan, True
        self.batch_limits = []
        self.warm_runs = Counter()  # by shape, since the warm-up
        self._device, self._pace, self._last = device, pace, None
        self._inner = SessionPredictor(open_session(graph, session_options(graph.plan, threads=1)))

    def warm_up(self, feeds, batch_limit):
        self.batch_limits.append(batch_limit)

    def run(self, feeds):
        device, precision, shape = self._device, self.plan.precision, feeds["x"].shape
        if shape[0] > device.most_rows:
            raise Exhausted("out of memory")
        self.warm_runs.update([shape] * len(self.batch_limits))
        launches = LAUNCHES[precision] * (REPLAYED if self.warm_runs[shape] > 3 else 1)
        arithmetic = ROW[precision] * shape[0] * device.row_scale
        device.now += (max(launches, arithmetic) * self._pace + PLANNING * (shape != self._last)) / 1000
        self._last = shape
        return self._inner.run(feeds)

    def close(self):
        self.open = False
