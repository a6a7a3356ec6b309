import numpy as np
import pytest

from narrowcast.engines.ort import reference
from narrowcast.graph.files import load_model
from narrowcast.graph.signature import read_signature
from narrowcast.precision.independence import batching_obstacle, independent_sizes, rows_hold
from narrowcast.precision.samples import Samples
from tests.graph.building import floats, on_onnxruntime, proto, saved

WEIGHTS = {
    "w": floats(4, 4),
    "gates": floats(1, 4, 4),
    "big": np.float32(1e6),
    "zero": 0,
    "one": 1,
    "four": 4,
    "fifty": 50,
    "first": [0],
    "second": [1],
    "last": [-1],
    "far": [2**62],
    "sixteen": [16],
    "flat": [-1, 4],
    "cube": [-1, 4, 4],
    "turned": [4, -1, 4],
}
SAMPLES = Samples([{"x": floats(1, 4, 4, seed=seed)} for seed in range(4)], "test")
SOFTMAX = '<domain: "local", opset_import: ["": 18]> soft (a) => (b) { b = Softmax<axis=0>(a) }'
BATCH = "s = Shape(x) n = Gather(s, zero)"
PLACES = f"{BATCH} r = Range(zero, n, one)"


def branch(condition, then, otherwise="e = Identity(x)"):
    return f"""y = If({condition}) <then_branch = a () => (float[] t) {{ {then} }},
                                    else_branch = b () => (float[] e) {{ {otherwise} }}>"""


def rarely(body):
    """Uses `z` only for values that no sample holds, so that no experiment can tell."""
    return f"{body} rare = Greater(x, big) y = Where(rare, z, x)"


def build(folder, body):
    return saved(folder, proto(f"(float[N, 4, 4] x) => (float[] y) {{ {body} }} {SOFTMAX}", **WEIGHTS))


def obstacle(path, samples=SAMPLES):
    return batching_obstacle(path, read_signature(load_model(path)), samples)


@pytest.mark.parametrize(
    "body",
    [
        "a = MatMul(x, w) y = Softmax(a)",
        "a = Reshape(x, flat) b = Gemm(a, w) y = Reshape(b, cube)",
        "a = Transpose<perm=[1, 0, 2]>(x) b = Reshape(a, flat) c = Relu(b) d = Reshape(c, turned) "
        "y = Transpose<perm=[1, 0, 2]>(d)",
        "a = Transpose<perm=[1, 0, 2]>(x) b = RNN<hidden_size=4>(a, gates, gates) "
        "y = Transpose<perm=[2, 0, 1, 3]>(b)",
        f"{BATCH} t = Expand(w, s) y = Concat<axis=1>(t, x)",
        "s = Shape(x) n = Gather(s, one) f = Cast<to=1>(n) y = Div(x, f)",
        f"{PLACES} y = Gather(x, r)",
        f"{BATCH} a = Mul(n, four) b = Div(a, n) f = Cast<to=1>(b) y = Mul(x, f)",
        "y = Slice(x, first, far, first)",
        "p = Concat<axis=0>(first, first, second, first, second, first) y = Pad(x, p)",
        "i = ArgMax<axis=1>(x) y = Cast<to=1>(i)",
        'y = Einsum<equation="bij,bkj->bik">(x, x)',
        "s = Shape(x) n = Gather(s, one) c = Equal(n, four) " + branch("c", "t = Softmax(x)"),
    ],
)
def test_independent_rows(tmp_path, body):
    assert obstacle(build(tmp_path, body)) is None


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y = Softmax<axis=0>(x)", "Softmax 'y' works across"),
        ("y = local.soft(x)", "works across"),
        ("y = ReduceSum(x, first)", "no free first axis"),
        (
            "m = ReduceMax<keepdims=0>(x) c = Greater(m, big) " + branch("c", "t = Neg(x)"),
            "ReduceMax 'm' combines",
        ),
        (f"{BATCH} c = Greater(n, fifty) " + branch("c", "t = Neg(x)"), "one branch for the whole batch"),
        (
            "s = Shape(x) n = Gather(s, one) c = Equal(n, fifty) " + branch("c", "t = Softmax<axis=0>(x)"),
            "Softmax 't' works across",
        ),
        (f"{BATCH} c = Greater(n, fifty) m = Neg(x) y = Where(c, m, x)", "uses the batch size"),
        (f"{BATCH} a = Div(n, fifty) f = Cast<to=1>(a) y = Add(x, f)", "uses the batch size"),
        ("y = Slice(x, first, sixteen, first)", "works across"),
        ("q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)", "DynamicQuantizeLinear"),
        (
            rarely("p = Concat<axis=0>(second, first, first, last, first, first) z = Pad(x, p)"),
            "Pad 'z' works",
        ),
        (rarely("z = RandomNormalLike(x)"), "random"),
        (rarely("z = CumSum(x, zero)"), "CumSum 'z' works across"),
        (rarely("z = LayerNormalization<axis=0>(x, big)"), "works across"),
        (rarely(f"{PLACES} b = Neg(r) z = Gather(x, b)"), "reads from other rows"),
        (rarely("a = Reshape(x, turned) z = Transpose<perm=[1, 0, 2]>(a)"), "Reshape 'a' works across"),
        (rarely('z = Einsum<equation="aij,bij->bij">(x, x)'), "works across"),
        (rarely("h = RNN<hidden_size=4>(x, gates, gates) z = Squeeze(h, second)"), "RNN"),
        (rarely("s = Shape(x) o = Expand(big, s) z = CumSum(o, zero)"), "place in the batch"),
        ("y = Squeeze(x)", "one row for each"),
    ],
)
def test_obstacles(tmp_path, body, reason):
    assert reason in obstacle(build(tmp_path, body))


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("(float[1, 4] x) => (float[1, 4] y) { y = Relu(x) }", "input 'x' has no free first axis"),
        ("(float[N, 4] x, float k) => (float[N, 4] y) { y = Mul(x, k) }", "input 'k' has no free first axis"),
        ("(float[N, 5] x) => (float[N, 5] y) { y = Relu(x) }", "a trial batch failed"),
    ],
)
def test_obstacles_in_the_signature_or_the_samples(tmp_path, text, reason):
    assert reason in obstacle(saved(tmp_path, proto(text)))


