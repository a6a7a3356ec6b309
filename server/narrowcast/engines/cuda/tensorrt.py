"""What TensorRT needs of a graph, and the options of its provider."""

from typing import TYPE_CHECKING

from narrowcast.engines.base import Graph, RunPlan
from narrowcast.errors import Refused

if TYPE_CHECKING:
    import onnx_ir as ir

TENSORRT = "tensorrt"
TENSORRT_PROVIDER = "TensorrtExecutionProvider"
# A graph's 16-bit types are accepted only with these flags, and an int8 graph may hold either type.
_FLAGS = {"fp16": ["fp16"], "bf16": ["bf16"], "int8": ["int8", "fp16", "bf16"]}


def require_profile(model: "ir.Model", plan: RunPlan) -> None:
    """Without a range for each free input, the provider would rebuild its engine in the midst of traffic."""
    for value in model.graph.inputs:
        if value.shape is None or not value.shape.is_static():
            if value.name not in plan.shapes:
                raise Refused(
                    f"tensorrt needs the range of {value.name!r}: give --shape {value.name}=MIN:OPT:MAX"
                )
            if "," in (value.name or ""):
                raise Refused(f"tensorrt cannot be given a range for {value.name!r}, whose name has a comma")


def tensorrt_options(graph: Graph, place: int, workspace: int | None) -> dict[str, str]:
    options = {"device_id": str(place)}
    options |= {f"trt_{flag}_enable": "True" for flag in _FLAGS.get(graph.plan.precision, [])}
    if graph.plan.precision in ("fp16", "int8"):
        options["trt_layer_norm_fp32_fallback"] = "True"
    if workspace:
        options["trt_max_workspace_size"] = str(workspace)
    if graph.cache:
        options |= {"trt_engine_cache_enable": "True", "trt_engine_cache_path": str(graph.cache)}
    if shapes := graph.plan.shapes:
        for end in ("min", "opt", "max"):
            ranges = (f"{name}:{'x'.join(map(str, getattr(one, end)))}" for name, one in shapes.items())
            options[f"trt_profile_{end}_shapes"] = ",".join(ranges)
    return options
