from contextlib import closing

import numpy as np
import onnx_ir as ir
import pytest

import narrowcast
from narrowcast.engines.cpu import CpuDevice
from narrowcast.engines.ort import reference
from narrowcast.graph.files import load_model
from narrowcast.graph.signature import read_signature
from narrowcast.precision.lowering import emulate
from narrowcast.precision.patterns import Fusing
from narrowcast.precision.placement import Placement
from narrowcast.precision.prepare import prepare
from narrowcast.precision.recipe import TOLERANCES, Recipe
from narrowcast.precision.samples import load_samples
from narrowcast.precision.search import find_variant
from narrowcast.precision.slots import HALVES
from tests.precision.converting import FP16, FP32, convert, evaluate, save, worst_error
from tests.precision.traps import TRAPS, X, model_of, with_input


def one_request(model, feeds):
    """All the samples at once, or the first where they are a stack of whole requests."""
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in model.graph.input}
    return {name: array[0] if array.ndim > ranks[name] else array for name, array in feeds.items()}


def in_fp32(path, feeds):
    with closing(reference(path)) as predictor:
        return list(predictor.run(feeds).values())


@pytest.mark.parametrize("keep_io_types", [True, False])
@pytest.mark.parametrize("name", TRAPS)
def test_right_in_true_fp16(name, keep_io_types, tmp_path):
    model, feeds = TRAPS[name]
    if not keep_io_types and name == "some channels have tiny weights":
        pytest.skip("these outputs do not fit fp16: a test of refusals has this case")
    result = convert(tmp_path, model, feeds, keep_io_types=keep_io_types)
    request = one_request(model, feeds)
    if "optional" not in name:  # onnx's evaluator cannot unwrap one; it runs as served, below
        assert worst_error(in_fp32(tmp_path / "in.onnx", request), evaluate(result.model, request)) < 0.01
    assert FP16 in result.types("MatMul")
    assert [value.name for value in result.model.graph.input] == [value.name for value in model.graph.input]
    assert [value.name for value in result.model.graph.output] == [value.name for value in model.graph.output]
    assert result.model.graph.output[0].type.tensor_type.elem_type == (FP32 if keep_io_types else FP16)


@pytest.mark.parametrize("precision", ["bf16", "int8"])
@pytest.mark.parametrize("name", TRAPS)
def test_right_as_served(name, precision, tmp_path):
    model, feeds = TRAPS[name]
    path, samples = save(tmp_path, model, feeds)
    samples = load_samples(samples, read_signature(load_model(path)), {})
    device = CpuDevice(threads=1)
    graph, report = find_variant(path, samples, precision, Recipe(), device, tmp_path / "v", lambda _: None)
    request = one_request(model, feeds)
    with closing(device.load(graph)) as predictor:
        answers = list(predictor.run(request).values())
    assert worst_error(in_fp32(path, request), answers) < TOLERANCES[precision]
    assert report.lowered_share > 0
    kept = {"model.onnx", "cache", *(part.file for part in graph.plan.parts)}
    assert {file.name for file in (tmp_path / "v").iterdir()} <= kept


def test_a_mask_is_safe_on_inputs_unlike_the_samples(tmp_path):
    model, feeds = TRAPS["a mask that the samples never select"]
    result = convert(tmp_path, model, feeds)
    masked = {"x": np.full((2, 16), 60, np.float32)}
    assert worst_error(evaluate(model, masked), evaluate(result.model, masked)) < 0.01
    assert "3.4e+38 is beyond fp16" in result.reasons("Add")[0]


def test_positions_stay_exact_when_the_samples_are_short(tmp_path):
    model, feeds = TRAPS["positions go through a product into a sine"]
    result = convert(tmp_path, model, feeds | {"position": feeds["position"] % 4})
    assert worst_error(evaluate(model, feeds), evaluate(result.model, feeds)) < 0.01
    assert result.reasons("MatMul") == ["it is position arithmetic"]


def test_a_fully_masked_row_stays_finite_in_fused_bf16():
    source, _ = TRAPS["a mask is multiplied out"]
    model, half = prepare(ir.from_proto(source)), HALVES["bf16"]
    nodes = Placement(model, half, Recipe(), CpuDevice(1), {}, fusing=Fusing.NORMS).nodes
    assert "Softmax_5" in nodes
    masked = {"x": np.ones((2, 16), np.float32)}
    assert (
        worst_error(evaluate(source, masked), evaluate(ir.to_proto(emulate(model, nodes, half)), masked))
        < 0.02
    )


def test_a_norm_is_safe_on_inputs_far_louder_than_the_samples(tmp_path):
    model, feeds = TRAPS["an RMS norm squares by multiplying"]
    result = convert(tmp_path, model, {"x": feeds["x"] / 300})
    assert worst_error(evaluate(model, feeds), evaluate(result.model, feeds)) < 0.01


@pytest.mark.parametrize(
    ("body", "scale"),
    [
        ("h = MatMul(x, a)  s = Sigmoid(h)  d = Sub(one, s)  y = Log(d)", 3),
        (
            "h = MatMul(x, a)  m = Abs(h)  q = Mul(h, m)  e = Add(m, one)  d = Div(q, e)  y = MatMul(d, b)",
            200,
        ),
    ],
)
def test_real_inputs_may_be_louder_than_generated_ones(body, scale, tmp_path):
    model, feeds = model_of(body, one=1.0), {"x": X["x"] * scale}
    result = convert(tmp_path, model)
    assert FP16 in result.types("MatMul")
    assert worst_error(evaluate(model, feeds), evaluate(result.model, feeds)) < 0.01


def test_headroom_alone_is_no_cause_for_refusal(tmp_path):
    assert convert(tmp_path, model_of("y = MatMul(x, a)"), {"x": X["x"] * 8000}).types("MatMul") == [FP16]


def test_a_huge_bias_leaves_its_product_lowered(tmp_path):
    model = model_of("h = Gemm(x, a, bias)  y = Softmax(h)", bias=np.where(np.arange(16) < 4, -1e9, 0))
    assert convert(tmp_path, model, X).types("Gemm") == [FP16]


@pytest.mark.parametrize("switch", ["flag", "same"])
def test_a_branch_that_no_sample_takes_is_not_lowered_unmeasured(switch, tmp_path):
    body = f"""h = MatMul(x, a)  same = And(flag, flag)  y = If({switch}) <
        then_branch = t () => (float[n,16] t) {{ t = MatMul(h, b) }},
        else_branch = e () => (float[n,16] e) {{ u = Mul(h, big)  m = MatMul(u, b)  e = Div(m, big) }}>"""
    model = model_of(body, io=with_input("bool flag"), big=5e4)
    result = convert(tmp_path, model, X | {"flag": np.array(True)})
    other = X | {"flag": np.array(False)}
    assert worst_error(evaluate(model, other), evaluate(result.model, other)) < 0.01
    assert ("no sample takes its branch" in result.reasons("MatMul")) == (switch == "same")


def test_a_file_may_have_a_sequence_for_an_output(tmp_path):
    io = "(float[n,16] x) => (seq(float[n,16]) y)"
    source, _ = save(tmp_path, model_of("h = MatMul(x, a)  y = SequenceConstruct(h, x)", io=io))
    for samples in (None, X):
        assert 0 < narrowcast.convert(source, tmp_path / "out.onnx", samples=samples).error < 0.01
