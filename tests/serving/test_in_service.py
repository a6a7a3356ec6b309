"""What protects a lowered variant after its check: the fp32 twin, replays and demotion."""

import numpy as np
import pytest

from narrowcast_client import InvalidArgument
from tests.harness import Server
from tests.networks import dense, matrix, network, normal, relative
from tests.programs import wait_until


def variant(server, name):
    return server.client.report(name)["variants"][0]


def test_a_non_finite_output_is_answered_from_fp32():
    # Large inputs overflow fp16 inside the graph, whether the hardware computes in it or only stores it.
    model = network(
        "(float[n, 32] x) => (float[n, 32] y) { y = MatMul(x, w) }", w=np.full((32, 32), 1e4, np.float32)
    )
    with Server("--replay-share", 0) as server:
        samples = {"x": normal(64, 32) / 100}
        server.upload("m", model, precision="fp16", samples=samples, keep_io_types=False)
        assert server.client.infer("m", [samples["x"][:1].astype(np.float16)]).precision == "fp16"
        assert server.metric("twin_weight_bytes", model="m") == 0

        assert server.client.infer("m", [np.ones((1, 32), np.float16)]).precision == "fp32"
        assert server.metric("fallbacks_total", model="m", precision="fp16", reason="non_finite_output") == 1
        assert (
            server.metric("twin_weight_bytes", model="m") == variant(server, "m")["twin_bytes"] == 32 * 32 * 4
        )
        assert server.metric("weight_bytes", model="m") == 32 * 32 * 2


def test_nan_is_not_lost_in_a_lowered_variant(server):
    model = network("(float[n, 32] x) => (float[n, 32] y) { h = MatMul(x, w) y = Relu(h) }", w=matrix(32, 32))
    server.upload("nan", model, precision=["bf16", "fp32"])
    x = normal(2, 32)
    x[0, 0] = np.nan
    answer = server.client.infer("nan", [x])
    assert answer.precision == "fp32"
    np.testing.assert_array_equal(answer["y"], server.client.infer("nan:fp32", [x])["y"])


def test_a_request_that_fails_in_the_engine_gets_no_other_callers_answer():
    body = "{ n = Shape<start=1, end=2>(x) p = Slice(table, zero, n) h = MatMul(x, w) y = Add(h, p) }"
    model = network(
        f"(float[b, n, 32] x) => (float[b, n, 32] y) {body}",
        w=matrix(32, 32),
        table=normal(16, 32),
        zero=np.array([0]),
    )
    with Server("--threads", 1) as server:
        server.upload("m", model, precision="bf16", samples={"x": normal(32, 8, 32)})
        for seed in range(3):
            x = normal(1, 8, 32, seed=seed)
            answer = server.client.infer("m", [x])
            assert answer.precision == "bf16"
            assert relative(answer["y"], x @ matrix(32, 32) + normal(16, 32)[:8]) < 0.02
            with pytest.raises(InvalidArgument, match=r"'x' \[1, 17, 32\]"):
                server.client.infer("m", [normal(1, 17, 32)])


def test_a_variant_that_holds_is_measured_and_left_alone(server):
    server.upload("steady", dense(), precision="int8")
    for seed in range(200):
        assert server.client.infer("steady", [normal(1, 32, seed=seed)]).precision == "int8"
    wait_until(lambda: server.metric("replays_total", model="steady") >= 3)
    assert 0 < server.metric("live_error", model="steady") < 0.05
    assert server.metric("replays_total", model="steady") < 40
    assert server.metric("requests_total", model="steady") == 200
    assert not variant(server, "steady")["demoted"]


@pytest.fixture
def drifting():
    """Channels 0 and 1 cancel. Live traffic is loud in both, so int8 rounds all the rest away."""
    weights = matrix(32, 32)
    weights[0] = -weights[1]

    def live(seed):
        x = normal(1, 32, seed=seed)
        x[0, :2] = 1234.5678
        return x

    return network("(float[n, 32] x) => (float[n, 32] y) { y = MatMul(x, w) }", w=weights), weights, live


def test_drift_demotes_until_promote_and_no_input_reaches_the_disk(drifting, tmp_path):
    model, weights, live = drifting
    with Server(
        "--memory-budget", "2KiB", store=tmp_path
    ) as server:  # no room for the twin, which loads anyway
        server.upload("m", model, precision="int8")
        assert relative(server.client.infer("m", [live(0)])["y"], live(0) @ weights) > 0.05
        seeds = iter(range(10_000))
        wait_until(lambda: server.client.infer("m", [live(next(seeds))]).precision == "fp32")
        assert relative(server.client.infer("m", [live(1)])["y"], live(1) @ weights) < 1e-3
        assert server.metric("demoted", model="m", precision="int8") == 1
        assert server.metric("live_error", model="m", precision="int8") > 0.05
        assert "DEMOTED" in server.run("models").stdout
        wait_until(lambda: b"1:int8" in (tmp_path / "routing/m").read_bytes())  # written in the background
    assert not any(
        live(0)[0, 0].tobytes() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()
    )

    with Server(store=tmp_path) as server:
        assert server.client.infer("m", [normal(1, 32)]).precision == "fp32"
        server.client.promote("m")
        assert server.client.infer("m", [normal(1, 32)]).precision == "int8"
        assert server.metric("demoted", model="m") == 0


def test_bench_does_not_count_as_drift(server, drifting, tmp_path):
    model, _, live = drifting
    server.upload("benched", model, precision="int8")
    np.save(tmp_path / "x.npy", live(0))
    assert "int8" in server.run("bench", "benched", "--inputs", tmp_path / "x.npy", "--seconds", 0.3).stdout
    assert (
        server.metric("requests_total", model="benched")
        > 0
        == server.metric("replays_total", model="benched")
    )


def test_one_odd_request_does_not_demote(server, drifting):
    model, _, live = drifting
    server.upload("odd", model, precision="int8")
    server.client.infer("odd", [live(0)])
    wait_until(lambda: server.metric("replays_total", model="odd") == 1)
    seeds = iter(range(1, 100_000))

    def replayed_enough():
        for _ in range(100):
            assert server.client.infer("odd", [normal(1, 32, seed=next(seeds))]).precision == "int8"
        return server.metric("replays_total", model="odd") > 25

    wait_until(replayed_enough)
