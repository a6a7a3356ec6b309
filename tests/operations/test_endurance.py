"""Rollouts, kills, overload and memory. These are short forms; `make soak` runs them at full length."""

import contextlib
import itertools
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from narrowcast_client import ClientError
from tests.harness import Server
from tests.networks import dense, heavy, network, normal, scaled
from tests.programs import wait_until
from tests.wire import Wire, request

FULL = bool(os.environ.get("SOAK"))
pytestmark = pytest.mark.timeout(1800 if FULL else 300)
ONES = [np.ones((1, 4), np.float32)]


@contextlib.contextmanager
def traffic(call, callers):
    """Calls in a loop until the block ends. Yields the results so far, and raises any caller's error."""
    results, stop = [], threading.Event()

    def loop():
        while not stop.is_set():
            results.append(call())

    with ThreadPoolExecutor(callers) as pool:
        loops = [pool.submit(loop) for _ in range(callers)]
        try:
            yield results
        finally:
            stop.set()
        for each in loops:
            each.result()


def test_no_request_fails_or_is_wrong_while_versions_switch():
    switches = 100 if FULL else 8
    with Server() as server:
        server.upload("m", scaled(1))

        def call():
            answer = server.client.infer("m", ONES)
            assert answer["y"][0, 0] == answer.model_version
            time.sleep(0.002)  # conversions run at low priority, and need some of the processor
            return answer.model_version

        with traffic(call, 4) as seen:
            newest = 1
            for switch in range(switches):
                if switch % 2:
                    server.client.promote("m", expected := newest - 1)
                else:
                    expected = newest = server.upload("m", scaled(newest + 1)).version
                assert call() == expected
    assert len(set(seen)) > 2
    print(f"\n{switches} switches, {len(seen)} requests, none failed or wrong")


def test_no_acknowledged_upload_is_lost_to_a_kill(tmp_path):
    kills, chance, factors = 100 if FULL else 4, random.Random(0), itertools.count(2)
    acknowledged, deleted, issued = {}, set(), []

    def churn(server, going):
        with contextlib.suppress(ClientError):
            while True:
                k = next(factors)
                issued.append(version := server.upload("m", scaled(k)).version)
                acknowledged[version] = k
                going.set()
                if len(acknowledged) > 5:
                    del acknowledged[victim := chance.choice(list(acknowledged))]  # from now on it may go
                    server.client.delete("m", victim)
                    deleted.add(victim)

    for kill in range(kills + 1):
        with Server(store=tmp_path) as server, ThreadPoolExecutor() as pool:
            listed = {each.version for model in server.client.models() for each in model.versions}
            assert acknowledged.keys() <= listed and not deleted & listed
            for version in listed:  # one that was stored but never acknowledged must be whole too
                k = server.client.infer("m", ONES, version=version)["y"][0, 0]
                assert acknowledged.setdefault(version, k) == k
            if kill < kills:
                work = pool.submit(churn, server, going := threading.Event())
                if kill % 4 != 3:  # the others fall in the first job's start
                    going.wait(60)
                time.sleep(chance.uniform(0, 0.4))
                server.process.kill()
                work.result()
    assert issued and len(set(issued)) == len(issued)
    print(f"\n{kills} kills, {len(issued)} acknowledged uploads, {len(deleted)} deletes, none lost")


def test_no_request_fails_or_is_wrong_while_workers_are_killed():
    kills, chance, seeds = 100 if FULL else 5, random.Random(0), itertools.count()
    with Server() as server:
        for k in (2, 3, 4):
            text = "(float[n, 4096] x) => (float[n, 4096] y) { y = Mul(x, k) }"
            server.upload(f"m{k}", network(text, k=np.float32(k)))

        def call():
            k, rows = (
                chance.choice((2, 3, 4)),
                chance.choice((1, 1, 3, 40)),
            )  # every way that a tensor crosses
            x = normal(rows, 4096, seed=next(seeds))
            np.testing.assert_array_equal(server.client.infer(f"m{k}", [x])["y"], k * x)

        def more_answers():
            wanted = len(answers) + 50
            wait_until(lambda: len(answers) > wanted)

        with traffic(call, 8) as answers:
            for kill in range(kills):
                if kill % 4 != 3:  # the others fall in the recovery from the last
                    more_answers()
                time.sleep(chance.uniform(0, 0.4))
                for worker in wait_until(server.workers):
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(worker, signal.SIGKILL)
            more_answers()
        killed = server.metric("worker_deaths_total", cause="killed")
        assert killed >= kills and not server.metric("worker_failures_total")
        codes = {one.labels["code"] for one in server.scrape() if one.name == "narrowcast_requests_total"}
        assert codes == {"OK"}, "the client's retries hid a failure"
        wait_until(lambda: len(server.workers()) == 1)
    print(f"\n{kills} rounds, {killed:.0f} workers killed, {len(answers)} requests, none failed or wrong")


