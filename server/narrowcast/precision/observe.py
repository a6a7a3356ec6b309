"""Runs the fp32 model with taps on its tensors, to learn their shapes and magnitudes.

Tensors inside subgraphs cannot be tapped. There the constants and the final measurement have to tell.
"""

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx_ir as ir

from narrowcast.engines.ort import reference
from narrowcast.errors import InvalidInput, Refused
from narrowcast.graph.files import save_model
from narrowcast.graph.walk import add_tap
from narrowcast.precision.branches import conditions
from narrowcast.precision.edits import Names, is_fp32
from narrowcast.tensors import Tensors

_LOUDER = 256  # as raw pixels are to normalised ones
_LOUD_FEEDS = 4


@dataclass(frozen=True)
class Observed:
    """By value name. Empty where the tapped model does not run."""

    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # for the first feed
    # The least and the greatest, over the feeds, of the tensor's largest magnitude, where that is not zero.
    peaks: dict[str, tuple[float, float]] = field(default_factory=dict)
    outcomes: dict[str, set[bool]] = field(default_factory=dict)  # of each If's condition


def observe(model: ir.Model, feeds: Sequence[Tensors], scratch: Path, *, peaks: bool = False) -> Observed:
    model = model.clone()
    graph, names = model.graph, Names(model)
    values = [value for node in graph for value in node.outputs if value.name and is_fp32(value)]
    values += filter(is_fp32, graph.inputs)

    def add(op: str, value: ir.Value, **attributes: int) -> ir.Value:
        return add_tap(graph, op, value, names.fresh("tap"), **attributes)

    shape_taps = {str(value.name): add("Shape", value) for value in values}
    peak_taps = {str(v.name): add("ReduceMax", add("Abs", v), keepdims=0) for v in values if peaks}
    switches = {str(value.name): add("Identity", value) for value in conditions(model).values()}
    graph.outputs.extend([*shape_taps.values(), *peak_taps.values(), *switches.values()])
    found = Observed()
    with TemporaryDirectory(dir=scratch) as folder:
        save_model(model, Path(folder, "tapped.onnx"))
        try:
            with closing(reference(Path(folder, "tapped.onnx"), tapped=True)) as predictor:
                for feed in feeds if peaks or switches else feeds[:1]:
                    with suppress(InvalidInput):
                        taps = predictor.run(feed)
                        _note(found, taps, shape_taps, peak_taps)
                        for name, tap in switches.items():
                            found.outcomes.setdefault(name, set()).add(bool(taps[str(tap.name)].all()))
        except Refused:
            return Observed()
    return found


def louder_overflows(
    model: ir.Model,
    feeds: Sequence[Tensors],
    scratch: Path,
    seen: dict[str, tuple[float, float]],
    limit: float,
) -> dict[str, tuple[float, float]]:
    """The peaks that pass `limit` once the float inputs are far larger than in `seen`.

    Whatever grows faster than a square is left out: a model with such an Exp does not get those inputs.
    """
    if not any(array.dtype == np.float32 for array in feeds[0].values()):
        return {}
    louder = [
        {
            name: np.asarray(one * np.float32(_LOUDER)) if one.dtype == np.float32 else one
            for name, one in feed.items()
        }
        for feed in feeds[:_LOUD_FEEDS]
    ]
    return {
        name: (seen[name][0], high)
        for name, (_, high) in observe(model, louder, scratch, peaks=True).peaks.items()
        if name in seen and limit < high < seen[name][1] * _LOUDER**2.5
    }


def _note(found: Observed, taps: Tensors, shapes: dict[str, ir.Value], peaks: dict[str, ir.Value]) -> None:
    if not found.shapes:
        found.shapes.update({name: tuple(taps[str(tap.name)].tolist()) for name, tap in shapes.items()})
    for name, tap in peaks.items():
        peak = float(taps[str(tap.name)].max(initial=0))
        if peak:
            peak = np.inf if np.isnan(peak) else peak
            low, high = found.peaks.get(name, (peak, peak))
            found.peaks[name] = min(low, peak), max(high, peak)
