"""What can be checked of the chart, the image, compose and KServe with no cluster or container engine."""

import base64
import json
import os
import re
import subprocess

import httpx
import pytest
import yaml

from narrowcast import __version__
from narrowcast.settings import Settings
from tests.deploy.support import DEPLOY, ROOT, X, is_answer, linear
from tests.harness import Server
from tests.programs import program

CHART = DEPLOY / "helm/narrowcast"
SHARED = ["--set=store.url=s3://models/production", "--set=store.credentialsSecret=s3"]
EVERYTHING = [
    *SHARED,
    f"--values={CHART}/values-gpu.yaml",
    "--set=autoscaling.enabled=true,tokens.existingSecret=tokens,tls.secret=tls,tls.mutual=true",
    "--set=monitoring.serviceMonitor=true,monitoring.labels.release=prometheus",
    f"--set-file=monitoring.rules={DEPLOY}/prometheus/alerts.yaml",
    f"--set-file=monitoring.dashboard={DEPLOY}/grafana/dashboard.json",
]


def helm(*arguments):
    return subprocess.run([program("helm"), *arguments], capture_output=True, text=True)


def render(*values):
    """The first object of each kind."""
    result = helm("template", "test", CHART, *values)
    assert result.returncode == 0, result.stderr
    return {item["kind"]: item for item in reversed(list(yaml.safe_load_all(result.stdout))) if item}


def pod_of(objects):
    return objects["Deployment"]["spec"]["template"]["spec"]


def serve(container, mounts, env=None, **client_options):
    """Runs a container's command line here: on loopback and free ports, with its folders moved."""
    command, *arguments = container["args"]
    assert command == "serve"
    for inside, here in mounts.items():
        arguments = [argument.replace(inside, str(here)) for argument in arguments]
    here = ["--host=127.0.0.1", "--grpc-port=0", "--http-port=0", "--metrics-port=0"]
    return Server(*arguments, *here, env=env, **client_options)


@pytest.mark.parametrize("values", [[], EVERYTHING], ids=["defaults", "everything"])
def test_the_chart_lints(values):
    result = helm("lint", "--strict", CHART, *values)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ("replicas=2", "must share a store"),
        ("autoscaling.enabled=true", "must share a store"),
        ("store.url=/data", "must be s3://"),
        ("tls.mutual=true", "needs tls.secret"),
    ],
)
def test_unsafe_values_are_refused(values, cause):
    assert cause in helm("template", CHART, "--set", values).stderr


def test_numbers_in_a_values_file_are_rendered_as_written(tmp_path):
    values = {
        "args": ["--max-upload-size", 3000000000],
        "env": {"NARROWCAST_MEMORY_BUDGET": 2000000000, "NARROWCAST_TOLERANCE": 0.02, "TEXT": 'a "b"'},
        "tokens": {"admin": 123456789},
    }
    (tmp_path / "values.yaml").write_text(yaml.safe_dump(values))
    objects = render(f"--values={tmp_path}/values.yaml")
    (container,) = pod_of(objects)["containers"]
    assert container["args"][-1] == "3000000000"
    assert [variable["value"] for variable in container["env"]] == ["2000000000", "0.02", 'a "b"']
    assert base64.b64decode(objects["Secret"]["data"]["NARROWCAST_ADMIN_TOKEN"]) == b"123456789"


def test_every_option_renders():
    objects = render(*EVERYTHING)
    (container,) = pod_of(objects)["containers"]
    assert {"PodDisruptionBudget", "ServiceMonitor"} <= set(objects)
    assert not {"PersistentVolumeClaim", "Secret"} & set(objects)
    assert "replicas" not in objects["Deployment"]["spec"]  # or each upgrade would undo the autoscaler
    (metric,) = objects["HorizontalPodAutoscaler"]["spec"]["metrics"]
    assert metric["pods"]["metric"]["name"] == "narrowcast_queue_depth"
    assert container["image"] == f"narrowcast:{__version__}-cuda"
    assert container["resources"]["limits"]["nvidia.com/gpu"] == 1
    assert [source["secretRef"]["name"] for source in container["envFrom"]] == ["tokens", "s3"]
    assert objects["PrometheusRule"]["spec"] == yaml.safe_load(
        (DEPLOY / "prometheus/alerts.yaml").read_text()
    )
    assert json.loads(objects["ConfigMap"]["data"]["narrowcast.json"])["panels"]
    selector = objects["ServiceMonitor"]["spec"]["selector"]["matchLabels"]
    assert selector.items() <= objects["Service"]["metadata"]["labels"].items()
    options = {argument[2:].partition("=")[0].replace("-", "_") for argument in container["args"][1:]}
    assert options <= set(vars(Settings()))


