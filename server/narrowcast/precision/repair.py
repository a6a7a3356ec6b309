"""Brings a candidate inside the tolerance, by lifting its most harmful nodes back to a higher precision."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from narrowcast.errors import Refused
from narrowcast.precision.candidates import Candidate, Units
from narrowcast.precision.evidence import Row
from narrowcast.precision.harm import measure_harm
from narrowcast.precision.lab import Draft
from narrowcast.precision.verdict import Verdict

# The share of each limit that may be used. Photographs of new subjects raised int8's error by up to 22%.
_MARGINS = (0.78, 0.64, 0.5)  # in the search: a result that fails on the held-out rows moves to the next
_HELD_OUT_MARGIN = 0.82
_THIN_MARGIN = 0.9  # for a candidate that repair cannot improve, and that would otherwise be refused
_WORST_ROWS, _OTHER_ROWS = 2, 8  # for ranking: the worst find an overflow, and a spread of others the rest
_HARM_INFERENCES = 800  # ranking takes as long as this many fp32 inferences...
_HARM_SECONDS = (30.0, 150.0)  # ...within these bounds
_RANDOM = ("Random", "Bernoulli", "Multinomial")
_FRAGILE = 0.6  # failing with under this share of the tolerance overall is failing by a few rows
_GUESSES = 4  # then plain bisection, whose length is certain
_UNFUSED = 100  # multiply-adds an element: a light node that is lifted costs its casts, and a fusion lost
_FAR = 10  # times the tolerance: past this, an error is no longer a sum of small ones
# Among many units, bisection ends once it could win back only this share of the arithmetic.
_MANY_UNITS, _CLOSE_ENOUGH = 256, 0.02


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
    thin: bool = False  # it holds unrepaired, but without the usual margin


def fit(candidate: Candidate, allowance: float) -> Fit:
    """Raises Refused with the measured error if nothing worth lowering can stay lowered.

    Repair gives up once it would lift more than `allowance` of the arithmetic. With none, it does not start.
    """
    candidate.shop.progress(f"checking {candidate}")
    emulation = [True] if candidate.needs_emulation() else []
    judges = emulation + [False] * candidate.shop.device.present
    try:
        # The search goes by the judges that can fail. A device that hides the rounding joins once it has.
        return _fit(candidate, allowance, emulation or judges, judges)
    except Refused:
        if allowance < 1:  # another candidate holds, or will be repaired
            raise
        shop, units = candidate.shop, frozenset(candidate.units)
        for rows in (shop.evidence.search, shop.evidence.held_out):
            verdicts = []
            for emulated in judges:
                verdicts.append(shop.lab.measure(candidate.draft(units, emulated=emulated), rows))
                if not verdicts[-1].holds(shop.tolerance * _THIN_MARGIN):
                    raise
        return Fit(candidate, units, candidate.full(), verdicts, verdicts[-1], 0, thin=True)


def _fit(candidate: Candidate, allowance: float, first: list[bool], final: list[bool]) -> Fit:
    shop = candidate.shop
    evidence, units = shop.evidence, frozenset(candidate.units)
    search = _Search(candidate, list(evidence.search), first)
    unrepaired = failed = search.check(units, _MARGINS[0])[-1]
    for margin in _MARGINS:
        if not failed.holds(shop.tolerance, margin):
            unrepaired = failed if len(units) == len(candidate.units) else unrepaired
            units = search.repair(units, margin, failed, allowance)
        # The calibration rows flatter int8, so they stay out of the search. But what fails even there is
        # wrong, and rare bad rows need every sample to show them.
        own = evidence.calibrated_on is not evidence.search
        for checked in (evidence.calibrated_on, evidence.held_out) if own else (evidence.held_out,):
            verdicts = _Search(candidate, checked, final).check(units, _HELD_OUT_MARGIN)
            if not (failed := verdicts[-1]).holds(shop.tolerance, _HELD_OUT_MARGIN):
                break
        else:
            candidate.lifted = frozenset(candidate.units) - units
            steered = len({*map(id, search.rows)} & {*map(id, evidence.held_out)}) * (not evidence.few)
            return Fit(candidate, units, candidate.draft(units), verdicts, unrepaired, steered)
        # The search has not seen what goes wrong here, so the worst of these rows join it.
        worst = _worst_first(checked, failed)[: max(1, len(checked) // 8)]
        rows = worst + [row for row in search.rows if not any(row is other for other in worst)]
        search = _Search(candidate, rows, search.judges if failed.emulated else final, again=True)
    raise _refusal(candidate, failed, "no repair held on the samples kept out of the search")


@dataclass(frozen=True)
class _Search:
    candidate: Candidate
    rows: list[Row]
    judges: list[bool]  # for each, whether it is the emulation or the device
    again: bool = False  # after a failure on held-out rows, the worst of which come first

    def check(self, units: Units, margin: float) -> list[Verdict]:
        """Ends at the first verdict that fails."""
        shop, verdicts = self.candidate.shop, []
        for emulated in self.judges:
            verdicts.append(shop.lab.measure(self.candidate.draft(units, emulated=emulated), self.rows))
            if not verdicts[-1].holds(shop.tolerance, margin):
                break
        return verdicts

    def repair(self, units: Units, margin: float, failed: Verdict, allowance: float) -> Units:
        """Lifts the fewest of `units` that it can, in order of harm for each unit of arithmetic."""
        candidate, shop = self.candidate, self.candidate.shop
        if not units:
            raise _refusal(candidate, failed, "there is no node to lift")
        if not allowance:
            raise _refusal(candidate, failed, f"it was not repaired, since {candidate.not_repaired}")
        floor = self.check(frozenset(), margin)[-1]
        if not floor.holds(shop.tolerance, margin):
            draws = any(node.op_type.startswith(_RANDOM) for node in candidate.model.graph.all_nodes())
            hint = ", and the model draws random numbers, so two runs may never agree" if draws else ""
            raise _refusal(candidate, floor, f"that is with no node in {candidate.precision}{hint}")
        harm, order = self._ranked(units, failed)
        left = [*itertools.accumulate((harm[unit] for unit in reversed(order)), initial=0.0)][::-1]
        too_few, enough = 0, len(order)
        squares = {too_few: failed.distance(shop.tolerance) ** 2, enough: floor.distance(shop.tolerance) ** 2}
        while enough - too_few > 1:
            if candidate.share(candidate.units) - candidate.share(order[too_few + 1 :]) > allowance:
                raise _refusal(candidate, failed, "repair would leave it slower than another candidate")
            small = len(order) > _MANY_UNITS and candidate.share(order[too_few:enough]) < _CLOSE_ENOUGH
            if small and candidate.core.intersection(order[enough:]):
                break
            count = (too_few + enough) // 2
            # The squared error falls in step with the harm left, which tells where to look.
            if len(squares) < _GUESSES + 2 and squares[enough] < margin**2 < squares[too_few] < _FAR**2:
                part = (margin**2 - squares[enough]) / (squares[too_few] - squares[enough])
                room = left[enough] + part * (left[too_few] - left[enough])
                count = next((n for n in range(too_few + 1, enough) if left[n] <= room), enough - 1)
            shop.progress(f"repairing {candidate}: trying with {count} of {len(order)} nodes lifted")
            verdict = self.check(frozenset(order[count:]), margin)[-1]
            squares[count] = verdict.distance(shop.tolerance) ** 2
            too_few, enough = (too_few, count) if verdict.holds(shop.tolerance, margin) else (count, enough)
        if not candidate.core.intersection(order[enough:]):
            raise _refusal(candidate, failed, "repair would leave nothing lowered")
        if failed.distance(shop.tolerance, slices=False) <= _FRAGILE and failed.distance(shop.tolerance) <= 2:
            enough = self._halving(order, enough, margin)
        return frozenset(order[enough:])

    def _halving(self, order: list[str], passing: int, margin: float) -> int:
        """How many to lift where only a few fragile rows failed, and narrowly.

        Any change rounds those rows anew, so a pass may be luck, and other inputs have fragile rows of their
        own. What helps them all is half the overall error, if something can stay lowered at that.
        """
        candidate, tolerance = self.candidate, self.candidate.shop.tolerance
        goal = self.check(frozenset(order), margin)[-1].distance(tolerance, slices=False) / 2

        def reached(count: int) -> bool:
            candidate.shop.progress(f"repairing {candidate}: halving the error, with {count} nodes lifted")
            verdict = self.check(frozenset(order[count:]), margin)[-1]
            return verdict.holds(tolerance, margin) and verdict.distance(tolerance, slices=False) <= goal

        if reached(passing):
            return passing
        count = bisect.bisect_left(range(len(order)), True, passing + 1, key=reached)
        return count if candidate.core.intersection(order[count:]) else passing

    def _ranked(self, units: Units, failed: Verdict) -> tuple[dict[str, float], list[str]]:
        """Each unit's harm, and the order to lift them in. A later round measures again only if it must."""
        candidate, shop = self.candidate, self.candidate.shop
        key = (candidate.precision, *candidate.units)
        distance = failed.distance(shop.tolerance)
        if key not in shop.harms or (self.again and distance > 2):
            rows = self.rows if self.again else _worst_first(self.rows, failed)
            worst, others = rows[:_WORST_ROWS], rows[_WORST_ROWS:]
            probes = worst + others[:: max(1, len(others) // _OTHER_ROWS)][:_OTHER_ROWS]
            seconds = min(max(_HARM_INFERENCES * shop.evidence.seconds, _HARM_SECONDS[0]), _HARM_SECONDS[1])
            # An emulation loads faster, but cannot show a fault that is the engine's own.
            emulated = failed.emulated or (distance < _FAR and not self.again)
            # On so few rows, errors by slice are noisy: they count only if they are what fails.
            slices = distance > failed.distance(shop.tolerance, slices=False)

            def error_of(group: Sequence[str]) -> float:
                verdict = shop.lab.measure(candidate.alone(group, emulated), probes)
                return verdict.distance(shop.tolerance, slices=slices)

            shop.harms[key] = measure_harm(candidate.units, error_of, candidate.prior, seconds, shop.progress)
        harm, costs = shop.harms[key], candidate.costs
        prices = {unit: 1 + costs[unit] * (1 if unit in candidate.core else _UNFUSED) for unit in units}
        ordered = (unit for unit in candidate.units if unit in units)
        return harm, sorted(ordered, key=lambda unit: -harm[unit] / prices[unit])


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