def offer(wire, message, rate, seconds):
    """Sends at a fixed rate whatever comes back. Returns answers a second, and the time of each refusal."""
    outcomes, finished, started = [], threading.Semaphore(0), time.monotonic()

    def record(call, sent):
        outcomes.append((call.code().name, sent, time.monotonic()))
        finished.release()

    count = int(rate * seconds)
    for position in range(count):
        time.sleep(max(started + position / rate - time.monotonic(), 0))
        sent = time.monotonic()
        wire.infer.future(message).add_done_callback(lambda call, sent=sent: record(call, sent))
    for _ in range(count):
        finished.acquire()
    assert {code for code, *_ in outcomes} <= {"OK", "RESOURCE_EXHAUSTED"}
    answered = sum(code == "OK" and ended <= started + seconds for code, _, ended in outcomes)
    return answered / seconds, [ended - sent for code, sent, ended in outcomes if code != "OK"]


def test_ten_times_capacity_is_refused_in_bounded_memory():
    seconds = 30 if FULL else 2
    with Server("--threads", 1, *(() if FULL else ("--max-queue", 16))) as server, Wire(server.grpc) as wire:
        server.upload("m", heavy(layers=192))
        message = request("m", {"h0": normal(1, 24, 512)})
        with traffic(lambda: wire.infer(message), 8) as answers:
            time.sleep(seconds)
            peak = len(answers) / seconds
        before = server.resident_bytes()
        goodput, refusals = offer(wire, message, 10 * peak, seconds)
        growth = server.resident_bytes("VmHWM") - before
    assert refusals and growth < 256 << 20
    print(
        f"\npeak {peak:.1f}/s; offered {10 * peak:.0f}/s: goodput {goodput / peak:.0%}, refusals in "
        f"{np.median(refusals) * 1e3:.1f} ms (p99 {np.quantile(refusals, 0.99) * 1e3:.1f}), "
        f"memory +{growth >> 20} MiB"
    )
    if FULL:
        assert goodput >= 0.9 * peak


def test_memory_returns_after_load_and_unload():
    cycles, x = 200 if FULL else 12, [normal(4, 1024)]
    with Server() as server:
        server.upload("m", dense(width=1024), precision="fp32,bf16,int8")
        sizes = []
        for _ in range(cycles + 3):
            server.client.unload("m")
            server.client.load("m")
            for precision in ("fp32", "bf16", "int8"):
                server.client.infer("m", x, precision)
            sizes.append(server.resident_bytes())
    print(f"\n{cycles} cycles: {sizes[2] >> 20} MiB to {sizes[-1] >> 20} MiB")
    assert sizes[-1] <= 1.1 * sizes[2]


def test_memory_is_steady_under_traffic():
    seconds, chance = 600 if FULL else 4, random.Random(0)
    inputs = [normal(rows, 256) for rows in (1, 2, 7, 64)] + [normal(1, 255)]
    with Server() as server:
        server.upload("m", dense(width=256), precision="fp32,bf16,int8")

        def call():
            x = chance.choice(inputs)
            try:
                server.client.infer("m", [x], chance.choice(["fp32", "bf16", "int8"]))
            except ClientError as error:
                assert x is inputs[-1], error

        with traffic(call, 8) as answers:
            time.sleep(10 if FULL else 2)
            wait_until(lambda: len(answers) >= 2000)  # engines keep a kernel for each batch size they meet
            before = server.resident_bytes()
            time.sleep(seconds)
            after = server.resident_bytes()
    print(f"\n{seconds} s, {len(answers)} requests: {before >> 20} MiB to {after >> 20} MiB")
    assert after <= 1.1 * before
