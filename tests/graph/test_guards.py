"""A guard must be false exactly where onnxruntime, which checks indices, fails."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from narrowcast.errors import Refused
from narrowcast.graph.guards import add_guards
from tests.graph.building import floats, model, on_onnxruntime, on_openvino

WEIGHTS = {"w": floats(10, 2), "zero": 0, "one": 1, "two": 2, "last": [-1], "yes": True}
HEAD = "(int64[N] i, float[M, 2] x, bool c) => (float[] y)"
LOOKUP = '<domain: "local", opset_import: ["": 18]> lookup (t, i) => (r) { j = Mul(i, i) r = Gather(t, j) }'
BRANCH = """If(c) <then_branch = a () => (float[?, 2] t) { t = Gather(w, i) },
                   else_branch = b () => (float[?, 2] e) { e = Gather(x, i) }>"""
CASES = {
    "computed": "{ j = Mul(i, two) y = Gather(w, j) }",
    "part of an input": "{ j = Slice(i, last, far) y = Gather(w, j) }",
    "narrowed": "{ j = Cast<to=6>(i) y = Gather(w, j) }",
    "free table": "{ y = Gather(x, i) }",
    "constant index": "{ y = Gather(x, two) }",
    "positions": "{ s = Size(i) n = Mul(s, five) j = Range(zero, n, one) y = Gather(w, j) }",
    "tuples": "{ j = Unsqueeze(i, last) k = Concat<axis=1>(j, j) y = GatherND(x, k) }",
    "scatter": """{ j = Unsqueeze(i, last) k = Mod(i, two) u = Gather(w, k)
                    y = ScatterND<reduction="add">(x, j, u) }""",
    "function": f"{{ y = local.lookup(w, i) }} {LOOKUP}",
    "branches": f"{{ y = {BRANCH} }}",
    "loop": """{ y = Loop(two, yes, x) <body = l (int64 n, bool go, float[M, 2] s)
                   => (bool on, float[M, 2] r) {
                   on = Identity(go) j = Add(i, n) g = Gather(w, j) t = ReduceSum(g) r = Add(s, t) }> }""",
    "branch in a loop": f"""{{ y = Loop(two, yes, x) <body = l (int64 n, bool go, float[M, 2] s)
                   => (bool on, float[M, 2] r) {{
                   on = Identity(go) g = {BRANCH} h = ReduceSum(g) r = Add(s, h) }}> }}""",
}


def requests():
    rng = np.random.default_rng(0)
    for _ in range(60):
        indices = rng.integers(-2, 2, rng.integers(0, 4)) * rng.choice([1, 1, 2, 5, 9, 100_000])
        yield {"i": indices, "x": floats(rng.integers(1, 6), 2), "c": np.array(rng.random() < 0.5)}


@pytest.mark.parametrize("engine", [on_onnxruntime, on_openvino])
@pytest.mark.parametrize("case", CASES)
def test_guards_agree_with_onnxruntime(case, engine):
    source = model(f"{HEAD} {CASES[case]}", **WEIGHTS, far=[99], five=5)
    reference = on_onnxruntime(source)
    guards = add_guards(source)
    onnx.shape_inference.infer_shapes(ir.to_proto(source), check_type=True, strict_mode=True)
    guarded, verdicts = engine(source), set()
    for feeds in requests():
        expected, actual = reference(feeds), guarded(feeds)
        passed = actual is not None and all(actual[name] for name in guards)
        assert passed == (expected is not None), feeds
        if passed:
            np.testing.assert_allclose(actual["y"], expected["y"], atol=1e-5)
        verdicts.add(passed)
    assert verdicts == {True, False}


@pytest.mark.parametrize("opset", [7, 9, 11])
def test_old_opsets(opset):
    source = model(f"{HEAD} {CASES['free table']}", opset)
    [guard] = add_guards(source)
    run = on_onnxruntime(source)
    verdicts = [run({"i": np.array([i]), "x": floats(3, 2), "c": np.array(True)})[guard] for i in (2, 3)]
    assert verdicts == [True, False]


def test_a_scan_passes_its_count_out():
    body = "body = s (int64 k) => (float[2] r) { r = Gather(w, k) }"
    source = model(f"(int64[N] i) => (float[N, 2] y) {{ y = Scan<num_scan_inputs=1, {body}>(i) }}", **WEIGHTS)
    [guard] = add_guards(source)
    assert [on_onnxruntime(source)({"i": np.array([0, i])})[guard] for i in (9, 10)] == [True, False]


@pytest.mark.parametrize(
    "body",
    [
        "y = Gather(w, i)",
        "j = Mod(i, two) y = Gather(w, j)",
        "j = Clip(i, zero, two) y = Gather(w, j)",
        "j = ArgMax<axis=1>(x) y = Gather(w, j)",
        "j = Cast<to=7>(c) y = Gather(w, j)",
        "y = Gather<axis=1>(x, one)",
        "s = Shape(x) n = Gather(s, zero) y = Cast<to=1>(n)",
    ],
)
def test_no_guard_where_none_is_needed(body):
    assert add_guards(model(f"{HEAD} {{ {body} }}", **WEIGHTS)) == {}


def test_messages_name_the_inputs_and_the_range():
    [fixed] = add_guards(model(f"{HEAD} {CASES['computed']}", **WEIGHTS)).values()
    [free] = add_guards(model(f"{HEAD} {CASES['free table']}")).values()
    assert "'i' must lie in -10..9" in fixed
    assert "'i' must fit within axis 0 of a tensor whose size follows 'x'" in free


def test_indices_that_cannot_be_guarded_are_refused():
    text = "(float[1, 1, 2] x, int64[1, 1, 2] i) => (float[] y) { y = MaxUnpool<kernel_shape=[2]>(x, i) }"
    with pytest.raises(Refused, match="MaxUnpool 'y'"):
        add_guards(model(text))
