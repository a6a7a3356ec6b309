"""What TensorRT needs of a graph, and the options of its provider."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from narrowcast.engines.base import Graph, Predictor, RunPlan
from narrowcast.engines.wrapper import Wrapper
from narrowcast.errors import Refused
from narrowcast.tensors import ShapeRange, Tensors, join_rows

if TYPE_CHECKING:
    import onnx_ir as ir

TENSORRT = "tensorrt"
TENSORRT_PROVIDER = "TensorrtExecutionProvider"
NOT_INSTALLED = (
    'TensorRT 10 (libnvinfer.so.10) is not installed: pip install ".[tensorrt]", '
    'or beside the cuda extra, pip install "tensorrt-cu13-libs<11"'
)
_ROWS = ShapeRange(min=(1,), opt=(32,), max=(64,))  # for independent rows that were given no range
_SEPARATORS = frozenset(":,")  # of the provider's profile options, which have no way to quote them


def fit_profile(model: "ir.Model", plan: RunPlan) -> RunPlan:
    """Finds a range for each free input, and renames in place those that the options could not name.

    Without a range, the provider would rebuild its engine in the midst of traffic. Refused if one is lacking.
    """
    rows = next(iter(plan.shapes.values()), _ROWS)
    profile = {}
    for value in model.graph.inputs:
        name, shape = value.name or "", value.shape
        if shape is not None and shape.is_static():
            continue
        if name in plan.shapes:
            profile[name] = plan.shapes[name]
            continue
        row = tuple(size for size in (shape or ())[1:] if isinstance(size, int))
        if not (plan.independent_rows and shape is not None and len(row) == len(shape) - 1):
            raise Refused(f"tensorrt needs the range of {name!r}: give --shape {name}=MIN:OPT:MAX")
        profile[name] = ShapeRange(min=(rows.min[0], *row), opt=(rows.opt[0], *row), max=(rows.max[0], *row))
    aliases = _aliases(profile)
    for value in model.graph.inputs:
        value.name = aliases.get(value.name or "", value.name)
    return plan.model_copy(update={"profile": profile})


def tensorrt_options(graph: Graph, place: int, workspace: int | None) -> dict[str, str]:
    """Sets the flag of the plan's own precision, and no other.

    The provider makes a weakly typed network whatever its options, which takes a narrow type only with that
    type's flag. int8's binds just the Q/DQ nodes, but a 16-bit flag lets TensorRT lower any layer.
    """
    options, precision = {"device_id": str(place)}, graph.plan.precision
    if precision in ("fp16", "bf16", "int8"):
        options[f"trt_{precision}_enable"] = "True"
    if precision == "fp16":
        options["trt_layer_norm_fp32_fallback"] = "True"
    if workspace:
        options["trt_max_workspace_size"] = str(workspace)
    if graph.cache:
        options |= {"trt_engine_cache_enable": "True", "trt_engine_cache_path": str(graph.cache)}
    if profile := graph.plan.profile:
        aliases = _aliases(profile)
        for end in ("min", "opt", "max"):
            options[f"trt_profile_{end}_shapes"] = ",".join(
                f"{aliases.get(name, name)}:{'x'.join(map(str, getattr(span, end)))}"
                for name, span in profile.items()
            )
    return options


def profiled(predictor: Predictor, plan: RunPlan) -> Predictor:
    return _Profiled(predictor, plan) if plan.profile else predictor


class _Profiled(Wrapper):
    """Hides a profile from callers: its aliases, and a limit on rows that no operator set."""

    def __init__(self, inner: Predictor, plan: RunPlan) -> None:
        super().__init__(inner)
        self._aliases = _aliases(plan.profile)
        self._originals = {alias: name for name, alias in self._aliases.items()}
        self._most_rows = None if plan.shapes else _ROWS.max[0]

    def warm_up(self, feeds: Tensors, batch_limit: int) -> None:
        self.inner.warm_up(_renamed(feeds, self._aliases), min(batch_limit, self._most_rows or batch_limit))

    def run(self, feeds: Tensors) -> Tensors:
        return self.run_batch([feeds])

    def run_batch(self, parts: Sequence[Tensors]) -> Tensors:
        most = self._most_rows
        if most is None or (rows := sum(len(next(iter(part.values()))) for part in parts)) <= most:
            return self._run(parts)
        whole = join_rows(parts)
        cuts = (slice(start, start + most) for start in range(0, rows, most))
        return join_rows([self._run([{name: array[cut] for name, array in whole.items()}]) for cut in cuts])

    def _run(self, parts: Sequence[Tensors]) -> Tensors:
        parts = [_renamed(part, self._aliases) for part in parts]
        outputs = self.inner.run_batch(parts) if len(parts) > 1 else self.inner.run(parts[0])
        return _renamed(outputs, self._originals)  # an input may be an output too


def _aliases(profile: Mapping[str, ShapeRange]) -> dict[str, str]:
    unfit = sorted(name for name in profile if _SEPARATORS & set(name))
    return {name: f"narrowcast.input.{number}" for number, name in enumerate(unfit)}


def _renamed(tensors: Tensors, names: Mapping[str, str]) -> Tensors:
    return {names.get(name, name): array for name, array in tensors.items()}
