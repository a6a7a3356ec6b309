"""CUDA: what can be checked on any machine, then what needs a GPU."""

from contextlib import closing

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from benchmarks import exported
from benchmarks.generated import resnet50, resnet50_inputs
from narrowcast.engines.base import Graph, RunPlan
from narrowcast.engines.cuda.device import CudaDevice
from narrowcast.engines.cuda.driver import Gpu
from narrowcast.engines.cuda.kernels import has_kernel
from narrowcast.engines.cuda.sessions import Sessions
from narrowcast.engines.devices import open_device
from narrowcast.engines.guarded import guarded
from narrowcast.engines.ort import reference
from narrowcast.engines.staging import stage
from narrowcast.errors import Refused
from narrowcast.precision.offline import convert
from narrowcast_client import ClientError
from tests.engines.helpers import device_or_skip, loaded, model_of, normal
from tests.harness import Server, narrowcast

ABSENT = CudaDevice("cuda", [])
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def test_serving_on_cuda_without_a_gpu_exits_with_the_cause(tmp_path):
    result = narrowcast(
        "serve",
        "--device",
        "cuda",
        "--store",
        tmp_path,
        "--grpc-port",
        0,
        "--http-port",
        0,
        "--metrics-port",
        0,
        env=NO_GPU,
    )
    assert result.returncode == 1
    assert "NVIDIA driver" in result.stderr
    assert "Traceback" not in result.stderr


def test_auto_says_which_device_it_took_and_why():
    with Server("--device", "auto", env=NO_GPU) as server:
        assert server.wait_for(r"device: cpu.*NVIDIA driver", timeout=1)


def test_a_provider_that_cannot_start_never_becomes_the_cpu():
    with pytest.raises(Refused, match=r"onnxruntime (cannot load|could not start)"):
        CudaDevice("cuda", [Gpu(999, "no such GPU", 9, "")]).prove()


def test_an_absent_device_converts_but_never_loads(tmp_path):
    assert not open_device("cuda:999", offline=True).present
    with pytest.raises(Refused, match="cuda:999 cannot be used"):
        open_device("cuda:999")
    with pytest.raises(Refused, match="not present"):
        ABSENT.load(Graph(tmp_path, RunPlan(engine="onnxruntime")))
    with pytest.raises(Refused, match="needs TensorRT"):
        ABSENT.engines("int8")


@pytest.mark.parametrize(
    ("op", "dtype", "opset", "exists"),
    [
        ("Conv", "float16", 11, True),
        ("Conv", "bfloat16", 21, False),
        ("Conv", "bfloat16", 22, True),
        ("BatchNormalization", "bfloat16", 22, False),
        ("MaxPool", "float", 21, True),
        ("MaxPool", "float", 22, False),
        ("Det", "float", 22, False),
    ],
)
def test_the_kernel_table(op, dtype, opset, exists):
    assert has_kernel(op, dtype, opset) is exists


@pytest.mark.parametrize(("precision", "kind"), [("fp16", "float16"), ("bf16", "bfloat16")])
def test_resnet50_for_cuda_has_every_convolution_lowered_and_a_kernel_for_each_node(
    precision, kind, tmp_path
):
    onnx.save(resnet50(width=8, side=32), tmp_path / "in.onnx")
    np.savez(tmp_path / "samples.npz", **resnet50_inputs(16, side=32))
    convert(
        tmp_path / "in.onnx",
        tmp_path / "out.onnx",
        precision=precision,
        device="cuda",
        samples=tmp_path / "samples.npz",
    )
    model = ir.from_proto(
        onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "out.onnx"), strict_mode=True)
    )
    typed = [(node.op_type, node.inputs[0].dtype.name.lower()) for node in model.graph if node.inputs]
    assert typed.count(("Conv", kind)) == 53
    assert [pair for pair in typed if not has_kernel(*pair, model.opset_imports[""])] == []


