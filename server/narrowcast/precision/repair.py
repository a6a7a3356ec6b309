"""Brings a candidate inside the tolerance, by lifting its most harmful nodes back to a higher precision."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from narrowcast.errors import Refused
from narrowcast.precision.candidates import Candidate, Units
from narrowcast.precision.evidence import Row
from narrowcast.precision.harm import measure_harm
from narrowcast.precision.lab import Draft
from narrowcast.precision.verdict import Verdict

# The share of each limit that the search may use. A result that fails on the held-out rows moves to the next.
_MARGINS = (0.88, 0.72, 0.5)
_MARGIN_FOR_FEW = 0.8
_HARM_ROWS = 16
_HARM_INFERENCES = 800  # ranking takes as long as this many fp32 inferences...
_HARM_SECONDS = (10.0, 120.0)  # ...within these bounds
_CLOSE_ENOUGH = 0.02  # bisection ends when it could win back only this share of the arithmetic


class OverTolerance(Refused):
    """The precision's own rounding is the cause, so another engine would do no better."""


@dataclass(frozen=True)
class Fit:
    candidate: Candidate
    units: Units
    draft: Draft
    verdicts: list[Verdict]  # on the held-out rows: in emulation, on the device, or both in that order
    unrepaired: Verdict
    steered: int  # held-out rows that the search came to use


def fit(candidate: Candidate) -> Fit:
    """Raises Refused with the measured error if nothing worth lowering can stay lowered."""
    shop = candidate.shop
    evidence, units = shop.evidence, frozenset(candidate.units)
    rows = list(evidence.search)
    shop.progress(f"checking {candidate}")
    unrepaired = _check(candidate, units, rows, _MARGIN_FOR_FEW if evidence.few else _MARGINS[0])[-1]
    failed = unrepaired
    for margin in (_MARGIN_FOR_FEW,) if evidence.few else _MARGINS:
        if not failed.holds(shop.tolerance, margin):
            units = _repair(candidate, units, rows, margin, failed)
        verdicts = _check(candidate, units, evidence.held_out, 1.0)
        if verdicts[-1].holds(shop.tolerance, 1.0):
            candidate.lifted = frozenset(candidate.units) - units
            steered = len(rows) - len(evidence.search)
            return Fit(candidate, units, candidate.draft(units), verdicts, unrepaired, steered)
        # The search has not seen what goes wrong here, so the worst of these rows join it.
        failed = verdicts[-1]
        worst = _worst_first(evidence.held_out, failed)[: max(1, len(evidence.held_out) // 8)]
        rows = worst + [row for row in rows if not any(row is other for other in worst)]
    raise _refusal(candidate, failed, "repairs did not hold on the samples kept out of the search")


def _check(candidate: Candidate, units: Units, rows: Sequence[Row], margin: float) -> list[Verdict]:
    """Ends at the first verdict that fails."""
    shop, verdicts = candidate.shop, []
    if candidate.needs_emulation():
        verdicts.append(shop.lab.measure(candidate.draft(units, emulated=True), rows))
    if shop.device.present and all(verdict.holds(shop.tolerance, margin) for verdict in verdicts):
        verdicts.append(shop.lab.measure(candidate.draft(units), rows))
    return verdicts


def _repair(candidate: Candidate, units: Units, rows: list[Row], margin: float, failed: Verdict) -> Units:
    """Lifts the fewest of `units` that it can, in order of harm for each unit of arithmetic."""
    shop = candidate.shop
    if not units:
        raise _refusal(candidate, failed, "there is no node to lift")
    floor = _check(candidate, frozenset(), rows, margin)[-1]
    if not floor.holds(shop.tolerance, margin):
        raise _refusal(candidate, floor, f"that is with no node in {candidate.precision}")
    first_round = len(rows) == len(shop.evidence.search)
    order = _ranked(
        candidate, units, _worst_first(rows, failed) if first_round else rows, failed, first_round
    )
    too_few, enough = 0, len(order)
    while enough - too_few > 1:
        gain = candidate.share(order[too_few:enough])
        if gain < _CLOSE_ENOUGH and candidate.core.intersection(order[enough:]) and len(order) > 64:
            break
        count = (too_few + enough) // 2
        shop.progress(f"repairing {candidate}: trying with {count} of {len(order)} nodes lifted")
        if _check(candidate, frozenset(order[count:]), rows, margin)[-1].holds(shop.tolerance, margin):
            enough = count
        else:
            too_few = count
    if not candidate.core.intersection(order[enough:]):
        raise _refusal(candidate, failed, "repair would leave nothing lowered")
    return frozenset(order[enough:])


def _ranked(candidate: Candidate, units: Units, rows: list[Row], failed: Verdict, reuse: bool) -> list[str]:
    """`rows` start with the worst. A later round measures again only for a kind of failure that is new."""
    shop = candidate.shop
    key = (candidate.precision, *candidate.units)
    broken = bool(failed.failure) or failed.distance(shop.tolerance) > 2
    if key not in shop.harms or (broken and not reuse):
        rest = rows[_HARM_ROWS // 8 :]  # the worst find an overflow, and a spread of the others the rest
        probes = rows[: _HARM_ROWS // 8] + rest[:: max(1, len(rest) // _HARM_ROWS)][:_HARM_ROWS]
        seconds = min(max(_HARM_INFERENCES * shop.evidence.seconds, _HARM_SECONDS[0]), _HARM_SECONDS[1])

        def error_of(group: Sequence[str]) -> float:
            return shop.lab.measure(candidate.alone(group, failed.emulated), probes).distance(shop.tolerance)

        shop.harms[key] = measure_harm(candidate.units, error_of, candidate.prior, seconds, shop.progress)
    harm, costs = shop.harms[key], candidate.costs
    # Lifting even the lightest node has a price: the casts around it, and a fusion lost.
    price = statistics.fmean(costs[unit] for unit in candidate.units) / 2 + 1
    ordered = (unit for unit in candidate.units if unit in units)
    return sorted(ordered, key=lambda unit: -harm[unit] / (costs[unit] + price))


def _worst_first(rows: Sequence[Row], verdict: Verdict) -> list[Row]:
    if verdict.failure:
        return list(rows)
    return [row for _, row in sorted(zip(verdict.row_errors, rows, strict=True), key=lambda pair: -pair[0])]


def _refusal(candidate: Candidate, verdict: Verdict, outcome: str) -> Refused:
    tolerance = candidate.shop.tolerance
    what = f"{candidate.mixture}, with its rounding emulated," if verdict.emulated else str(candidate)
    if verdict.failure:
        return Refused(f"{what} does not run: {verdict.failure}")
    how = "leaves too thin a margin" if verdict.holds(tolerance) else "is over tolerance"
    message = f"{what} {how}: {verdict.describe(tolerance)}; {outcome}"
    return OverTolerance(message) if verdict.emulated else Refused(message)
