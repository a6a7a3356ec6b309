"""A request that ends its worker fails alone, and the server lives."""

import http.client
import json
import os
import signal

import numpy as np
import pytest
import tritonclient.grpc as triton

from narrowcast_client import FailedPrecondition, ResourceExhausted
from tests.harness import Server
from tests.networks import dense, network, normal, scaled, slow
from tests.programs import wait_until
from tests.wire import Wire, output, request
from tests.workers import fragile_device as fragile
from tests.workers.support import FragileServer, first, is_running, row


def steps(count):
    return {"x": np.zeros(1), "steps": np.array(count)}


def is_live(server):
    with triton.InferenceServerClient(server.grpc) as stock:
        return stock.is_server_live()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with FragileServer(tmp_path_factory.mktemp("fragile")) as running:
        yield running


@pytest.mark.parametrize(
    ("value", "code", "cause", "words"),
    [
        (fragile.SEGFAULT, "FAILED_PRECONDITION", "crash", "Segmentation fault"),
        (fragile.ABORT, "FAILED_PRECONDITION", "crash", "Aborted"),
        (fragile.EXIT, "FAILED_PRECONDITION", "crash", "exit status 3"),
        (fragile.LOSE_DEVICE, "FAILED_PRECONDITION", "device_lost", "the chip has failed"),
        (fragile.KILL, "RESOURCE_EXHAUSTED", "killed", "out of memory"),
    ],
)
def test_the_request_at_fault_fails_and_another_in_flight_is_answered(server, value, code, cause, words):
    server.upload(name := f"m{value}", scaled(5))
    with server.holding("double") as (bystander, _):
        failure = server.send(name, value).exception()
    assert (failure.code().name, words in failure.details()) == (code, True)
    assert first(bystander) == 2 * fragile.HOLD
    assert (server.answer(name, 1), server.answer("triple", 1), is_live(server)) == (5, 3, True)
    assert server.metric("worker_failures_total", model=name, cause=cause) == 1
    assert server.metric("worker_failures_total", model="double") == 0
    assert f"model '{name}' version 1, fp32 ended a worker" in server.output()

    own = server.worker_of(name)
    assert own != server.worker_of("double") == server.worker_of("triple")
    server.client.delete(name)
    wait_until(lambda: not is_running(own))


def test_a_batch_loses_only_its_bad_row_and_repeats_cost_no_worker(server):
    server.upload("batched", scaled(7))
    values = [1, 2, 3, fragile.SEGFAULT, 4, 5, 6]
    with server.holding("batched"):
        calls = [server.send("batched", value) for value in values]
        wait_until(lambda: server.metric("queue_depth", model="batched") == len(values))
    assert calls.pop(3).exception().code().name == "FAILED_PRECONDITION"
    assert list(map(first, calls)) == [7, 14, 21, 28, 35, 42]
    assert server.metric("worker_failures_total", model="batched") == 1

    own, shared = server.worker_of("batched"), server.worker_of("double")
    for _ in range(20):
        assert server.send("batched", fragile.SEGFAULT).exception().code().name == "FAILED_PRECONDITION"
    assert server.worker_of("batched") == own
    assert server.send("batched", fragile.ABORT).exception()  # a new crash stays in the model's own worker
    assert (server.worker_of("double"), server.answer("batched", 1)) == (shared, 7)


def test_fp32_answers_a_request_that_crashes_a_lowered_variant(server):
    server.upload("lowered", dense(width=4), precision="fp16")
    feeds = row(fragile.CRASH_BELOW_FP32)
    answer = server.client.infer("lowered", feeds)
    assert answer.precision == "fp32"
    np.testing.assert_array_equal(answer["y"], server.client.infer("lowered", feeds, "fp32")["y"])
    assert server.metric("worker_failures_total", model="lowered", precision="fp16") == 1


@pytest.mark.parametrize("value", [fragile.HANG, fragile.HOLD_THE_LOCK])
def test_a_run_that_ignores_its_cancellation_costs_its_worker(server, value):
    server.upload(name := f"m{value}", scaled(5))
    with server.holding("double") as (bystander, _):
        call, worker = server.started(name, value)
        call.cancel()
        wait_until(lambda: not is_running(worker))
    assert first(bystander) == 2 * fragile.HOLD
    assert server.answer(name, 1) == 5
    assert server.metric("worker_failures_total", model=name, cause="hang") == 1
    assert server.worker_of(name) != server.worker_of("double")


