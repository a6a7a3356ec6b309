"""Which runs become CUDA graphs, and what a replay costs."""

import threading
from contextlib import closing, contextmanager

import onnx_ir as ir
import pytest

from benchmarks import exported
from narrowcast.engines.base import Graph, RunPlan
from narrowcast.engines.cuda.sessions import LOADING
from narrowcast.engines.devices import open_device
from narrowcast.engines.staging import stage
from narrowcast.precision.lowering import lower
from narrowcast.precision.prepare import prepare
from narrowcast.precision.slots import HALVES
from tests.engines.helpers import model_of, normal

pytestmark = pytest.mark.usefixtures("any_results")
PLAN = RunPlan(engine="onnxruntime")
LINEAR = "(float[n, k, 8] x) => (float[n, k, 4] y) { y = MatMul(x, w) }"


@contextmanager
def warm(model, feeds, limit, folder, precision="fp32"):
    """Without the guards' wrapper, since their results are not computed here."""
    cuda = open_device("cuda:0")
    graph = stage(model, cuda, RunPlan(engine="onnxruntime", precision=precision), folder)
    with closing(cuda.load(graph)) as predictor:
        predictor = getattr(predictor, "inner", predictor)
        predictor.warm_up(feeds, limit)
        yield predictor


@pytest.mark.parametrize("exporter", exported.EXPORTERS)
@pytest.mark.parametrize("name", [name for name in exported.NETWORKS if name.endswith("tiny")])
def test_an_exported_transformer_is_one_launch_and_one_wait(name, exporter, gpu, tmp_path):
    feeds = exported.inputs(name, 9, tokens=16)
    model = ir.from_proto(exported.model(name, exporter))
    with warm(model, feeds, 10, tmp_path) as predictor, gpu.counting() as counts:
        outputs = predictor.run(feeds)
    assert len(outputs[exported.NETWORKS[name].output]) == 9
    assert counts.launches == counts.replays.total() == counts.waits.total() == 1
    assert counts.copies["pinned to device"] == len(feeds)
    assert not counts.allocations
    assert not [kind for kind in counts.copies if "pageable" in kind]


@pytest.mark.parametrize(
    "body",
    [
        "s = Size(x) f = Cast<to=1>(s) r = Sqrt(f) y = Div(x, r)",
        "s = Shape(x) f = Cast<to=1>(s) t = ReduceSum(x) y = Mul(f, t)",
        "s = Shape(x) y = Cast<to=1>(s)",
    ],
)
def test_arithmetic_on_shapes_does_not_stop_a_recording(body, tmp_path):
    model = model_of(f"(float[n, 8] x) => (float[] y) {{ {body} }}")
    with warm(model, {"x": normal(2, 8)}, 1, tmp_path) as predictor:
        assert predictor.recorded_shapes == [{"x": (2, 8)}]


NONZERO = (
    "(float[n] x) => (int64[1, ?] y) { z = Constant<value_float=0.0>() g = Greater(x, z) y = NonZero(g) }"
)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            "(float[n] x) => (float[n] y) { r = Relu(x) a = Atan(r) y = Neg(a) }",
            "node 'a_node' runs on the CPU",
        ),
        (NONZERO, "NonZero 'y_node' is not known"),
        ("(float[n] x) => (float[n] y) { r = RandomNormalLike(x) y = Add(x, r) }", "RandomNormalLike"),
        (
            "(float[n] x) => (float[?] y) { k = ArgMax(x) e = Abs(k) y = Tile(x, e) }",
            "Tile 'y_node' takes a size from the request's values",
        ),
    ],
)
def test_work_that_values_or_chance_decide_is_never_captured(text, cause, gpu, tmp_path):
    with gpu.counting() as counts, warm(model_of(text), {"x": normal(4)}, 1, tmp_path) as predictor:
        for _ in range(4):
            predictor.run({"x": normal(4)})
        (note,) = predictor.execution().notes
    assert not counts.captures
    assert cause in note


def test_a_capture_that_reads_back_to_the_host_is_thrown_away(gpu, tmp_path):
    """The second line of defence: here the plan does not name the obstacle."""
    ir.save(model_of(NONZERO), tmp_path / "model.onnx")
    with closing(open_device("cuda:0").load(Graph(tmp_path / "model.onnx", PLAN))) as predictor:
        with gpu.counting() as counts:
            predictor.warm_up({"x": normal(4)}, 1)
        assert counts.captures
        assert not counts.replays
        assert predictor.recorded_shapes == []


def test_recording_a_larger_shape_frees_nothing_that_earlier_graphs_use(gpu, tmp_path):
    model = ir.from_proto(exported.model("distilbert_tiny", "dynamo"))
    with warm(model, exported.inputs("distilbert_tiny", 1, tokens=8), 1, tmp_path) as predictor:
        for rows, tokens in [(2, 16), (40, 128), (1, 8), (2, 16)]:
            for _ in range(2):
                predictor.run(exported.inputs("distilbert_tiny", rows, tokens))
        assert (predictor.batches, predictor.replays) == (9, 6)


def test_a_load_holds_up_no_run_and_only_delays_a_recording(tmp_path):
    with warm(model_of(LINEAR, w=normal(8, 4)), {"x": normal(1, 3, 8)}, 4, tmp_path) as predictor:
        with LOADING:  # a predictor runs on a thread of its own, so this is as another thread's load
            for length in (3, 5, 5, 5):
                assert predictor.run({"x": normal(2, length, 8)})["y"].shape == (2, length, 4)
        assert {"x": (2, 5, 8)} not in predictor.recorded_shapes
        predictor.run({"x": normal(2, 5, 8)})
        assert {"x": (2, 5, 8)} in predictor.recorded_shapes


def test_loads_captures_and_traffic_at_once_spoil_nothing(tmp_path):
    model, failures = model_of(LINEAR, w=normal(8, 4)), []

    def work(place):
        try:
            for turn in range(4):
                with warm(model, {"x": normal(1, 3, 8)}, 4, tmp_path / f"{place}-{turn}") as predictor:
                    assert len(predictor.recorded_shapes) == 4
                    for length in [*range(4, 20)] * 2:
                        predictor.run({"x": normal(2, length, 8)})
        except BaseException as error:
            failures.append(error)

    threads = [threading.Thread(target=work, args=(place,)) for place in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert failures == []


@pytest.mark.parametrize("exporter", exported.EXPORTERS)
def test_resnet50_in_fp16_has_its_channels_last_and_its_biases_inside_the_convolutions(
    exporter, gpu, tmp_path
):
    model = prepare(ir.from_proto(exported.model("resnet50", exporter)))
    model = lower(model, [node.name for node in model.graph], HALVES["fp16"])
    feeds = exported.inputs("resnet50", 1)
    with warm(model, feeds, 1, tmp_path, "fp16") as predictor, gpu.counting() as counts:
        predictor.run(feeds)
    assert counts.launches == 1
    assert counts.kernels_named("cudnnBackendExecute") == 53
    assert counts.kernels_named("cudnnAddTensor") == 0
    assert counts.kernels_named("ranspose") <= 4
