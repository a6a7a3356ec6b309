import numpy as np
import onnx_ir as ir
import pytest

from narrowcast.errors import InvalidInput
from narrowcast.graph.signature import read_signature
from tests.graph.building import floats, loaded, model, on_onnxruntime, proto

TABLE = floats(10, 2)
LOOKUP = '<domain: "local", opset_import: ["": 18]> lookup (t, i) => (r) { r = Gather(t, i) }'


def test_sizes_are_fixed_named_or_free():
    source = proto(
        "(float[N, 3, ?, 5] x, string s) => (float[N, 3, ?, 5] y, string t) { y = Relu(x) t = Identity(s) }"
    )
    source.graph.input[0].type.tensor_type.shape.dim[3].dim_value = -1
    x, s = read_signature(ir.from_proto(source)).inputs
    assert (x.datatype, x.shape, s.datatype, s.shape) == ("FP32", ("N", 3, None, None), "BYTES", ())


def test_missing_and_stale_output_types_are_inferred():
    source = proto("(float[N, 3] x) => (float[1] i, float[1, 3] y) { i = ArgMax<axis=1>(x) y = Relu(x) }")
    source.graph.output[0].ClearField("type")
    i, y = read_signature(ir.from_proto(source)).outputs
    assert (i.datatype, i.shape, y.shape) == ("INT64", ("N", 1), ("N", 3))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            "(seq(float[2]) many) => (int64 y) { y = SequenceLength(many) }",
            "input 'many' is of type Sequence",
        ),
        (
            "(float[2] x) => (complex64[2] y) { y = Cast<to=14>(x) }",
            "output 'y' has the element type COMPLEX64",
        ),
    ],
)
def test_types_outside_the_protocol_are_refused_by_name(text, cause):
    with pytest.raises(InvalidInput, match=cause):
        read_signature(model(text))


def test_an_output_that_is_a_map_is_refused_by_name(tmp_path):
    text = "(float[N, 2] x) => (seq(map(int64, float)) y) { y = ai.onnx.ml.ZipMap(x) }"
    with pytest.raises(InvalidInput, match=r"output 'y'.*map"):
        read_signature(loaded(tmp_path, proto(text)))


@pytest.mark.parametrize(
    ("ir_version", "count", "size", "optional"), [(9, 1, 2, 1), (3, 1, 2, 0), (9, 20, 2, 0), (9, 1, 5000, 1)]
)
def test_only_a_few_defaults_are_optional_inputs(tmp_path, ir_version, count, size, optional):
    weights = {f"w{index}": floats(size) for index in range(count)}
    listed = ", ".join(f"float[{size}] {name}" for name in ("x", *weights))
    source = proto(f"({listed}) => (float[{size}] y) {{ y = Sum(x, {', '.join(weights)}) }}", 8, **weights)
    source.ir_version = ir_version
    result = loaded(tmp_path, source)
    assert [spec.optional for spec in read_signature(result).inputs] == [False] + [True] * optional
    assert on_onnxruntime(result)({"x": floats(size)}) is not None


@pytest.mark.parametrize(("others", "optional"), [({}, False), ({"b": floats(64)}, True)])
def test_a_large_matrix_is_a_weight_where_the_file_lists_every_weight(tmp_path, others, optional):
    body = "m = MatMul(x, w) y = Add(m, b)" if others else "y = MatMul(x, w)"
    text = f"(float[n, 64] x, float[64, 64] w) => (float[n, 64] y) {{ {body} }}"
    source = proto(text, w=floats(64, 64), **others)
    assert [spec.optional for spec in read_signature(loaded(tmp_path, source)).inputs[1:]] == [
        True
    ] * optional


@pytest.mark.parametrize(
    ("body", "functions", "expected"),
    [
        ("y = Gather(w, i)", "", (-10, 9)),
        ("y = Gather<axis=-1>(w, i)", "", (-2, 1)),
        ("y = local.lookup(w, i)", LOOKUP, (-10, 9)),
        ("j = Add(two, i) k = Unsqueeze(j, last) y = Gather(w, k)", "", (-12, 7)),
        ("j = Sub(i, two) k = Concat<axis=0>(last, j) y = Gather(w, k)", "", (-8, 11)),
        ("j = Unsqueeze(i, last) y = GatherND(w, j)", "", (-10, 9)),
        ("a = Gather(w, i) b = Gather<axis=1>(w, i) y = MatMul(b, a)", "", (-2, 1)),
    ],
)
def test_bounds_are_exactly_what_onnxruntime_takes(body, functions, expected):
    text = f"(int64[1] i) => (float[] y) {{ {body} }} {functions}"
    source = model(text, w=TABLE, two=2, last=[-1])
    [bound] = read_signature(source).bounds
    assert (bound.input, bound.low, bound.high) == ("i", *expected)
    run = on_onnxruntime(source)
    answered = [index for index in range(-20, 20) if run({"i": np.array([index])})]
    assert answered == list(range(bound.low, bound.high + 1))


@pytest.mark.parametrize(
    "body",
    [
        "j = Mod(i, two) y = Gather(w, j)",
        "j = Gather(i, zero) y = Gather(w, j)",
        "j = Cast<to=6>(i) y = Gather(w, j)",
        """y = If(c) <then_branch = a () => (float[] t) { t = Gather(w, i) },
                      else_branch = b () => (float[] e) { e = Identity(w) }>""",
    ],
)
def test_no_bound_where_a_large_index_can_be_answered(body):
    source = model(f"(int64[2] i, bool c) => (float[] y) {{ {body} }}", w=TABLE, two=2, zero=0)
    assert on_onnxruntime(source)({"i": np.array([0, 2**32]), "c": np.array(False)})
    assert read_signature(source).bounds == ()