def test_the_charts_command_line_serves_and_passes_its_probes(tmp_path):
    objects = render("--set=tokens.admin=admin-secret,tokens.infer=infer-secret")
    pod = pod_of(objects)
    (container,) = pod["containers"]
    env = {name: base64.b64decode(value).decode() for name, value in objects["Secret"]["data"].items()}
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert ports == {name: getattr(Settings(), f"{name}_port") for name in ports}
    assert pod["enableServiceLinks"] is False
    with serve(container, {"/var/lib/narrowcast": tmp_path}, env, token="admin-secret") as server:
        for kind in ("startup", "readiness", "liveness"):
            probe = container[f"{kind}Probe"]["httpGet"]
            url = f"http://{server.addresses[probe['port']]}{probe['path']}"
            # The kubelet names the pod's address as the host.
            assert httpx.get(url, headers={"Host": "10.1.2.3:8002"}, trust_env=False).status_code == 200
        assert server.run("models").returncode == 1
        server.upload("linear", linear(1))
        assert is_answer(server.client.infer("linear", {"x": X})["y"], 1)
        assert server.stop() == 0
        assert all(json.loads(line) for line in server.output().splitlines())
    assert (tmp_path / "routing/linear").exists()


def test_the_kserve_runtimes_command_line_serves(tmp_path):
    runtime, service = (
        yaml.safe_load((DEPLOY / f"kserve/{name}.yaml").read_text())
        for name in ("serving-runtime", "inference-service")
    )
    (container,) = runtime["spec"]["containers"]
    model = service["spec"]["predictor"]["model"]
    assert container["image"] == f"narrowcast:{__version__}"
    (tmp_path / "model.onnx").write_bytes(linear(1).SerializeToString())
    mounts = {"/tmp/store": tmp_path / "store", "/mnt/models": tmp_path, "{{.Name}}": "linear"}
    with serve(container, mounts, {each["name"]: each["value"] for each in model["env"]}) as server:
        body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": X.shape, "data": X.tolist()}]}
        with httpx.Client(base_url=f"http://{server.http}", trust_env=False) as client:
            assert client.get(model["readinessProbe"]["httpGet"]["path"]).status_code == 200
            (output,) = client.post("/v2/models/linear/infer", json=body).json()["outputs"]
        assert output["shape"] == [2, 16]
        assert server.metric("requests_total", precision="auto", code="OK") == 1


def test_compose_needs_a_token_and_publishes_on_loopback():
    def config(token):
        command = [program("docker-compose"), "--file", DEPLOY / "compose.yaml", "config", "--format=json"]
        env = {**os.environ, "NARROWCAST_ADMIN_TOKEN": token}
        return subprocess.run(command, capture_output=True, text=True, env=env)

    assert "choose the token" in config("").stderr
    services = json.loads(config("secret").stdout)["services"]
    assert {port["host_ip"] for service in services.values() for port in service["ports"]} == {"127.0.0.1"}
    mounted = [
        v["source"] for service in services.values() for v in service["volumes"] if v["type"] == "bind"
    ]
    assert mounted and all(map(os.path.exists, mounted))


def test_the_image_copies_files_that_exist_and_reach_the_build():
    copied = re.findall(r"^COPY (?!--from)(.+) \S+$", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    paths = set(" ".join(copied).split())
    assert paths == set(re.findall(r"^!(.+)$", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert all((ROOT / path).exists() for path in paths)
