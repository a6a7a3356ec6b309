"""The candidates that a device offers for each precision."""

from collections import Counter
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from narrowcast.engines.base import Device
from narrowcast.engines.cuda.device import CudaDevice
from narrowcast.engines.ort import ENGINE
from narrowcast.errors import Refused
from narrowcast.memory import drop_garbage
from narrowcast.precision.candidates import Candidate, HalfCandidate
from narrowcast.precision.cost import node_costs
from narrowcast.precision.drop_unread_tokens import drops_tokens
from narrowcast.precision.fused import FusedHalf, FusedTf32, proved_fusion
from narrowcast.precision.fusion import Fused
from narrowcast.precision.int8 import Quantizer
from narrowcast.precision.observe import louder_overflows, observe
from narrowcast.precision.op_lists import OpLists
from narrowcast.precision.opsets import with_best_opset
from narrowcast.precision.patterns import Fusing
from narrowcast.precision.placement import Placement
from narrowcast.precision.quantized import Int8Candidate
from narrowcast.precision.slots import HALVES, Half
from narrowcast.precision.split_biases import split_biases
from narrowcast.precision.workshop import Workshop

_NEGLIGIBLE = 2_000_000  # multiply-adds; below this, timing would tell only of overheads


def native_engines(device: Device, precision: str) -> Sequence[str]:
    try:
        return device.engines(precision) if device.native(precision) else ()
    except Refused:
        return ()


def native_halves(device: Device) -> list[Half]:
    return [half for half in HALVES.values() if native_engines(device, half.precision)]


