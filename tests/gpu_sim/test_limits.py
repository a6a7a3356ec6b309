"""The cap on a GPU's memory, and a GPU that dies."""

from contextlib import ExitStack, closing

import numpy as np
import onnx_ir as ir
import pytest

from narrowcast.engines.base import RunPlan
from narrowcast.engines.devices import open_device
from narrowcast.engines.staging import stage
from narrowcast.errors import DeviceLost
from narrowcast_client import ClientError
from tests.engines.helpers import loaded, model_of, normal
from tests.gpu_sim.ledger import Ledger
from tests.harness import Server

pytestmark = pytest.mark.usefixtures("any_results")
MIB = 1 << 20
# Its scores take 4 k^2 bytes a row, as attention's do.
SQUARE = """(float[n, k, 8] x) => (float[n, k, 8] y) {
    h = MatMul(x, w) t = Transpose<perm=[0, 2, 1]>(h) s = MatMul(h, t) p = Softmax(s) y = MatMul(p, h) }"""


def square():
    return model_of(SQUARE, w=normal(8, 8))


def test_rising_lengths_fit_under_a_cap_for_as_long_as_each_would_alone():
    with Server("--device", "cuda:0", "--gpu-memory", "2GiB") as server:
        server.upload("square", ir.to_proto(square()))
        for length in range(2000, 12_001, 500):  # the last needs 1.1 GiB, and all together 10
            server.client.infer("square", {"x": np.ones((1, length, 8), np.float32)})
            assert Ledger(*server.workers()).counts().memory[0] <= 2048 * MIB
        with pytest.raises(ClientError) as caught:
            server.client.infer("square", {"x": np.ones((1, 20_000, 8), np.float32)})
        assert caught.value.code == "RESOURCE_EXHAUSTED"
        server.upload("another", ir.to_proto(square()))
        server.client.infer("another", {"x": np.ones((1, 12_000, 8), np.float32)})


def test_graphs_take_only_the_share_of_a_cap_that_they_need(gpu, tmp_path):
    cuda = open_device("cuda:1", gpu_memory=8192 * MIB)  # a process can cap each GPU once
    graph = stage(square(), cuda, RunPlan(engine="onnxruntime"), tmp_path)
    with ExitStack() as stack:
        pool = [stack.enter_context(closing(one)) for _ in range(8) for one in cuda.load_pool(graph)]
        for predictor in pool:
            predictor.warm_up({"x": normal(1, 64, 8)}, batch_limit=8)
        assert [len(predictor.recorded_shapes) for predictor in pool] == [8] * 16

        for length in (3000, 3000, 9000, 9000, 64):  # the arena doubles for 69 MiB, but not for 618
            pool[0].run({"x": normal(1, length, 8)})
        assert {shape["x"][1] for shape in pool[0].recorded_shapes} == {64, 3000}
        assert gpu.counts().memory[1] <= 8192 * MIB


@pytest.mark.parametrize("labels", ["float", "string"], ids=["on a stream", "plain"])
def test_a_sticky_error_that_cublas_meets_first_is_not_the_callers_fault(labels, gpu, tmp_path):
    body = "{ y = MatMul(x, w) t = Identity(s) }"
    text = f"(float[n, 8] x, {labels}[n] s) => (float[n, 8] y, {labels}[n] t) {body}"
    feeds = {"x": normal(1, 8), "s": np.array(["a"], object) if labels == "string" else normal(1)}
    with loaded(model_of(text, w=normal(8, 8)), open_device("cuda:0"), "onnxruntime", tmp_path) as predictor:
        predictor.run(feeds)
        gpu.break_gpus(at="cublas")
        with pytest.raises(DeviceLost):
            predictor.run(feeds)
        gpu.mend_gpus()
