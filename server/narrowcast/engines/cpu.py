"""The CPU: onnxruntime for fp32, OpenVINO for bf16, and either for int8."""

import importlib
import math
import platform
from collections.abc import Sequence
from functools import cached_property
from importlib import metadata
from typing import TYPE_CHECKING

from narrowcast.engines.base import Device, Graph, Predictor, RunPlan
from narrowcast.engines.chain import Chain, part_of
from narrowcast.engines.cores import cpu_flags, cpu_name, usable_cores
from narrowcast.engines.guarded import guarded
from narrowcast.engines.unpadded import Unpadded
from narrowcast.errors import Refused

if TYPE_CHECKING:
    import onnx_ir as ir

ONNXRUNTIME, OPENVINO = "onnxruntime", "openvino"
_MODULES = {ONNXRUNTIME: "narrowcast.engines.ort", OPENVINO: "narrowcast.engines.ov"}
_CORES_PER_SLOT = 8  # past about this many, a second batch uses cores better than a wider first one
_COARSEST_STEP = 16
_BF16_FLAGS = {"avx512_bf16", "amx_bf16"}
_VNNI_FLAGS = {"avx512_vnni", "avx_vnni"}


class CpuDevice(Device):
    name = "cpu"
    partitions = True

    def __init__(self, threads: int | None = None) -> None:
        self.threads = threads or usable_cores()
        self.slots = math.ceil(self.threads / _CORES_PER_SLOT)
        self.saturates_int8 = platform.machine() == "x86_64" and not cpu_flags() & _VNNI_FLAGS

    def supports(self, op: str, dtype: str, opset: int) -> bool:
        return True  # where a 16-bit kernel is missing, both engines compute in fp32

    def engines(self, precision: str) -> Sequence[str]:
        if precision == "tf32":
            raise Refused("tf32 needs an NVIDIA GPU, and the device is the CPU")
        if precision not in ("bf16", "int8") or not self._openvino_version:
            return (ONNXRUNTIME,)
        if precision == "int8":
            return (ONNXRUNTIME, OPENVINO)
        # With AVX-512 but no bf16 instructions, OpenVINO emulates them, more slowly than fp32.
        emulated = "avx512f" in cpu_flags() and not self.native("bf16")
        return (ONNXRUNTIME,) if emulated else (OPENVINO, ONNXRUNTIME)

    def native(self, precision: str) -> bool:
        if precision == "bf16":
            return bool(cpu_flags() & _BF16_FLAGS and self._openvino_version)
        return precision in ("fp32", "int8")

    def checks_indices(self, engine: str) -> bool:
        return engine == ONNXRUNTIME

    def adapt(self, model: "ir.Model", plan: RunPlan) -> RunPlan:
        from narrowcast.engines.adapters import for_onnxruntime

        if plan.engine != OPENVINO:
            for_onnxruntime(model)
        return plan

    def files(self, model: "ir.Model", plan: RunPlan, name: str) -> tuple[RunPlan, dict[str, "ir.Model"]]:
        if plan.engine != OPENVINO:
            return super().files(model, plan, name)
        from narrowcast.engines.ov_staging.files import openvino_files

        return openvino_files(model, plan, name, native_bf16=self.native("bf16"))

    def load(self, graph: Graph) -> Predictor:
        return self._predictors(graph, self.threads // self.slots, 1)[0]

    def load_pool(self, graph: Graph, count: int | None = None) -> list[Predictor]:
        # No more than `slots` batches ever run at once, so further predictors would only thin the threads.
        return self._predictors(graph, self.threads, min(count or self.slots, self.slots))

    def fingerprint(self) -> str:
        from narrowcast.engines.ort import runtime_version

        flags = ",".join(sorted(cpu_flags() & {"avx2", "avx512f", *_BF16_FLAGS, *_VNNI_FLAGS}))
        return f"{cpu_name()} ({flags}); {runtime_version()}; openvino {self._openvino_version}"

    def _predictors(self, graph: Graph, threads: int, count: int) -> list[Predictor]:
        predictors = _on_engines(graph, threads, count)
        if padding := graph.plan.skipped_padding:
            # The more threads there are, the less a few places cost beside another run.
            return [Unpadded(one, padding, min(2 * threads, _COARSEST_STEP)) for one in predictors]
        return predictors

    @cached_property
    def _openvino_version(self) -> str | None:
        return next((found.version for found in metadata.distributions(name=OPENVINO)), None)


def _on_engines(graph: Graph, threads: int, count: int) -> list[Predictor]:
    plan = graph.plan
    if plan.parts:
        pools = [_on_engines(part_of(graph, part), threads, count) for part in plan.parts]
        return [guarded(Chain(graph, links), plan) for links in zip(*pools, strict=True)]
    try:
        module = importlib.import_module(_MODULES[plan.engine])
    except KeyError:
        raise Refused(f"the CPU has no engine {plan.engine!r}; it has {', '.join(_MODULES)}") from None
    except ImportError as error:
        raise Refused(f"{plan.engine} cannot be imported: {error}") from None
    return [guarded(one, plan) for one in module.cpu_predictors(graph, threads, count)]
