"""Repair, refusal, and the choice among candidates."""

from contextlib import closing

import numpy as np
import onnx
import pytest

import narrowcast
from benchmarks.generated import bert_base, bert_base_inputs
from narrowcast.engines.base import Predictor
from narrowcast.engines.cpu import CpuDevice
from narrowcast.errors import Exhausted, InvalidInput, Refused
from narrowcast.precision.evidence import gather
from narrowcast.precision.harm import measure_harm
from narrowcast.precision.recipe import Recipe
from narrowcast.precision.samples import Samples
from narrowcast.precision.search import find_variant
from tests.networks import dense, matrix, network, normal, relative
from tests.precision.converting import BF16, FP16, FP32, Converted, convert, evaluate, save, worst_error
from tests.precision.test_int8 import spiky, wide_product
from tests.precision.traps import TRAPS, X, model_of


def rows(feeds, generated=False):
    count = len(next(iter(feeds.values())))
    return Samples(
        [{name: array[[i]] for name, array in feeds.items()} for i in range(count)], "rows", generated
    )


def variant(folder, model, feeds, precision, device=None, progress=lambda _: None, **options):
    path, _ = save(folder, model)
    samples = feeds if isinstance(feeds, Samples) else rows(feeds)
    recipe = Recipe.parse(**options)
    return find_variant(path, samples, precision, recipe, device or CpuDevice(1), folder / "v", progress)


def tower(layers, fragile=None, width=16):
    """Rotations, each of which adds the same error. After layer `fragile`, a large offset comes and goes."""
    weights = {f"w{i}": np.linalg.qr(normal(width, width, seed=i))[0] for i in range(layers)}
    body = "h0 = Identity(x) "
    for i in range(layers):
        detour = f"m = MatMul(h{i}, w{i})  up = Add(m, far)  h{i + 1} = Sub(up, far) "
        body += detour if i == fragile else f"h{i + 1} = MatMul(h{i}, w{i}) "
    io = f"(float[n,{width}] x) => (float[n,{width}] y)"
    return model_of(f"{body} y = Identity(h{layers})", io=io, far=500.0, **weights)


class Clocks:
    """What the converter reads for the time. Only a paced run or a wait moves them more than a tick."""

    worked = waited = 0.0

    def process_time(self):
        self.worked += 1e-9
        return self.worked

    def perf_counter(self):
        return self.process_time() + self.waited

    def wait(self, seconds):
        self.waited += seconds


CLOCKS = Clocks()


class Paced(CpuDevice):
    """Real engines, but each run takes the CPU time that the test sets. Every precision counts as native."""

    def __init__(self, milliseconds, spoil=lambda graph: 1):
        super().__init__(1)
        self._milliseconds, self._spoil = milliseconds, spoil
        self.saturates_int8 = True  # so that int8 has the same error on every CPU

    def native(self, precision):
        return precision in ("fp32", "bf16", "int8")

    def engines(self, precision):
        return ("openvino", "onnxruntime") if precision == "bf16" else super().engines(precision)

    def load(self, graph):
        return _Paced(super().load(graph), self._milliseconds(graph) / 1000, self._spoil(graph))


class _Paced(Predictor):
    def __init__(self, inner, seconds, factor):
        self._inner, self._seconds, self._factor = inner, seconds, factor
        self.execution, self.close = inner.execution, inner.close

    def run(self, feeds):
        CLOCKS.worked += self._seconds
        return {name: array * self._factor for name, array in self._inner.run(feeds).items()}


def weight_types(graph):
    tensors = onnx.load(graph.path).graph.initializer
    return {tensor.data_type for tensor in tensors if len(tensor.dims) == 2 and min(tensor.dims) > 1}


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr("narrowcast.precision.pace._TIMED_SECONDS", 0.02)
    monkeypatch.setattr("narrowcast.precision.pace.time", CLOCKS)
    monkeypatch.setattr("narrowcast.precision.contest._TOO_QUICK", 0)


