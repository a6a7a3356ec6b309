"""The dashboard and the alert rules, against a real Prometheus that scrapes a server under load."""

import itertools
import json
import math
import re
import subprocess

import httpx
import numpy as np
import pytest
import tritonclient.grpc as triton

from narrowcast.metrics import GpuCollector
from tests.deploy.support import DEPLOY, X, infer_once, linear, traffic
from tests.harness import Server
from tests.programs import free_port, program, running, wait_until

DASHBOARD = json.loads((DEPLOY / "grafana/dashboard.json").read_text())
QUERIES = {
    f"{panel['title']} {target['refId']}": target["expr"]
    for panel in DASHBOARD["panels"]
    for target in panel["targets"]
}
RULES = DEPLOY / "prometheus/alerts.yaml"


def test_the_alert_rules_pass_their_cases():
    cases = DEPLOY / "prometheus/alerts.test.yaml"
    subprocess.run([program("promtool"), "test", "rules", cases], check=True)
    assert set(re.findall(r"alert: (\w+)", RULES.read_text())) == set(
        re.findall(r"alertname: (\w+)", cases.read_text())
    )


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    binary, folder = program("prometheus"), tmp_path_factory.mktemp("prometheus")
    with Server() as server:
        server.upload("linear", linear(1), precision=["fp32", "fp16"])
        config = (DEPLOY / "prometheus/prometheus.yml").read_text()
        for shipped, here in {
            "narrowcast:8002": server.metrics,
            "15s": "300ms",
            RULES.name: str(RULES),
        }.items():
            config = config.replace(shipped, here)
        (folder / "prometheus.yml").write_text(config)
        command = [binary, f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"]
        requests = itertools.cycle(
            [
                ("linear:fp32", X),
                ("linear:fp16", X),
                ("linear:fp16", np.full_like(X, np.inf)),  # fp32 answers
                ("linear:fp16", X[:, :3]),  # an error
                ("unknown", X),
            ]
        )
        port = free_port()  # late, so that nothing else takes it first
        with (
            running([*command, f"--web.listen-address=127.0.0.1:{port}"], port, folder / "log"),
            triton.InferenceServerClient(server.grpc) as stock,
            traffic(lambda: infer_once(stock, *next(requests))),
            httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client,
        ):
            wait_until(lambda: client.get("/-/ready").is_success)
            yield (
                lambda path, **query: (
                    client.get(f"/api/v1/{path}", params=query).raise_for_status().json()["data"]
                )
            )


def numbers(prometheus, query):
    query = query.replace("$__rate_interval", "1m").replace("$model", "linear")
    series = prometheus("query", query=query)["result"]
    return [each["metric"] for each in series if math.isfinite(float(each["value"][1]))]


@pytest.mark.parametrize("name", QUERIES)
def test_every_panel_has_data(prometheus, name):
    wait_until(lambda: numbers(prometheus, QUERIES[name]), 30)


@pytest.mark.parametrize("name", ["Requests A", "Latency A", "Error on the samples A", "Weights in memory A"])
def test_panels_tell_precisions_apart(prometheus, name):
    wait_until(lambda: {s["precision"] for s in numbers(prometheus, QUERIES[name])} == {"fp32", "fp16"}, 30)


def test_the_rules_evaluate_and_name_only_series_that_exist(prometheus, monkeypatch):
    wait_until(lambda: numbers(prometheus, "narrowcast_fallbacks_total"))
    wait_until(lambda: {rule["health"] for rule in prometheus("rules")["groups"][0]["rules"]} == {"ok"})
    monkeypatch.setattr("narrowcast.metrics.REGISTRY.register", lambda _: None)
    on_a_gpu = {family.name for family in GpuCollector(lambda: [(0, 0.5, 1, 2)]).collect()}
    named = set(re.findall(r"narrowcast_\w+", RULES.read_text() + json.dumps(DASHBOARD)))
    assert named <= {*prometheus("label/__name__/values"), *on_a_gpu}