class Lineup:
    def __init__(self, shop: Workshop) -> None:
        self._shop = shop
        self._styles: dict[tuple[Half, str], list[HalfCandidate]] = {}  # kept for what their repair lifts
        self._ready: dict[Half, tuple[ir.Model, dict[str, tuple[float, float]]]] = {}
        self._fusions: dict[ir.Model, Fused | str | None] = {}

    def in_fp32(self, precision: str, engine: str) -> list[Candidate]:
        """For fp32 and tf32, whose graphs are typed fp32."""
        plain = Candidate(self._shop, precision, engine)
        fused = self._fused(plain) if precision == "tf32" else None
        return [plain] if fused is None else [FusedTf32(self._shop, engine, fused), plain]

    def other_fp32(self) -> list[Candidate]:
        """On the engines kept for lower precisions, and on the usual one too if the graph now does less."""
        device = self._shop.device
        offered = (engine for one in ("fp32", "int8", *HALVES) for engine in native_engines(device, one))
        usual = None if drops_tokens(self._shop.model) else device.engines("fp32")[0]
        return [Candidate(self._shop, "fp32", engine) for engine in dict.fromkeys(offered) if engine != usual]

    def half(self, half: Half, engine: str) -> list[HalfCandidate]:
        """With fused layers where the engine has ops for them, and by the lists alone."""
        if (half, engine) not in self._styles:
            model, peaks = self._ready_for(half)
            plain = HalfCandidate(self._shop, half, engine, model, peaks)
            fused = self._fused(plain)
            first = None if fused is None else FusedHalf(self._shop, half, engine, fused, peaks)
            self._styles[half, engine] = (
                [first, plain] if first and first.core else self._with_wider_forms(plain)
            )
        return self._styles[half, engine]

    def int8(self, *, rotate: bool) -> list[Int8Candidate]:
        """On each engine, and mixed with a 16-bit type on that type's best engine. Refused with the cause."""
        shop, device = self._shop, self._shop.device
        engines = device.engines("int8")
        rests: list[HalfCandidate] = []
        for half in native_halves(device)[:1] if device.present else ():
            if (engine := device.engines(half.precision)[0]) in engines:
                rests = [style for style in self.half(half, engine) if style.repairable]
        shop.lab.unload()
        drop_garbage()
        shop.progress("calibrating int8" + " with rotated rows" * rotate)
        model = rests[0].model if rests else shop.model  # at the opset that a mixture needs
        feeds = shop.evidence.calibration
        quantizer = Quantizer(
            model, feeds, generated=shop.generated, device=device, engine=engines[0], rotate=rotate
        )
        drop_garbage()
        shapes = observe(quantizer.model, feeds, shop.scratch).shapes
        candidates = []
        for engine in engines:
            for rest in (None, *(rest for rest in rests if rest.plan.engine == engine)):
                candidates.append(Int8Candidate(shop, quantizer.for_engine(engine), engine, shapes, rest))
        if not candidates[0].units:
            raise nothing_to_lower("int8", (node.reason for node in candidates[0].account(frozenset())[1]))
        return candidates

    def _with_wider_forms(self, plain: HalfCandidate) -> list[HalfCandidate]:
        """And, where the hardware could gain by it, with no cast inside what the engine may fuse by itself.

        Only one is repaired: 16-bit attention adds next to no error, and 16-bit norms add much.
        """
        shop, half, engine, styles = self._shop, plain.half, plain.plan.engine, [plain]
        may_fuse = self._may_fuse(half) and engine == shop.device.engines(half.precision)[0]
        for fusing in (Fusing.ATTENTION, Fusing.NORMS) if may_fuse else ():
            wider = HalfCandidate(shop, half, engine, plain.model, plain.peaks, fusing=fusing)
            if wider.placement.nodes != styles[-1].placement.nodes:
                wider.notes += plain.notes
                styles.append(wider)
        main = [style for style in styles if style.fusing is not Fusing.NORMS][-1]
        for style in styles:
            style.repairable = style is main
        return styles

    def _fused(self, plain: Candidate) -> Fused | None:
        """Its model with fused layers. If they fail their proof, `plain` gets a note that says how."""
        shop, model = self._shop, plain.model
        has_ops = isinstance(shop.device, CudaDevice) and plain.plan.engine == ENGINE
        if not (has_ops and shop.device.native(plain.precision) and shop.recipe.optimize):
            return None
        if model not in self._fusions:
            self._fusions[model] = proved_fusion(shop, model)
        if isinstance(found := self._fusions[model], str):
            plain.notes += (f"fused layers were not used: {found}",)
            return None
        return found

    def _may_fuse(self, half: Half) -> bool:
        device = self._shop.device
        return device.present and device.native(half.precision) and self._shop.arithmetic >= _NEGLIGIBLE

    def _ready_for(self, half: Half) -> tuple[ir.Model, dict[str, tuple[float, float]]]:
        shop = self._shop
        if half not in self._ready:
            model = with_best_opset(
                shop.model, half, OpLists.of(shop.recipe), shop.device, fused=self._may_fuse(half)
            )
            model = split_biases(model, half)
            # bf16 has fp32's range.
            self._ready[half] = model, self._ranges(model, half) if half.precision == "fp16" else {}
        return self._ready[half]

    def _ranges(self, model: ir.Model, half: Half) -> dict[str, tuple[float, float]]:
        """The most cautious ranges that still leave a product lowered. With none, the check alone decides."""
        shop = self._shop
        shop.progress("measuring the range of each tensor")
        feeds = [row.feeds for row in shop.evidence.search]
        seen = observe(model, feeds, shop.scratch, peaks=True).peaks
        lowered = Placement(model, half, shop.recipe, shop.device, seen).white
        if not lowered:
            return {} if Placement(model, half, shop.recipe, shop.device, {}).white else seen
        if not shop.generated or shop.recipe.white_list:
            return seen
        # Generated inputs have a guessed scale, so allow for a far larger one, where that costs little.
        loud = seen | louder_overflows(model, feeds, shop.scratch, seen, half.largest)
        left, costs = (
            Placement(model, half, shop.recipe, shop.device, loud).white,
            node_costs(model, shop.shapes),
        )
        cheap = sum(costs[name] for name in lowered - left) < max(shop.arithmetic / 20, _NEGLIGIBLE)
        return loud if left and cheap else seen


def nothing_to_lower(precision: str, reasons: Iterable[str]) -> Refused:
    causes = "; ".join(reason for reason, _ in Counter(reasons).most_common(3))
    cause = f"its nodes stay as they are ({causes})" if causes else "it has no such arithmetic in fp32"
    return Refused(f"nothing in this model can be {precision}: {cause}")
