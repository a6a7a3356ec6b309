"""Seeded random graphs, with scales far from 1, branches and loops."""

import os

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from narrowcast.errors import Refused
from narrowcast.precision.lowering import emulate, lower
from narrowcast.precision.prepare import prepare
from narrowcast.precision.slots import HALVES
from tests.networks import matrix, normal
from tests.precision.converting import convert, evaluate, redundant_casts, worst_error
from tests.precision.traps import W, model_of

SEEDS = range(int(os.environ.get("RANDOM_GRAPHS", "20")))

# {v} is the result, {p} and {q} are earlier values, {w} a matrix and {c} a constant.
CALM = [
    "{v} = MatMul({p}, {w})",
    "{v} = MatMul({p}, {w})",
    "{v} = Gemm<transB = 1>({p}, {w}, {c})",
    "{v} = Add({p}, {q})",
    "{v} = Max({p}, {q})",
    "{v} = Mul({p}, {c})",
    "{v} = Tanh({p})",
    "{v} = Relu({p})",
    "{v} = Identity({p})",
    "{v} = Cast<to = 1>({p})",
    "{v} = Softmax({p})",
    "{v} = LayerNormalization({p}, ones)",
    "{v}a, {v}b = Split<axis = 1, num_outputs = 2>({p})  {v} = Concat<axis = 1>({v}b, {v}a)",
    "{v}s = Shape({q})  {v} = Reshape({p}, {v}s)",
    """{v} = If(yes) <then_branch = t () => (float[n,16] {v}t) {{ {v}t = MatMul({p}, {w}) }},
        else_branch = e () => (float[n,16] {v}e) {{ {v}e = Neg({q}) }}>""",
    """{v} = Loop(twice, yes, {p}) <body = b (int64 {v}i, bool {v}g, float[n,16] {v}s)
        => (bool {v}o, float[n,16] {v}t) {{
        {v}o = Identity({v}g)  {v}m = MatMul({v}s, {w})  {v}t = Add({v}m, {q}) }}>""",
]
WILD = [*CALM, "{v} = Mul({p}, {q})", "{v} = Sin({p})", "{v}u = Add({p}, {c})  {v} = Sub({v}u, {c})"]


def random_graph(seed, steps, scales):
    rng = np.random.default_rng(seed)
    values, body = ["x"], []
    weights = {"ones": np.ones(W), "yes": np.array(True), "twice": np.array(2)}
    for i in range(int(rng.integers(4, 12))):
        weights |= {f"w{i}": matrix(W, W, seed + i), f"c{i}": np.float32(rng.choice(scales))}
        step = steps[rng.integers(len(steps))] if i else steps[0]
        shared = rng.integers(i + 1)
        body.append(
            step.format(v=f"v{i}", p=values[-1], q=rng.choice(values), w=f"w{shared}", c=f"c{shared}")
        )
        values.append(f"v{i}")
    outputs = ", ".join(f"float[n,{W}] {name}" for name in dict.fromkeys((values[-1], rng.choice(values))))
    return model_of("\n".join(body), io=f"(float[n,{W}] x) => ({outputs})", **weights)


@pytest.mark.parametrize("seed", SEEDS)
def test_any_choice_of_nodes_gives_a_valid_graph_that_emulation_matches(seed):
    rng, source = np.random.default_rng(seed), random_graph(seed, CALM, [0.5, 3])
    model = prepare(ir.from_proto(source), optimize=bool(seed % 3))
    chosen = {node.name for node in model.graph.all_nodes() if rng.random() < 0.6}
    options = {"keep_io_types": bool(seed % 2)}
    for half in ("bf16", "fp16"):
        typed = ir.to_proto(lower(model, chosen, HALVES[half], **options))
        onnx.checker.check_model(typed, full_check=True)
        assert not redundant_casts(
            typed, {value.name for node in model.graph.all_nodes() for value in node.outputs}
        )
    feeds = {"x": normal(8, W, seed=seed)}
    emulated = ir.to_proto(emulate(model, chosen, HALVES["fp16"], **options))
    assert worst_error(evaluate(source, feeds), evaluate(typed, feeds)) < 0.01
    assert worst_error(evaluate(emulated, feeds), evaluate(typed, feeds)) < 0.005


@pytest.mark.parametrize("seed", SEEDS)
def test_what_is_not_refused_holds_on_unseen_inputs(seed, tmp_path):
    model = random_graph(seed, WILD, [1e-6, 0.01, 40, 700, 1e5])
    try:
        result = convert(tmp_path, model, {"x": normal(64, W, seed=seed)})
    except Refused as refusal:
        assert "has an error of" in str(refusal) or "stay as they are" in str(refusal)
        return
    unseen = {"x": normal(128, W, seed=seed + 5000)}
    assert worst_error(evaluate(model, unseen), evaluate(result.model, unseen)) < 0.01
