"""Small graphs, and every engine of every device on this machine."""

import os
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from narrowcast.engines.base import RunPlan
from narrowcast.engines.devices import open_device
from narrowcast.engines.staging import stage
from narrowcast.errors import NarrowcastError

ENGINES = [
    ("cpu", "onnxruntime"),
    ("cpu", "openvino"),
    ("custom_cpu", "custom"),
    ("cuda", "onnxruntime"),
]
# Plug-in authors name their own: NARROWCAST_TEST_DEVICES="my_device ort:my_provider" pytest tests/engines
ENGINES += [(name, "") for name in os.environ.get("NARROWCAST_TEST_DEVICES", "").split()]
EXAMPLE = Path(__file__).parents[2] / "examples" / "custom_cpu"


def install(folder, distribution, devices):
    """Writes the metadata that pip would, which takes no network."""
    info = folder / f"{distribution.replace('-', '_')}-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 0\n")
    entries = "".join(f"{name} = {target}\n" for name, target in devices.items())
    (info / "entry_points.txt").write_text(f"[narrowcast.devices]\n{entries}")


@cache
def _opened(name):
    try:
        return open_device(name)
    except NarrowcastError as error:
        return error


def device_or_skip(name):
    device = _opened(name)
    if isinstance(device, NarrowcastError):
        if not name.startswith("cuda"):
            raise device
        pytest.skip(str(device))
    return device


def target_or_skip(name, engine):
    device = device_or_skip(name)
    return device, engine or device.engines("fp32")[0]


def model_of(text, opset=21, **weights):
    """Parses a graph in ONNX's text form. Each node is named after its first output."""
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> graph {text}')
    proto.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name) for name, array in weights.items()
    )
    for node in proto.graph.node:
        node.name = f"{node.output[0]}_node"
    return ir.from_proto(proto)


@contextmanager
def loaded(model, device, engine, folder, **plan):
    with closing(device.load(stage(model, device, RunPlan(engine=engine, **plan), folder))) as predictor:
        yield predictor


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)
