"""Writes the report of a lowered variant."""

from collections.abc import Iterator

from narrowcast.engines.base import Execution
from narrowcast.graph.files import weight_bytes
from narrowcast.precision.drop_unread_tokens import drops_tokens
from narrowcast.precision.evidence import FEW
from narrowcast.precision.placement import matches
from narrowcast.precision.repair import Fit
from narrowcast.precision.report import Report
from narrowcast.precision.slots import HALVES


def summarize(found: Fit, precision: str, origin: str, speedup: float | None) -> Report:
    candidate = found.candidate
    shop = candidate.shop
    lowered, kept = candidate.account(found.units)
    execution = shop.lab.execution(found.draft) if shop.device.present else Execution()
    widened = candidate.precision != "tf32" and (execution.widened or not lowered)
    return Report(
        precision=precision,
        chosen=candidate.precision,
        executed="fp32" if widened else _executed(candidate.mixture, execution),
        engine=candidate.plan.engine,
        device=shop.device.name,
        tolerance=shop.tolerance,
        samples=origin,
        sample_rows=len(shop.evidence.held_out),
        outputs=found.verdicts[-1].outputs,
        speedup=speedup,
        weight_bytes=weight_bytes(found.draft.model),
        lowered_share=candidate.share(lowered),
        kept=tuple(kept),
        cpu_nodes=execution.cpu_nodes,
        notes=(
            *_on_the_graph(found, lowered, widened),
            *candidate.notes,
            *_on_the_engine(candidate.plan.engine, execution),
            *_on_the_check(found),
        ),
    )


def _executed(mixture: str, execution: Execution) -> str:
    """Of a mixture, the parts that the engine does compute in, where it tells."""
    return "+".join(part for part in mixture.split("+") if part in execution.precisions.values()) or mixture


def _on_the_graph(found: Fit, lowered: dict[str, str], widened: bool) -> Iterator[str]:
    candidate = found.candidate
    shop = candidate.shop
    names = [str(node.name) for node in shop.model.graph.all_nodes()]
    for glob in shop.recipe.keep_fp32:
        if not any(matches(name, glob) for name in names):
            yield f"--keep-fp32 {glob} matches no node"
    if candidate.precision != "fp32" and not lowered:
        yield "the recipe's lists keep every node in fp32"
    elif candidate.precision != "fp32" and widened:
        yield f"on this {shop.device.name}, {candidate.plan.engine} widens {candidate.mixture} to fp32 again"
    if drops_tokens(shop.model):
        yield "the last nodes compute only the token that the outputs read"
    if candidate.mixture != candidate.precision:
        yield f"{candidate.mixture}, with {candidate.share(found.units):.0%} of the arithmetic in int8"
    if lifted := len(candidate.units) - len(found.units):
        yield (
            f"repair lifted {lifted} of {len(candidate.units)} nodes; "
            f"before it, {found.unrepaired.describe(shop.tolerance)}"
        )


def _on_the_engine(engine: str, execution: Execution) -> Iterator[str]:
    if execution.fused:
        counts = ", ".join(f"{count} {kind}" for kind, count in execution.fused.items())
        yield f"{engine} runs these as fused ops: {counts}"
    yield from execution.notes


def _on_the_check(found: Fit) -> Iterator[str]:
    candidate = found.candidate
    device, evidence = candidate.shop.device, candidate.shop.evidence
    if not device.present:
        how = f"emulating {candidate.precision} rounding" if candidate.precision in HALVES else "running it"
        yield f"{device.name} is not present: the errors come from {how} on the CPU, and nothing was timed"
    elif found.verdicts[0].emulated:
        error = max((output.error for output in found.verdicts[0].outputs), default=0)
        yield f"with true {candidate.precision} rounding emulated, it holds too, at an error of {error:.3g}"
    if found.thin:
        yield "it holds with less than the usual margin, which no repair could win: watch it in service"
    if evidence.few:
        yield (
            f"with fewer than {FEW} samples, none was kept out of the search, "
            "so the errors say little of other inputs"
        )
    if found.steered:
        yield f"a first result failed on the held-out rows, so {found.steered} of them joined the search"
    yield from evidence.notes
