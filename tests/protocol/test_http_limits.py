"""Who may call over HTTP, and what one caller may cost the others."""

import asyncio
import gzip
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from queue import SimpleQueue
from types import SimpleNamespace

import pytest
from starlette.responses import Response

from narrowcast.api.http import connection
from narrowcast.api.http.routes import routes
from narrowcast.api.http.server import HttpServer
from narrowcast.api.ports import listen
from narrowcast.settings import Settings
from tests.harness import Server
from tests.networks import network, slow
from tests.programs import wait_until
from tests.protocol.support import Triton, fetch, json_request

INFER = "/v2/models/double/infer"
UNLOAD = "/v2/repository/models/double/unload"


def connect(server):
    host, port = server.http.split(":")
    return socket.create_connection((host, int(port)), timeout=60)


def head(path, length):
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode()


def closed(client):
    """Waits until the server sends something or hangs up."""
    try:
        return client.recv(1) == b""
    except ConnectionError:
        return True


def slow_request(steps, width=1):
    x = {"name": "x", "datatype": "FP64", "shape": [width], "data": [0] * width}
    return {"inputs": [x, {"name": "steps", "datatype": "INT64", "shape": [], "data": [steps]}]}


def test_tokens_guard_every_route():
    with Server("--admin-token", "admin-secret", "--infer-token", "infer-secret") as server:
        for route in routes(SimpleNamespace(inference=None)):
            path = route.path.replace(":path", "").format(name="m", model_name="m", version=1, rest="status")
            body = b"" if "POST" in route.verbs else None
            none, wrong, infer, admin = (
                fetch(server, path, body, Authorization=f"Bearer {token}").status
                for token in ("", "wrong", "infer-secret", "admin-secret")
            )
            assert none == wrong == (200 if "/health/" in path else 401), path
            assert (infer == 403) == path.endswith("load") and infer != 401, path
            assert admin not in (401, 403, 500), path
        proxied = {"Host": "models.example", "Origin": "https://app.example"}
        assert fetch(server, "/v2", Authorization="Bearer infer-secret", **proxied).status == 200
        assert "secret" not in server.output()


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://pages.example", "Content_Type": "text/plain"},
        {"Origin": "null"},
        {"Origin": "http://localhost:3000"},
        {"Sec_Fetch_Site": "cross-site"},
        {"Host": "rebound.example:8000"},
        {"Host": "127.0.0.1.example", "Authorization": "Bearer made-up"},
    ],
)
def test_a_web_page_can_neither_change_nor_read(served, headers):
    for path, body in [(UNLOAD, b""), (INFER, json_request()), ("/v2/models/double", None)]:
        assert fetch(served, path, body, **headers).status == 403
    assert fetch(served, "/v2/health/ready", **headers).status == 200
    for host in ("localhost:8000", "[::1]:8000", "127.0.0.1"):
        assert fetch(served, "/v2/models/double/ready", Host=host, Sec_Fetch_Site="none").status == 200


@pytest.mark.parametrize(("size", "status"), [(60_000, b"200"), (66_000, b"400"), (100_000, b"400")])
@pytest.mark.parametrize("in_url", [0, 30_000])
def test_headers_that_arrive_at_once_are_limited_too(served, in_url, size, status):
    start = b"GET /v2?%s HTTP/1.1\r\nLong: %s" % (b"a" * in_url, b"a" * (size - in_url))
    with connect(served) as client:
        client.sendall(start + b"\r\nHost: localhost\r\nConnection: close\r\n\r\n")
        reply = client.makefile("rb").read()
    assert reply[9:12] == status and (b"headers are larger" in reply) == (status == b"400")


def test_idle_connections_do_not_fail_the_probes(served):
    host, port = served.metrics.split(":")
    with ExitStack() as stack:
        for count in range(200):
            idle = stack.enter_context(socket.create_connection((host, int(port))))
            idle.sendall(b"GET /metrics HTTP/1.1\r\n" * (count % 2))
        for path in ("/v2/health/live", "/v2/health/ready", "/metrics"):
            assert fetch(SimpleNamespace(http=served.metrics), path).status == 200


