"""Devices that other packages add, through entry points."""

import logging
from collections.abc import Callable, Sequence
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING, TypeVar

from narrowcast.engines.base import Device, Graph, Predictor, RunPlan, Usage
from narrowcast.engines.failures import cause_of, load_failure
from narrowcast.engines.guarded import guarded
from narrowcast.errors import Refused
from narrowcast.tensors import Array

if TYPE_CHECKING:
    import onnx_ir as ir

GROUP = "narrowcast.devices"

log = logging.getLogger(__name__)
_T = TypeVar("_T")


def installed() -> dict[str, EntryPoint]:
    """Imports none of them."""
    return {entry.name: entry for entry in entry_points(group=GROUP)}


def report_broken() -> None:
    """Logs each plug-in that cannot be imported. None is opened: that could claim its hardware."""
    for name, entry in installed().items():
        try:
            _attempt(name, entry.load)
        except Refused as refusal:
            log.warning("%s", refusal)


def open_plugin(name: str, factory: Callable[[], object]) -> Device:
    device = _attempt(name, factory)
    if not isinstance(device, Device):
        raise Refused(
            f"the device plug-in {name!r} is broken: it gave a {type(device).__name__}, not a Device"
        )
    device.name = name
    return _Plugin(device)


def _attempt(name: str, work: Callable[[], _T]) -> _T:
    try:
        return work()
    except Refused as refusal:
        raise Refused(f"the device {name} cannot be used: {refusal}") from None
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {cause_of(error)}"
        raise Refused(f"the device plug-in {name!r} is broken: {cause}") from None


class _Plugin(Device):
    """Does for a plug-in what its author should not have to: reads the guards, and names failed loads."""

    def __init__(self, inner: Device) -> None:
        self.inner = inner
        for fact in (
            "name",
            "present",
            "slots",
            "batch_bytes",
            "saturates_int8",
            "partitions",
            "pads_lengths",
            "pins_inputs",
        ):
            setattr(self, fact, getattr(inner, fact))

    def load(self, graph: Graph) -> Predictor:
        return self._loaded(graph, lambda: [self.inner.load(graph)])[0]

    def load_pool(self, graph: Graph, count: int | None = None) -> list[Predictor]:
        return self._loaded(graph, lambda: self.inner.load_pool(graph, count))

    def _loaded(self, graph: Graph, load: Callable[[], list[Predictor]]) -> list[Predictor]:
        try:
            return [guarded(predictor, graph.plan) for predictor in load()]
        except Exception as error:
            raise load_failure(error, self.name) from None

    def supports(self, op: str, dtype: str, opset: int) -> bool:
        return self.inner.supports(op, dtype, opset)

    def engines(self, precision: str) -> Sequence[str]:
        return self.inner.engines(precision)

    def native(self, precision: str) -> bool:
        return self.inner.native(precision)

    def missing_engines(self) -> dict[str, str]:
        return self.inner.missing_engines()

    def keeps_fp32(self, engine: str) -> bool:
        return self.inner.keeps_fp32(engine)

    def checks_indices(self, engine: str) -> bool:
        return self.inner.checks_indices(engine)

    def adapt(self, model: "ir.Model", plan: RunPlan) -> RunPlan:
        return self.inner.adapt(model, plan)

    def finish(self, model: "ir.Model", plan: RunPlan) -> RunPlan:
        return self.inner.finish(model, plan)

    def pin(self, memory: Array) -> Callable[[], None] | None:
        return self.inner.pin(memory)

    def usage(self) -> list[Usage]:
        return self.inner.usage()

    def fingerprint(self) -> str:
        return self.inner.fingerprint()
