"""The differential test behind the list of what OpenVINO may run: each entry, on both engines, on edges."""

from contextlib import closing
from functools import cache

import numpy as np
import onnx_ir as ir
import pytest

from narrowcast.engines import ov_program
from narrowcast.engines.base import RunPlan
from narrowcast.engines.cpu import CpuDevice
from narrowcast.engines.ov_staging.safe_ops import ANY, RULES
from narrowcast.engines.staging import stage
from narrowcast.errors import InvalidInput
from narrowcast.precision.lowering import lower
from narrowcast.precision.op_lists import GRAY, WHITE
from narrowcast.precision.prepare import prepare
from narrowcast.precision.slots import HALVES
from tests.engines.helpers import loaded
from tests.op_cases import (
    ODD_SHAPES,
    PORTS,
    SHARED,
    UNSHARED,
    USUAL_SHAPE,
    VALUES,
    Builder,
    TooOld,
    results_of,
    tensor,
)

CPU = CpuDevice(1)
TRIALS = [(USUAL_SHAPE, kind) for kind in VALUES]
TRIALS += [(shape, kind) for shape in ODD_SHAPES for kind in ("usual", "ties")]
IN_RANGE_OF_FP16 = [trial for trial in TRIALS if trial[1] in ("usual", "ties", "zeros", "negative")]
LOWERED = GRAY | WHITE | {"LayerNormalization", "Softmax"}


def build(case, opsets):
    for opset in opsets:
        try:
            g = Builder(opset)
            return g.model(PORTS, results_of(case, g, "x", "z"))
        except TooOld:
            continue
    raise AssertionError("no opset has it")


@cache
def oldest(name):
    return build(SHARED[name], (13, 14, 17, 20, 21, 23))


def in_16_bits(name):
    """Where the type's own rounding would decide the answer, a case has nothing to say about the engine."""
    ops = {node.op_type for node in oldest(name).graph.node}
    return ops & LOWERED and not ("Cast" in ops and "Clip" in ops) and not {"Exp", "Sub"} <= ops


def outcome(predictor, feeds):
    try:
        return predictor.run(feeds)
    except InvalidInput:
        return None


def compare(source, model, folder, tolerance, trials=TRIALS):
    """Returns the graph that OpenVINO got, and the trials that it answered. It may decline, but not err."""
    rng, answered = np.random.default_rng(0), []
    graph = stage(model, CPU, RunPlan(engine="openvino"), folder / "theirs")
    with (
        loaded(ir.from_proto(source), CPU, "onnxruntime", folder) as reference,
        closing(CPU.load(graph)) as predictor,
    ):
        for shape, kind in trials:
            feeds = {name: tensor(rng, shape, kind) for name in PORTS}
            expected, actual = outcome(reference, feeds), outcome(predictor, feeds)
            if actual is None:
                continue
            assert expected is not None, f"only OpenVINO answers {shape}"
            assert list(actual) == list(expected)
            answered.append((shape, kind))
            if not all(np.isfinite(array).all() for array in actual.values()):
                continue  # the server then answers from fp32
            for name, array in expected.items():
                assert (actual[name].shape, actual[name].dtype) == (array.shape, array.dtype), (shape, kind)
                error = np.linalg.norm(actual[name].astype(float) - array)
                # exp(x) - 1, as in Elu, is exact only to the spacing of floats near 1, on either engine.
                floor = 1e-6 * any(node.op_type == "Elu" for node in source.graph.node)
                assert error <= tolerance * np.linalg.norm(array.astype(float)) + floor + 1e-30, (
                    name,
                    shape,
                    kind,
                )
    return graph, answered


@pytest.fixture
def compilations(monkeypatch):
    made, compile_ = [], ov_program.Compiled
    monkeypatch.setattr(ov_program, "Compiled", lambda *terms: made.append(terms) or compile_(*terms))
    return made


@pytest.mark.parametrize("name", SHARED)
def test_openvino_agrees_or_declines(name, tmp_path, compilations):
    graph, answered = compare(oldest(name), ir.from_proto(oldest(name)), tmp_path, 1e-4)
    assert not graph.plan.parts
    assert answered
    assert len(compilations) <= 2  # after one failure, it foresees the others


# It is never given bf16 where it would emulate that. A model may come in fp16 anywhere.
@pytest.mark.parametrize("half", ["bf16", "fp16"] if "openvino" in CPU.engines("bf16") else ["fp16"])
@pytest.mark.parametrize("name", [name for name in SHARED if in_16_bits(name)])
def test_and_in_16_bits_at_a_new_opset(name, half, tmp_path):
    source = build(SHARED[name], (23,))
    model = prepare(ir.from_proto(source), optimize=False)
    model = lower(model, {node.name for node in model.graph if node.op_type in LOWERED}, HALVES[half])
    graph, answered = compare(source, model, tmp_path, 0.03, TRIALS if half == "bf16" else IN_RANGE_OF_FP16)
    assert not graph.plan.parts
    assert answered


def test_nothing_is_listed_that_is_not_tried():
    nodes = [node for name in SHARED for node in ir.from_proto(oldest(name)).graph]
    tried = {(node.op_type, name, str(one.value)) for node in nodes for name, one in node.attributes.items()}
    assert {node.op_type for node in nodes} == set(RULES)
    untried = [
        (op, name, value)
        for op, rule in RULES.items()
        for name, values in rule.attributes.items()
        for value in ([None] if values is ANY else values)
        if not any(one[:2] == (op, name) and (value is None or one[2] == str(value)) for one in tried)
    ]
    assert not untried


@pytest.mark.parametrize("name", UNSHARED)
def test_any_other_op_is_left_to_onnxruntime_and_the_products_are_not(name, tmp_path):
    def between_products(g, x, z):
        doubling = 2 * np.eye(4).reshape(4, 4, 1, 1)  # exact, so that ties stay ties
        results = results_of(UNSHARED[name], g, g.Conv(x, doubling), z)
        total = g.ReduceSum(g.Abs(g.Cast(results[0], to=1)), keepdims=0)
        return [*results, g.Conv(g.Mul(g.Abs(z), g.Atan(total)), doubling)]

    source = build(between_products, (18, 21))
    graph, answered = compare(source, ir.from_proto(source), tmp_path, 1e-4)
    on_openvino = [part for part in graph.plan.parts if part.engine == "openvino"]
    ops = [node.op_type for part in on_openvino for node in ir.load(graph.path.with_name(part.file)).graph]
    assert len(graph.plan.parts) > 1 and "Conv" in ops
    assert (USUAL_SHAPE, "usual") in answered
