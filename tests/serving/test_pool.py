"""Batching, bounded queues and fair shares, seen from outside."""

import contextlib
import os
import subprocess

import numpy as np
import pytest

from tests.harness import Server
from tests.networks import heavy, matrix, network, normal, relative, scaled, slow
from tests.programs import wait_until
from tests.wire import Wire, output, request

LONG = {"x": np.zeros(1), "steps": np.array(3_000_000)}
SHORT = {"x": np.zeros(1), "steps": np.array(1)}


@pytest.fixture(scope="module")
def server():
    """With one thread, requests queue and slices stay small however many cores there are."""
    with Server("--threads", 1) as running:
        yield running


def together(server, messages):
    with Wire(server.grpc) as wire:
        calls = [wire.infer.future(message) for message in messages]
        return [call.exception() or call.result() for call in calls]


def mean_batch(server, model):
    return server.metric("batch_size_sum", model=model) / server.metric("batch_size_count", model=model)


def test_queued_requests_share_batches_and_each_gets_its_own_rows(server):
    server.upload("heavy", heavy())
    inputs = [normal(1 + seed % 2, 24 + seed % 3, 512, seed=seed) for seed in range(48)]
    alone = [server.client.infer("heavy", [x])["h24"] for x in inputs]
    assert server.metric("batch_size_count", model="heavy") == 48

    answers = together(server, [request("heavy", {"h0": x}) for x in inputs])
    assert server.metric("batch_size_count", model="heavy") < 48 + 48
    assert server.metric("batch_size_sum", model="heavy") == 2 * sum(map(len, inputs))
    for answer, expected in zip(answers, alone, strict=True):
        assert relative(output(answer), expected) < 1e-4


def test_a_request_larger_than_the_batch_limit_runs(server):
    # Each row spreads to 4 MiB inside the model, so these would take 12 GB if run at once.
    model = network(
        """(float[n, 1024] x) => (float[n, 1024] y) {
            column = Unsqueeze(x, two)
            row = Unsqueeze(x, one)
            square = Add(column, row)
            y = ReduceMax<keepdims = 0>(square, two)
        }""",
        one=np.array([1]),
        two=np.array([2]),
    )
    server.upload("wide", model)
    x = normal(3000, 1024)
    np.testing.assert_array_equal(server.client.infer("wide", [x])["y"], x + x.max(axis=1, keepdims=True))
    assert server.resident_bytes("VmHWM") < 8 << 30


def test_first_axes_with_names_of_their_own_may_differ(server):
    server.upload(
        "apart", network("(float[n] a, float[m] b) => (float[n] c, float[m] d) { c = Abs(a) d = Abs(b) }")
    )
    answer = server.client.infer("apart", [[-1.0], [-2.0, -3.0]])
    assert (answer["c"].tolist(), answer["d"].tolist()) == ([1], [2, 3])


def test_rows_that_depend_on_each_other_are_never_batched(server):
    model = heavy()
    model.graph.node[-1].CopyFrom(network("() => () { h24 = Softmax<axis = 0>(m23) }").graph.node[0])
    assert server.upload("across", model).report["batching"].startswith("off")
    answers = together(
        server, [request("across", {"h0": normal(1, 24, 512, seed=seed)}) for seed in range(24)]
    )
    assert all((output(answer) == 1).all() for answer in answers)
    assert mean_batch(server, "across") == 1


def test_a_request_that_fails_in_the_engine_fails_alone(server):
    steps = " ".join(f"h{i + 1} = MatMul(h{i}, w)" for i in range(16))
    model = network(
        f"""(int64[n, t] a, int64[n, t] b) => (float[n, t, 512] h16) {{
            sum = Add(a, b)
            h0 = Gather(table, sum)
            {steps}
        }}""",
        table=normal(50, 512),
        w=matrix(512, 512),
    )
    ids = np.arange(20 * 48).reshape(20, 48) % 20
    assert server.upload("fragile", model, samples={"a": ids, "b": ids}).report["batching"].startswith("on")
    expected = server.client.infer("fragile", [ids[:1], ids[:1]])["h16"]

    offsets = [40 * (position % 5 == 3) for position in range(60)]
    answers = together(
        server, [request("fragile", {"a": ids[:1], "b": ids[:1] + offset}) for offset in offsets]
    )
    for offset, answer in zip(offsets, answers, strict=True):
        if offset:
            assert answer.code().name == "INVALID_ARGUMENT"
        else:
            assert relative(output(answer), expected) < 1e-4
    assert mean_batch(server, "fragile") > 1


