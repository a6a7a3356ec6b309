"""Tokens, TLS, the audit log, limits, and what leaves the machine."""

import json
import os
import re
import signal
import socket
import ssl
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import numpy as np
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from narrowcast_client import Client, PermissionDenied, ResourceExhausted, Tls, Unauthenticated, Unavailable
from narrowcast_client.protos import bulk_pb2, inference_pb2, registry_pb2
from tests.certificates import Authority
from tests.harness import Server, narrowcast
from tests.networks import dense, network, normal, scaled
from tests.programs import program
from tests.wire import Wire, request

ONES = [np.ones((1, 4), np.float32)]
ADMIN, INFER = "s3cret-admin", "s3cret-infer"
METHODS = [
    method
    for module in (bulk_pb2, inference_pb2, registry_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
]
OPEN = {"ServerLive", "ServerReady"}
CHANGES = {"Upload", "Load", "Unload", "Promote", "Delete", "RepositoryModelLoad", "RepositoryModelUnload"}


def status(wire, method, token):
    call = wire.channel.stream_stream(f"/{method.containing_service.full_name}/{method.name}")
    replies = call(iter([b""]), metadata=[("authorization", f"Bearer {token}")] if token else [])
    try:
        list(replies)
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def test_tokens_guard_every_call_and_are_never_logged():
    env = {"NARROWCAST_INFER_TOKEN": INFER}
    with Server("--admin-token", ADMIN, "--log-format", "json", env=env, token=ADMIN) as server:
        denials = ("UNAUTHENTICATED", "PERMISSION_DENIED")
        with Wire(server.grpc) as wire:
            for method in METHODS:
                for token in (None, "s3cret", ADMIN + "x"):
                    expected = "OK" if method.name in OPEN else "UNAUTHENTICATED"
                    assert status(wire, method, token) == expected, method.name
                assert (status(wire, method, INFER) in denials) == (method.name in CHANGES), method.name
                assert status(wire, method, ADMIN) not in denials, method.name

        server.upload("m", scaled(2))
        with Client(server.grpc, token=INFER) as client:
            assert client.infer("m", ONES)["y"][0, 0] == 2
        for change in (server.client.unload, server.client.load, server.client.promote, server.client.delete):
            change("m")
        with pytest.raises(ValueError, match="name"):
            server.upload("m\nforged line", scaled(2))
        log = server.output()

    assert "s3cret" not in log
    messages = [json.loads(line)["message"] for line in log.splitlines()]
    audit = [re.match(r"audit: (\w+) model='m'.* peer=ipv4:.* result=OK", message) for message in messages]
    assert [line[1] for line in audit if line] == ["upload", "unload", "load", "promote", "delete"]


def test_an_admin_token_alone_leaves_inference_open():
    with Server("--admin-token", ADMIN, token=ADMIN) as server, Client(server.grpc) as anonymous:
        server.upload("m", scaled(2))
        assert anonymous.infer("m", ONES)["y"][0, 0] == 2
        with pytest.raises(Unauthenticated, match="admin token"):
            anonymous.delete("m")


def test_beyond_loopback_the_registry_is_read_only_even_for_a_local_caller(tmp_path):
    (tmp_path / "m.onnx").write_bytes(scaled(2).SerializeToString())
    with Server(tmp_path / "m.onnx", "--host", "0.0.0.0") as server:
        assert server.client.infer("m", ONES)["y"][0, 0] == 2
        for change in (lambda: server.upload("m", scaled(3)), lambda: server.client.delete("m")):
            with pytest.raises(PermissionDenied, match=r"read-only.*--admin-token"):
                change()


def test_every_port_is_on_loopback_by_default(server):
    assert set(server.addresses) == {"grpc", "http", "metrics"}
    for address in server.addresses.values():
        with socket.socket() as other:  # free only if the server did not take the port on every address
            other.bind(("127.0.0.2", int(address.rpartition(":")[2])))
        assert address.startswith("127.0.0.1:")


@pytest.mark.parametrize("kind", ["grpc", "http", "metrics"])
def test_a_busy_port_exits_with_the_cause(server, tmp_path, kind):
    ports = {"grpc": 0, "http": 0, "metrics": 0, kind: server.addresses[kind].rpartition(":")[2]}
    result = narrowcast("serve", *(f"--{name}-port={port}" for name, port in ports.items()), cwd=tmp_path)
    assert result.returncode == 1 and f"{server.addresses[kind]}: Address already in use" in result.stderr
    assert not list(tmp_path.iterdir())


def test_an_empty_token_does_not_mean_open(tmp_path):
    result = narrowcast("serve", "--admin-token", "", cwd=tmp_path)
    assert result.returncode == 1 and "--admin-token" in result.stderr
    result = narrowcast("serve", cwd=tmp_path, env={"NARROWCAST_INFER_TOKEN": ""})
    assert result.returncode == 1 and "--infer-token" in result.stderr


@pytest.mark.parametrize("mutual", [False, True])
def test_tls_on_grpc_and_http(tmp_path, mutual):
    ours, strangers = Authority(tmp_path, "ours"), Authority(tmp_path, "strangers")
    (cert, key), member, stranger = ours.issue("server"), ours.issue("member"), strangers.issue("stranger")
    arguments = ["--tls-cert", cert, "--tls-key", key, *(["--tls-client-ca", ours.path] if mutual else [])]

    def https(identity):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(ours.path)
        if identity:
            context.load_cert_chain(*identity)
        with urllib.request.urlopen(f"https://{server.http}/v2/models/m/ready", context=context) as reply:
            return reply.status

    identity = member if mutual else ()
    with Server(*arguments, tls=Tls(ours.path, *identity)) as server:
        server.upload("m", scaled(2))
        assert server.client.infer("m", ONES)["y"][0, 0] == 2
        assert https(identity) == 200
        options = [f"--client-{kind}={path}" for kind, path in zip(("cert", "key"), identity, strict=False)]
        assert "READY" in server.run("models", "--tls-ca", ours.path, *options).stdout

        refused = [False, Tls(strangers.path, *identity)] + [
            Tls(ours.path),
            Tls(ours.path, *stranger),
        ] * mutual
        for tls in refused:
            with Client(server.grpc, tls=tls) as client, pytest.raises(Unavailable):
                client.infer("m", ONES)
        for identity in [(), stranger] * mutual:
            with pytest.raises(OSError):
                https(identity)


def test_messages_and_outputs_past_the_limit_are_refused_and_the_server_goes_on():
    grow = network("(int64[1] size) => (float[n] y) { y = ConstantOfShape(size) }")
    with Server("--max-message-size", "4MiB") as server, Wire(server.grpc) as wire:
        server.upload("m", scaled(2))
        server.upload("grow", grow, samples=[{"size": np.array([3])}])
        huge = request("m", {"x": np.zeros((1 << 24, 4), np.float32)})
        before = server.resident_bytes("VmHWM")
        assert wire.error(huge, compression=grpc.Compression.Gzip)[0] == "RESOURCE_EXHAUSTED"
        assert wire.error(request("m", {"x": np.zeros((1 << 19, 4), np.float32)}))[0] == "RESOURCE_EXHAUSTED"
        for size in (1 << 21, 1 << 30, 1 << 42):
            with pytest.raises(ResourceExhausted):
                server.client.infer("grow", [[size]])
        assert server.resident_bytes("VmHWM") - before < 100 << 20
        assert server.metric("requests_total", model="grow", code="RESOURCE_EXHAUSTED") == 3
        assert server.client.infer("m", ONES)["y"][0, 0] == 2


def test_connections_past_the_limit_are_refused():
    with Server("--max-connections", 2) as server:
        channels = [
            grpc.insecure_channel(server.grpc, [("grpc.use_local_subchannel_pool", 1)]) for _ in range(3)
        ]
        calls = [channel.unary_unary("/inference.GRPCInferenceService/ServerLive") for channel in channels]
        assert [call.future(b"").code().name for call in calls] == ["OK", "OK", "UNAVAILABLE"]
        for channel in channels:
            channel.close()


def connections_opened(tmp_path, *arguments):
    """Every internet address that the server or its children connect or send to, through a day's work."""
    trace = tmp_path / "trace"
    strace = [
        program("strace"),
        "-f",
        "--seccomp-bpf",
        "-e",
        "trace=connect,sendto,sendmmsg",
        "-o",
        str(trace),
    ]
    home = {"HOME": str(tmp_path), "CI": ""}  # no opt-out file, and no sign of being tested
    with Server(*arguments, prefix=strace, env=home) as server:
        server.upload("m", dense(), precision="fp32,bf16,int8")
        with Wire(server.grpc) as wire:
            for precision in ("fp32", "bf16", "int8", "fp16"):
                parent = [("traceparent", f"00-{'ab' * 16}-{'cd' * 8}-01")]
                wire.infer(request(f"m:{precision}", {"x": normal(1, 32)}), metadata=parent)
        os.kill(*server.children("serve"), signal.SIGTERM)
        server.process.wait(30)
    return set(re.findall(r"sa_family=AF_INET6?, sin6?_port=htons\((\d+)\)", trace.read_text()))


def test_serving_opens_no_connection(tmp_path):
    assert connections_opened(tmp_path) == set()


def test_traces_go_only_where_they_are_asked_to(tmp_path):
    spans = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            export = ExportTraceServiceRequest.FromString(
                self.rfile.read(int(self.headers["Content-Length"]))
            )
            spans.extend(span for each in export.resource_spans for span in each.scope_spans[0].spans)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        port = str(collector.server_port)
        assert connections_opened(tmp_path, "--otlp-endpoint", f"http://127.0.0.1:{port}") == {port}
        collector.shutdown()
    assert sorted(span.name for span in spans) == ["compute"] * 4 + ["infer"] * 4 + ["queue"] * 4
    assert {span.trace_id.hex() for span in spans} == {"ab" * 16}
    assert all(span.start_time_unix_nano <= span.end_time_unix_nano for span in spans)
