"""Loads drafts of a variant, on the device or in emulation, and measures them."""

import copy
import itertools
import shutil
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import mkdtemp
from typing import NamedTuple

import onnx_ir as ir

from narrowcast.engines.base import Device, Execution, Graph, Predictor, RunPlan
from narrowcast.engines.cpu import ONNXRUNTIME, CpuDevice
from narrowcast.engines.staging import stage
from narrowcast.errors import InvalidInput, Refused
from narrowcast.graph.files import save_model
from narrowcast.memory import return_free_memory
from narrowcast.precision.evidence import Row, as_arrays
from narrowcast.precision.verdict import Tally, Verdict
from narrowcast.tensors import Tensors

# Fusions would swallow the casts that do the rounding.
_EMULATION = RunPlan(engine=ONNXRUNTIME, optimize=False)
_TIMED_SECONDS = 0.3
_LEAST_TURNS, _NOISY_TURNS, _MOST_TURNS = 3, 15, 100
# Weights that fit in the caches take about ten runs to win them back from the other predictor.
_LEAST_RUNS, _MOST_RUNS, _TURN_SECONDS = 3, 12, 0.06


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

    def __init__(self, device: Device, scratch: Path, fp32: Callable[[Device], Predictor]) -> None:
        self._device, self._scratch = device, scratch
        self._fp32 = fp32  # loads it anew for each timing
        self._loaded: _Loaded | None = None
        self._timed_on, self._clock = device, time.perf_counter
        if isinstance(device, CpuDevice):
            # Conversions run beside traffic. There, threads wait on each other, and wall time means nothing.
            self._timed_on, self._clock = _one_thread(device), _cpu_clock()

    def measure(self, draft: Draft, rows: Sequence[Row]) -> Verdict:
        """A draft that does not load or run gets a verdict too, since one node may be the cause."""
        try:
            predictor = self._load(draft, self._device).predictor
            verdict = judge(lambda feeds: predictor.run(_typed(feeds, draft)), rows)
        except (Refused, InvalidInput) as error:
            verdict = Verdict(failure=str(error))
        return replace(verdict, emulated=draft.plan is None)

    def speedup(self, draft: Draft, rows: Sequence[Row]) -> float:
        """Over the upload on the device's fp32 engine. Timed in turns, so that other load slows both."""
        predictor = self._load(draft, self._timed_on).predictor
        ratios: list[float] = []
        return_free_memory()
        with closing(self._fp32(self._timed_on)) as fp32:
            fp32.run(rows[0].feeds)
            predictor.run(_typed(rows[0].feeds, draft))
            end = time.perf_counter() + _TIMED_SECONDS
            for row in itertools.islice(itertools.cycle(rows), _MOST_TURNS):
                typed = _typed(row.feeds, draft)
                ratios.append(self._seconds(fp32, row.feeds) / self._seconds(predictor, typed))
                if time.perf_counter() > end and _settled(ratios):
                    break
        return statistics.median(ratios)

    def execution(self, draft: Draft) -> Execution:
        return self._load(draft).predictor.execution()

    def load(self, draft: Draft) -> None:
        """Raises Refused if the engine does not take it."""
        self._load(draft)

    def publish(self, draft: Draft, folder: Path) -> Graph:
        """Moves the draft's files, and whatever the engine compiled from them, into `folder`."""
        _, _, graph, predictor = self._load(draft)
        self._loaded = None
        predictor.close()
        for file in graph.path.parent.iterdir():
            file.replace(folder / file.name)
        return Graph(folder / graph.path.name, graph.plan, graph.cache and folder / graph.cache.name)

    def unload(self) -> None:
        if (loaded := self._loaded) is not None:
            self._loaded = None
            loaded.predictor.close()
            shutil.rmtree(loaded.graph.path.parent)
        return_free_memory()  # the next runtime would not reuse what the last one freed

    def _load(self, draft: Draft, device: Device | None = None) -> "_Loaded":
        """With no `device`, it may stay where it is."""
        if self._loaded is not None and self._loaded.draft is draft and device in (None, self._loaded.device):
            return self._loaded
        self.unload()
        device, folder = device or self._device, Path(mkdtemp(dir=self._scratch))
        try:
            if draft.plan is None:
                graph = Graph(folder / "model.onnx", _EMULATION)
                save_model(draft.model, graph.path)
                predictor = CpuDevice().load(graph)
            else:
                graph = stage(draft.model, device, draft.plan, folder)
                predictor = device.load(graph)
        except BaseException:
            shutil.rmtree(folder)
            raise
        self._loaded = _Loaded(draft, device, graph, predictor)
        return self._loaded

    def _seconds(self, predictor: Predictor, feeds: Tensors) -> float:
        times: list[float] = []
        while len(times) < (_MOST_RUNS if sum(times) < _TURN_SECONDS else _LEAST_RUNS):
            start = self._clock()
            predictor.run(feeds)
            times.append(self._clock() - start)
        return max(min(times), 1e-6)


class _Loaded(NamedTuple):
    draft: Draft
    device: Device
    graph: Graph
    predictor: Predictor


def _one_thread(device: CpuDevice) -> CpuDevice:
    if device.threads > 1:
        device = copy.copy(device)
        device.threads = device.slots = 1
    return device


def _cpu_clock() -> Callable[[], float]:
    """Some sandboxes count CPU time only in ticks of 10 ms, too coarse to time one inference."""
    return time.process_time if len({time.process_time() for _ in range(1000)}) > 10 else time.perf_counter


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