@pytest.mark.parametrize(
    "attributes",
    [
        "kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]",
        "kernel_shape=[2, 3], strides=[3, 1], pads=[0, 2, 1, 0]",
        "kernel_shape=[3, 1], dilations=[2, 1]",
    ],
)
def test_a_max_pool_spelled_out_gives_the_same_answers(attributes, tmp_path):
    text = f"(float[n, 2, h, w] x) => (float[n, 2, ?, ?] y) {{ y = MaxPool<{attributes}>(x) }}"
    model = model_of(text, opset=22)
    ir.save(model, tmp_path / "in.onnx")
    staged = stage(model, ABSENT, RunPlan(engine="onnxruntime"), tmp_path).path
    assert "MaxPool" not in {node.op_type for node in ir.load(staged).graph}
    with closing(reference(tmp_path / "in.onnx")) as before, closing(reference(staged)) as after:
        for shape in [(1, 2, 8, 8), (2, 2, 7, 9)]:
            feeds = {"x": normal(*shape) - 2}
            np.testing.assert_array_equal(after.run(feeds)["y"], before.run(feeds)["y"], strict=True)


@pytest.mark.parametrize("exporter", exported.EXPORTERS)
@pytest.mark.parametrize("name", ["bert_tiny", "vit_tiny", "roberta_tiny"])
def test_carrying_sizes_to_the_gpu_changes_no_answer(name, exporter, tmp_path):
    model = ir.from_proto(exported.model(name, exporter))
    ir.save(model, tmp_path / "in.onnx")
    staged = stage(model, ABSENT, RunPlan(engine="onnxruntime"), tmp_path)
    assert not staged.plan.replay_obstacle
    assert any("/carried/" in node.name for node in ir.load(staged.path).graph) or not staged.plan.guards
    with closing(reference(tmp_path / "in.onnx")) as before, closing(reference(staged.path)) as after:
        for rows, tokens in [(1, 1), (3, 17)]:
            feeds = exported.inputs(name, rows, tokens)
            np.testing.assert_equal(guarded(after, staged.plan).run(feeds), before.run(feeds))


@pytest.mark.parametrize(
    "body",
    [
        "s = Size(x) f = Cast<to=1>(s) r = Reciprocal(f) t = ReduceSum(x) y = Add(t, r)",
        "s = Shape(x) f = Cast<to=1>(s) t = ReduceSum(x) y = Add(f, t)",
        "s = Shape(x) n = Neg(s) y = Cast<to=1>(n)",
    ],
)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_numbers_made_from_shapes_keep_their_values(body, device, tmp_path):
    model = model_of(f"(float[n, 8] x) => (float[] y) {{ {body} }}")
    ir.save(model, tmp_path / "in.onnx")
    staged = stage(model, ABSENT, RunPlan(engine="onnxruntime"), tmp_path)
    assert "Range" in {node.op_type for node in ir.load(staged.path).graph}
    after = device_or_skip(device).load(staged) if device == "cuda" else reference(staged.path)
    with closing(reference(tmp_path / "in.onnx")) as before, closing(after):
        after.warm_up({"x": normal(2, 8)}, batch_limit=1)
        for rows in (2, 0, 5, 5, 5):
            feeds = {"x": normal(rows, 8)}
            np.testing.assert_allclose(after.run(feeds)["y"], before.run(feeds)["y"], atol=1e-5, strict=True)


def test_gpu_never_replays_a_shape_that_values_decide(tmp_path):
    body = "{ z = Constant<value_float=0.0>() g = Greater(x, z) y = NonZero(g) }"
    model = model_of(f"(float[n] x) => (int64[1, ?] y) {body}")
    with loaded(model, device_or_skip("cuda"), "onnxruntime", tmp_path) as predictor:
        predictor.warm_up({"x": normal(16)}, batch_limit=1)
        for seed in range(6):
            x = normal(16, seed=seed)
            np.testing.assert_array_equal(predictor.run({"x": x})["y"], np.nonzero(x > 0))


