"""What the server and its workers hold, share and leave behind."""

import gc
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from narrowcast.engines.base import Graph, RunPlan
from narrowcast.settings import Settings
from narrowcast.workers import blocks
from narrowcast.workers.blocks import Blocks, block_of
from narrowcast.workers.remote import Interrupted, RemoteDevice
from narrowcast.workers.supervisor import Supervisor
from tests.networks import dense, heavy, network, normal
from tests.programs import wait_until
from tests.workers.fragile_device import HOLD_THE_LOCK
from tests.workers.support import FragileServer, is_running


def maps(pid):
    return Path(f"/proc/{pid}/maps").read_text()


def test_the_server_holds_no_runtime_and_shares_only_nameless_memory(server):
    server.upload("wide-rows", dense(width=256))
    server.client.infer("wide-rows", [normal(512, 256)])
    assert "onnxruntime" not in maps(server.process.pid)
    (worker,) = server.workers()
    assert "onnxruntime" in maps(worker)
    for pid in (server.process.pid, worker):
        assert "/memfd:narrowcast" in maps(pid) and "/dev/shm" not in maps(pid)
    assert re.search(r" r--s .*/memfd:narrowcast", maps(worker)), "inputs are read-only there"


def test_no_process_may_dump_core(server):
    with ThreadPoolExecutor() as pool:
        upload = pool.submit(server.upload, "undumped", dense(seed=5), precision="fp16")
        job = server.signal_job(signal.SIGCONT)
        for pid in (job, server.process.pid, *server.workers()):
            assert re.search(r"Max core file size +0 +0 ", Path(f"/proc/{pid}/limits").read_text())
        upload.result()


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_even_a_stuck_worker_ends_with_the_server(tmp_path, ending):
    with FragileServer(tmp_path, "--drain-timeout", 0.5) as server:
        call, worker = server.started("double", HOLD_THE_LOCK)
        server.process.send_signal(ending)
        assert server.process.wait(30) == (0 if ending == signal.SIGTERM else -ending)
        wait_until(lambda: not is_running(worker))
        assert call.exception()


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A predictor in a worker, with a large input and a small one, and the pool of its inputs."""
    path = tmp_path_factory.mktemp("pair") / "model.onnx"
    text = "(float[n, k] a, int64[n] b) => (float[n, k] c, int64[n] d) { c = Neg(a) d = Neg(b) }"
    path.write_bytes(network(text).SerializeToString())
    with closing(Supervisor(Settings())) as supervisor:
        yield RemoteDevice(supervisor, "cpu").load(Graph(path, RunPlan(engine="onnxruntime"))), supervisor


def test_answers_of_any_size_outlast_later_batches(pair):
    predictor, supervisor = pair
    random, kept = np.random.default_rng(0), []
    for turn in range(120):
        width, parts = random.choice([0, 1, 3000, 8192, 8193, 50_000, 300_000]), []
        for _ in range(random.integers(1, 4)):
            a = normal(rows := random.integers(1, 3), width, seed=random.integers(1 << 30))
            if turn % 3 == 0:
                a, values = supervisor.inputs.offer(a.nbytes + 4)[4:].view(np.float32).reshape(a.shape), a
                a[...] = values
            parts.append(
                {"a": np.asfortranarray(a) if turn % 5 == 0 else a, "b": random.integers(0, 99, rows)}
            )
        answers = predictor.run_each(parts)
        if turn % 2:  # the others give their blocks back
            kept += [(-part["a"], -part["b"], answer) for part, answer in zip(parts, answers, strict=True)]
    for c, d, answer in kept:
        np.testing.assert_array_equal(answer["c"], c, strict=True)
        np.testing.assert_array_equal(answer["d"], d, strict=True)


def test_idle_blocks_are_given_back_on_both_sides(pair, monkeypatch):
    predictor, supervisor = pair
    predictor.run({"a": normal(1, 100_000), "b": np.zeros(1, np.int64)})
    (worker,) = supervisor._workers
    assert "/memfd:narrowcast" in maps(worker.pid)
    gc.collect()
    monkeypatch.setattr(blocks, "_KEPT_SECONDS", 0)
    wait_until(lambda: "/memfd:narrowcast" not in maps(worker.pid) + maps("self"))


def test_a_block_is_lent_again_only_once_no_view_of_it_lives():
    pool = Blocks(writable=False)
    lent = pool.offer(100_000)
    number, view = block_of(lent).number, np.frombuffer(lent.data[8:24], np.float32)[1:]
    del lent
    other = pool.offer(100_000)
    assert block_of(view).number == number != block_of(other).number
    del view
    assert block_of(pool.offer(70_000)).number == number


def test_past_its_limit_a_pool_offers_ordinary_memory():
    pool = Blocks(writable=False)
    held = [pool.offer(256 << 20) for _ in range(5)]
    assert [block_of(array) is not None for array in held] == [True] * 4 + [False]


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
def test_each_engine_gives_up_a_cancelled_run_and_takes_the_next(engine, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(heavy(layers=600).SerializeToString())
    with closing(Supervisor(Settings(threads=1))) as supervisor, ThreadPoolExecutor(1) as thread:
        device = RemoteDevice(supervisor, "cpu")
        predictor, worker = device.load(Graph(path, RunPlan(engine=engine))), device.shared.worker
        expected = predictor.run(small := {"h0": normal(1, 2, 512)})["h600"]
        run = thread.submit(predictor.run, {"h0": normal(1, 10_000, 512)})  # 3 TFLOP
        wait_until(lambda: predictor.cancel() or run.done())
        assert isinstance(run.exception(), Interrupted)
        np.testing.assert_array_equal(predictor.run(small)["h600"], expected)
        assert device.shared.worker is worker


def test_the_answer_to_a_run_that_was_left_unfinished_goes_to_nobody(pair):
    predictor, _ = pair
    predictor.begin({"a": normal(1, 2), "b": np.array([1])}, 30)
    for value in (2, 3):
        assert predictor.run({"a": normal(1, 2), "b": np.array([value])})["d"] == -value
