"""What a conversion's process may use."""

from contextlib import suppress
from pathlib import Path

import onnx
import pytest

from narrowcast.engines.cores import usable_cores
from narrowcast.precision.recipe import Recipe
from narrowcast.registry import jobs
from narrowcast.registry.build import Order
from narrowcast.settings import Settings
from tests.networks import dense


@pytest.mark.skipif(
    usable_cores() == 1 or not Path("/proc/self/task").exists(), reason="needs Linux and two cores"
)
def test_a_conversion_keeps_to_the_servers_threads(tmp_path, monkeypatch):
    children, counts = [], set()

    class Watched(jobs._Child):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            children.append(self.process.pid)

    def count_threads():
        with suppress(IndexError):
            counts.add(len(list(Path(f"/proc/{children[0]}/task").iterdir())))
        return False

    monkeypatch.setattr(jobs, "_Child", Watched)
    monkeypatch.setattr(jobs, "_POLL", 0.002)
    onnx.save(dense(width=256), tmp_path / "model.onnx")
    order = Order(
        model=tmp_path / "model.onnx",
        samples=None,
        recipe=Recipe(),
        precisions=("fp16",),
        folder=tmp_path / "out",
        device="cpu",
        threads=1,
        gpu_memory=None,
    )
    runner = jobs.Jobs(Settings(threads=1))
    try:
        assert runner.run(order, jobs.Watcher(gone=count_threads))["fp16"].build
    finally:
        runner.stop()
    assert max(counts) == 2  # the one that works, and the one that waits for the server's end
