import numpy as np
import pytest

from narrowcast.errors import Refused
from narrowcast.graph.facts import Facts
from narrowcast.graph.integers import COMPUTED, STORED, exact_limits
from narrowcast.graph.intervals import Intervals
from narrowcast.graph.spans import Span
from tests.graph.building import floats, model, on_onnxruntime, on_openvino

WEIGHTS = {
    "zero": 0,
    "one": 1,
    "k": 1000,
    "huge": 1700000000123,
    "w": floats(10, 2),
    "axes": [1],
    "half": np.float32(0.5),
}
SCALE = '<domain: "local", opset_import: ["": 18]> scale (p, q) => (r) { r = Mul(p, q) }'


def limits(inputs, output, body, functions=""):
    weights = WEIGHTS | {"end": [2**63 - 1], "low": np.float32(0), "high": np.float32(255)}
    return exact_limits(model(f"({inputs}) => ({output}[] y) {{ {body} }} {functions}", **weights))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Concat<axis=0>(a, b)", (STORED, STORED)),
        ("y = Mod(a, k)", (COMPUTED, STORED)),
        ("y = Add(a, b)", (COMPUTED // 2, COMPUTED // 2)),
        ("y = Mul(a, b)", (4096, 4096)),
        ("y = local.scale(a, k)", (COMPUTED // 1000, STORED)),
        ("y = ReduceSum(a, axes)", (COMPUTED // 4, STORED)),
        ("y = ReduceSum(b, axes)", (STORED, 16)),
        ("y = Slice(a, axes, end, axes)", (STORED, STORED)),
        (
            """y = If(c) <then_branch = t () => (int64[] p) { p = Mul(a, k) },
                          else_branch = e () => (int64[] q) { q = Identity(a) }>""",
            (COMPUTED // 1000, STORED),
        ),
    ],
)
def test_limits(body, expected):
    found = limits("int64[N, 4] a, int64[N, S] b, bool c", "int64", body, SCALE)
    assert (found["a"], found["b"]) == expected


@pytest.mark.parametrize(
    ("inputs", "output", "body"),
    [
        ("int64[N] a", "float", "y = Gather(w, a)"),
        ("uint8[N] a", "float", "y = Cast<to=1>(a)"),
        ("float[N, S] a", "int64", "s = Shape(a) n = ReduceProd(s) y = Mul(n, k)"),
        ("float[N, S] a", "int64", "s = Shape(a) f = Cast<to=1>(s) g = Mul(f, half) y = Cast<to=7>(g)"),
        ("bool[N, S] a", "int64", "m = Cast<to=7>(a) s = CumSum(m, one) p = Mul(s, m) y = Add(p, one)"),
        ("float[N, S] a", "int64", "y = ArgMax<axis=1>(a)"),
        ("float[N] a", "uint8", "b = Clip(a, low, high) y = Cast<to=2>(b)"),
    ],
)
def test_these_need_no_limit(inputs, output, body):
    assert limits(inputs, output, body) == {}


@pytest.mark.parametrize(
    ("inputs", "output", "body", "cause"),
    [
        ("double[N] a", "double", "y = Identity(a)", "Identity 'y' is in fp64"),
        ("float[N] a", "float", "b = Cast<to=11>(a) y = Cast<to=1>(b)", "Cast 'b' is in fp64"),
        ("int64[N] a", "int64", "y = Add(a, huge)", "Add 'y' has integers that may reach 1,700,000,000,123"),
        ("int64[N] a", "bool", "y = Equal(a, huge)", "Equal 'y'"),
        ("int64[N] a", "int64", "y = Gather(end, a)", "output 'y'"),
        ("float[N] a", "int64", "s = Shape(a) y = Mul(s, huge)", "Mul 'y'"),
        ("float[N] a", "int32", "y = Cast<to=6>(a)", "Cast 'y' has integers that have no bound"),
        ("uint8[N] a", "uint8", "y = Add(a, a)", "Add 'y' may wrap around in uint8"),
        ("int64[N] a", "int64", "y = Div(k, a)", "Div 'y' may divide an integer by zero"),
        (
            "int64[N] a",
            "int64",
            "s = ReduceMax(a) t = Abs(s) y = Div(t, k)",
            "Div 'y' divides integers where",
        ),
        ("uint8[N] a", "uint8", "c = Cast<to=2>(one) y = Div(a, c)", "Div 'y' divides integers where"),
        ("uint8[N] a", "uint8", 'y = BitShift<direction="LEFT">(a, a)', "BitShift 'y'"),
        ("string[N] a", "string", "y = Identity(a)", "Identity 'y' handles strings"),
        (
            "int64 a, bool c",
            "int64",
            """y = Loop(k, c, a) <body = l (int64 n, bool go, int64 s) => (bool on, int64 r) {
                   on = Identity(go) r = Add(s, s) }>""",
            "have no bound",
        ),
    ],
)
def test_refusals_name_the_node(inputs, output, body, cause):
    with pytest.raises(Refused, match=cause):
        limits(inputs, output, body)


def random_arithmetic(seed):
    rng = np.random.default_rng(seed)
    forms = [
        *(f"{op}({{a}}, {{b}})" for op in ("Add", "Sub", "Mul", "Min", "Max", "BitwiseAnd", "BitwiseXor")),
        *("Div({a}, {c})", "Mod({a}, {c})", "Mod<fmod=1>({a}, {c})", "Mul({a}, {c})", "Clip({a}, {c})"),
        *("Neg({a})", "Abs({a})", "Sign({a})", "CumSum({a}, zero)", "Pow({a}, two)", "Where(m, {a}, {b})"),
        *("ReduceSum({a})", "ReduceMax({a})", "ReduceL1({a})"),
    ]
    names, lines = ["a", "b"], ["m = Less(a, b)"]
    for step in range(5):
        pick = {"a": names[-1], "b": rng.choice(names), "c": rng.choice(["p", "q"])}
        lines.append(f"v{step} = {rng.choice(forms).format(**pick)}")
        names.append(f"v{step}")
    outputs = ", ".join(f"int64[?] {name}" for name in names[-1 - seed % 2 :])
    text = f"(int64[4] a, int64[4] b) => ({outputs}) {{ {' '.join(lines)} }}"
    return model(text, zero=0, two=2, p=rng.integers(1, 1000), q=-rng.integers(1, 9))


def extremes(rng, limit):
    return rng.choice([-limit, limit, limit - 1, *rng.integers(-limit, limit, 3)], 4)


def test_openvino_is_exact_up_to_the_limits(seeds=range(40)):
    accepted = 0
    for seed in seeds:
        source, rng = random_arithmetic(seed), np.random.default_rng(seed)
        try:
            found = exact_limits(source)
        except Refused:
            continue
        accepted += 1
        reference, narrowed = on_onnxruntime(source), on_openvino(source)
        for _ in range(20):
            feeds = {name: extremes(rng, limit) for name, limit in found.items()}
            np.testing.assert_equal(narrowed(feeds), reference(feeds), err_msg=f"seed {seed}")
    assert accepted > len(seeds) / 2


def test_intervals_contain_every_result():
    for seed in range(150):
        source, rng = random_arithmetic(seed), np.random.default_rng(seed)
        ends = {value: sorted(rng.integers(-9, 9, 2).tolist()) for value in source.graph.inputs}
        ranges = Intervals(Facts(source), {value: Span(*pair) for value, pair in ends.items()})
        ranges.run(source.graph)
        run = on_onnxruntime(source)
        for _ in range(10):
            outputs = run({value.name: rng.integers(*pair, 4, endpoint=True) for value, pair in ends.items()})
            for value in source.graph.outputs:
                result = outputs[value.name]
                assert Span(result.min(), result.max()).within(*ranges[value][:2]), (seed, value.name)
