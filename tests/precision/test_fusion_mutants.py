"""The matchers on graphs that are nearly exports: whatever they fuse must still mean the same."""

import random

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from benchmarks import exported
from narrowcast.precision.edits import add_constant, constant
from narrowcast.precision.fusion import fuse
from narrowcast.precision.prepare import prepare
from tests.networks import relative
from tests.precision.test_fusion import odd_requests, run

MUTANTS = 24
_SWAPS = {"Add": "Sub", "Mul": "Div", "Div": "Mul", "And": "Or", "GreaterOrEqual": "Greater", "Erf": "Tanh"}


def mutate(model, chance):
    """Changes one op, attribute, small constant or order of operands."""
    while True:
        node, kind = chance.choice(list(model.graph)), chance.randrange(5)
        small = [at for at, v in enumerate(node.inputs) if constant(v) is not None and constant(v).size < 6]
        if kind == 0 and node.op_type in _SWAPS:
            node.op_type = _SWAPS[node.op_type]
        elif kind == 1 and "perm" in node.attributes:
            order = list(node.attributes["perm"].as_ints())
            node.attributes["perm"] = ir.AttrInt64s("perm", chance.sample(order, len(order)))
        elif kind == 2 and "axis" in node.attributes:
            node.attributes["axis"] = ir.AttrInt64("axis", node.attributes["axis"].as_int() - 1)
        elif kind == 3 and small:
            at = chance.choice(small)
            array = constant(node.inputs[at]).copy()
            array.flat[chance.randrange(array.size)] = chance.choice([0, 1, 2, -1])
            node.replace_input_with(at, add_constant(model.graph, "mutated", array))
        elif kind == 4 and len(node.inputs) > 1:
            at = chance.randrange(len(node.inputs) - 1)
            first, second = node.inputs[at : at + 2]
            node.replace_input_with(at, second)
            node.replace_input_with(at + 1, first)
        else:
            continue
        return node


@pytest.mark.parametrize("exporter", exported.EXPORTERS)
@pytest.mark.parametrize("name", ["bert_tiny", "vit_tiny"])
def test_a_mutant_is_fused_rightly_or_not_at_all(name, exporter):
    original, chance = prepare(ir.from_proto(exported.model(name, exporter))), random.Random(0)
    for node in original.graph:
        for value in node.outputs:
            value.shape = None
    feeds, compared = odd_requests(name, 7), 0  # as many rows as tokens, so that more mutants run
    for _ in range(MUTANTS):
        model = original.clone()
        node = mutate(model, chance)
        try:
            onnx.shape_inference.infer_shapes(ir.to_proto(model), check_type=True, strict_mode=True)
            expected = run(ir.to_proto(model), feeds)
        except Exception:
            continue
        if (fused := fuse(model)) is not None and np.isfinite(expected).all():
            assert relative(run(ir.to_proto(fused.model), feeds), expected) < 1e-3, node
            compared += 1
    assert compared > MUTANTS // 6
