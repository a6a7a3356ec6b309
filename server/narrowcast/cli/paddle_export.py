"""Run by paddle.py in paddle2onnx's own environment, where narrowcast is not installed.

Usage: python -I paddle_export.py PROGRAM WEIGHTS OUT.onnx
"""

import math
import os
import struct
import sys
from importlib import import_module
from typing import Any

_OPSET = 17  # the first with LayerNormalization; paddle2onnx goes higher where an op needs it
_NOT_INSTALLED = 3


def check_weights(path: str) -> None:
    """Paddle does not notice a file that ends inside its last tensor, and makes up the missing values."""
    core, protos = import_module("paddle.base.core"), import_module("paddle.base.proto.framework_pb2")
    size = os.path.getsize(path)
    with open(path, "rb") as file:

        def read_last(layout: str) -> int:
            return int(struct.unpack(layout, file.read(struct.calcsize(layout)))[-1])

        # Each tensor: a version, its levels of detail, another version, its description, its values.
        try:
            while file.tell() < size:
                for _ in range(read_last("<IQ")):
                    file.seek(read_last("<Q"), os.SEEK_CUR)
                tensor = protos.VarType.TensorDesc.FromString(file.read(read_last("<II")))
                width = core.size_of_dtype(core.VarDesc.VarType(tensor.data_type))
                file.seek(width * math.prod(tensor.dims), os.SEEK_CUR)
            whole = file.tell() == size
        except Exception:
            whole = False
    if not whole:
        sys.exit(f"[ERROR] {path} is truncated or corrupt, or a Git LFS pointer")


def declared_names(program: str, weights: str) -> tuple[list[str], list[str]]:
    inference = import_module("paddle.inference")
    config = inference.Config(program, weights)
    config.disable_glog_info()
    config.disable_mkldnn()
    config.switch_ir_optim(False)
    predictor = inference.create_predictor(config)
    return predictor.get_input_names(), predictor.get_output_names()


def restore_names(graph: Any, inputs: list[str], outputs: list[str]) -> None:
    """From a .pdmodel, paddle2onnx reorders the inputs and numbers the outputs."""
    graph.input.sort(key=lambda value: inputs.index(value.name))
    taken = {*inputs, *(name for node in graph.node for name in node.output)}
    for value, name in zip(graph.output, outputs, strict=True):
        if name not in taken:
            graph.node.add(op_type="Identity", input=[value.name], output=[name])
            value.name = name
            taken.add(name)


def main(program: str, weights: str, target: str) -> int:
    try:
        onnx, paddle2onnx = import_module("onnx"), import_module("paddle2onnx")
    except ModuleNotFoundError:
        return _NOT_INSTALLED
    check_weights(weights)
    inputs, outputs = declared_names(program, weights)
    # Its default optimizer installs packages. Without `save_file` it returns the model's bytes.
    exported = paddle2onnx.export(program, weights, opset_version=_OPSET, optimize_tool=None)
    if not exported:
        return 1
    model = onnx.load_from_string(exported)
    restore_names(model.graph, inputs, outputs)
    onnx.save(model, target)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
