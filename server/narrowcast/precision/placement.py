"""Decides which nodes of a prepared model become 16-bit, and keeps the reason for each that does not."""

from collections.abc import Collection
from fnmatch import fnmatchcase

import onnx_ir as ir

from narrowcast.engines.base import Device
from narrowcast.precision.edits import PINNED, is_constant, is_fp32, op_of
from narrowcast.precision.inference import opset_of
from narrowcast.precision.op_lists import EXACT, MOVES, WHITE, OpLists
from narrowcast.precision.patterns import (
    Fusing,
    feeds_steep_op,
    fusable,
    is_square,
    position_arithmetic,
    residual_sums,
)
from narrowcast.precision.ranges import has_edge_constant, out_of_range
from narrowcast.precision.recipe import Recipe
from narrowcast.precision.slots import Half, slots_of

FOLLOWS = "it follows an fp32 operand"
UNREACHED = "no sample takes its branch"
_NO_ARITHMETIC = ("Cast", "CastLike", "Constant", "Shape", "Size", "If", "Loop", "Scan")


def matches(name: str, glob: str) -> bool:
    return name == glob or fnmatchcase(name, glob)  # a name may hold brackets of its own


def kept_by_recipe(node: ir.Node, recipe: Recipe) -> str | None:
    if node.op_type in recipe.black_list:
        return "on the recipe's black list"
    glob = next((glob for glob in recipe.keep_fp32 if matches(str(node.name), glob)), None)
    return None if glob is None else f"matches --keep-fp32 {glob}"


class Placement:
    """A gray node is lowered when all of its float operands are lowered or constant.

    The parts of a fused kernel count as gray, and one lowered operand is enough for them. With norms fused,
    it is enough for every node, so that a transformer is one type throughout. `leaders` count as white.
    """

    def __init__(
        self,
        model: ir.Model,
        half: Half,
        recipe: Recipe,
        device: Device,
        peaks: dict[str, tuple[float, float]],
        *,
        fusing: Fusing = Fusing.NONE,
        unreached: Collection[str] = (),
        leaders: Collection[str] = (),
    ) -> None:
        self._half, self._recipe, self._device = half, recipe, device
        self._lists = OpLists.of(recipe)
        self._opset = opset_of(model)
        self._unfit = out_of_range(model, half, peaks)
        self._unreached = unreached
        self._delicate = feeds_steep_op(model)
        self._positions = position_arithmetic(model)
        named = {node for node in model.graph.all_nodes() if node.name in leaders}
        self._fusable = fusable(model, fusing) | named
        self._residual = set() if fusing is Fusing.NORMS else residual_sums(model) - named
        nodes = [node for node in model.graph.all_nodes() if any(map(is_fp32, node.inputs))]
        nodes = [node for node in nodes if node.op_type not in _NO_ARITHMETIC]
        self.kept = {str(node.name): reason for node in nodes if (reason := self._obstacle(node))}
        # Those that stay for what this model does with them, whatever their op's list.
        self.at_risk = [
            str(node.name)
            for node in nodes
            if node.name in self.kept
            and (
                node.name in self._unfit
                or node.name in unreached
                or node in self._positions
                or node in self._delicate
            )
        ]
        white = [node for node in nodes if node.op_type in WHITE | self._lists.white]
        # Whether the recipe itself rules out everything that would lead.
        self.by_recipe = bool(nodes) and all(kept_by_recipe(node, recipe) for node in white or nodes)
        free = [node for node in nodes if node.name not in self.kept]
        self._leaders = {node for node in free if node.op_type in self._lists.white or _is_embedding(node)}
        self._leaders |= named.intersection(free)
        if fusing is not Fusing.NONE:
            # A mask made in fp32 would become infinite at its cast, and a fully masked row NaN.
            self._leaders.update(node for node in free if has_edge_constant(node, half))
        if not any(node.op_type in WHITE | self._lists.white for node in model.graph.all_nodes()):
            self._leaders = set(free)  # there is nothing for gray nodes to follow
        # Inputs that arrive in 16 bits lead too.
        self._given = set() if recipe.keep_io_types else set(model.graph.inputs)
        lowered = self._follow(free, any_operand=fusing is Fusing.NORMS)
        self._planned = [node for node in free if node in lowered]
        self.kept |= {str(node.name): FOLLOWS for node in free if node not in lowered}
        self.nodes = frozenset(str(node.name) for node in self._planned)
        # What a repair chooses among. The rest round nothing, and follow.
        self.units = [str(n.name) for n in self._planned if n in self._leaders or n.op_type not in EXACT]
        # A variant with none of these left gains nothing.
        self.white = self.nodes.intersection(node.name for node in white)
        self.core = self.white or frozenset(self.units)

    def keeping(self, units: Collection[str]) -> frozenset[str]:
        """The lowered nodes when only these units may be, and nodes that follow them."""
        lifted = set(self.units).difference(units)
        free = [node for node in self._planned if node.name not in lifted]
        return frozenset(str(node.name) for node in self._follow(free, any_operand=True))

    def _obstacle(self, node: ir.Node) -> str | None:
        op, half = op_of(node), self._half
        if reason := kept_by_recipe(node, self._recipe):
            return reason
        if PINNED in node.metadata_props:
            return "it is part of an int8 pattern"
        if op not in self._lists.white and op not in self._lists.gray and node not in self._fusable:
            return self._lists.black.get(op, "its op is on no list")
        if is_square(node) and node not in self._fusable and op not in self._recipe.white_list:
            return "it is a square, which spans a wide range"
        if any(op_of(source) == "DequantizeLinear" and op in WHITE for source in node.predecessors()):
            return "it is already quantized"
        if slots_of(node, self._opset, half) is None:
            return f"{op} does not take {half.precision} at opset {self._opset}"
        if not node.domain and not self._device.supports(op, half.name, self._opset):
            return f"{self._device.name} has no {half.precision} kernel for {op} at opset {self._opset}"
        if node in self._positions and op not in self._recipe.white_list:
            return "it is position arithmetic"
        if node in self._delicate and op not in self._recipe.white_list:
            return "it feeds an op that magnifies rounding, such as Log or Sin"
        if node in self._residual and op not in self._recipe.white_list:
            return "it sums a residual stream, where rounding would add up over the layers"
        if node.name in self._unreached:
            return UNREACHED
        return self._unfit.get(str(node.name))

    def _follow(self, free: list[ir.Node], *, any_operand: bool) -> set[ir.Node]:
        lowered: set[ir.Node] = set()
        undecided: dict[ir.Node, None] = {}  # they only rearrange constants, so they suit either type
        for node in free:
            slots = slots_of(node, self._opset, self._half)
            assert slots is not None
            operands = [value for index in slots.inputs if (value := node.inputs[index]) is not None]
            narrow = [
                value.producer() in lowered or value in self._given
                for value in operands
                if not is_constant(value) and value.producer() not in undecided
            ]
            if node in self._leaders or (
                any(narrow) and (any_operand or node in self._fusable or all(narrow))
            ):
                lowered.add(node)
            elif not narrow and node.op_type in MOVES:
                undecided[node] = None
        for node in reversed(undecided):
            if (users := node.successors()) and all(user in lowered for user in users):
                lowered.add(node)
        return lowered


def _is_embedding(node: ir.Node) -> bool:
    """A lookup table does no arithmetic, but can be half of a model's weights."""
    table = node.inputs[0]
    return (
        node.op_type == "Gather" and table is not None and is_constant(table) and len(table.shape or ()) > 1
    )
