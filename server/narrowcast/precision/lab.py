"""Loads drafts of a variant, on the device or in emulation, and measures them."""

import itertools
import shutil
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import mkdtemp

import onnx_ir as ir

from narrowcast.engines.base import Device, Execution, Graph, Predictor, RunPlan
from narrowcast.engines.cpu import ONNXRUNTIME, CpuDevice
from narrowcast.engines.staging import stage
from narrowcast.errors import InvalidInput, Refused
from narrowcast.graph.files import save_model
from narrowcast.precision.evidence import Row, as_arrays
from narrowcast.precision.verdict import Tally, Verdict
from narrowcast.tensors import Tensors

# Fusions would swallow the casts that do the rounding.
_EMULATION = RunPlan(engine=ONNXRUNTIME, optimize=False)
_TIMED_SECONDS = 0.3
_LEAST_TURNS, _NOISY_TURNS, _MOST_TURNS = 3, 15, 100
_RUNS_A_TURN = 3  # the first pays for the other predictor's use of the caches


@dataclass(frozen=True, eq=False)
class Draft:
    model: ir.Model
    plan: RunPlan | None  # None: an fp32 emulation, for onnxruntime on this machine's CPU


def judge(run: Callable[[Tensors], Tensors], rows: Sequence[Row]) -> Verdict:
    tally = Tally()
    for row in rows:
        tally.add(row.expected, as_arrays(run(row.feeds)))
    return tally.verdict()


class Lab:
    """Keeps only the last draft loaded, so that memory stays a small multiple of the weights."""

    def __init__(self, device: Device, scratch: Path, fp32: Callable[[], Predictor]) -> None:
        self._device, self._scratch = device, scratch
        self._fp32 = fp32  # loads it anew for each timing
        self._loaded: dict[Draft, tuple[Graph, Predictor]] = {}

    def measure(self, draft: Draft, rows: Sequence[Row]) -> Verdict:
        """A draft that does not load or run gets a verdict too, since one node may be the cause."""
        try:
            predictor = self.load(draft)
            verdict = judge(lambda feeds: predictor.run(_typed(feeds, draft)), rows)
        except (Refused, InvalidInput) as error:
            verdict = Verdict(failure=str(error))
        return replace(verdict, emulated=draft.plan is None)

    def speedup(self, draft: Draft, rows: Sequence[Row]) -> float:
        """Over the upload on the device's fp32 engine. Timed in turns, so that other load slows both."""
        predictor = self.load(draft)
        ratios: list[float] = []
        with closing(self._fp32()) as fp32:
            fp32.run(rows[0].feeds)
            predictor.run(_typed(rows[0].feeds, draft))
            end = time.perf_counter() + _TIMED_SECONDS
            for row in itertools.islice(itertools.cycle(rows), _MOST_TURNS):
                ratios.append(_seconds(fp32, row.feeds) / _seconds(predictor, _typed(row.feeds, draft)))
                if time.perf_counter() > end and _settled(ratios):
                    break
        return statistics.median(ratios)

    def execution(self, draft: Draft) -> Execution:
        return self.load(draft).execution()

    def load(self, draft: Draft) -> Predictor:
        if draft in self._loaded:
            return self._loaded[draft][1]
        self.unload()
        folder = Path(mkdtemp(dir=self._scratch))
        try:
            if draft.plan is None:
                graph = Graph(folder / "model.onnx", _EMULATION)
                save_model(draft.model, graph.path)
                predictor = CpuDevice().load(graph)
            else:
                graph = stage(draft.model, self._device, draft.plan, folder)
                predictor = self._device.load(graph)
        except BaseException:
            shutil.rmtree(folder)
            raise
        self._loaded[draft] = graph, predictor
        return predictor

    def publish(self, draft: Draft, folder: Path) -> Graph:
        """Moves the draft's files, and whatever the engine compiled from them, into `folder`."""
        self.load(draft)
        graph, predictor = self._loaded.pop(draft)
        predictor.close()
        for file in graph.path.parent.iterdir():
            file.replace(folder / file.name)
        return Graph(folder / graph.path.name, graph.plan, graph.cache and folder / graph.cache.name)

    def unload(self) -> None:
        if self._loaded:
            _, (graph, predictor) = self._loaded.popitem()
            predictor.close()
            shutil.rmtree(graph.path.parent)


def _typed(feeds: Tensors, draft: Draft) -> Tensors:
    """Samples come in the upload's types, and a draft may take 16-bit inputs instead."""
    typed = dict(feeds)
    for value in draft.model.graph.inputs:
        if value.name in feeds and value.dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16):
            typed[value.name] = feeds[value.name].astype(value.dtype.numpy(), copy=False)
    return typed


def _settled(ratios: list[float]) -> bool:
    """On a busy host the turns disagree, and it takes more of them."""
    if len(ratios) < _LEAST_TURNS:
        return False
    low, _, high = statistics.quantiles(ratios)
    return high < 1.1 * low or len(ratios) >= _NOISY_TURNS


def _seconds(predictor: Predictor, feeds: Tensors) -> float:
    times = []
    for _ in range(_RUNS_A_TURN):
        start = time.perf_counter()
        predictor.run(feeds)
        times.append(time.perf_counter() - start)
    return min(times)
