"""Measures a model once, and then builds it with any choice of nodes in int8."""

import copy
from collections.abc import Collection, Sequence

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from narrowcast.engines.base import Device
from narrowcast.engines.cpu import ONNXRUNTIME, OPENVINO
from narrowcast.errors import Refused
from narrowcast.precision.inference import raise_opset
from narrowcast.precision.int8.balance import balance_channels
from narrowcast.precision.int8.conv import plan_convolutions, write_convolutions
from narrowcast.precision.int8.dense import plan_products, write_products
from narrowcast.precision.int8.layers import Layer, by_input, find_layers
from narrowcast.precision.int8.observe import observe
from narrowcast.precision.int8.regions import data_inputs, region, result_of
from narrowcast.precision.int8.rotation import can_rotate
from narrowcast.precision.int8.rounding import Rounder
from narrowcast.precision.int8.writer import Writer
from narrowcast.tensors import Tensors

OPSET = 13  # the first with a scale for each channel


class Quantizer:
    """For a prepared fp32 model, which it leaves unchanged."""

    model: ir.Model  # computes the same in fp32, and is what `apply` starts from
    nodes: tuple[str, ...]  # those that it can quantize
    rotatable: frozenset[str]  # without `rotate`, those that it may make more exact, and a little slower
    skipped: dict[str, str]  # heavy nodes that it cannot, with the reason
    harm: dict[str, float]  # the relative error of each node's own output, given exact inputs

    def __init__(
        self,
        model: ir.Model,
        feeds: Sequence[Tensors],
        *,
        generated: bool,
        device: Device,
        engine: str,
        rotate: bool = False,
    ) -> None:
        self._engine = engine
        self._symmetric = engine not in (ONNXRUNTIME, OPENVINO)  # TensorRT takes no zero point
        self.model = raise_opset(model.clone(), OPSET)
        layers, self.skipped = find_layers(self.model)
        convs = [layer for layer in layers if layer.is_conv]
        if convs and (generated or not feeds):
            raise Refused(
                f"int8 convolutions such as {convs[0].name!r} take their scales from real inputs, and "
                "generated ones would give wrong scales; pass some with --samples"
            )
        inside = region(self.model.graph, {layer.node for layer in convs})
        images = {value for node in inside for value in (*data_inputs(node), result_of(node))}
        seen = observe(self.model, feeds, layers, images)
        convs = [layer for layer in convs if self._is_calibrated(layer, seen.ranges)]
        divisors = balance_channels(self.model, convs, seen.ranges)
        self._grids = {name: found.grid(symmetric=self._symmetric) for name, found in seen.ranges.items()}
        rounder = Rounder.for_layers(layers, saturates=device.saturates_int8)
        groups = by_input(layer for layer in layers if not layer.is_conv)
        unturned = [] if rotate else filter(can_rotate, groups)
        self.rotatable = frozenset(layer.name for group in unturned for layer in group)
        self._products = list(
            plan_products(
                groups, seen, rounder, symmetric=self._symmetric, generated=generated, rotate=rotate
            )
        )
        self.rotates = any(plan.rows.rotated for plan in self._products)
        self._convolutions = list(plan_convolutions(convs, seen, divisors, self._grids, rounder))
        self.harm = {plan.name: plan.harm for plans in (self._products, self._convolutions) for plan in plans}
        self.nodes = tuple(layer.name for layer in layers if layer.name in self.harm)
        RemoveUnusedNodesPass()(self.model)

    def for_engine(self, engine: str) -> "Quantizer":
        """The same measurements, written for another engine of the same device."""
        other = copy.copy(self)
        other._engine = engine
        return other

    def apply(self, nodes: Collection[str]) -> ir.Model:
        """A new model with just `nodes` in int8. It shares its weights with every other."""
        chosen, writer = set(nodes), Writer(self.model)
        convolutions = [plan for plan in self._convolutions if plan.name in chosen]
        # onnxruntime's only int8 convolution writes 8 bits.
        write_convolutions(writer, convolutions, self._grids, float_results=self._engine != ONNXRUNTIME)
        products = [plan for plan in self._products if plan.name in chosen]
        write_products(writer, products, symmetric=self._symmetric)
        writer.model.graph.sort()
        RemoveUnusedNodesPass()(writer.model)
        return writer.model

    def _is_calibrated(self, layer: Layer, known: Collection[str]) -> bool:
        if layer.source.name in known and result_of(layer.node).name in known:
            return True
        self.skipped[layer.name] = "its input or output is not finite on the samples"
        return False
