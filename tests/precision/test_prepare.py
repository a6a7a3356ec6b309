import numpy as np
import onnx
import onnx_ir as ir
import pytest

from narrowcast.precision.inference import raise_opset
from narrowcast.precision.prepare import prepare
from tests.networks import matrix, network, normal
from tests.precision.converting import convert, evaluate, nodes
from tests.precision.traps import TRAPS, X, model_of

NORM = {"scale": normal(4), "shift": normal(4, seed=1), "mean": normal(4, seed=2), "var": normal(4) ** 2 + 1}


def prepared(model, feeds, **options):
    """The op types left, once the result is known to be valid and to compute the same."""
    source = ir.from_proto(model)
    before = ir.to_proto(source).SerializeToString()
    result = ir.to_proto(prepare(source, **options))
    assert ir.to_proto(source).SerializeToString() == before
    onnx.checker.check_model(result, full_check=True)
    for want, got in zip(evaluate(model, feeds), evaluate(result, feeds), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)
    return [node.op_type for node in nodes(result)]


@pytest.mark.parametrize(
    ("layer", "shape", "weight"),
    [
        ("Conv(x, w)", (2, 4, 3, 3), normal(4, 4, 1, 1)),
        ("Conv<group = 4>(x, w, shift)", (2, 4, 3, 3), normal(4, 1, 1, 1)),
        ("Gemm<beta = 0.5, alpha = 2.0>(x, w, shift)", (2, 4), matrix(4, 4)),
        ("Gemm<transB = 1>(x, w)", (2, 4), matrix(4, 4)),
    ],
)
def test_batch_norm_folds_and_leaves_a_shared_weight_alone(layer, shape, weight):
    tensor = f"float{list(shape)}"
    text = f"""({tensor} x) => ({tensor} y, {tensor} z) {{
        h = {layer}  y = BatchNormalization(h, scale, shift, mean, var)  z = {layer} }}"""
    model, feeds = network(text, w=weight, **NORM), {"x": normal(*shape)}
    assert "BatchNormalization" not in prepared(model, feeds)
    assert "BatchNormalization" in prepared(model, feeds, optimize=False)


def test_batch_norm_stays_when_its_input_is_used_again():
    text = """(float[2,4] x) => (float[2,4] y) {
        h = Gemm(x, w)  n = BatchNormalization(h, scale, shift, mean, var)  y = Add(n, h) }"""
    assert "BatchNormalization" in prepared(network(text, w=matrix(4, 4), **NORM), {"x": normal(2, 4)})


def test_dropout_goes_unless_its_mask_is_used():
    assert prepared(model_of("d = Dropout(x, p)  y = Relu(d)", p=0.5), X) == ["Relu"]
    masked = model_of("d, mask = Dropout(x, p)  y = Where(mask, d, p)", p=0.5)
    assert prepared(masked, X) == ["Dropout", "Where"]


def test_constants_fold_but_never_grow():
    assert prepared(model_of("t = Transpose(a)  s = Add(t, b)  y = MatMul(x, s)"), X) == ["MatMul"]
    large = "e = Expand(one, size)  s = ReduceMean<keepdims = 0>(e)  y = Mul(x, s)"
    assert "Expand" in prepared(model_of(large, one=1.0, size=np.array([1000, 1000])), X)


def test_a_default_is_not_folded():
    model = model_of(
        "t = Transpose(a)  y = MatMul(x, t)", io="(float[n,16] x, float[16,16] a) => (float[n,16] y)"
    )
    assert prepared(model, X | {"a": matrix(16, 16, 9)}) == ["Transpose", "MatMul"]


def test_names_become_unique_over_all_scopes():
    model = prepare(ir.from_proto(TRAPS["nested branches capture an outer value"][0]), optimize=False)
    names = [node.name for node in model.graph.all_nodes()]
    values = [value.name for node in model.graph.all_nodes() for value in node.outputs]
    assert all(names) and len(set(names)) == len(names) and len(set(values)) == len(values)


def test_a_newer_opset_leaves_attention_recognisable():
    text = """(float[n,8] x, int64[3] shape) => (float[?,?,?] y) {
        r = Reshape(x, shape)  t = Transpose<perm = [0, 2, 1]>(r)  m = MatMul(r, t)  s = Softmax<axis = 2>(m)
        y = MatMul(s, r) }"""
    raised = raise_opset(prepare(ir.from_proto(network(text, 11))), 13)
    assert [node.op_type for node in raised.graph] == ["Reshape", "Transpose", "MatMul", "Softmax", "MatMul"]


def test_convert_to_fp32_writes_the_folded_graph(tmp_path):
    model = model_of("d = Dropout(x)  y = Mul(d, keep)", keep=0.9)
    assert [node.op_type for node in nodes(convert(tmp_path, model, X, precision="fp32").model)] == ["Mul"]


def test_a_black_listed_batch_norm_is_not_folded(tmp_path):
    text = """(float[n,4] x) => (float[n,4] y) {
        h = Gemm(x, w)  y = BatchNormalization(h, scale, shift, mean, var) }"""
    result = convert(tmp_path, network(text, w=matrix(4, 4), **NORM), black_list="batch_norm")
    assert result.reasons("BatchNormalization") == ["on the recipe's black list"]


TOKENWISE = """h = MatMul(x, a)  r = Add(h, x)  m = ReduceMean(r, last)  c = Sub(r, m)  p = Add(c, places)
    n = LayerNormalization(p, gain)  g = MatMul(n, a)  t = Tanh(g)"""


def tokens_multiplied(body, index, outputs="float[n,8] y"):
    """How many tokens each product computes, once the answers are known to be the same."""
    weights = {"a": matrix(8, 8), "gain": normal(8), "places": normal(5, 8), "last": np.array([-1])}
    text = f"(float[n,5,8] x) => ({outputs}) {{ {body}  y = Gather<axis = 1>(t, index) }}"
    model = network(text, index=np.array(index), mixer=matrix(5, 5), **weights)
    prepared(model, {"x": normal(3, 5, 8)})
    return [n.outputs[0].shape[1] for n in prepare(ir.from_proto(model)).graph if n.op_type == "MatMul"]


@pytest.mark.parametrize(("index", "tokens"), [(0, [1, 1]), (-1, [1, 1]), (2, [5, 5])])
def test_only_the_token_that_is_read_is_computed(index, tokens):
    assert tokens_multiplied(TOKENWISE, index) == tokens


@pytest.mark.parametrize(
    "mixing", ["MatMul(mixer, h)", "Softmax<axis = 1>(h)", "LayerNormalization<axis = 1>(h, places)"]
)
def test_tokens_that_are_mixed_are_all_computed(mixing):
    tokens = tokens_multiplied(f"h = MatMul(x, a)  s = {mixing}  t = MatMul(s, a)", 0)
    assert (tokens[0], tokens[-1]) == (5, 1)


def test_tokens_that_another_output_needs_are_all_computed():
    assert tokens_multiplied(TOKENWISE, 0, "float[n,8] y, float[n,5,8] c") == [5, 1]
