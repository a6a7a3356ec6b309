"""Fused transformer layers: what is fused, that it means the same, and where it is left out."""

from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from benchmarks import exported
from narrowcast.engines.devices import open_device
from narrowcast.graph.facts import Facts
from narrowcast.graph.guards import add_guards
from narrowcast.precision import fused as fused_candidates
from narrowcast.precision.fusion import fuse
from narrowcast.precision.prepare import prepare
from tests.engines.test_tensorrt import OnCpu
from tests.networks import matrix, normal, relative
from tests.precision.converting import BF16, FP16, FP32, convert
from tests.precision.layers import HEADS, LOWEST, PARTS, WIDTH, layer, odd_masks
from tests.precision.test_search import variant
from tests.test_exported import FORMS

TINY = [form for form in FORMS if "tiny" in form[0]]
FEEDS = {"x": normal(7, 9, WIDTH), "mask": odd_masks(9)}
PLAIN_FEEDS = {"x": normal(16, 9, WIDTH), "mask": np.ones((16, 9), np.int64)}
WHOLE_LAYER = {"Attention": 1, "BiasGelu": 1, "SkipLayerNormalization": 2}


def fused_of(proto):
    found = fuse(prepare(ir.from_proto(proto)))
    return found and ir.to_proto(found.model)


def own_ops(proto):
    return Counter(node.op_type for node in proto.graph.node if node.domain)


