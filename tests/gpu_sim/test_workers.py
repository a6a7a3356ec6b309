"""The CUDA device in a worker."""

from contextlib import closing
from pathlib import Path

import numpy as np

from narrowcast.engines.base import RunPlan
from narrowcast.engines.devices import open_device
from narrowcast.engines.staging import stage
from narrowcast.settings import Settings
from narrowcast.workers import blocks
from narrowcast.workers.remote import RemoteDevice
from narrowcast.workers.supervisor import Supervisor
from tests.engines.helpers import model_of, normal
from tests.gpu_sim.ledger import Ledger
from tests.harness import Server
from tests.networks import dense
from tests.programs import wait_until


def test_shared_blocks_are_pinned_once_and_inputs_fetched_from_where_they_lie(tmp_path, monkeypatch):
    model, size = model_of("(uint8[n, k] x) => (uint8[n, k] y) { y = Identity(x) }"), 1 << 20
    graph = stage(model, open_device("cuda:0"), RunPlan(engine="onnxruntime"), tmp_path)
    with closing(Supervisor(Settings())) as supervisor:
        device = RemoteDevice(supervisor, "cuda:0")
        predictor, gpu = device.load(graph), Ledger(device.shared.worker.pid)
        predictor.warm_up({"x": np.zeros((1, size), np.uint8)}, 4)
        for turn in range(3):
            parts = [{"x": supervisor.inputs.offer(size).reshape(1, size)} for _ in range(3)]
            for index in range(3):
                parts[index]["x"][:] = turn + index
            with gpu.counting() as counts:
                assert predictor.run_batch(parts)["y"][:, -1].tolist() == [turn, turn + 1, turn + 2]
            assert counts.copies["pinned to device"] == 3
            del parts
        assert gpu.counts().allocations["registered"] == 3
        monkeypatch.setattr(blocks, "_KEPT_SECONDS", 0)
        wait_until(lambda: gpu.counts().frees["registered"] == 3)


def test_a_sticky_error_restarts_the_worker_and_fails_nothing(any_results):
    with Server("--device", "cuda:0") as server:
        server.upload("dense", dense())
        server.client.infer("dense", [normal(2, 32)])
        assert server.metric("graph_replays_total", model="dense", precision="fp32") == 1
        assert "libcuda" not in Path(f"/proc/{server.process.pid}/maps").read_text()

        (worker,) = server.workers()
        Ledger(worker).break_gpus()
        for _ in range(2):
            assert server.client.infer("dense", [normal(2, 32)])["y"].shape == (2, 32)
        assert server.client.ready() and worker not in server.workers()
        assert server.metric("graph_replays_total", model="dense") == 2  # the new worker has recorded again
        assert server.metric("worker_deaths_total", cause="device_lost") == 1
        assert server.metric("worker_failures_total") == 0