def test_repair_lifts_the_culprits_and_nothing_else(tmp_path):
    said = []
    result = convert(tmp_path, tower(12, fragile=7), X, progress=said.append)
    assert result.types("MatMul") == [FP16] * 12
    assert {node.op for node in result.report.kept} == {"Add", "Sub"}
    assert any(note.startswith("repair lifted") for note in result.report.notes)
    assert any("ranking" in line for line in said) and any("repairing" in line for line in said)


def test_a_repaired_variant_holds_on_unseen_inputs(tmp_path):
    model = tower(16)
    result = convert(tmp_path, model, {"x": normal(64, 16)}, tolerance=0.001)
    assert 0.2 < result.report.lowered_share < 0.9
    unseen = {"x": normal(500, 16, seed=99)}
    assert 0.0005 < worst_error(evaluate(model, unseen), evaluate(result.model, unseen)) < 0.001


def test_harm_is_found_among_many_nodes_in_few_trials():
    units, trials = [f"n{i}" for i in range(5000)], []

    def error_of(group):
        trials.append(group)
        return (len(group) * 1e-6 + ("n3210" in group)) ** 0.5

    harm = measure_harm(units, error_of, {}, 60, lambda _: None)
    assert max(harm, key=harm.get) == "n3210" and harm["n3210"] > 0.99
    assert len(trials) <= 81 and harm.keys() == set(units)


@pytest.mark.parametrize("precision", ["fp16", "bf16", "int8"])
def test_a_precision_that_cannot_hold_is_refused_with_its_error(precision, tmp_path):
    with pytest.raises(Refused, match=r"output 'y' has an error of 0\.0\d+ .* tolerance allows 1e-05"):
        variant(tmp_path, tower(2), X, precision, tolerance=1e-5)
    assert not list((tmp_path / "v").iterdir())


def test_a_lone_node_just_inside_the_tolerance_serves_with_a_note(tmp_path):
    feeds = {"x": normal(200, 16)}
    error = convert(tmp_path, tower(1), feeds, device="cuda").report.error
    report = convert(tmp_path, tower(1), feeds, tolerance=error / 0.85).report
    assert report.lowered_share == 1
    assert any("less than the usual margin" in note for note in report.notes)


def test_outputs_that_do_not_fit_their_new_type_are_refused(tmp_path):
    with pytest.raises(Refused, match="with no node in fp16"):
        convert(tmp_path, *TRAPS["some channels have tiny weights"], keep_io_types=False)


def test_a_model_with_nothing_to_lower_is_refused_with_the_cause(tmp_path):
    with pytest.raises(Refused, match=r"nothing in this model can be fp16.*wide range"):
        convert(tmp_path, model_of("y = Exp(x)"), X)


def test_a_model_that_is_fp16_already_serves(tmp_path):
    half = network(
        "(float16[n,16] x) => (float16[n,16] y) { y = MatMul(x, a) }", a=matrix(16, 16).astype("f2")
    )
    assert convert(tmp_path, half).report.lowered_share == 1


def test_the_reported_rows_are_kept_out_of_the_search(tmp_path):
    path, _ = save(tmp_path, tower(1))
    evidence = gather(path, rows({"x": normal(120, 16)}), 512, calibrate=True)
    shares = [
        evidence.calibration,
        *([row.feeds for row in one] for one in (evidence.search, evidence.held_out)),
    ]
    assert [len(share) for share in shares] == [40, 40, 40]
    assert len({feeds["x"].tobytes() for share in shares for feeds in share}) == 120


def test_an_overflow_in_any_one_sample_is_repaired(tmp_path):
    model = model_of(
        "h = MatMul(x, a)  g = MatMul(x, b)  q = Mul(h, g)  t = Tanh(x)  m = MatMul(t, b)  y = Add(q, m)"
    )
    notes = []
    for loud in range(4):
        feeds = {"x": X["x"][:12] * np.where(np.arange(12) == loud, 500, 1).astype("f4")[:, None]}
        result = convert(tmp_path, model, feeds)
        assert worst_error(evaluate(model, feeds), evaluate(result.model, feeds)) < 0.01
        notes += result.report.notes
    assert any("joined the search" in note for note in notes)


def test_very_few_samples_are_owned_up_to(tmp_path):
    report = convert(tmp_path, tower(1), {"x": normal(2, 16)}).report
    assert report.sample_rows == 2
    assert any("none was kept out of the search" in note for note in report.notes)


