"""The candidates whose transformer layers are onnxruntime's fused CUDA ops."""

import onnx_ir as ir

from narrowcast.precision.candidates import Candidate, HalfCandidate, Units
from narrowcast.precision.cost import node_costs
from narrowcast.precision.fusion import Fused, difference, fuse, unpack_attention
from narrowcast.precision.lowering import emulate
from narrowcast.precision.placement import kept_by_recipe
from narrowcast.precision.slots import Half
from narrowcast.precision.workshop import Workshop

# A recipe may name these for a model that spells them out.
_SPELLED_OUT = {"Attention", "Gelu", "LayerNormalization"}


def proved_fusion(shop: Workshop, model: ir.Model) -> Fused | str | None:
    """The fused model; or why it may not be used; or None if nothing may be fused."""
    if _SPELLED_OUT.intersection(shop.recipe.black_list):
        return None
    if (fused := fuse(model, lambda node: bool(kept_by_recipe(node, shop.recipe)))) is None:
        return None
    shop.progress("comparing the fused layers with the upload's")
    shop.lab.unload()
    return difference(model, fused, [row.feeds for row in shop.evidence.search], shop.scratch) or fused


class FusedTf32(Candidate):
    def __init__(self, shop: Workshop, engine: str, fused: Fused) -> None:
        super().__init__(shop, "tf32", engine, fused.model)
        _describe(self, fused)


class FusedHalf(HalfCandidate):
    """Repair lifts a fused op as a whole, and it stays fused in fp32."""

    def __init__(
        self, shop: Workshop, half: Half, engine: str, fused: Fused, peaks: dict[str, tuple[float, float]]
    ) -> None:
        """`peaks` are of the unfused model. An op must hold all that it computes on the way."""
        seen = {new: [peaks[old] for old in olds if old in peaks] for new, olds in fused.stands_for.items()}
        merged = {
            new: (ranges[0][0], max(high for _, high in ranges)) for new, ranges in seen.items() if ranges
        }
        super().__init__(shop, half, engine, fused.model, peaks | merged, leaders=fused.leaders)
        _describe(self, fused)

    def _convert(self, nodes: Units, emulated: bool) -> ir.Model:
        if not emulated:
            return super()._convert(nodes, emulated)
        model, rounded = unpack_attention(self.model, nodes)
        return emulate(model, rounded, self.half, keep_io_types=self.shop.recipe.keep_io_types)


def _describe(candidate: Candidate, fused: Fused) -> None:
    seen = candidate.shop.shapes
    shapes = {new: seen[olds[0]] for new, olds in fused.stands_for.items() if olds[0] in seen}
    candidate.costs = node_costs(fused.model, seen | shapes)
    candidate.style, candidate.last_resort = " with fused layers", False
    layers = "1 transformer layer is" if fused.layers == 1 else f"{fused.layers} transformer layers are"
    candidate.notes = (f"{layers} written with onnxruntime's own ops, which matched the upload in fp32",)
