"""Three real servers over one bucket, behind nginx with the shipped configuration."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import tritonclient.grpc as triton

from narrowcast_client import Client
from tests.deploy.support import DEPLOY, X, infer_once, is_answer, linear, traffic
from tests.harness import Server
from tests.programs import free_port, program, running, wait_until
from tests.store.s3_server import BUCKET, S3Server


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(scope="module")
def start_replica(s3, tmp_path_factory):
    env = {**s3.env, "TMPDIR": str(tmp_path_factory.mktemp("caches"))}
    with ExitStack() as stack:
        yield lambda: stack.enter_context(Server("--threads", 1, store=f"s3://{BUCKET}/replicas", env=env))


@pytest.fixture(scope="module")
def replicas(start_replica):
    with ThreadPoolExecutor() as pool:
        servers = list(pool.map(lambda _: start_replica(), range(3)))
    servers[0].upload("linear", linear(1), precision=["fp16"])
    wait_until(lambda: all(server.metric("loaded", model="linear", precision="fp16") for server in servers))
    wait_until(lambda: all(server.client.ready("linear") for server in servers))  # routes follow the load
    return servers


@contextmanager
def nginx(folder, servers):
    port = free_port()
    text = (DEPLOY / "nginx/nginx.conf").read_text().replace("127.0.0.1:9001", f"127.0.0.1:{port}")
    for number, server in enumerate(servers, 1):
        text = text.replace(f"replica-{number}:8001", server.grpc)
    modules = ("client_body", "proxy", "fastcgi", "scgi", "uwsgi")
    text = text.replace("http {", "http {" + "".join(f"{name}_temp_path {folder};" for name in modules))
    (folder / "nginx.conf").write_text(text)
    # One process, so that a kill ends it all. Only root's nginx looks its user up.
    settings = f"daemon off; master_process off; user root; pid {folder}/pid; error_log stderr;"
    command = [program("nginx"), "-e", "stderr", "-c", folder / "nginx.conf", "-g", settings]
    with running(command, port, folder / "nginx.log"):
        yield f"127.0.0.1:{port}"


def answers(client, name, seed):
    return is_answer(client.infer(name, {"x": X})["y"], seed)


def built(servers):
    return sum(server.metric("conversions_total", outcome="built") for server in servers)


def test_an_upload_to_one_replica_serves_on_all_with_no_further_conversion(replicas):
    assert all(answers(server.client, "linear", 1) for server in replicas)
    assert built(replicas[:1]) > 0
    assert built(replicas[1:]) == 0


def test_a_precision_that_all_ask_for_at_once_is_converted_once(replicas):
    before = built(replicas)
    with ThreadPoolExecutor() as pool:
        assert all(pool.map(lambda server: answers(server.client, "linear:bf16", 1), replicas))
    assert built(replicas) == before + 1


def test_uploads_promotions_and_deletes_reach_every_replica(replicas):
    def everywhere(seed):
        return all(answers(server.client, "raced", seed) for server in replicas)

    with ThreadPoolExecutor() as pool:
        versions = list(pool.map(lambda seed: replicas[seed].upload("raced", linear(seed)).version, (0, 2)))
    assert sorted(versions) == [1, 2]
    wait_until(lambda: all(server.metric("loaded", model="raced", version=2) for server in replicas))
    wait_until(lambda: everywhere(2 * versions.index(2)))
    replicas[1].client.promote("raced", version=1)
    wait_until(lambda: everywhere(2 * versions.index(1)))
    replicas[2].client.delete("raced")
    wait_until(lambda: not any(server.metric("loaded", model="raced") for server in replicas))


def test_a_store_outage_stops_uploads_but_not_inference(replicas, s3):
    with traffic(*(lambda server=server: answers(server.client, "linear", 1) for server in replicas)) as load:
        s3.stop()
        try:
            for server in replicas:
                server.wait_for("the store cannot be read")
            with pytest.raises(Exception, match="cannot use the store"):
                replicas[0].upload("late", linear(1))
            load.wait_for(100)
            assert all(server.client.ready() for server in replicas)
        finally:
            s3.start()
    assert set(load.outcomes()) == {True}
    replicas[0].upload("late", linear(1))
    wait_until(lambda: all(server.metric("loaded", model="late") for server in replicas))


def test_no_call_fails_when_a_replica_is_killed_under_load(replicas, start_replica, tmp_path):
    def served(server):
        return server.metric("requests_total", model="linear", code="OK")

    with nginx(tmp_path, replicas) as address, triton.InferenceServerClient(address) as stock:
        before = list(map(served, replicas))
        with traffic(*[lambda: is_answer(infer_once(stock, "linear", X), 1)] * 6) as load:
            wait_until(lambda: all(served(s) > count + 20 for s, count in zip(replicas, before, strict=True)))
            victim = replicas.pop(0).process
            victim.send_signal(signal.SIGSTOP)  # so that it is sure to die with calls in hand
            load.wait_for(50)
            victim.kill()
            load.wait_for(300)
        assert set(load.outcomes()) == {True}

        large = np.tile(X, (40_000, 1))  # more than nginx buffers in memory
        assert is_answer(infer_once(stock, "linear", large), 1, large)
        (tmp_path / "new.onnx").write_bytes(linear(2).SerializeToString())
        with Client(address) as client:
            client.upload("after", tmp_path / "new.onnx")

    replicas.append(fresh := start_replica())
    assert answers(fresh.client, "linear", 1) and answers(fresh.client, "after", 2)
    assert built([fresh]) == 0
