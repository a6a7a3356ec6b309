"""Paddle models, served, against the answers of paddle.inference."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from narrowcast.cli.paddle import REQUIREMENTS
from tests.harness import Server, narrowcast
from tests.networks import relative

pytestmark = pytest.mark.timeout(1800)  # the first run installs a gigabyte

ENVIRONMENT = Path(__file__).parents[2] / ".cache" / "paddle"
PYTHON = ENVIRONMENT / "bin" / "python"
WITH_PADDLE = {"NARROWCAST_PADDLE_PYTHON": str(PYTHON)}
SMALL = ["two_inputs", "static_two_inputs", "upscale_in_train", "downscale_in_infer"]
MODELS = {"json": [*SMALL, "resnet50", "unconvertible"], "pdmodel": [*SMALL, "resnet50"]}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """FORMAT/NAME/inference.*"""
    stamp, wanted = ENVIRONMENT / "installed", " ".join(REQUIREMENTS)
    if not stamp.exists() or stamp.read_text() != wanted:
        subprocess.run([sys.executable, "-m", "venv", "--clear", ENVIRONMENT], check=True)
        subprocess.run([ENVIRONMENT / "bin" / "pip", "install", "--quiet", *REQUIREMENTS], check=True)
        stamp.write_text(wanted)
    folder = tmp_path_factory.mktemp("paddle")
    for kind, names in MODELS.items():
        command = [PYTHON, "-I", Path(__file__).with_name("paddle_models.py"), folder / kind, *names]
        subprocess.run(
            command, check=True, env=os.environ | {"FLAGS_enable_pir_api": str(int(kind == "json"))}
        )
    return folder


def assert_answers_as_paddle(client, name, folder):
    inputs, expected = (dict(np.load(folder / f"{side}.npz")) for side in ("inputs", "outputs"))
    assert [tensor.name for tensor in client.metadata(name).inputs] == list(inputs)
    for given in (dict(reversed(inputs.items())), list(inputs.values())):
        outputs = client.infer(name, given)
        assert list(outputs) == list(expected)
        for key, value in expected.items():
            assert relative(outputs[key], value) < 1e-4


@pytest.mark.parametrize("name", [*SMALL, "resnet50"])
@pytest.mark.parametrize("kind", MODELS)
def test_upload(server, models, kind, name):
    folder = models / kind / name
    run = server.run("upload", f"{kind}-{name}", folder / f"inference.{kind}", env=WITH_PADDLE)
    assert run.returncode == 0, run.stderr
    assert_answers_as_paddle(server.client, f"{kind}-{name}", folder)


def test_serve_a_folder_and_restart(models, tmp_path):
    folder = models / "pdmodel" / "two_inputs"
    for _ in range(2):
        with Server(folder, store=tmp_path, env=WITH_PADDLE) as server:
            assert_answers_as_paddle(server.client, "two_inputs", folder)
            metadata = server.client.metadata("two_inputs")
            assert [tensor.name for tensor in metadata.inputs] == ["input1", "input0"]
            assert metadata.versions == (1,)


def test_convert_a_prefix(models, tmp_path):
    prefix = models / "pdmodel" / "static_two_inputs" / "inference"
    run = narrowcast("convert", prefix, tmp_path / "out.onnx", "--precision", "fp16", env=WITH_PADDLE)
    assert run.returncode == 0, run.stderr
    graph = onnx.load(tmp_path / "out.onnx").graph
    assert [value.name for value in graph.input] == ["input1", "input0"]
    assert onnx.TensorProto.FLOAT16 in {weight.data_type for weight in graph.initializer}


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("cut", ["values", "tensor"])
def test_truncated_weights_are_refused(models, tmp_path, kind, cut):
    folder = shutil.copytree(models / kind / "upscale_in_train", tmp_path / "model")
    weights = folder / "inference.pdiparams"
    # The last tensor is 8x4 floats after a 26-byte header.
    os.truncate(weights, weights.stat().st_size - {"values": 20, "tensor": 128 + 26}[cut])
    run = narrowcast("convert", folder, tmp_path / "out.onnx", env=WITH_PADDLE)
    assert run.returncode == 1
    assert "truncated" in run.stderr or "complete or damaged" in run.stderr, run.stderr


def test_an_op_that_paddle2onnx_lacks(models, tmp_path):
    run = narrowcast("convert", models / "json" / "unconvertible", tmp_path / "out.onnx", env=WITH_PADDLE)
    assert run.returncode == 1
    assert "unsupported operators" in run.stderr
