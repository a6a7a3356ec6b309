"""Lines up the candidates for a precision on a device, and finds the fastest that holds."""

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from narrowcast.errors import InvalidInput, Refused
from narrowcast.precision.candidates import Candidate, HalfCandidate
from narrowcast.precision.observe import observe
from narrowcast.precision.op_lists import OpLists
from narrowcast.precision.opsets import with_best_opset
from narrowcast.precision.repair import Fit, OverTolerance, fit
from narrowcast.precision.slots import HALVES, Half
from narrowcast.precision.workshop import Workshop

_OVER_FP32 = 1.1  # `auto` leaves fp32 only for this much more speed
_OVER_RIVAL = 1.03  # and a later candidate must beat an earlier one by more than timing noise
_WORTH_FUSING = 2_000_000  # multiply-adds; below this, timing would tell only of overheads


@dataclass
class Contest:
    shop: Workshop
    best: Fit | None = None
    speedup: float | None = None  # the best's; None on an absent device
    results: list[str] = field(default_factory=list)  # one line for each candidate
    refusals: list[Refused] = field(default_factory=list)
    _bar: float = 0.0  # the speed-up that the next candidate needs
    _halves: dict[str, HalfCandidate] = field(default_factory=dict)  # those that won their precision

    def run(self, precision: str) -> None:
        """Leaves `best` empty if nothing holds, or for `auto`, if nothing beats fp32."""
        if precision == "auto":
            self._auto()
        elif precision == "int8":
            self._int8()
        elif precision in HALVES:
            self._half(HALVES[precision])
        else:
            for engine in self.shop.device.engines(precision):
                if self.best is None:
                    self._enter(Candidate(self.shop, precision, engine))

    def _auto(self) -> None:
        shop, device = self.shop, self.shop.device
        if not device.present:  # nothing can be timed, so the first 16-bit type that holds is taken
            for half in self._native_halves():
                if self.best is None:
                    self._half(half)
            return
        self._bar = _OVER_FP32
        usual = device.engines("fp32")[0]
        offered = (engine for one in ("fp32", "int8", *HALVES) for engine in self._engines(one))
        for engine in dict.fromkeys(offered):
            if engine != usual:
                self._enter(Candidate(shop, "fp32", engine))
        for engine in self._engines("tf32"):
            self._enter(Candidate(shop, "tf32", engine))
        for half in self._native_halves():
            self._half(half, every_engine=True)
        if self._engines("int8"):
            self._int8()

    def _half(self, half: Half, *, every_engine: bool = False) -> None:
        shop = self.shop
        for engine in shop.device.engines(half.precision):
            for candidate in self._styles(half, engine):
                if not candidate.core and not candidate.given and not self._asked_to_keep(candidate):
                    reasons = Counter(candidate.placement.kept.values()).most_common(3)
                    self._refuse(candidate, _nothing_to_lower(half.precision, (why for why, _ in reasons)))
                    return
                if self._enter(candidate):
                    self._halves[half.precision] = candidate
                elif self.refusals and isinstance(self.refusals[-1], OverTolerance):
                    return
            if self.best is not None and not every_engine:
                return

    def _styles(self, half: Half, engine: str) -> list[HalfCandidate]:
        """With norms in fp32, and where the hardware could gain by it, with the engine's fused ones."""
        shop = self.shop
        model, peaks = self._ready_for(half)
        styles = [HalfCandidate(shop, half, engine, model, peaks)]
        if shop.device.present and shop.device.native(half.precision) and shop.arithmetic >= _WORTH_FUSING:
            fused = HalfCandidate(shop, half, engine, model, peaks, fused=True)
            if fused.placement.nodes != styles[0].placement.nodes:
                styles.append(fused)
        return styles

    def _int8(self) -> None:
        from narrowcast.precision.int8 import Quantizer
        from narrowcast.precision.quantized import Int8Candidate

        shop = self.shop
        candidates = []
        for engine in shop.device.engines("int8"):
            halves = self._native_halves() if shop.device.present else []
            half = next((one for one in halves if engine == shop.device.engines(one.precision)[0]), None)
            rest = half and (self._halves.get(half.precision) or self._styles(half, engine)[-1])
            shop.progress(f"calibrating int8 for {engine}")
            try:
                quantizer = Quantizer(
                    rest.model if rest else shop.model,
                    shop.evidence.calibration,
                    generated=shop.generated,
                    device=shop.device,
                    engine=engine,
                )
            except Refused as refusal:
                self._refuse(f"int8 on {engine}", refusal)
                continue
            shapes = shop.shapes | observe(quantizer.model, shop.evidence.calibration, shop.scratch).shapes
            plain = Int8Candidate(shop, quantizer, engine, shapes)
            if not plain.units:
                reasons = Counter(node.reason for node in plain.account(frozenset())[1]).most_common(3)
                self._refuse(plain, _nothing_to_lower("int8", (why for why, _ in reasons)))
                continue
            candidates += [plain, Int8Candidate(shop, quantizer, engine, shapes, rest)] if rest else [plain]
        # Repair only slows a candidate, so once the most promising is done, the others may need no try.
        promise = {one: self._promise(one) for one in candidates} if len(candidates) > 1 else {}
        for candidate in sorted(candidates, key=lambda one: -(promise.get(one) or 0)):
            self._enter(candidate, promise.get(candidate))

    def _enter(self, candidate: Candidate, promise: float | None = None) -> bool:
        """Whether it is the best so far."""
        shop = self.shop
        try:
            if shop.device.present:
                shop.lab.load(candidate.draft(frozenset(candidate.units)))
            if self._bar and (promise := promise or self._promise(candidate)) and promise < self._bar:
                self.results.append(f"{candidate}: {promise:.2f}x at best")
                return False
            found = fit(candidate)
        except Refused as refusal:
            self._refuse(candidate, refusal)
            return False
        if not shop.device.present:
            self.best = self.best or found
            return self.best is found
        speedup = promise if promise and not candidate.lifted else self._time(found)
        self.results.append(f"{candidate}: {speedup:.2f}x")
        if speedup < self._bar:
            return False
        self.best, self.speedup, self._bar = found, speedup, speedup * _OVER_RIVAL
        return True

    def _promise(self, candidate: Candidate) -> float | None:
        """Its speed-up before any repair. None if that cannot be told."""
        shop = self.shop
        if not shop.device.present:
            return None
        shop.progress(f"timing {candidate}")
        try:
            return shop.lab.speedup(candidate.draft(frozenset(candidate.units)), shop.evidence.search)
        except (Refused, InvalidInput):
            return None  # the check will give the cause

    def _time(self, found: Fit) -> float:
        self.shop.progress(f"timing {found.candidate}")
        return self.shop.lab.speedup(found.draft, self.shop.evidence.search)

    def _refuse(self, candidate: Candidate | str, refusal: Refused) -> None:
        self.refusals.append(refusal)
        named = str(refusal).startswith(str(candidate))
        self.results.append(str(refusal) if named else f"{candidate}: {refusal}")

    def _asked_to_keep(self, candidate: HalfCandidate) -> bool:
        """The recipe's own lists leave nothing to lower. That is what was asked for, so it is no failure."""
        return not self._bar and candidate.placement.by_recipe

    def _engines(self, precision: str) -> Sequence[str]:
        try:
            return self.shop.device.engines(precision) if self.shop.device.native(precision) else ()
        except Refused:
            return ()

    def _native_halves(self) -> list[Half]:
        return [half for half in HALVES.values() if self._engines(half.precision)]

    def __post_init__(self) -> None:
        self._ready_for = functools.cache(functools.partial(_ready_for, self.shop))


def _ready_for(shop: Workshop, half: Half) -> tuple[ir.Model, dict[str, tuple[float, float]]]:
    model = with_best_opset(shop.model, half, OpLists.of(shop.recipe), shop.device)
    if half.precision == "bf16":
        return model, {}  # it has fp32's range
    shop.progress("measuring the range of each tensor")
    return model, observe(model, [row.feeds for row in shop.evidence.search], shop.scratch, peaks=True).peaks


def _nothing_to_lower(precision: str, reasons: Iterable[str]) -> Refused:
    causes = "; ".join(reasons) or "it has no fp32 arithmetic of that kind, and fp64 is never narrowed"
    return Refused(f"no node of this model can be {precision}: {causes}")