@pytest.fixture(scope="module")
def narrow():
    with Server("--max-queue", 4, "--max-queue-size", "1MB", "--threads", 1) as server:
        server.upload("slow", slow(), samples=[SHORT])
        server.upload("other", scaled(2))
        yield server


@contextlib.contextmanager
def occupied(server):
    """Keeps the one predictor of `slow` busy, so that what follows has to queue."""
    with Wire(server.grpc) as wire:
        started = server.metric("queue_duration_seconds_count", model="slow")
        call = wire.infer.future(request("slow", LONG))
        wait_until(lambda: server.metric("queue_duration_seconds_count", model="slow") > started)
        yield wire, call
        call.result()


def test_a_full_queue_refuses_and_what_it_holds_still_runs(narrow):
    with occupied(narrow) as (wire, _):
        calls = [wire.infer.future(request("slow", SHORT)) for _ in range(4)]
        wait_until(lambda: narrow.metric("queue_depth", model="slow") == 4)
        code, text = wire.error(request("slow", SHORT))
        assert code == "RESOURCE_EXHAUSTED" and "--max-queue" in text
        assert [output(call.result()).tolist() for call in calls] == [[1.0]] * 4
    assert narrow.metric("queue_depth", model="slow") == 0


def test_a_queue_is_bounded_in_bytes(narrow):
    large = request("slow", SHORT | {"x": np.zeros(100_000)})
    with occupied(narrow) as (wire, _):
        first = wire.infer.future(large)
        wait_until(lambda: narrow.metric("queue_depth", model="slow") == 1)
        code, text = wire.error(large)
        assert code == "RESOURCE_EXHAUSTED" and "--max-queue-size" in text
        first.result()


def test_expired_and_cancelled_requests_never_run(narrow):
    runs = narrow.metric("compute_duration_seconds_count", model="slow")
    with occupied(narrow) as (wire, _):
        cancelled = wire.infer.future(request("slow", SHORT))
        wait_until(lambda: narrow.metric("queue_depth", model="slow") == 1)
        cancelled.cancel()
        assert wire.error(request("slow", SHORT), timeout=0.2)[0] == "DEADLINE_EXCEEDED"
        timed = request("slow", SHORT, parameters={"timeout": {"int64_param": 1000}})
        assert wire.error(timed)[0] == "DEADLINE_EXCEEDED"
    narrow.client.infer("slow", SHORT)
    assert narrow.metric("compute_duration_seconds_count", model="slow") == runs + 2
    assert narrow.metric("requests_total", model="slow", code="CANCELLED") == 1
    assert narrow.metric("requests_total", model="slow", code="DEADLINE_EXCEEDED") == 2


def test_a_busy_model_does_not_hold_up_another(narrow):
    with occupied(narrow) as (_, call):
        assert narrow.client.infer("other", [np.ones((1, 4), np.float32)])["y"].sum() == 8
        assert not call.done()


def test_higher_priority_runs_first(narrow):
    finished = []
    with occupied(narrow) as (wire, _):
        calls = []
        for priority in (0, 3, 1):
            feeds = SHORT | {"steps": np.array(150_000)}
            calls.append(
                wire.infer.future(request("slow", feeds, parameters={"priority": {"int64_param": priority}}))
            )
            calls[-1].add_done_callback(lambda _, priority=priority: finished.append(priority))
            wait_until(lambda: narrow.metric("queue_depth", model="slow") == len(calls))
        wait_until(lambda: len(finished) == 3)
    assert finished == [1, 3, 0]


def test_threads_stop_preempting_only_while_requests_share_batches(server):
    try:
        subprocess.run(["chrt", "--batch", "0", "true"], check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("this system does not let a process choose SCHED_BATCH")
    if os.sched_getscheduler(0) != os.SCHED_OTHER:
        pytest.skip("the tests run under a policy of their own")
    server.upload("crowded", heavy())

    def policy_under_load():
        together(server, [request("crowded", {"h0": normal(1, 8, 512)})] * 32)
        return os.sched_getscheduler(server.process.pid)

    wait_until(lambda: policy_under_load() == os.SCHED_BATCH)
    wait_until(lambda: os.sched_getscheduler(server.process.pid) == os.SCHED_OTHER)
