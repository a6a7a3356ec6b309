import signal
import subprocess
import sys

import pytest

from narrowcast_client import (
    Client,
    DeadlineExceeded,
    InvalidArgument,
    Tls,
    Unauthenticated,
    Unavailable,
)
from tests.certificates import Authority
from tests.harness import Server
from tests.networks import scaled
from tests.programs import free_port

NAME = "client-double"


def row(value):
    return [[[value] * 4]]


@pytest.fixture(scope="module")
def store(server, tmp_path_factory):
    """Holds the model that the shared server has too."""
    folder = tmp_path_factory.mktemp("store")
    with Server(store=folder) as first:
        for replica in (server, first):
            replica.upload(NAME, scaled(2))
    return folder


def test_replicas_share_the_work_and_stand_in_for_each_other(connect, server, store):
    with Server(store=store) as replica:
        client = connect(f"{replica.grpc}, {server.grpc}")
        for _ in range(10):
            client.infer(NAME, row(1))
        assert replica.metric("requests_total", model=NAME) == 5

        def source():
            for value in range(100):
                if value == 40:
                    replica.process.kill()
                yield row(value)

        # A client's first call (for the signature) takes the first address, and its stream the second.
        client = connect([server.grpc, replica.grpc])
        results = client.infer_many(NAME, source(), window=8)
        first = next(results)
        assert replica.metric("requests_total", model=NAME) > 5
        assert [result["y"][0, 0] for result in (first, *results)] == list(range(0, 200, 2))
        assert all(client.infer(NAME, row(1))["y"][0, 0] == 2 for _ in range(4))
        assert all(connect([replica.grpc, server.grpc]).load(NAME) for _ in range(2))


def test_deadlines_hold_when_the_server_hangs(connect, store):
    with Server(store=store) as hung:
        client = connect(hung.grpc, timeout=0.2)
        client.infer(NAME, row(1), timeout=60)

        def source():
            yield row(1)
            hung.process.send_signal(signal.SIGSTOP)
            yield from [row(1)] * 50

        try:
            with pytest.raises(DeadlineExceeded):
                list(client.infer_many(NAME, source(), window=1, timeout=1))
            with pytest.raises(DeadlineExceeded):
                client.infer(NAME, row(1))
            assert not client.ready()
        finally:
            hung.process.kill()


def test_no_server(connect):
    address = f"127.0.0.1:{free_port()}"
    client = connect(address)
    assert not client.ready()
    with pytest.raises(Unavailable, match=address):
        client.delete(NAME)


@pytest.fixture(scope="module")
def guarded(store, tmp_path_factory):
    """A server that wants a token and a client certificate."""
    authority = Authority(tmp_path_factory.mktemp("tls"), "authority")
    cert, key = authority.issue("server")
    options = ["--tls-cert", cert, "--tls-key", key, "--tls-client-ca", authority.path]
    with Server(*options, "--infer-token", "reader", "--admin-token", "writer", store=store) as server:
        yield server.grpc, Tls(authority.path, *authority.issue("client"))


def test_tls_and_tokens(connect, guarded):
    address, tls = guarded
    client = connect(address, token="reader\n", tls=tls)
    assert client.infer(NAME, row(1))["y"][0, 0] == 2
    assert next(client.infer_many(NAME, [row(2)]))["y"][0, 0] == 4
    with pytest.raises(Unauthenticated):
        connect(address, token="wrong", tls=tls).infer(NAME, row(1))
    assert connect(address, token="writer", tls=tls).load(NAME)
    for lacking in (Tls(tls.ca), Tls(None, tls.cert, tls.key)):
        assert not connect(address, tls=lacking, timeout=0.1).ready()


def test_loopback_ignores_the_proxy(connect, server, monkeypatch):
    for name in ("no_proxy", "no_grpc_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{free_port()}")
    assert connect(server.grpc).ready()


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"address": " , "}, "HOST:PORT"),
        ({"address": "http://localhost:8001"}, "HOST:PORT"),
        ({"token": "a\nb"}, "printable"),
        ({"tls": Tls(cert="cert.pem")}, "together"),
        ({"tls": Tls(ca="absent.pem")}, "absent.pem"),
    ],
)
def test_bad_settings(options, cause):
    with pytest.raises(InvalidArgument, match=cause):
        Client(**options)


def test_a_closed_client_says_so(server):
    with Client(server.grpc) as client:
        assert client.ready()
    with pytest.raises(InvalidArgument, match="closed"):
        client.ready()


def test_imports_only_its_own_dependencies():
    script = """if True:
        import sys, narrowcast_client
        assert not {"grpc", "numpy"} & set(sys.modules)
        narrowcast_client.Client
        assert not {"narrowcast", "onnx", "pydantic"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", script], check=True)
