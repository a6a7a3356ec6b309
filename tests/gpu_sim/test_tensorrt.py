"""onnxruntime's real TensorRT provider, up to the point where it would need TensorRT itself."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from narrowcast.engines.base import RunPlan
from narrowcast.engines.cuda.sessions import Sessions
from narrowcast.engines.staging import stage
from tests.engines.helpers import model_of
from tests.engines.test_tensorrt import AWKWARD, OnCpu

# As NVIDIA's package does, it loads the libraries that lie beside it, which are on no search path.
PACKAGE = """
import ctypes, pathlib
for library in pathlib.Path(__file__).parent.glob("*.so.10"):
    ctypes.CDLL(str(library))
"""
LOAD = """
import json, sys
from narrowcast.engines.cuda.driver import tensorrt_version
import onnxruntime

print("version:", tensorrt_version(), flush=True)
providers = [tuple(provider) for provider in json.loads(sys.argv[2])]
onnxruntime.InferenceSession(sys.argv[1], None, providers, enable_fallback=False)
"""
WEAKLY_TYPED = "version: 101601\nnetwork flags: 0\n"


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    package = tmp_path_factory.mktemp("site") / "tensorrt_libs"
    package.mkdir()
    (package / "__init__.py").write_text(PACKAGE)
    for name in ("libnvinfer.so.10", "libnvonnxparser.so.10"):
        source = Path(__file__).with_name("nvinfer.cc")
        subprocess.run(
            ["g++", "-shared", "-fPIC", source, "-o", package / name, f"-Wl,-soname,{name}"], check=True
        )
    env = os.environ | {"PYTHONPATH": f"{package.parent}{os.pathsep}{os.environ['PYTHONPATH']}"}

    def load(graph, **changes):
        providers = Sessions(graph, 0).providers()
        providers[0][1].update(changes)
        command = [sys.executable, "-c", LOAD, graph.path, json.dumps(providers)]
        return subprocess.run(command, env=env, capture_output=True, text=True)

    return load


def staged(folder, precision):
    plan = RunPlan(engine="tensorrt", precision=precision, independent_rows=True)
    return stage(model_of(AWKWARD), OnCpu(), plan, folder)


@pytest.mark.parametrize("precision", ["tf32", "fp16", "bf16", "int8"])
def test_the_provider_takes_our_options(precision, load, tmp_path):
    """tf32 sets no precision flag. If its network is ever strongly typed, drop the flags and `keeps_fp32`."""
    result = load(staged(tmp_path, precision))
    assert result.stdout == WEAKLY_TYPED, result.stderr
    assert "profile" not in result.stderr.lower()


def test_the_provider_would_complain_of_a_name_without_its_alias(load, tmp_path):
    result = load(staged(tmp_path, "fp16"), trt_profile_min_shapes="a,b:1x3")
    assert "trt_profile_min_shapes' is wrong" in result.stderr