def test_a_late_answer_costs_no_restart(server):
    with server.holding("triple") as (call, worker):
        call.cancel()
        assert server.answer("double", 1) == 2
    assert server.answer("triple", 1) == 3
    assert server.worker_of("triple") == worker


def test_a_crash_from_outside_blames_nobody(server):
    with server.holding("triple") as (call, worker):
        os.kill(worker, signal.SIGSEGV)
        wait_until(lambda: not is_running(worker))
    assert first(call) == 3 * fragile.HOLD
    assert server.worker_of("triple") == server.worker_of("double")


def test_a_device_that_cannot_be_opened_again_fails_liveness_until_it_can(server):
    worker = server.worker_of("double")
    (server.signs / "unplugged").touch()
    os.kill(worker, signal.SIGKILL)
    wait_until(lambda: not is_live(server))
    failure = server.send("double", 1).exception()
    assert failure.code().name == "UNAVAILABLE" and "unplugged" in failure.details()
    (server.signs / "unplugged").unlink()
    wait_until(lambda: is_live(server))
    assert server.answer("double", 1) == 2


@pytest.fixture(scope="module")
def looping():
    with Server("--worker-memory", "600MB") as running:
        running.upload("slow", slow(), samples=[steps(1)])
        yield running


def runs_begun(server):
    return server.metric("queue_duration_seconds_count", model="slow")


def test_a_huge_loop_ends_with_its_deadline_and_is_not_run_again_at_once(looping):
    workers = looping.workers()
    with Wire(looping.grpc) as wire:
        assert wire.error(request("slow", steps(10**12)), timeout=2)[0] == "DEADLINE_EXCEEDED"
        assert output(wire.infer(request("slow", steps(3))))[0] == 3
        assert "the same request has just run" in wire.error(request("slow", steps(10**12)), timeout=1)[1]
    assert looping.workers() == workers


def test_a_huge_loop_ends_when_its_http_caller_hangs_up(looping):
    workers, begun = looping.workers(), runs_begun(looping)
    inputs = [
        {"name": "x", "datatype": "FP64", "shape": [1], "data": [0]},
        {"name": "steps", "datatype": "INT64", "shape": [], "data": [10**13]},
    ]
    connection = http.client.HTTPConnection(looping.http)
    connection.request("POST", "/v2/models/slow/infer", json.dumps({"inputs": inputs}))
    wait_until(lambda: runs_begun(looping) > begun)
    connection.close()
    assert looping.client.infer("slow", steps(3))["y"][0] == 3
    assert looping.workers() == workers


def test_a_huge_loop_ends_at_the_stall_timeout():
    with Server("--stall-timeout", 1) as server:
        server.upload("slow", slow(), samples=[steps(1)])
        with pytest.raises(FailedPrecondition, match="--stall-timeout"):
            server.client.infer("slow", steps(10**12))
        assert is_live(server) and server.client.infer("slow", steps(3))["y"][0] == 3


def test_a_request_that_exhausts_memory_fails_alone(looping):
    doubling = network(
        """(double[n] x, int64 steps) => (double y) {
            all = Loop(steps, , x) <body = body (int64 i, bool go, double[k] a) => (bool on, double[m] b) {
                on = Identity(go)
                b = Concat<axis = 0>(a, a)
            }>
            y = ReduceSum<keepdims = 0>(all)
        }"""
    )
    looping.upload("doubling", doubling, samples=[steps(1)])
    with pytest.raises(ResourceExhausted, match="--worker-memory"):
        looping.client.infer("doubling", steps(28))  # 2 GiB
    assert looping.client.infer("doubling", {"x": np.ones(1), "steps": np.array(3)})["y"] == 8
    assert looping.client.infer("slow", steps(3))["y"][0] == 3
    assert looping.metric("worker_failures_total", model="doubling", cause="memory") == 1


def test_a_worker_of_its_own_counts_in_the_memory_budget(tmp_path):
    with FragileServer(tmp_path, "--memory-budget", "10MB") as server:
        server.upload("m", dense())
        server.client.infer("m", [normal(1, 32)], "fp16")
        server.client.unload("m:fp16")
        assert server.send("double", fragile.SEGFAULT).exception()
        assert server.answer("double", 1) == 2
        with pytest.raises(ResourceExhausted, match="--memory-budget"):
            server.client.infer("m", [normal(1, 32)], "bf16")
