"""Writes the file that one engine will load."""

import shutil
from pathlib import Path

import onnx_ir as ir

from narrowcast.engines.base import Device, Graph, RunPlan
from narrowcast.engines.division import defuse_divisions
from narrowcast.engines.empties import refuse_empty_sequences
from narrowcast.engines.replayable import replay_obstacle
from narrowcast.engines.sizes import guard_sizes
from narrowcast.graph.files import save_model
from narrowcast.graph.guards import add_guards
from narrowcast.graph.walk import inline_functions

# The runtimes map weights that lie in a file of their own. OpenVINO would hold inline ones twice.
_SINGLE_FILE_BYTES = 4 << 20


def stage(model: ir.Model, device: Device, plan: RunPlan, folder: Path) -> Graph:
    """Writes model.onnx and any data in `folder`. Leaves `model` as is. Refused if unfit for the engine."""
    model = model.clone()  # the weights are shared, not copied
    if model.functions:
        inline_functions(model)
    plan = device.adapt(model, plan)
    guards = {} if device.checks_indices(plan.engine) else add_guards(model)
    if device.partitions:  # any other may lack the guard's ops
        guards |= guard_sizes(model)
        refuse_empty_sequences(model)
    defuse_divisions(model)  # on any device: it may leave the node to a CPU
    plan = plan.model_copy(update={"guards": guards, "replay_obstacle": replay_obstacle(model)})
    plan = device.finish(model, plan)
    if (plan.precision, plan.engine) == ("fp32", "onnxruntime"):
        _forget_size_names(model)
    folder.mkdir(parents=True, exist_ok=True)
    plan, files = device.files(model, plan, "model.onnx")
    for name, content in files.items():
        save_model(content, folder / name, single_file_bytes=_SINGLE_FILE_BYTES)
    # TensorRT finds a cached engine by the graph's names alone, and would take an earlier candidate's.
    shutil.rmtree(folder / "cache", ignore_errors=True)
    return Graph(folder / "model.onnx", plan, cache=folder / "cache")


def _forget_size_names(model: ir.Model) -> None:
    """fp32 answers requests whose axes share a name and differ, and onnxruntime reuses buffers by name."""
    for graph in model.graphs():
        for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
            if value.shape is not None:
                value.shape = ir.Shape([size if isinstance(size, int) else None for size in value.shape])
