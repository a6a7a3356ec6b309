"""The op lists and the other options of `narrowcast.convert`."""

from contextlib import closing

import numpy as np
import onnx_ir as ir
import pytest

from benchmarks.generated import resnet50, resnet50_inputs
from narrowcast.engines.base import Graph, RunPlan
from narrowcast.engines.cpu import CpuDevice
from narrowcast.engines.cuda.kernels import has_kernel
from narrowcast.engines.devices import open_device
from narrowcast.precision.op_lists import OpLists
from narrowcast.precision.opsets import with_best_opset
from narrowcast.precision.patterns import Fusing
from narrowcast.precision.placement import Placement
from narrowcast.precision.prepare import prepare
from narrowcast.precision.recipe import Recipe
from narrowcast.precision.samples import Samples
from narrowcast.precision.search import find_variant
from narrowcast.precision.slots import HALVES
from tests.networks import matrix, network, normal, relative
from tests.precision.converting import BF16, FP16, FP32, convert, evaluate, nodes, save, worst_error
from tests.precision.traps import X, model_of

CHAIN = model_of(
    "h = MatMul(x, a)  r = Reshape(h, same)  g = Gemm(r, b)  e = Exp(g)  s = Reshape(e, same)  y = Relu(s)",
    same=np.array([-1, 16]),
)
RESNET = resnet50(width=8, side=32, classes=16)
IMAGES = resnet50_inputs(8, side=32)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"white_list": "exp"}, {"Exp": [FP16], "Reshape": [FP16, FP16], "Relu": [FP16]}),
        ({"black_list": "MatMul"}, {"MatMul": [FP32], "Reshape": [FP32, FP32], "Gemm": [FP16]}),
        ({"black_list": "reshape2"}, {"MatMul": [FP16], "Reshape": [FP32, FP32], "Gemm": [FP16]}),
        ({"white_list": "reshape2"}, {"Exp": [FP32], "Reshape": [FP16, FP16], "Relu": [FP16]}),
        ({"keep_fp32": "Gem*"}, {"MatMul": [FP16], "Gemm": [FP32]}),
        # Last, so that it shows that the calls before it left the defaults alone.
        ({}, {"MatMul": [FP16], "Reshape": [FP16, FP32], "Gemm": [FP16], "Exp": [FP32], "Relu": [FP32]}),
    ],
)
def test_a_custom_entry_moves_an_op(options, expected, tmp_path):
    result = convert(tmp_path, CHAIN, X, **options)
    assert {op: result.types(op) for op in expected} == expected


def test_an_op_on_no_list_stays_fp32_until_it_is_added(tmp_path):
    lstm = network(
        "(float[5,1,8] x) => (float[5,1,1,4] y) { h = MatMul(x, a)  y = LSTM<hidden_size = 4>(h, w, r) }",
        a=matrix(8, 8),
        w=matrix(16, 8)[None],
        r=matrix(16, 4)[None],
    )
    assert convert(tmp_path, lstm).reasons("LSTM") == ["its op is on no list"]
    assert convert(tmp_path, lstm, white_list="lstm").types("LSTM") == [FP16]


def test_whitening_does_not_override_the_range(tmp_path):
    result = convert(tmp_path, CHAIN, {"x": X["x"] * 5}, white_list="Exp", tolerance=0.05)
    assert result.types("Exp") == [FP32]
    assert "going by the samples" in result.reasons("Exp")[0]


def test_lists_that_keep_everything_are_obeyed_and_reported(tmp_path):
    report = convert(tmp_path, CHAIN, X, black_list="matmul_v2").report
    assert (report.executed, report.lowered_share) == ("fp32", 0)
    assert "the recipe's lists keep every node in fp32" in report.notes


def test_a_model_of_gray_ops_alone_is_lowered(tmp_path):
    assert convert(tmp_path, model_of("h = Mul(x, x)  y = Tanh(h)"), X).types("Tanh") == [FP16]


def test_a_lookup_table_is_lowered(tmp_path):
    model = network(
        "(int64[n] ids) => (float[n,16] y) { e = Gather(table, ids)  s = Softmax(e)  y = MatMul(s, a) }",
        table=normal(1000, 16),
        a=matrix(16, 16),
    )
    assert convert(tmp_path, model).report.weight_bytes == (1000 + 16) * 16 * 2


def test_a_keep_fp32_glob_that_matches_nothing_is_noted(tmp_path):
    assert "--keep-fp32 head* matches no node" in convert(tmp_path, CHAIN, X, keep_fp32="head*").report.notes


@pytest.mark.parametrize(
    ("options", "io", "conv"),
    [
        ({"precision": "fp16"}, FP32, FP16),
        ({"precision": "fp16", "keep_io_types": False}, FP16, FP16),
        ({"precision": "fp16", "keep_io_types": False, "black_list": ["conv2d"]}, FP16, FP32),
        ({"precision": "bf16"}, FP32, BF16),
    ],
)
def test_resnet50_in_four_ways(options, io, conv, tmp_path):
    result = convert(tmp_path, RESNET, IMAGES, tolerance=0.05, **options)
    graph = result.model.graph
    assert {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)} == {io}
    assert result.types("Conv") == [conv] * 53
    assert not result.types("BatchNormalization")
    unseen = resnet50_inputs(2, side=32, seed=5)
    answers = []
    for name, engine, dtype in (("in", "onnxruntime", FP32), ("out", result.report.engine, io)):
        if (engine, conv, name) == ("onnxruntime", BF16, "out"):
            pytest.skip("no engine runs a bf16 file as it is on this CPU")
        feeds = {
            key: array.astype(np.float16 if dtype == FP16 else np.float32) for key, array in unseen.items()
        }
        with closing(
            CpuDevice(1).load(Graph(tmp_path / f"{name}.onnx", RunPlan(engine=engine)))
        ) as predictor:
            answers += predictor.run(feeds).values()
    assert relative(answers[1], answers[0]) < 0.02


