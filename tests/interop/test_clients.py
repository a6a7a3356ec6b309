"""perf_analyzer, KServe's clients and grpcurl, as `make interop` installs them."""

import base64
import csv
import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.harness import Server
from tests.networks import dense, network, scaled

INSTALLED = Path(__file__).parents[2] / ".cache" / "interop"
GLIBC = INSTALLED / "tools/x86_64-conda-linux-gnu/sysroot/lib64"
PERF_ANALYZER = [
    *(GLIBC / "ld-linux-x86-64.so.2", "--library-path", f"{GLIBC}:{INSTALLED}/tools/lib"),
    INSTALLED / "perf/perf_analyzer/bin/perf_analyzer",
]


@pytest.fixture(scope="module")
def server():
    with Server("--shared-memory") as running:
        running.upload("double", scaled(2))
        running.upload("text", network("(string[n] x) => (string[n] y) { y = Identity(x) }"))
        running.upload("dense", dense(), precision=["fp32", "fp16"])
        yield running


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("transport", "model", "options"),
    [
        ("grpc", "dense", ""),
        ("grpc", "dense:fp16", "--async -b 4"),
        ("grpc", "dense", "--streaming -x 1"),
        ("grpc", "dense", "--shared-memory system"),
        ("grpc", "text", "--shape x:3"),
        ("http", "dense", ""),
        ("http", "dense:fp16", "--async -b 4"),
        ("http", "dense", "--input-tensor-format json --output-tensor-format json"),
        ("http", "dense", "--shared-memory system"),
    ],
)
def test_perf_analyzer(server, tmp_path, transport, model, options):
    name, _, precision = model.partition(":")

    def counts():
        labels = {"model": name, "precision": precision or "fp32"}
        answered = server.metric("requests_total", code="OK", **labels)
        return np.array([answered, server.metric("requests_total", **labels) - answered])

    before = counts()
    target = ["-m", model, "-i", transport, "-u", server.addresses[transport], *options.split()]
    run(*PERF_ANALYZER, *target, "--concurrency-range", 2, "--request-count", 200, "-f", tmp_path / "out.csv")
    answered, failed = counts() - before
    assert answered >= 200 and failed == 0
    with (tmp_path / "out.csv").open() as file:
        (row,) = csv.DictReader(file)
    assert float(row["Inferences/Second"]) > 0 and int(row["Server Compute Infer"]) > 0


def test_kserve_clients(server):
    script = Path(__file__).with_name("kserve_calls.py")
    printed = run(INSTALLED / "kserve/bin/python", "-I", script, server.grpc, f"http://{server.http}")
    expected = {
        "health": [True, True],
        "ready": [True, False],
        "double": [["k1", [[2.0] * 4] * 2]] * 2,
        "text": [["k1", ["a", "é"]]] * 2,
    }
    assert json.loads(printed.splitlines()[-1]) == {"grpc": expected, "rest": expected}


def test_grpcurl_through_reflection(server):
    grpcurl, service = [INSTALLED / "tools/bin/grpcurl", "-plaintext"], "inference.GRPCInferenceService"
    assert {service, "narrowcast.Registry"} <= set(run(*grpcurl, server.grpc, "list").split())
    assert "rpc ModelStreamInfer" in run(*grpcurl, server.grpc, "describe", service)
    assert json.loads(run(*grpcurl, server.grpc, "grpc.health.v1.Health/Check")) == {"status": "SERVING"}
    x = {"name": "x", "datatype": "FP32", "shape": [1, 4], "contents": {"fp32_contents": [1, 2, 3, 4]}}
    message = json.dumps({"model_name": "double", "inputs": [x]})
    (raw,) = json.loads(run(*grpcurl, "-d", message, server.grpc, f"{service}/ModelInfer"))[
        "rawOutputContents"
    ]
    assert np.frombuffer(base64.b64decode(raw), np.float32).tolist() == [2, 4, 6, 8]