@pytest.mark.parametrize(
    ("attributes", "weights"),
    [
        ("pads=[1, 1, 1, 1], strides=[2, 1]", (16, 8, 3, 3)),
        ("pads=[2, 0, 2, 0], dilations=[2, 1], group=8", (8, 1, 3, 1)),
        ("group=2", (6, 4, 1, 1)),
        ("pads=[0, 0, 1, 1]", (5, 8, 2, 2)),
        ('auto_pad="SAME_UPPER"', (8, 8, 2, 3)),
    ],
)
def test_gpu_convolutions_in_fp16_hold_at_every_size(attributes, weights, tmp_path):
    body = f"c = Conv<{attributes}>(x, k, b) y = Relu(c)"
    text = f"(float16[n, 8, h, w] x) => (float16[n, ?, ?, ?] y) {{ {body} }}"
    model = model_of(text, k=normal(*weights, dtype=np.float16), b=normal(weights[0], dtype=np.float16))
    ir.save(model, tmp_path / "in.onnx")
    with (
        loaded(model, device_or_skip("cuda"), "onnxruntime", tmp_path, precision="fp16") as predictor,
        closing(reference(tmp_path / "in.onnx")) as before,
    ):
        predictor.warm_up({"x": normal(1, 8, 9, 9, dtype=np.float16)}, batch_limit=3)
        for seed, shape in enumerate([(2, 8, 9, 9), *[(1, 8, 5, 20)] * 3, (3, 8, 9, 9), (0, 8, 9, 9)]):
            feeds = {"x": normal(*shape, seed=seed, dtype=np.float16)}
            np.testing.assert_allclose(
                predictor.run(feeds)["y"], before.run(feeds)["y"], atol=0.05, strict=True
            )


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16"])
def test_tf32_is_on_only_when_asked_for(precision, tmp_path):
    ((_, options),) = Sessions(
        Graph(tmp_path, RunPlan(engine="onnxruntime", precision=precision)), 0
    ).providers()
    assert options["use_tf32"] == str(int(precision == "tf32"))


def test_gpu_names_the_nodes_that_ran_on_the_cpu(tmp_path):
    model = model_of("(float[n, 3, 3] x) => (float[n] y) { r = Relu(x) y = Det(r) }")
    with loaded(model, device_or_skip("cuda"), "onnxruntime", tmp_path) as predictor:
        predictor.warm_up({"x": normal(1, 3, 3)}, batch_limit=4)  # it cannot be captured, and runs without
        x = normal(3, 3, 3)
        np.testing.assert_allclose(predictor.run({"x": x})["y"], np.linalg.det(x.clip(0)), atol=1e-4)
        assert predictor.execution().cpu_nodes == ("y_node",)


def test_gpu_reads_a_shape_input_afresh_on_every_run(tmp_path):
    model = model_of("(float[6] x, int64[2] s) => (float[?, ?] y) { r = Relu(x) y = Reshape(r, s) }")
    with loaded(model, device_or_skip("cuda"), "onnxruntime", tmp_path) as predictor:
        predictor.warm_up({"x": normal(6), "s": np.array([2, 3])}, batch_limit=1)
        assert predictor.run({"x": normal(6), "s": np.array([3, 2])})["y"].shape == (3, 2)


def test_gpu_memory_is_capped_and_exported():
    device_or_skip("cuda")
    text = "(float[n, 1] x, float[1, m] z) => (float y) { o = MatMul(x, z) y = ReduceMax<keepdims=0>(o) }"

    def ones(size):
        return {"x": np.ones((size, 1), np.float32), "z": np.ones((1, size), np.float32)}

    with Server("--device", "cuda", "--gpu-memory", "512MiB") as server:
        server.upload("outer", ir.to_proto(model_of(text)))
        with pytest.raises(ClientError) as caught:
            server.client.infer("outer", ones(16384))
        assert caught.value.code == "RESOURCE_EXHAUSTED"
        assert server.client.infer("outer", ones(16))["y"] == 1
        assert any(sample.name.startswith("narrowcast_gpu_") and sample.value for sample in server.scrape())
