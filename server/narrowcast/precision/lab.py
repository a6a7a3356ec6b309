"""Loads drafts of a variant, on the device or in emulation, and measures them."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import mkdtemp
from typing import NamedTuple, TypeVar

import onnx_ir as ir

from narrowcast.engines.adapters import leave_opset_22
from narrowcast.engines.base import Device, Execution, Graph, Predictor, RunPlan
from narrowcast.engines.cpu import ONNXRUNTIME, CpuDevice
from narrowcast.engines.staging import stage
from narrowcast.errors import Exhausted, InvalidInput, Refused
from narrowcast.graph.files import save_model
from narrowcast.memory import return_free_memory
from narrowcast.precision.evidence import Row, as_arrays
from narrowcast.precision.pace import Pacer
from narrowcast.precision.verdict import Tally, Verdict
from narrowcast.tensors import Tensors

# Fusions would swallow the casts that do the rounding.
_EMULATION = RunPlan(engine=ONNXRUNTIME, optimize=False)

_T = TypeVar("_T")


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

    def __init__(self, device: Device, scratch: Path, pacer: Pacer, independent_rows: bool) -> None:
        self._device, self._scratch, self._pacer = device, scratch, pacer
        self._independent_rows = independent_rows
        self._loaded: _Loaded | None = None

    def measure(self, draft: Draft, rows: Sequence[Row]) -> Verdict:
        """A draft that does not load or run gets a verdict too, since one node may be the cause."""
        try:
            predictor = self._load(draft, self._device).predictor
            verdict = self._with_room(lambda: judge(lambda feeds: predictor.run(_typed(feeds, draft)), rows))
        except (Refused, InvalidInput) as error:
            verdict = Verdict(failure=str(error))
        return replace(verdict, emulated=draft.plan is None)

    def speedup(self, draft: Draft) -> float:
        """Over the upload on the device's fp32 engine."""
        predictor = self._load(draft, self._pacer.device).predictor
        return self._pacer.speedup(predictor, lambda feeds: _typed(feeds, draft))

    def execution(self, draft: Draft) -> Execution:
        return self._with_room(self._load(draft).predictor.execution)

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

    def close(self) -> None:
        self._pacer.release()
        self.unload()

    def _with_room(self, work: Callable[[], _T]) -> _T:
        """A draft may fit the device only without the fp32 that is kept for timing."""
        try:
            return work()
        except Exhausted:
            if not self._pacer.release():
                raise
        return work()

    def _load(self, draft: Draft, device: Device | None = None) -> "_Loaded":
        """With no `device`, it may stay where it is."""
        if self._loaded is not None and self._loaded.draft is draft and device in (None, self._loaded.device):
            return self._loaded
        self.unload()
        device, folder = device or self._device, Path(mkdtemp(dir=self._scratch))
        try:
            if draft.plan is None:
                graph = Graph(folder / "model.onnx", _EMULATION)
                leave_opset_22(emulation := draft.model.clone())
                save_model(emulation, graph.path)
                predictor = CpuDevice().load(graph)
            else:
                plan = draft.plan.model_copy(update={"independent_rows": self._independent_rows})
                graph = stage(draft.model, device, plan, folder)
                predictor = self._with_room(lambda: device.load(graph))
        except BaseException:
            shutil.rmtree(folder)
            raise
        self._loaded = _Loaded(draft, device, graph, predictor)
        return self._loaded


class _Loaded(NamedTuple):
    draft: Draft
    device: Device
    graph: Graph
    predictor: Predictor


def _typed(feeds: Tensors, draft: Draft) -> Tensors:
    """Samples come in the upload's types, and a draft may take 16-bit inputs instead."""
    typed = dict(feeds)
    for value in draft.model.graph.inputs:
        if value.name in feeds and value.dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16):
            typed[value.name] = feeds[value.name].astype(value.dtype.numpy(), copy=False)
    return typed
