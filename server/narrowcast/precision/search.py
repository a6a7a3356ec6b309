"""Finds the variant of a model for one precision: lowered, measured against the upload, and repaired."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx_ir as ir

from narrowcast.engines.base import Device, Graph, Predictor, RunPlan
from narrowcast.errors import Refused
from narrowcast.graph.files import load_model
from narrowcast.precision.as_uploaded import as_uploaded, load_fp32
from narrowcast.precision.branches import conditions, unreached, with_switches_flipped
from narrowcast.precision.contest import Contest
from narrowcast.precision.cost import node_costs
from narrowcast.precision.engine_choice import engines_for
from narrowcast.precision.evidence import gather, shuffled
from narrowcast.precision.lab import Lab
from narrowcast.precision.observe import observe
from narrowcast.precision.pace import pacer_for
from narrowcast.precision.placement import kept_by_recipe
from narrowcast.precision.prepare import prepare
from narrowcast.precision.recipe import Recipe
from narrowcast.precision.report import Report
from narrowcast.precision.samples import Samples
from narrowcast.precision.slots import HALVES
from narrowcast.precision.summary import summarize
from narrowcast.precision.workshop import Workshop

# As many samples are used as fit in this many multiply-adds, within the bounds on their number.
_WORK, _ROWS = 2.5e11, (64, 512)
_CALIBRATED_WORK, _CALIBRATED_ROWS = 1.1e12, (96, 768)


@dataclass(frozen=True)
class Order:
    path: Path
    model: ir.Model  # loaded from `path`
    samples: Samples
    precision: str
    recipe: Recipe
    device: Device
    progress: Callable[[str], None]
    independent_rows: bool = False  # so that requests will be served in batches


@dataclass(frozen=True)
class Found:
    model: ir.Model  # the typed graph, before an engine's guards and adaptations
    plan: RunPlan
    report: Report
    publish: Callable[[], Graph]  # puts the staged files in the folder; only while the search is open


def find_variant(
    path: Path,
    samples: Samples,
    precision: str,
    recipe: Recipe,
    device: Device,
    folder: Path,
    progress: Callable[[str], None],
    independent_rows: bool = False,
) -> tuple[Graph, Report]:
    """The graph is `path` itself where the upload runs as it is, and otherwise lies in `folder`.

    Raises Refused, with the measured error, if a named precision cannot hold the tolerance.
    """
    start = time.perf_counter()
    order = Order(path, load_model(path), samples, precision, recipe, device, progress, independent_rows)
    folder.mkdir(parents=True, exist_ok=True)
    if precision == "fp32":
        graph, report = as_uploaded(path, order.model, samples, recipe, device, folder)
    else:
        with search(order, folder) as found:
            graph, report = found.publish(), found.report
    return graph, report.model_copy(update={"seconds": time.perf_counter() - start})


@contextmanager
def search(order: Order, folder: Path) -> Iterator[Found]:
    """`auto` and fp32 fall back on the upload as it is; other precisions raise Refused."""
    notes = []
    engines_for(order.device, order.precision, order.recipe)  # refuses before any work is done
    if not order.recipe.keep_io_types and order.precision not in HALVES:
        notes.append("inputs and outputs keep their types: only fp16 and bf16 change them")
    with TemporaryDirectory(dir=folder, prefix=".trials-") as scratch:
        try:
            shop = _set_up(order, Path(scratch))
        except Refused as refusal:
            if order.precision not in ("auto", "fp32"):
                raise
            notes.append(f"nothing else could be checked: {refusal}")
        else:
            try:
                contest = Contest(shop)
                contest.run(order.precision)
                if order.precision == "auto" or len(contest.results) > 1 or contest.refusals:
                    notes += [f"tried {result}" for result in contest.results]
                if (best := contest.best) is not None:
                    report = summarize(best, order.precision, order.samples.origin, contest.speedup)
                    report = report.model_copy(update={"notes": (*report.notes, *notes)})
                    yield Found(
                        best.draft.model,
                        best.candidate.plan,
                        report,
                        lambda: shop.lab.publish(best.draft, folder),
                    )
                    return
                if order.precision not in ("auto", "fp32"):
                    causes = list(dict.fromkeys(map(str, contest.refusals)))
                    if order.samples.generated and "has an error of" in causes[0]:
                        causes.append("The inputs were generated, and real ones (--samples) may do better")
                    raise Refused(". ".join(causes))
            finally:
                shop.lab.close()
    graph, report = as_uploaded(order.path, order.model, order.samples, order.recipe, order.device, folder)
    tolerance = order.recipe.tolerance_for(order.precision)
    update = {"precision": order.precision, "tolerance": tolerance, "notes": (*report.notes, *notes)}
    yield Found(order.model, graph.plan, report.model_copy(update=update), lambda: graph)


def _set_up(order: Order, scratch: Path) -> Workshop:
    recipe, samples = order.recipe, order.samples
    if order.precision not in HALVES:  # the signature must not depend on what a search picks
        recipe = recipe.model_copy(update={"keep_io_types": True})
    order.progress("preparing the graph")
    model = prepare(
        order.model, optimize=recipe.optimize, keep=lambda node: bool(kept_by_recipe(node, recipe))
    )
    shapes = observe(model, shuffled(samples)[:1], scratch).shapes
    arithmetic = max(sum(node_costs(model, shapes).values()), 1)
    calibrate = order.precision in ("int8", "auto")
    work, (least, most) = (_CALIBRATED_WORK, _CALIBRATED_ROWS) if calibrate else (_WORK, _ROWS)
    order.progress("running the samples in fp32")
    limit = min(max(int(work / arithmetic), least), most)
    flipped = with_switches_flipped(model, samples.feeds)
    evidence = gather(order.path, samples, limit, calibrate=calibrate, derived=flipped)
    measured = [row.feeds for row in evidence.search + evidence.held_out]
    outcomes = observe(model, measured, scratch).outcomes if conditions(model) else {}

    def fp32(device: Device) -> Predictor:
        return load_fp32(order.path, order.model, recipe, device, scratch / "fp32")[1]

    timed = [row.feeds for row in evidence.held_out]
    pacer = pacer_for(order.device, fp32, timed, recipe.shapes, order.independent_rows)
    return Workshop(
        model=model,
        shapes=shapes,
        arithmetic=arithmetic,
        evidence=evidence,
        unreached=unreached(model, outcomes),
        generated=samples.generated,
        recipe=recipe,
        tolerance=recipe.tolerance_for(order.precision),
        device=order.device,
        lab=Lab(order.device, scratch, pacer, order.independent_rows),
        scratch=scratch,
        progress=order.progress,
    )
