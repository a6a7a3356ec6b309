"""The int8 candidate: a quantizer's nodes in int8, and the rest in fp32 or in a 16-bit type."""

from collections.abc import Collection

import onnx_ir as ir

from narrowcast.precision.candidates import REPAIRED, Candidate, HalfCandidate, Units
from narrowcast.precision.cost import node_costs
from narrowcast.precision.inference import infer_types
from narrowcast.precision.int8 import Quantizer
from narrowcast.precision.lab import Draft
from narrowcast.precision.lowering import emulate, lower
from narrowcast.precision.placement import UNREACHED, Placement, kept_by_recipe
from narrowcast.precision.report import KeptNode
from narrowcast.precision.workshop import Workshop

_WORTH_ROTATING = 0.25  # of the arithmetic


class Int8Candidate(Candidate):
    """With `rest`, other nodes are lowered as that candidate would, but for those that its repair lifted."""

    def __init__(
        self,
        shop: Workshop,
        quantizer: Quantizer,
        engine: str,
        shapes: dict[str, tuple[int, ...]],
        rest: HalfCandidate | None = None,
    ) -> None:
        super().__init__(shop, "int8", engine, quantizer.model)
        self._quantizer, self._rest = quantizer, rest
        self._nodes = {str(node.name): node for node in self.model.graph.all_nodes()}
        self._barred = dict(quantizer.skipped)
        for name in quantizer.nodes:
            if reason := kept_by_recipe(self._nodes[name], shop.recipe):
                self._barred[name] = reason
            elif name in shop.unreached:
                self._barred[name] = UNREACHED
        free = set(quantizer.nodes) - self._barred.keys()
        self.units = [name for name in self._nodes if name in free]
        self.core = frozenset(free)
        self.prior = quantizer.harm
        self.costs = node_costs(self.model, shapes)
        if rest is not None:
            self.mixture, self.style, self.notes = f"int8+{rest.precision}", rest.style, rest.notes
            self.lifted_to = rest.precision
        if quantizer.rotates:
            self.style += ", rotated"
            self.notes += ("rows are rotated before they are rounded, since plain int8 did not hold",)
        self.repairable = self.share(quantizer.rotatable & free) <= _WORTH_ROTATING

    def build(self, units: Units, emulated: bool) -> ir.Model:
        model, narrow = self._mix(units)
        if self._rest is None:
            return model
        return (emulate if emulated else lower)(model, narrow, self._rest.half)

    def alone(self, units: Collection[str], emulated: bool) -> Draft:
        return Draft(self._quantizer.apply(units), None if emulated else self.plan)

    def account(self, units: Units) -> tuple[dict[str, str], list[KeptNode]]:
        lowered = dict.fromkeys(self._mix(units)[1], self._rest.precision) if self._rest else {}
        lowered |= dict.fromkeys(units, "int8")
        reasons = self._barred | dict.fromkeys(self.core - units, REPAIRED)
        kept = [
            KeptNode(name=name, op=node.op_type, precision=lowered.get(name, "fp32"), reason=reasons[name])
            for name, node in self._nodes.items()
            if name in reasons
        ]
        return lowered, kept

    def _mix(self, units: Units) -> tuple[ir.Model, Units]:
        model = self._quantizer.apply([name for name in self.units if name in units])
        if (rest := self._rest) is None:
            return model, frozenset()
        infer_types(model)
        shop = self.shop
        placement = Placement(
            model,
            rest.half,
            shop.recipe,
            shop.device,
            rest.peaks,
            fusing=rest.fusing,
            unreached=shop.unreached,
        )
        return model, placement.keeping(set(placement.units) - rest.lifted)