def test_sizes_are_limited_in_every_form(served):
    with connect(served) as client:
        client.sendall(head(INFER, 1 << 40))
        assert client.recv(12) == b"HTTP/1.1 413"  # before any of the body is sent
    served.upload(
        "fill", network("(int64[1] x) => (float[n] y) { y = ConstantOfShape <value = float[1] {0.125}> (x) }")
    )

    def fill(count):
        return {"inputs": [{"name": "x", "datatype": "INT64", "shape": [1], "data": [count]}]}

    for path, body, headers, words in [
        (INFER, iter([bytes(1 << 20)] * 9), {}, "the request"),
        (INFER, gzip.compress(bytes(64 << 20), 1), {"Content_Encoding": "gzip"}, "the decompressed request"),
        (INFER, b'{"inputs":[%s[]]}' % (b"[]," * 1_100_000), {}, "use binary tensors"),
        ("/v2/models/slow/infer", slow_request(1, 1_100_000), {}, "the decoded request"),
        ("/v2/models/fill/infer", fill(3 << 20), {}, "the outputs"),
        ("/v2/models/fill/infer", fill(2 << 20), {}, "the response"),
    ]:
        answer = fetch(served, path, body, **headers)
        assert answer.status == 413 and words in answer.json["error"]
    with connect(served) as client, suppress(ConnectionError):
        client.sendall(b"GET /v2 HTTP/1.1\r\nLong: " + b"a" * (1 << 20))
        assert client.recv(12) == b"HTTP/1.1 400"


def test_large_bodies_share_a_budget_that_small_calls_do_not_need(served):
    large = json.dumps(json_request()).encode().ljust(4 << 20)
    with ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(connect(served)).sendall(head(INFER, 8 << 20) + bytes(7 << 20))
        wait_until(lambda: fetch(served, INFER, large).status == 429)
        assert fetch(served, INFER, json_request()).status == 200
        assert fetch(served, "/v2/health/ready").status == 200
    wait_until(lambda: fetch(served, INFER, large).status == 200)


@pytest.mark.parametrize("padding", [0, 100_000])
def test_a_caller_that_hangs_up_leaves_the_queue(served, padding):
    before = served.metric("requests_total", model="slow", code="CANCELLED")
    body = json.dumps(slow_request(300_000)).encode().ljust(padding)
    with ExitStack() as stack:
        for _ in range(100):
            stack.enter_context(connect(served)).sendall(head("/v2/models/slow/infer", len(body)) + body)
        wait_until(lambda: served.metric("queue_depth", model="slow"))
        assert fetch(served, "/v2/health/ready").status == 200
    wait_until(lambda: not served.metric("queue_depth", model="slow"))
    wait_until(lambda: served.metric("requests_total", model="slow", code="CANCELLED") > before)


def test_stopping_finishes_calls_and_waits_for_no_idle_client():
    with (
        Server("--drain-timeout", 600, "--threads", 1) as server,
        ThreadPoolExecutor() as pool,
        connect(server) as idle,
    ):
        server.upload("slow", slow())
        calls = [pool.submit(fetch, server, "/v2/models/slow/infer", slow_request(500_000)) for _ in range(2)]
        wait_until(lambda: server.metric("queue_depth") or any(call.done() for call in calls))
        with closing(Triton(server, "grpc")) as triton:
            ended = SimpleQueue()
            triton.start_stream(lambda result, error: ended.put(error))
            triton.async_stream_infer("nothing", [])
            ended.get(timeout=60)
            assert server.stop() == 0
            assert "the server is stopping" in str(ended.get(timeout=60))
        assert [call.result().json["outputs"][0]["data"] for call in calls] == [[500_000]] * 2
        assert closed(idle)


@contextmanager
def bare_server(app, **settings):
    listener = listen("HTTP", "127.0.0.1", 0)
    server = HttpServer(listener, app, Settings(drain_timeout=1, **settings))
    address = SimpleNamespace(http=f"127.0.0.1:{listener.getsockname()[1]}")
    server.start()
    try:
        yield address
    finally:
        server.stop()


def test_connections_past_the_limit_are_closed():
    with bare_server(Response(b"yes"), max_connections=2) as server, connect(server):
        with connect(server), connect(server) as third:
            assert closed(third)

        def served():
            with suppress(ConnectionError):
                return fetch(server, "/").body == b"yes"

        wait_until(served)


def test_stalled_clients_are_dropped_and_waiting_ones_are_not(monkeypatch):
    monkeypatch.setattr(connection, "PATIENCE", 1.0)
    callers = {}

    async def app(scope, receive, send):
        callers[scope["path"]] = scope["state"]["caller"]
        while (await receive()).get("more_body"):
            pass
        if scope["path"] == "/waits":
            await asyncio.sleep(4 * connection.PATIENCE)
        await Response(bytes(32 << 20 if scope["path"] == "/unread" else 1))(scope, receive, send)

    with bare_server(app) as server, ExitStack() as stack:
        silent, no_head, no_body, unread, waits = (stack.enter_context(connect(server)) for _ in range(5))
        waits.sendall(head("/waits", 0))
        unread.sendall(head("/unread", 0))
        no_head.sendall(b"GET / HTTP/1.1\r\n")
        no_body.sendall(head("/", 100) + b"some")
        assert closed(silent) and closed(no_head) and closed(no_body)
        wait_until(lambda: not callers["/unread"].is_active())
        assert waits.recv(12) == b"HTTP/1.1 200"