def test_fp32_is_the_upload_itself(tmp_path):
    graph, report = variant(tmp_path, tower(1), X, "fp32")
    assert graph.path == tmp_path / "in.onnx"
    assert (report.executed, report.error, report.lowered_share) == ("fp32", 0, 0)


def test_inputs_that_do_not_run(tmp_path):
    model = model_of(
        "h = MatMul(x, a)  y = Reshape(h, pairs)", io="(float[n,16] x) => (float[?,32] y)", pairs=[-1, 32]
    )
    for precision in ("fp32", "auto"):
        report = variant(tmp_path, model, rows(X, generated=True), precision)[1]
        assert report.chosen == "fp32" and "--samples" in report.notes[0]
    with pytest.raises(Refused, match="--samples"):
        variant(tmp_path, model, rows(X, generated=True), "bf16")
    with pytest.raises(InvalidInput, match="a sample does not run"):
        variant(tmp_path, model, X, "bf16")


def test_tf32_is_refused_on_a_cpu(tmp_path):
    with pytest.raises(Refused, match="NVIDIA"):
        variant(tmp_path, tower(1), X, "tf32")


@pytest.mark.parametrize(
    ("fast", "chosen"),
    [
        (None, ("fp32", "onnxruntime")),
        (("fp32", "openvino"), ("fp32", "openvino")),
        (("bf16", "openvino"), ("bf16", "openvino")),
        (("int8", "onnxruntime"), ("int8", "onnxruntime")),
    ],
)
def test_auto_takes_the_fastest_that_holds(fast, chosen, tmp_path):
    def milliseconds(graph):
        plan = graph.plan.precision, graph.plan.engine
        return 0 if plan == fast else 4 if plan == ("fp32", "onnxruntime") else 8

    graph, report = variant(
        tmp_path, dense(), {"x": normal(16, 32)}, "auto", Paced(milliseconds), tolerance=0.05
    )
    assert (report.precision, report.chosen, report.engine) == ("auto", *chosen)
    assert (graph.plan.precision, graph.plan.engine) == chosen


def test_on_a_cpu_waiting_does_not_count_as_work(tmp_path):
    class Crowded(Paced):
        """Several threads collapse, and even one is often descheduled."""

        def load(self, graph):
            predictor = super().load(graph)
            run, wait = predictor.run, 0.01 * (graph.plan.precision == "int8")
            predictor.run = lambda feeds: CLOCKS.wait(wait) or run(feeds)
            timed.append(self.threads)
            return predictor

    timed, device = [], Crowded(lambda graph: 0 if graph.plan.precision == "int8" else 3)
    device.threads = 2
    assert (
        variant(tmp_path, dense(), {"x": normal(8, 32)}, "auto", device, tolerance=0.05)[1].chosen == "int8"
    )
    assert set(timed) == {1, 2}


def test_auto_stays_fp32_when_nothing_faster_holds(tmp_path):
    device = Paced(lambda graph: 0 if graph.plan.precision != "fp32" else 8 if graph.cache else 4)
    graph, report = variant(tmp_path, tower(2), X, "auto", device, tolerance=1e-5)
    assert (report.chosen, graph.path) == ("fp32", tmp_path / "in.onnx")
    assert any("over tolerance" in note for note in report.notes)


def test_a_node_lifted_from_int8_goes_to_16_bits(tmp_path):
    device = Paced(lambda graph: 3 if FP32 in weight_types(graph) else 0)
    graph, report = variant(
        tmp_path, tower(6, width=64), {"x": normal(32, 64)}, "int8", device, tolerance=0.025
    )
    onnx.checker.check_model(graph.path, full_check=True)
    assert report.kept and {node.precision for node in report.kept} == {"bf16"}
    assert report.error < 0.025


def test_repair_gives_up_on_a_candidate_that_it_would_leave_behind(tmp_path):
    pace = {("bf16", "openvino"): 2.6, ("int8", "onnxruntime"): 2}
    device = Paced(lambda graph: pace.get((graph.plan.precision, graph.plan.engine), 8))
    report = variant(tmp_path, tower(8, width=64), {"x": normal(32, 64)}, "auto", device, tolerance=0.015)[1]
    assert report.chosen == "bf16"
    assert any("int8 on onnxruntime" in note and "would leave it slower" in note for note in report.notes)


