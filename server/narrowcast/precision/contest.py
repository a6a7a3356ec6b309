"""Finds the fastest candidate that holds the tolerance."""

from collections.abc import Sequence

from narrowcast.engines.cpu import CpuDevice
from narrowcast.errors import Exhausted, InvalidInput, Refused
from narrowcast.precision.candidates import Candidate, HalfCandidate
from narrowcast.precision.engine_choice import allows, engines_for
from narrowcast.precision.lab import Draft
from narrowcast.precision.lineup import Lineup, native_engines, native_halves, nothing_to_lower
from narrowcast.precision.placement import kept_by_recipe
from narrowcast.precision.repair import Fit, OverTolerance, fit
from narrowcast.precision.slots import HALVES, Half
from narrowcast.precision.workshop import Workshop

_OVER_UPLOAD = 1.05  # `auto` leaves the upload as it is for less gain than this...
_STEP_DOWN = 1.1  # ...and takes on the risk of 16 bits, and then of 8, only for this much more
_TOO_QUICK = 50e-6  # seconds for one inference
_OVER_RIVAL = 1.03  # and a later candidate must beat an earlier one by more than timing noise
_LEEWAY = 1.5  # a node's share of the arithmetic is only a guess at its share of the time


class Contest:
    """Where nothing can be timed, as on an absent device, the first candidate that holds wins."""

    def __init__(self, shop: Workshop) -> None:
        self.best: Fit | None = None
        self.speedup: float | None = None  # the best's
        self.results: list[str] = []  # one line for each candidate
        self.refusals: list[Refused] = []
        self._shop = shop
        self._lineup = Lineup(shop)
        self._checked = False  # whether any candidate got as far as a check
        self._bar = 0.0  # the speed-up that the next candidate needs
        self._speedups: dict[str, float] = {}  # the best of each precision so far

    def run(self, precision: str) -> None:
        """Leaves `best` empty if nothing holds, or for `auto`, if nothing beats fp32."""
        if precision == "auto":
            self._auto()
        elif precision == "int8":
            self._int8()
        elif precision in HALVES:
            self._half(HALVES[precision], named=True)
        else:
            for engine in self._engines(precision):
                for candidate in () if self._decided() else self._lineup.in_fp32(precision, engine):
                    self._enter(candidate)

    def _engines(self, precision: str) -> Sequence[str]:
        shop = self._shop
        engines = engines_for(shop.device, precision, shop.recipe)
        return engines if shop.device.present else engines[:1]  # an emulation is the same for all

    def _native(self, precision: str) -> list[str]:
        shop = self._shop
        return [engine for engine in native_engines(shop.device, precision) if allows(shop.recipe, engine)]

    def _decided(self) -> bool:
        """Whether a named precision needs no more engines. The CPU's later ones only widen it again."""
        return self.best is not None and isinstance(self._shop.device, CpuDevice)

    def _auto(self) -> None:
        device = self._shop.device
        if device.present and self._shop.evidence.seconds < _TOO_QUICK:
            self.results.append("no other precision: fp32 takes less time than a request's own overhead")
            return
        if device.present:
            self._bar = _OVER_UPLOAD
            always_tf32 = set(self._native("tf32")) - set(self._native("fp32"))
            for candidate in self._lineup.other_fp32():
                engine = candidate.plan.engine
                if allows(self._shop.recipe, engine) and engine not in always_tf32:
                    self._enter(candidate)
            self._bar = _STEP_DOWN * (self.speedup or 1)
            for engine in self._native("tf32"):
                for candidate in self._lineup.in_fp32("tf32", engine):
                    self._enter(candidate)
        for half in native_halves(device):
            if self._native(half.precision):
                self._half(half, named=False)
        if device.present and self._native("int8"):
            self._bar = _STEP_DOWN * (self.speedup or 1)
            self._int8()

    def _half(self, half: Half, *, named: bool) -> None:
        entered: list[HalfCandidate] = []
        for engine in self._engines(half.precision):
            for candidate in self._lineup.half(half, engine):
                placement = candidate.placement
                # Where the recipe's own lists leave nothing to lower, that is what was asked for.
                if not (candidate.core or (named and (candidate.given or placement.by_recipe))):
                    return self._refuse(
                        half.precision, nothing_to_lower(half.precision, placement.kept.values())
                    )
                if not self._shop.device.keeps_fp32(engine) and not self._admit_loose(candidate):
                    break
                entered.append(candidate)
                refusals = len(self.refusals)
                self._enter(candidate)
                over = any(isinstance(refusal, OverTolerance) for refusal in self.refusals[refusals:])
                if over and candidate.repairable and candidate.last_resort:
                    return
            if named and self._decided():
                return
        repairable = [one for one in entered if one.repairable and one.last_resort]
        if named and repairable and not self._checked:  # repair may find the nodes that no engine loads
            self._enter(repairable[0], must_load=False)

    def _admit_loose(self, candidate: HalfCandidate) -> bool:
        """For an engine that may lower any node. It never overrules the recipe's lists, and overrules the
        converter's caution with this model only where the recipe names it.
        """
        recipe, placement = self._shop.recipe, candidate.placement
        cause = f"{candidate.plan.engine} picks each layer's precision itself"
        needed = [
            str(node.name) for node in candidate.model.graph.all_nodes() if kept_by_recipe(node, recipe)
        ]
        needed = [name for name in needed if name in placement.kept]
        if needed := needed + ([] if recipe.engine else placement.at_risk):
            why = f"{cause}, and {needed[0]!r} must stay fp32 ({placement.kept[needed[0]]})"
            self._refuse(str(candidate), Refused(why))
            return False
        candidate.repairable, candidate.not_repaired = False, cause
        candidate.notes += (f"{cause}, so the nodes listed as kept may run in {candidate.precision}",)
        return True

    def _int8(self) -> None:
        if self._int8_round(rotate=False):
            self._int8_round(rotate=True)

    def _int8_round(self, *, rotate: bool) -> bool:
        """Returns whether a candidate failed that rotation may mend."""
        try:
            candidates = self._lineup.int8(rotate=rotate)
        except Refused as refusal:
            self._refuse("int8", refusal)
            return False
        candidates = [one for one in candidates if allows(self._shop.recipe, one.plan.engine)]
        refusals = len(self.refusals)
        # Repair only slows a candidate, so once the most promising is done, the others may need no try.
        promise = {candidate: self._promise(candidate) for candidate in candidates}
        for candidate in sorted(candidates, key=lambda one: -(promise[one] or 0)):
            self._enter(candidate, promise[candidate])
        return not candidates[0].repairable and len(self.refusals) > refusals

    def _enter(self, candidate: Candidate, promise: float | None = None, *, must_load: bool = True) -> None:
        shop = self._shop
        if not shop.device.present and self.best is not None:
            return
        try:
            if self._bar and (promise := promise or self._promise(candidate)) and promise < self._bar:
                self.results.append(f"{candidate}: {promise:.2f}x at best")
                return
            if shop.device.present and must_load and promise is None:
                shop.lab.load(candidate.full())
            self._checked = True
            found = fit(candidate, self._allowance(candidate, promise))
        except Refused as refusal:
            self._refuse(str(candidate), refusal)
            return
        except Exhausted as error:
            if self.best is None:
                raise
            self.results.append(f"{candidate}: {error}")
            return
        speedup = promise if promise and not candidate.lifted else self._speedup(candidate, found.draft)
        if speedup is None:
            self.best = self.best or found
            return
        self.results.append(f"{candidate}: {speedup:.2f}x")
        if speedup >= self._bar:
            self.best, self.speedup, self._bar = found, speedup, speedup * _OVER_RIVAL
            self._speedups[candidate.precision] = speedup

    def _allowance(self, candidate: Candidate, promise: float | None) -> float:
        """The share of its arithmetic that repair may lift before it falls behind the best so far."""
        floor = self._speedups.get(candidate.lifted_to, 1.0)
        if not candidate.repairable:
            return 0.0
        if self.speedup is None or promise is None or promise <= floor:
            return 1.0
        return min(_LEEWAY * (1 / self._bar - 1 / promise) / (1 / floor - 1 / promise), 1.0)

    def _promise(self, candidate: Candidate) -> float | None:
        """Its speed-up before any repair."""
        return self._speedup(candidate, candidate.full())

    def _speedup(self, candidate: Candidate, draft: Draft) -> float | None:
        """None if the draft does not run, which its check will explain, or fp32 does not fit beside it."""
        shop = self._shop
        if not shop.device.present:
            return None
        shop.progress(f"timing {candidate}")
        try:
            return shop.lab.speedup(draft)
        except (Refused, InvalidInput, Exhausted):
            return None

    def _refuse(self, label: str, refusal: Refused) -> None:
        self.refusals.append(refusal)
        self.results.append(str(refusal) if str(refusal).startswith(label) else f"{label}: {refusal}")
