"""What onnxruntime makes of a graph, read from the rewritten copy that it can save."""

import platform
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx_ir as ir

from narrowcast.engines.base import Execution, Graph
from narrowcast.engines.layers import Layer, is_heavy, summarize
from narrowcast.engines.ort import CPU_PROVIDER, open_session, session_options

_NARROW = {ir.DataType.FLOAT16: "fp16", ir.DataType.BFLOAT16: "bf16"}
_BYTES = (ir.DataType.INT8, ir.DataType.UINT8)


def cpu_execution(graph: Graph) -> Execution:
    layers = executed_layers(graph, session_options(graph.plan, threads=1), [CPU_PROVIDER])
    if platform.machine() == "x86_64":  # its few 16-bit kernels there convert, and compute in fp32
        layers = [one._replace(precision="fp32") if one.precision != "int8" else one for one in layers]
    return summarize(layers)


def executed_layers(graph: Graph, options: Any, providers: list[Any]) -> list[Layer]:
    """Loads the graph once more, so it is for the converter, not for the serving process."""
    with tempfile.TemporaryDirectory() as folder:
        rewritten = Path(folder, "model.onnx")
        options.optimized_model_filepath = str(rewritten)
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
        options.add_session_config_entry("session.disable_prepacking", "1")
        open_session(graph, options, providers)
        return list(layers_of(rewritten))


def layers_of(path: Path) -> Iterator[Layer]:
    """Each node at the precision of its operands."""
    for node in ir.load(path).graph.all_nodes():
        types = [value.dtype for value in node.inputs[:2] if value is not None]
        if node.op_type.startswith("QLinear") or (is_heavy(node.op_type) and any(t in _BYTES for t in types)):
            precision = "int8"
        else:
            precision = next((_NARROW[dtype] for dtype in types if dtype in _NARROW), "fp32")
        yield Layer([node.name or ""], node.op_type, precision)
