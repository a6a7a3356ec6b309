"""The fp32 variant: the upload itself, checked on the device that will serve it."""

from contextlib import closing
from pathlib import Path

import onnx_ir as ir

from narrowcast.engines.base import Device, Execution, Graph, Predictor
from narrowcast.engines.staging import stage
from narrowcast.errors import InvalidInput, Refused
from narrowcast.graph.files import weight_bytes
from narrowcast.precision.engine_choice import allows, engines_for
from narrowcast.precision.evidence import Row, gather
from narrowcast.precision.lab import judge
from narrowcast.precision.recipe import TOLERANCES, Recipe
from narrowcast.precision.report import Report
from narrowcast.precision.samples import Samples
from narrowcast.precision.verdict import Verdict
from narrowcast.precision.workshop import plan_for

_ROWS = 8


def load_fp32(
    path: Path, model: ir.Model, recipe: Recipe, device: Device, folder: Path
) -> tuple[Graph, Predictor]:
    """On the first engine that takes it. The file is copied into `folder` only if it has to change."""
    refusals = []
    for engine in engines_for(device, "fp32", recipe):
        plan = plan_for(engine, "fp32", recipe)
        for untouched in (True, False) if device.takes_untouched(model, engine) else (False,):
            try:
                graph = Graph(path, plan) if untouched else stage(model, device, plan, folder)
                return graph, device.load(graph)
            except Refused as refusal:
                refusals.append(refusal)
    raise refusals[0]


def as_uploaded(
    path: Path, model: ir.Model, samples: Samples, recipe: Recipe, device: Device, folder: Path
) -> tuple[Graph, Report]:
    """Nothing was lowered, so a difference from the CPU's answers is noted and not refused."""
    notes: list[str] = []
    rows: list[Row] = []
    try:
        evidence = gather(path, samples, _ROWS)
        rows = evidence.search if evidence.few else evidence.search + evidence.held_out
    except Refused as refusal:
        notes.append(f"not checked: {refusal}")
    graph = Graph(path, plan_for(engines_for(device, "fp32", recipe)[0], "fp32", recipe))
    verdict, execution = Verdict(), Execution()
    if device.present:
        graph, predictor = load_fp32(path, model, recipe, device, folder)
        with closing(predictor):
            try:
                verdict = judge(predictor.run, rows)
            except InvalidInput as error:
                raise Refused(f"the samples run on the CPU, but not on {device.name}: {error}") from None
            if device.name != "cpu":
                execution = predictor.execution()
    if not allows(recipe, graph.plan.engine):
        notes.append(f"the upload itself runs on {graph.plan.engine}, since {recipe.engine} cannot serve it")
    tolerance = TOLERANCES["fp32"]
    if not verdict.holds(tolerance):
        notes.append(f"a second run, on {device.name}, differs from the CPU's: {verdict.describe(tolerance)}")
    report = Report(
        precision="fp32",
        chosen="fp32",
        executed="fp32",
        engine=graph.plan.engine,
        device=device.name,
        tolerance=tolerance,
        samples=samples.origin,
        sample_rows=len(verdict.row_errors),
        outputs=verdict.outputs,
        speedup=1.0,
        weight_bytes=weight_bytes(model),
        cpu_nodes=execution.cpu_nodes,
        notes=(*notes, *execution.notes),
    )
    return graph, report
