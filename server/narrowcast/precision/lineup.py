"""The candidates that a device offers for each precision."""

from collections import Counter
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from narrowcast.engines.base import Device
from narrowcast.errors import Refused
from narrowcast.memory import drop_garbage
from narrowcast.precision.candidates import Candidate, HalfCandidate
from narrowcast.precision.cost import node_costs
from narrowcast.precision.drop_unread_tokens import drops_tokens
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

    def other_fp32(self) -> list[Candidate]:
        """On the engines kept for lower precisions, and on the usual one too if the graph now does less."""
        device = self._shop.device
        offered = (engine for one in ("fp32", "int8", *HALVES) for engine in native_engines(device, one))
        usual = None if drops_tokens(self._shop.model) else device.engines("fp32")[0]
        return [Candidate(self._shop, "fp32", engine) for engine in dict.fromkeys(offered) if engine != usual]

    def half(self, half: Half, engine: str) -> list[HalfCandidate]:
        """By the lists alone, and then, where the hardware could gain by it, with fused kernels.

        Only one is repaired: fused attention adds next to no error, and fused norms add much.
        """
        shop = self._shop
        if (half, engine) not in self._styles:
            model, peaks = self._ready_for(half)
            styles = self._styles[half, engine] = [HalfCandidate(shop, half, engine, model, peaks)]
            may_fuse = self._may_fuse(half) and engine == shop.device.engines(half.precision)[0]
            for fusing in (Fusing.ATTENTION, Fusing.NORMS) if may_fuse else ():
                fused = HalfCandidate(shop, half, engine, model, peaks, fusing=fusing)
                if fused.placement.nodes != styles[-1].placement.nodes:
                    styles.append(fused)
            main = [style for style in styles if style.fusing is not Fusing.NORMS][-1]
            for style in styles:
                style.repairable = style is main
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