def test_auto_does_not_leave_16_bits_for_a_small_gain(tmp_path):
    pace = {("bf16", "openvino"): 5.3, ("int8", "onnxruntime"): 5}
    device = Paced(lambda graph: pace.get((graph.plan.precision, graph.plan.engine), 10))
    assert (
        variant(tmp_path, dense(), {"x": normal(16, 32)}, "auto", device, tolerance=0.05)[1].chosen == "bf16"
    )


def test_rows_are_rotated_only_where_plain_int8_does_not_hold(tmp_path):
    feeds = {"x": spiky(128)}
    loose = convert(tmp_path, wide_product(), feeds, precision="int8", tolerance=0.1).report
    tight = convert(tmp_path, wide_product(), feeds, precision="int8", tolerance=loose.error).report
    assert [any("rows are rotated before" in note for note in r.notes) for r in (loose, tight)] == [
        False,
        True,
    ]
    assert tight.lowered_share == 1 and tight.error < 0.7 * loose.error


def test_an_engine_that_answers_wrongly_is_passed_over(tmp_path):
    device = Paced(lambda graph: 0, spoil=lambda graph: 1.5 if graph.plan.engine == "openvino" else 1)
    report = variant(tmp_path, tower(2), X, "bf16", device)[1]
    assert report.engine == "onnxruntime"
    assert any("bf16 on openvino is over tolerance" in note for note in report.notes)


def test_a_variant_serves_where_fp32_does_not_fit(tmp_path):
    class Small(CpuDevice):
        def load(self, graph):
            if graph.plan.precision == "fp32":
                raise Exhausted("out of memory")
            return super().load(graph)

    report = variant(tmp_path, tower(2), X, "fp16", Small(1))[1]
    assert (report.lowered_share, report.speedup) == (1, None)


def test_a_node_that_the_engine_cannot_load_is_lifted(tmp_path):
    class Picky(CpuDevice):
        def load(self, graph):
            if FP16 in Converted(onnx.load(graph.path), None).types("Tanh"):
                raise Refused("no fp16 Tanh")
            return super().load(graph)

    model = model_of("h = MatMul(x, a)  t = Tanh(h)  y = MatMul(t, b)")
    assert [node.op for node in variant(tmp_path, model, X, "fp16", Picky(1))[1].kept] == ["Tanh"]


@pytest.mark.parametrize("fused", [True, False])
def test_norms_and_attention_are_lowered_only_where_that_is_faster(fused, tmp_path):
    def softmax(graph):
        return set(Converted(onnx.load(graph.path), None).types("Softmax"))

    sizes = {"vocabulary": 100, "tokens": 32}
    model, feeds = bert_base(layers=2, width=96, heads=2, **sizes), bert_base_inputs(8, **sizes)
    device = Paced(lambda graph: 0 if (softmax(graph) == {BF16}) == fused else 8)
    graph, report = variant(tmp_path, model, feeds, "bf16", device)
    assert softmax(graph) == {BF16 if fused else FP32}
    with closing(device.load(graph)) as predictor:
        assert (
            relative(next(iter(predictor.run(feeds).values())), evaluate(model, feeds)[0]) < report.tolerance
        )


def test_a_failed_convert_leaves_the_output_as_it_was(tmp_path):
    source, _ = save(tmp_path, tower(1))
    (tmp_path / "out.onnx").write_text("earlier")
    with pytest.raises(Refused):
        narrowcast.convert(source, tmp_path / "out.onnx", tolerance=1e-6)
    assert (tmp_path / "out.onnx").read_text() == "earlier"
    assert {file.name for file in tmp_path.iterdir()} == {"in.onnx", "out.onnx"}
    for target, cause in (
        (source, "the model itself"),
        (tmp_path, "is a folder"),
        (source / "x", "cannot write"),
    ):
        with pytest.raises(ValueError, match=cause):
            narrowcast.convert(source, target)
