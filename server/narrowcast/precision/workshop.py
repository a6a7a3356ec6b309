"""What every candidate for one variant shares."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from narrowcast.engines.base import Device, RunPlan
from narrowcast.precision.evidence import Evidence
from narrowcast.precision.lab import Lab
from narrowcast.precision.recipe import Recipe


def plan_for(engine: str, precision: str, recipe: Recipe) -> RunPlan:
    return RunPlan(engine=engine, precision=precision, optimize=recipe.optimize, shapes=recipe.shapes)


@dataclass(frozen=True)
class Workshop:
    model: ir.Model  # prepared
    shapes: dict[str, tuple[int, ...]]  # of its values, on one sample
    arithmetic: int  # on that sample
    evidence: Evidence
    unreached: frozenset[str]  # nodes in branches that no sample takes
    generated: bool
    recipe: Recipe
    tolerance: float
    device: Device
    lab: Lab
    scratch: Path
    progress: Callable[[str], None]
    # Rankings are slow to measure and hardly depend on the engine. By precision and nodes.
    harms: dict[tuple[str, ...], dict[str, float]] = field(default_factory=dict)