GATE = """g = ReduceMax(v, last) q = Squeeze(g) u = Unsqueeze(q, last) m = Mul(u, v)
    y = ReduceSum<keepdims=0>(m, second)"""


@pytest.mark.parametrize(
    ("body", "sample", "batched"),
    [
        ("y = Softmax(x)", 4, [1, 2, 3, 4, 6]),
        ("y = Softmax(x)", 1, [1, 2, 3, 4, 6]),
        ("s = Shape(x) a = Reshape(x, flat) b = Softmax(a) y = Reshape(b, s)", 4, [1, 2, 3, 4, 6]),
        # With one step, the squeeze drops that axis too, and the rows broadcast against each other.
        (f"v = Identity(x) {GATE}", 4, [2, 3, 4, 6]),
        # Here that happens at two steps.
        (f"v = Slice(x, second, far, second) {GATE}", 4, [4]),
        # Groups of 16 values are rows only at four steps. At two, each holds two rows.
        (
            "s = Shape(x) t = Concat<axis=0>(last, sixteen) a = Reshape(x, t) b = Softmax(a) "
            "y = Reshape(b, s)",
            4,
            [4],
        ),
    ],
)
def test_the_sizes_that_a_proof_speaks_for(tmp_path, body, sample, batched):
    path = saved(tmp_path, proto(f"(float[N, T, 4] x) => (float[] y) {{ {body} }}", **WEIGHTS))
    samples = Samples([{"x": floats(1, sample, 4, seed=seed)} for seed in range(4)], "test")
    sizes = independent_sizes(path, read_signature(load_model(path)), samples)
    assert [steps for steps in (0, 1, 2, 3, 4, 6) if sizes.cover({"x": floats(2, steps, 4)})] == batched


@pytest.mark.parametrize(("axis", "expected"), [(0, False), (1, True)])
def test_rows_hold_runs_the_loaded_variant(tmp_path, axis, expected):
    assert rows_hold(reference(build(tmp_path, f"y = Softmax<axis={axis}>(x)")), SAMPLES, 0.02) is expected


def test_rows_hold_brings_a_loud_mate(tmp_path):
    path = build(tmp_path, "q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)")
    assert not rows_hold(reference(path), SAMPLES, 0.05)


def test_random_graphs_called_independent_are_so(tmp_path):
    """The result is hidden from the experiment, so this tests the structural proof alone."""
    steps = [
        *(f"{op}<axis={axis}>(@)" for op in ("Softmax", "LpNormalization") for axis in range(3)),
        *(f"Transpose<perm={order}>(@)" for order in ([1, 0, 2], [0, 2, 1], [2, 1, 0])),
        *("Reshape(@, cube)", "Reshape(@, turned)", "CumSum(@, zero)", "CumSum(@, one)", "Trilu(@)"),
        *("Add(@, @)", "Slice(@, last, back, second, last)", "Slice(@, last, back, first, last)"),
    ]
    batch = floats(7, 4, 4) * 1e7
    verdicts = []
    for seed in range(80):
        chosen = np.random.default_rng(seed).choice(steps, 3)
        lines = [f"v{n + 1} = {step.replace('@', f'v{n}')}" for n, step in enumerate(chosen)]
        body = rarely(f"v0 = Identity(x) {' '.join(lines)} z = Reshape(v3, cube)")
        path = saved(
            tmp_path, proto(f"(float[N, 4, 4] x) => (float[] y) {{ {body} }}", **WEIGHTS, back=[-99])
        )
        verdicts.append(obstacle(path) is None)
        if verdicts[-1]:
            run = on_onnxruntime(path)
            alone = np.concatenate([run({"x": row[np.newaxis]})["y"] for row in batch])
            np.testing.assert_allclose(run({"x": batch})["y"], alone, rtol=1e-4, err_msg=str(seed))
    assert 10 < sum(verdicts) < 70