def run(proto, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
    return session.run(None, feeds)[0]


def assert_same(proto, fused, feeds, bound=1e-5):
    """Row by row, wherever the upload gives numbers."""
    pairs = list(zip(run(proto, feeds), run(fused, feeds), strict=True))
    errors = [relative(got, wanted) for wanted, got in pairs if not np.isnan(wanted).any()]
    assert len(errors) >= len(pairs) - 2
    assert np.max(errors) < bound


def odd_requests(name, tokens):
    feeds = exported.inputs(name, 7, tokens)
    return feeds | ({"attention_mask": odd_masks(tokens)} if "attention_mask" in feeds else {})


def for_cuda(folder, model, feeds, **options):
    if open_device("cuda", offline=True).present:
        pytest.skip("a GPU would choose by timing")
    return convert(folder, model, feeds, device="cuda", **options)


@pytest.mark.parametrize(("name", "exporter", "attention"), TINY)
def test_exports_are_fused_whole_and_mean_the_same(name, exporter, attention):
    model = exported.model(name, exporter, attention=attention)
    fused = fused_of(model)
    assert own_ops(fused) == {"Attention": 2, "BiasGelu": 2, "SkipLayerNormalization": 5}
    assert not {"Erf", "Gelu", "GatherND", "IsNaN"} & {node.op_type for node in fused.graph.node}
    for tokens in (1, 13, 128):
        assert_same(model, fused, odd_requests(name, tokens))


@pytest.mark.parametrize("exporter", exported.EXPORTERS)
def test_indices_keep_their_meaning(exporter):
    model, feeds = exported.model("bert_tiny", exporter), exported.inputs("bert_tiny", 3, 8)
    fused = fused_of(model)
    assert_same(model, fused, feeds | {"input_ids": -1 - feeds["input_ids"]})
    for wrong in (feeds | {"input_ids": feeds["input_ids"] + 100}, exported.inputs("bert_tiny", 3, 129)):
        with pytest.raises(Exception, match="INVALID_ARGUMENT"):
            run(fused, wrong)


_KEYS = "keys = Unsqueeze(mask, between)  seen = Cast<to = 9>(keys) "
_INVERSE = "keys = Unsqueeze(mask, between)  real = Cast<to = 1>(keys)  inverse = Sub(one, real) "
_ADD = " masked = Add(scores, bias)"
_CAUSAL = """size = Shape<start = 1>(mask)  square = Concat<axis = 0>(size, size)
    wide = Expand(seen, square)  allowed = Trilu<upper = 0>(wide) """
_ZEROED = {"softmax": "p = Softmax<axis = -1>(masked)  nan = IsNaN(p)  weights = Where(nan, zero, p)"}


def _with_table(scale):
    mask = """size = Shape<start = 1>(mask)  ends = Concat<axis = 0>(size, size)
        part = Slice(table, starts, ends, between)  near = Add(scores, part)
        bias = Where(seen, zero, lowest)  masked = Add(near, bias)"""
    constants = {"table": normal(HEADS, 16, 16) * scale, "starts": np.array([0, 0])}
    return {"mask": _KEYS + mask, "constants": constants}


MASKS = {
    "a multiple of the lowest number": {"mask": _INVERSE + "bias = Mul(inverse, lowest)" + _ADD},
    "the same, with NaN zeroed": {"mask": _INVERSE + "bias = Mul(inverse, lowest)" + _ADD, **_ZEROED},
    "a multiple of a modest number": {
        "mask": _INVERSE + "bias = Mul(inverse, modest)" + _ADD,
        "constants": {"modest": -100.0},
    },
    "filled into its inverse": {
        "mask": _INVERSE + "hidden = Cast<to = 9>(inverse)  bias = Where(hidden, lowest, inverse)" + _ADD
    },
    "filled into the scores": {
        "mask": _KEYS + "masked = Where(seen, scores, fill)",
        "constants": {"fill": -1e4},
    },
    "minus infinity": {"mask": _KEYS + "bias = Where(seen, zero, nothing)" + _ADD},
    "causal, with NaN zeroed": {
        "mask": _KEYS + _CAUSAL + "bias = Where(allowed, zero, nothing)" + _ADD,
        **_ZEROED,
    },
    "after a bias for each head": _with_table(1),
    "given to ONNX's own Attention": {
        "heads": PARTS["heads"].replace("[0,2,3,1]", "[0,2,1,3]"),
        "scores": "",
        "mask": _KEYS + _CAUSAL,
        "softmax": "",
        "merge": PARTS["merge"].replace("MatMul(weights, v)", "Attention(q, k, v, allowed)"),
        "opset": 23,
    },
    "one for all keys": {
        "mask": _KEYS + "first = Slice(seen, start, stop, last)  bias = Where(first, zero, lowest)" + _ADD,
        "constants": {"start": np.array([0]), "stop": np.array([1]), "last": np.array([3])},
    },
}


@pytest.mark.parametrize("spelling", MASKS)
def test_a_mask_means_the_same_in_fp32_and_in_fp16(spelling, tmp_path):
    model = layer(**MASKS[spelling])
    assert_same(model, fused_of(model), FEEDS)
    result = for_cuda(tmp_path, model, PLAIN_FEEDS).model
    assert own_ops(result) == WHOLE_LAYER
    assert_same(model, result, FEEDS, 0.01)


def test_a_bias_that_the_request_gives_may_hold_anything(tmp_path):
    model = layer(inputs="float[n,1,1,t] bias", mask=_ADD, **_ZEROED)
    result = for_cuda(tmp_path, model, {"x": PLAIN_FEEDS["x"], "bias": normal(16, 1, 1, 9)}).model
    assert own_ops(result) == WHOLE_LAYER
    bias = normal(7, 1, 1, 9)
    bias[0], bias[1], bias[2, ..., :4], bias[3, ..., 4:] = LOWEST, -np.inf, -np.inf, 1e30
    bias[4] += 7e4
    assert_same(model, result, {"x": FEEDS["x"], "bias": bias}, 0.01)


def test_a_row_with_no_token_is_zeroed_or_averaged_as_the_upload_does(tmp_path):
    for exporter in exported.EXPORTERS:
        model = exported.model("bert_tiny", exporter)
        result = for_cuda(tmp_path, model, exported.inputs("bert_tiny", 8, 16)).model
        assert own_ops(result)["Attention"] == 2
        assert_same(model, result, odd_requests("bert_tiny", 13), 0.01)


_PACKED = {"packed": matrix(WIDTH, 3 * WIDTH, 8), "bias3": normal(3 * WIDTH, seed=8) / 4}
_SPELLED_NORM = """m = ReduceMean(total, last)  c = Sub(total, m)  s = Mul(c, c)  var = ReduceMean(s, last)
    e = Add(tiny, var)  r = Sqrt(e)  z = Div(c, r)  z1 = Mul(gain, z)  y = Add(z1, shift)"""
SPELLINGS = {
    "one product, cut in three": {
        "heads": """p0 = MatMul(x, packed)  p1 = Add(p0, bias3)
            q1, k1, v1 = Split<axis = -1, num_outputs = 3>(p1)
            q2 = Reshape(q1, split)  q = Transpose<perm = [0,2,1,3]>(q2)
            k2 = Reshape(k1, split)  k = Transpose<perm = [0,2,3,1]>(k2)
            v2 = Reshape(v1, split)  v = Transpose<perm = [0,2,1,3]>(v2)""",
        "constants": _PACKED,
    },
    "one product, with each head's three parts together": {
        "heads": """p0 = MatMul(x, packed)  p1 = Add(p0, bias3)  p2 = Reshape(p1, five)
            p3 = Transpose<perm = [3,0,2,1,4]>(p2)  q = Gather(p3, at1)  k1 = Gather(p3, at0)
            v = Gather(p3, at2)  k = Transpose<perm = [0,1,3,2]>(k1)""",
        "constants": _PACKED | {"five": np.array([0, 0, HEADS, 3, -1]), "at0": 0, "at1": 1, "at2": -1},
    },
    "a scale computed from a shape": {
        "scores": """raw = MatMul(q, k)  size = Shape<start = -1>(q)  real = Cast<to = 1>(size)
            by = Sqrt(real)  scores = Div(raw, by)"""
    },
    "a norm spelled out": {
        "end": PARTS["end"].replace("y = LayerNormalization(total, gain, shift)", _SPELLED_NORM),
        "constants": {"last": np.array([-1]), "tiny": 0.1},
    },
    "GELU with its half first": {
        "activation": """g0 = Mul(u, slope)  g1 = Erf(g0)  g2 = Add(one, g1)
            g3 = Mul(half, u)  g = Mul(g3, g2)""",
        "constants": {"slope": 0.5**0.5},
    },
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_other_spellings_are_fused(spelling):
    model = layer(**SPELLINGS[spelling])
    fused = fused_of(model)
    assert own_ops(fused) == WHOLE_LAYER
    assert_same(model, fused, FEEDS)


@pytest.mark.parametrize(("cubic", "ops"), [(0.044715, {"FastGelu": 1}), (0.05, {})])
def test_only_a_true_gelu_becomes_one(cubic, ops):
    activation = """g0 = Pow(u, three)  g1 = Mul(g0, cubic)  g2 = Add(u, g1)  g3 = Mul(g2, slope)
        g4 = Tanh(g3)  g5 = Add(g4, one)  g6 = Mul(u, half)  g = Mul(g6, g5)"""
    model = layer(activation=activation, constants={"cubic": cubic, "slope": (2 / np.pi) ** 0.5})
    fused = fused_of(model)
    assert own_ops(fused) == {"Attention": 1, "SkipLayerNormalization": 2, **ops}
    assert_same(model, fused, FEEDS)


LOOKALIKES = {
    "a softmax over the queries": {"softmax": "weights = Softmax<axis = 2>(masked)"},
    "heads joined without their transpose": {
        "merge": "c0 = MatMul(weights, v)  like = Shape(x)  context = Reshape(c0, like)"
    },
    "channels dealt out to the heads in turn": {
        "heads": PARTS["heads"].replace(
            "v2 = Reshape(v1, split)  v = Transpose<perm = [0,2,1,3]>",
            "v2 = Reshape(v1, dealt)  v = Transpose<perm = [0,3,1,2]>",
        ),
        "constants": {"dealt": np.array([0, 0, -1, HEADS])},
    },
    "attention across the batch": {
        "heads": PARTS["heads"].replace("[0,2,1,3]", "[1,2,0,3]").replace("[0,2,3,1]", "[1,2,3,0]"),
        "merge": PARTS["merge"].replace("[0,2,1,3]", "[2,0,1,3]"),
    },
    "keys from another input": {
        "heads": PARTS["heads"].replace("MatMul(x, wk)", "MatMul(memory, wk)"),
        "inputs": f"float[n,t,{WIDTH}] memory",
    },
    "a mask that may have more rows": {
        "inputs": "int64[m,t] mask",
        **MASKS["a multiple of the lowest number"],
    },
    "a causal mask that can swallow one query's scores": {
        "mask": _KEYS + _CAUSAL + "bias = Where(allowed, zero, lowest)" + _ADD
    },
    "a bias that could uncover a hidden key": _with_table(1e5),
    "a mild fill": {"mask": _KEYS + "masked = Where(seen, scores, one)"},
    "weights that are an output too": {"outputs": f", float[n,{HEADS},t,t] weights"},
    "no second residual sum": {"end": "d0 = MatMul(g, down)  y = LayerNormalization(d0, gain, shift)"},
}


@pytest.mark.parametrize("difference", LOOKALIKES)
def test_what_only_looks_like_a_layer_is_left_alone(difference):
    model = layer(**LOOKALIKES[difference])
    onnx.checker.check_model(model, full_check=True)
    assert fused_of(model) is None


@pytest.mark.parametrize("exporter", exported.EXPORTERS)
def test_token_types_that_never_change_become_a_bias(exporter):
    fused = fused_of(exported.model("roberta_tiny", exporter))
    assert "GatherElements" not in {node.op_type for node in fused.graph.node}


def test_fusing_holds_no_copy_of_a_weight():
    model = prepare(ir.from_proto(exported.model("dinov2_tiny", "dynamo")))
    before = {id(value.const_value) for value in model.graph.initializers.values()}
    made = [v.const_value for v in fuse(model).model.graph.initializers.values() if v.const_value.size > 16]
    assert {type(tensor) for tensor in made if id(tensor) not in before} == {ir.LazyTensor}


def test_shapes_are_known_after_fused_ops_so_that_no_guard_is_added():
    model = ir.from_proto(fused_of(exported.model("vit_tiny", "torchscript")))
    assert Facts(model).shape(model.graph.outputs[0])[1] == 16
    assert add_guards(model) == {}


def types_of(proto, op):
    values = (*proto.graph.value_info, *proto.graph.output)
    known = {value.name: value.type.tensor_type.elem_type for value in values}
    return [known[node.output[0]] for node in proto.graph.node if node.op_type == op]


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", FP16), ("bf16", BF16), ("tf32", FP32)])
def test_convert_writes_fused_layers_for_cuda(precision, dtype, tmp_path):
    model, feeds = exported.model("bert_tiny", "dynamo"), exported.inputs("bert_tiny", 16, 16)
    result = for_cuda(tmp_path, model, feeds, precision=precision)
    assert types_of(result.model, "Attention") == [dtype] * 2
    assert types_of(result.model, "SkipLayerNormalization") == [dtype] * 5
    assert result.report.lowered_share > 0.95
    assert any("2 transformer layers" in note for note in result.report.notes)
    assert not any("runs" in note for note in result.report.notes)


@pytest.mark.parametrize(
    "options",
    [{"optimize": False}, *({"black_list": op} for op in ("Softmax", "LayerNormalization", "Erf", "Gelu"))],
    ids=str,
)
def test_a_recipe_can_rule_fusion_out(options, tmp_path):
    assert not own_ops(for_cuda(tmp_path, layer(), PLAIN_FEEDS, **options).model)


def test_a_fused_layer_can_take_and_give_16_bits(tmp_path):
    result = for_cuda(tmp_path, layer(), PLAIN_FEEDS, keep_io_types=False).model
    assert own_ops(result) == WHOLE_LAYER
    assert "Cast" not in {node.op_type for node in result.graph.node}


@pytest.mark.parametrize("precision", ["fp16", "tf32"])
def test_tensorrt_is_never_offered_fused_ops(precision, tmp_path):
    offered = set()

    class Watched(OnCpu):
        def load(self, graph):
            offered.add((graph.plan.engine, bool(own_ops(onnx.load(graph.path, load_external_data=False)))))
            return super().load(graph)

    shapes = f"x=1x9x{WIDTH}:1x9x{WIDTH}:4x9x{WIDTH},mask=1x9:1x9:4x9"
    variant(tmp_path, layer(), PLAIN_FEEDS, precision, Watched(), shapes=shapes)
    assert offered == {("onnxruntime", True), ("onnxruntime", False), ("tensorrt", False)}


def test_the_cpu_gets_standard_ops(tmp_path):
    assert not own_ops(convert(tmp_path, layer(), PLAIN_FEEDS, device="cpu").model)


@pytest.mark.parametrize("name", ["bert_tiny", "vit_tiny"])
def test_a_layer_with_a_kept_node_is_not_fused(name, tmp_path):
    model, feeds = exported.model(name, "torchscript"), exported.inputs(name, 8, 16)
    kept = next(node.name for node in model.graph.node if node.op_type == "Erf")
    result = for_cuda(tmp_path, model, feeds, keep_fp32=[kept])
    assert own_ops(result.model) == WHOLE_LAYER
    assert types_of(result.model, "Erf") == [FP32]


def test_an_attention_whose_insides_overflow_stays_fp32(tmp_path):
    scaled = {"wq": matrix(WIDTH, WIDTH, 0) * 3e4, "wk": matrix(WIDTH, WIDTH, 1) / 3e2, "three": 300.0}
    result = for_cuda(tmp_path, layer(constants=scaled), PLAIN_FEEDS)
    assert types_of(result.model, "Attention") == [FP32]
    assert "can reach" in result.reasons("Attention")[0]
    assert types_of(result.model, "BiasGelu") == [FP16]


def test_the_emulation_rounds_inside_an_attention_and_repair_lifts_it(tmp_path):
    """An offset on every key changes no answer, until it is rounded together with them."""
    heads = PARTS["heads"].replace("k2 = Reshape(k0,", "k1 = Add(k0, far)  k2 = Reshape(k1,")
    model = layer(heads=heads, constants={"far": np.full(WIDTH, 256.0)})
    result = for_cuda(tmp_path, model, PLAIN_FEEDS, precision="bf16")
    assert types_of(result.model, "Attention") == [FP32]
    assert "harmful" in result.reasons("Attention")[0]


def test_a_fusion_that_fails_its_proof_is_not_used(tmp_path, monkeypatch):
    """The fault shows only where a row has no token, which no sample does."""

    def without_mixing(model, keep):
        found = fuse(model, keep)
        attention = next(node for node in found.model.graph if node.op_type == "Attention")
        attention.replace_input_with(0, found.model.graph.inputs[0])
        return found

    monkeypatch.setattr(fused_candidates, "fuse", without_mixing)
    result = for_cuda(tmp_path, layer(**MASKS["a multiple of the lowest number"]), PLAIN_FEEDS)
    assert not own_ops(result.model)
    assert any("fused layers were not used: in fp32 they change 'y'" in note for note in result.report.notes)