def test_bf16_for_an_absent_gpu_uses_only_kernels_that_exist(tmp_path):
    if open_device("cuda", offline=True).present:
        pytest.skip("this machine has a GPU")
    result = convert(tmp_path, RESNET, IMAGES, precision="bf16", device="cuda", tolerance=0.05)
    assert result.types("Conv") == [BF16] * 53
    [opset] = [entry.version for entry in result.model.opset_import if not entry.domain]
    for op in {node.op_type for node in nodes(result.model)} - {"Cast", "Shape", "Constant"}:
        floats = {FP32: "float", BF16: "bfloat16"}
        assert all(has_kernel(op, floats[kind], opset) for kind in result.types(op) if kind in floats), op
    assert result.report.speedup is None
    assert result.report.error > 1e-3
    assert any("emulating bf16 rounding" in note for note in result.report.notes)


def test_the_opset_moves_only_as_far_as_needed(tmp_path):
    old = model_of("h = MatMul(x, a)  y = Relu(h)", opset=11)
    opsets = [
        convert(tmp_path, old, X, precision=one).model.opset_import[0].version for one in ("fp16", "bf16")
    ]
    assert opsets == [11, 13]


def test_emulation_agrees_with_true_fp16(tmp_path):
    """The engine widens fp16 here, and an optimizer could as easily remove the emulation's casts."""
    model = model_of("h = MatMul(x, a)  u = Add(h, far)  y = Sub(u, far)", far=16.0)
    result = convert(tmp_path, model, X, device="cuda")
    true = worst_error(evaluate(model, X), evaluate(result.model, X))
    assert true > 2e-3
    assert result.report.error == pytest.approx(true, rel=0.25)


@pytest.mark.skipif(not CpuDevice().native("bf16"), reason="this CPU has no bf16 instructions")
def test_the_engine_computes_as_the_lists_say(tmp_path):
    model = network(
        "(float[n,256] x) => (float[n,256] y) { h = MatMul(x, a)  r = Relu(h)  y = MatMul(r, b) }",
        a=matrix(256, 256),
        b=matrix(256, 256, 1),
    )
    path, _ = save(tmp_path, model)
    samples = Samples([{"x": row[None]} for row in normal(16, 256)], "test rows")
    device, recipe = CpuDevice(1), Recipe.parse(keep_fp32="MatMul_2")
    graph, report = find_variant(path, samples, "bf16", recipe, device, tmp_path / "v", lambda _: None)
    with closing(device.load(graph)) as predictor:
        executed = predictor.execution().precisions
    assert (report.executed, executed["MatMul_0"], executed["MatMul_2"]) == ("bf16", "bf16", "fp32")


def test_no_cast_splits_a_fused_norm():
    """Spelled out at an opset where Pow has no bf16, as older exporters write it."""
    body = """h = MatMul(x, a)  mean = ReduceMean<axes = [-1]>(h)  d = Sub(h, mean)  q = Pow(d, two)
        v = ReduceMean<axes = [-1]>(q)  e = Add(v, tiny)  r = Sqrt(e)  n = Div(d, r)  y = MatMul(n, b)"""
    half, device, recipe = HALVES["bf16"], CpuDevice(1), Recipe()
    model = prepare(ir.from_proto(model_of(body, opset=11, two=2.0, tiny=1e-12)))
    model = with_best_opset(model, half, OpLists.of(recipe), device, fused=True)
    assert Placement(model, half, recipe, device, {}, fusing=Fusing.NORMS).kept == {}
    assert len(Placement(model, half, recipe, device, {}).kept) == 7


@pytest.mark.parametrize(
    ("fusing", "lowered"),
    [
        (Fusing.NONE, set()),
        (Fusing.ATTENTION, {"Add_3", "Softmax_4"}),
        (Fusing.NORMS, {"Add_3", "Softmax_4", "Add_6", "LayerNormalization_7"}),
    ],
)
def test_attention_can_be_fused_while_the_residual_stream_stays_fp32(fusing, lowered):
    body = """mask = Softplus(x)  h = MatMul(x, a)  s = MatMul(h, a)  m = Add(s, mask)  p = Softmax(m)
        o = MatMul(p, b)  r = Add(h, o)  y = LayerNormalization(r, gain)"""
    model = prepare(ir.from_proto(model_of(body, gain=np.ones(16, np.float32))))
    placement = Placement(model, HALVES["bf16"], Recipe(), CpuDevice(1), {}, fusing=fusing)
    assert placement.nodes - placement.white == lowered
    assert "Add_6" in lowered or "residual" in placement.kept["Add_6"]
