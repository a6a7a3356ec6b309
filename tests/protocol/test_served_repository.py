"""`narrowcast serve DIR` on a Triton model repository."""

from contextlib import closing

import numpy as np
import pytest

from tests.harness import Server
from tests.networks import dense, network, normal, scaled
from tests.protocol.support import Triton, X, answered_by

TENSORS = """
    input { name: "x" data_type: TYPE_FP32 dims: [2, 2] reshape { shape: [4] } }
    output { name: "y" data_type: TYPE_FP32 dims: [4] label_filename: "labels.txt" }
"""
TENSORRT = """optimization { execution_accelerators { gpu_execution_accelerator {
    name: "tensorrt" parameters { key: "precision_mode" value: "FP16" } } } }"""
REFUSED = {
    "ensemble": (
        'platform: "ensemble" ensemble_scheduling { step { model_name: "a" } }',
        "ensemble_scheduling",
    ),
    "stateful": ("sequence_batching { max_sequence_idle_microseconds: 5 }", "sequence_batching"),
    "script": ('backend: "python"', "backend 'python'"),
}


def write(folder, config, models, filename="model.onnx"):
    for version, model in models.items():
        (folder / str(version)).mkdir(parents=True, exist_ok=True)
        (folder / str(version) / filename).write_bytes(model.SerializeToString())
    if config is not None:
        (folder / "config.pbtxt").write_text(config)


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    write(root / "bare", None, {1: scaled(1), 7: scaled(7)})
    policy = 'version_policy { specific { versions: [2, 7] } } default_model_filename: "net.onnx"'
    write(root / "picked", policy, {n: scaled(n) for n in (2, 7, 9)}, "net.onnx")
    batching = "max_batch_size: 3 dynamic_batching {} instance_group { count: 1 kind: KIND_CPU }"
    write(root / "shaped", batching + TENSORS, {1: scaled(2)})
    (root / "shaped/labels.txt").write_text("ant\nbee\ncat\ndog\n")
    write(root / "half", TENSORRT, {1: dense()})
    write(root / "broken", "", {1: network("(float[n] x) => (float[n] y) { y = Nothing(x) }")})
    for name, (config, _) in REFUSED.items():
        write(root / name, config, {1: scaled(1)})
    with Server(root) as server, closing(Triton(server, "grpc")) as client:
        yield client


def test_version_numbers_and_policy_are_kept(triton):
    assert triton.get_model_metadata("bare").versions == ["7"]
    assert triton.get_model_metadata("picked").versions == ["2", "7"]
    for version, factor in [("", 7), ("2", 2), ("7", 7)]:
        assert triton.is_model_ready("picked", version)
        np.testing.assert_array_equal(triton.run("picked", model_version=version).as_numpy("y"), factor * X)
    with triton.fails("NOT_FOUND", "no version '9'"):
        triton.run("picked", model_version="9")


def test_batch_size_instances_reshape_and_labels(triton):
    config = triton.get_model_config("shaped").config
    assert (config.max_batch_size, config.input[0].dims, config.input[0].reshape.shape) == (3, [2, 2], [4])
    assert config.HasField("dynamic_batching") and config.instance_group[0].count == 1
    assert triton.get_model_metadata("shaped").inputs[0].shape == [-1, 2, 2]
    result = triton.run("shaped", X.reshape(2, 2, 2), outputs=[triton.output("y", class_count=1)])
    assert result.as_numpy("y").tolist() == [[b"6.000000:3:dog"], [b"14.000000:3:dog"]]
    with triton.fails("INVALID_ARGUMENT", "max_batch_size is 3"):
        triton.run("shaped", normal(4, 2, 2))


def test_tensorrt_precision_mode(triton):
    assert answered_by(triton.run("half", normal(1, 32))) == ("1", "fp16")


def test_what_we_lack_refuses_that_model_by_name(triton):
    index = {entry["name"]: entry for entry in triton.index()}
    for name, (_, words) in (REFUSED | {"broken": ("", "Nothing")}).items():
        assert index[name]["state"] == "UNAVAILABLE" and words in index[name]["reason"]
        assert not triton.is_model_ready(name)
        with triton.fails("FAILED_PRECONDITION", words):
            triton.load_model(name)
    assert triton.is_server_ready()


def test_a_restart_adds_no_version_unless_a_file_changed(tmp_path):
    root = tmp_path / "models"
    for factor, versions in [(2, ["4"]), (2, ["4"]), (3, ["4", "5"])]:
        write(root / "m", None, {4: scaled(factor)})
        with Server(root, store=tmp_path / "store") as server, closing(Triton(server, "http")) as triton:
            assert triton.get_model_metadata("m")["versions"] == versions
            np.testing.assert_array_equal(triton.run("m").as_numpy("y"), factor * X)
