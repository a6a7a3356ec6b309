"""One way to make a variant: a precision and an engine, with any subset of its nodes lowered."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

import onnx_ir as ir

from narrowcast.errors import Refused
from narrowcast.precision.cost import node_costs
from narrowcast.precision.lab import Draft
from narrowcast.precision.lowering import emulate, lower
from narrowcast.precision.op_lists import MOVES
from narrowcast.precision.patterns import Fusing
from narrowcast.precision.placement import FOLLOWS, Placement
from narrowcast.precision.report import KeptNode
from narrowcast.precision.slots import Half
from narrowcast.precision.workshop import Workshop, plan_for

Units = frozenset[str]
REPAIRED = "it was among the most harmful nodes"


class Candidate:
    """The prepared model as it is: fp32 on some engine, or tf32. Subclasses lower nodes."""

    units: Sequence[str] = ()  # the nodes that repair chooses among, in graph order
    core: Units = frozenset()  # with none of these lowered, the variant is not worth its name
    prior: Mapping[str, float] = {}  # each unit's own error, where that is known without a trial
    notes: tuple[str, ...] = ()
    style = ""  # tells apart two candidates of one precision and engine
    repairable = True  # false where another form of it loses less speed in coming inside the tolerance
    not_repaired = "another form is more exact"  # why, if it is not repairable
    last_resort = True  # false where a plainer form may hold although no repair of this one does
    lifted_to = "fp32"

    def __init__(self, shop: Workshop, precision: str, engine: str, model: ir.Model | None = None) -> None:
        self.shop, self.model = shop, model or shop.model
        self.plan = plan_for(engine, precision, shop.recipe)
        self.precision = self.mixture = precision
        self.costs = node_costs(self.model, shop.shapes)
        self.lifted: Units = frozenset()  # by its last repair
        self._drafts: dict[tuple[Units, bool], Draft] = {}

    def __str__(self) -> str:
        return f"{self.mixture} on {self.plan.engine}{self.style}"

    def draft(self, units: Units, *, emulated: bool = False) -> Draft:
        """The same object as last time, if it is recent, so that the lab need not load it again."""
        key = units, emulated
        draft = self._drafts.pop(key, None)
        self._drafts = dict(list(self._drafts.items())[-3:])
        self._drafts[key] = draft or Draft(self.build(units, emulated), None if emulated else self.plan)
        return self._drafts[key]

    def full(self) -> Draft:
        return self.draft(frozenset(self.units))

    def build(self, units: Units, emulated: bool) -> ir.Model:
        return self.model

    def alone(self, units: Collection[str], emulated: bool) -> Draft:
        """Just those nodes lowered, and none that follow them: a trial of their harm."""
        return Draft(self.build(frozenset(units), emulated), None if emulated else self.plan)

    def needs_emulation(self) -> bool:
        """Whether the engine's answers alone would hide the rounding that the graph asks for."""
        return not self.shop.device.present

    def account(self, units: Units) -> tuple[dict[str, str], list[KeptNode]]:
        """The precision of each lowered node, and the nodes that stayed above the variant's."""
        products = [node for node in self.model.graph.all_nodes() if node.op_type in _TF32_OPS]
        return {str(node.name): "tf32" for node in products if self.precision == "tf32"}, []

    def share(self, nodes: Collection[str]) -> float:
        return sum(self.costs.get(name, 0) for name in nodes) / max(sum(self.costs.values()), 1)


_TF32_OPS = ("Attention", "Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")


class HalfCandidate(Candidate):
    def __init__(
        self,
        shop: Workshop,
        half: Half,
        engine: str,
        model: ir.Model,
        peaks: dict[str, tuple[float, float]],
        *,
        fusing: Fusing = Fusing.NONE,
        leaders: Collection[str] = (),
    ) -> None:
        super().__init__(shop, half.precision, engine, model)
        self.half, self.peaks, self.fusing = half, peaks, fusing
        self.placement = Placement(
            model,
            half,
            shop.recipe,
            shop.device,
            peaks,
            fusing=fusing,
            unreached=shop.unreached,
            leaders=leaders,
        )
        self.units, self.core = self.placement.units, self.placement.core
        self._hidden: bool | None = None
        # What the upload already computes in this precision.
        self.given = {
            str(node.name)
            for node in model.graph.all_nodes()
            if node.op_type != "Cast"
            and any(value is not None and value.dtype == half.dtype for value in node.inputs)
        }
        if fusing is not Fusing.NONE:
            self.style = f" with fused {fusing.name.lower()}"
            self.notes = (f"{fusing.value} are typed {half.precision} throughout",)

    def build(self, units: Units, emulated: bool) -> ir.Model:
        return self._convert(self.placement.keeping(units), emulated)

    def alone(self, units: Collection[str], emulated: bool) -> Draft:
        return Draft(self._convert(frozenset(units), emulated), None if emulated else self.plan)

    def needs_emulation(self) -> bool:
        if self._hidden is None:
            device, self._hidden = self.shop.device, True
            if device.present and device.native(self.precision):
                with suppress(Refused):
                    self._hidden = (
                        self.precision not in self.shop.lab.execution(self.full()).precisions.values()
                    )
        return self._hidden

    def account(self, units: Units) -> tuple[dict[str, str], list[KeptNode]]:
        lowered = self.placement.keeping(units)
        reasons = self.placement.kept | dict.fromkeys(self.placement.nodes - lowered, FOLLOWS)
        reasons |= dict.fromkeys(set(self.units) - units, REPAIRED)
        kept = [
            KeptNode(name=str(node.name), op=node.op_type, precision="fp32", reason=reasons[node.name])
            for node in self.model.graph.all_nodes()
            if node.name in reasons and not (node.op_type in MOVES and reasons[node.name] == FOLLOWS)
        ]
        return dict.fromkeys(lowered | self.given, self.precision), kept

    def _convert(self, nodes: Units, emulated: bool) -> ir.Model:
        convert = emulate if emulated else lower
        return convert(self.model, nodes, self.half, keep_io_types=self.shop.recipe.keep_io_types)
