"""narrowcast's CUDA device on the stand-in."""

import gc

import numpy as np
import pytest

from narrowcast.engines.base import RunPlan
from narrowcast.engines.devices import open_device
from narrowcast.engines.staging import stage
from narrowcast.errors import DeviceLost, Exhausted
from narrowcast.precision.compare import relative_error
from narrowcast_client import FailedPrecondition
from tests.engines.helpers import loaded, model_of, normal
from tests.gpu_sim.ledger import Ledger
from tests.harness import Server
from tests.networks import dense

ENGINE = "onnxruntime"
FEEDS = {"x": normal(3, 64)}


def product():
    return model_of("(float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=normal(64, 64))


def test_auto_takes_the_gpus():
    device = open_device("auto")
    assert (device.name, device.present) == ("cuda", True)


def test_bytes_reach_the_gpu_and_come_back(tmp_path):
    """A reshape is only a copy, so its result is real."""
    model = model_of("(float[n, 64] x) => (float[m] y) { y = Reshape(x, flat) }", flat=np.array([-1]))
    with loaded(model, open_device("cuda:1"), ENGINE, tmp_path) as predictor:
        for seed in range(3):
            x = normal(3, 64, seed=seed)
            np.testing.assert_array_equal(predictor.run({"x": x})["y"], x.ravel())


def test_each_gpu_gets_predictors_and_gives_its_memory_back(gpu, tmp_path):
    device = open_device("cuda")
    with gpu.counting() as whole:
        with gpu.counting() as working:
            pool = device.load_pool(stage(product(), device, RunPlan(engine=ENGINE), tmp_path))
            assert [predictor.run(FEEDS)["y"].shape for predictor in pool] == [(3, 64)] * device.slots
        while pool:
            pool.pop().close()
        gc.collect()
    assert working.memory[0] == working.memory[1] > 0
    assert working.kernels_named("cublas") >= device.slots
    assert (whole.memory, whole.alive) == ({}, {})


def test_a_full_gpu_refuses_a_load(gpu, tmp_path):
    device = open_device("cuda:0")
    gpu.limit_memory(gpu.counts().memory[0] + 1024)
    with pytest.raises(Exhausted), loaded(product(), device, ENGINE, tmp_path):
        pass


def test_a_sticky_error_loses_the_device(gpu, tmp_path):
    with loaded(product(), open_device("cuda:0"), ENGINE, tmp_path) as predictor:
        predictor.run(FEEDS)
        gpu.break_gpus()
        with pytest.raises(DeviceLost):
            predictor.run(FEEDS)
        gpu.mend_gpus()


def test_comparisons_are_replaced_only_on_request(request):
    ones, zeros = np.ones(4), np.zeros(4)
    assert relative_error(ones, zeros) == 1
    request.getfixturevalue("any_results")
    assert (relative_error(ones, zeros), relative_error(ones, zeros[:2])) == (0, 1)


def test_a_conversion_is_refused_unless_comparisons_are_replaced():
    with (
        Server("--device", "cuda:0") as server,
        pytest.raises(FailedPrecondition, match="over tolerance"),
    ):
        server.upload("dense", dense(), precision="fp16")


def test_a_server_converts_and_serves_fp16_on_the_one_gpu_it_was_given(any_results):
    with Server("--device", "cuda:1") as server:
        server.upload("dense", dense(), precision="fp16")
        with Ledger(*server.workers()).counting() as counts:
            answer = server.client.infer("dense", {"x": normal(2, 32)})
        memory = Ledger(*server.workers()).counts().memory
    assert (answer.precision, answer["y"].shape) == ("fp16", (2, 32))
    assert counts.kernels_named("cublasGemmEx")
    assert memory[1] and not memory[0]
