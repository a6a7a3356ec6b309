"""The CUDA device: every visible GPU, or one of them."""

import logging
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from narrowcast.engines.base import Device, Graph, Predictor, RunPlan, Usage
from narrowcast.engines.cuda.budget import Budget
from narrowcast.engines.cuda.driver import Gpu, blaming_a_dead_gpu, tensorrt_version, trial_model
from narrowcast.engines.cuda.kernels import FLOATS, has_kernel
from narrowcast.engines.cuda.sessions import LOADING, Sessions
from narrowcast.engines.cuda.tensorrt import NOT_INSTALLED, TENSORRT, fit_profile, profiled
from narrowcast.engines.guarded import guarded
from narrowcast.engines.ort import ENGINE, SessionPredictor, runtime_version
from narrowcast.engines.ort_binding import can_bind
from narrowcast.errors import Refused
from narrowcast.tensors import Array, Tensors

if TYPE_CHECKING:
    import onnx_ir as ir

log = logging.getLogger(__name__)

_PREDICTORS_PER_GPU = 2  # one copies while the other computes
_AMPERE = 8
_MAX_POOL_REVISED = 22


class CudaDevice(Device):
    """With no GPUs it is absent: it tells the converter which kernels exist, and loads nothing."""

    batch_bytes = 64 << 20
    partitions = True
    pads_lengths = True

    def __init__(self, name: str, gpus: Sequence[Gpu], memory: int | None = None) -> None:
        self.name = name
        self.present = bool(gpus)
        self.slots = _PREDICTORS_PER_GPU * len(gpus) or 1
        self._gpus = gpus
        self._budgets = {gpu.place: Budget(gpu.place, memory) for gpu in gpus if memory}
        self._has_cupy = find_spec("cupy") is not None
        if gpus and not self._has_cupy:
            log.warning('CuPy is absent, so no pinned buffers or CUDA graphs: pip install ".[cuda]"')
        self.pins_inputs = bool(gpus) and self._has_cupy

    def supports(self, op: str, dtype: str, opset: int) -> bool:
        if op == "MaxPool":  # see `adapt`
            opset = min(opset, _MAX_POOL_REVISED - 1)
        return has_kernel(op, dtype if dtype in FLOATS else "float", opset)

    def engines(self, precision: str) -> Sequence[str]:
        if precision == "int8":
            if not self._tensorrt:
                cause = NOT_INSTALLED if self.present else "it can be built only on the GPU itself"
                raise Refused(f"int8 on CUDA needs TensorRT, and {cause}")
            return (TENSORRT,)
        # onnxruntime cannot turn TensorRT's TF32 off, and TensorRT widens no type that the GPU lacks.
        if precision == "fp32" or not self.native(precision) or self.missing_engines():
            return (ENGINE,)
        return (ENGINE, TENSORRT)

    def missing_engines(self) -> dict[str, str]:
        return {TENSORRT: NOT_INSTALLED} if self.present and not self._tensorrt else {}

    def keeps_fp32(self, engine: str) -> bool:
        return engine != TENSORRT or not self.present  # a file has its types; see `tensorrt_options`

    def native(self, precision: str) -> bool:
        if precision in ("bf16", "tf32"):
            return all(gpu.generation >= _AMPERE for gpu in self._gpus)
        return precision != "int8" or bool(self._tensorrt)

    def adapt(self, model: "ir.Model", plan: RunPlan) -> RunPlan:
        from narrowcast.engines.adapters import widen_bf16
        from narrowcast.engines.cuda.max_pool import replace_max_pools

        if not self.native("bf16"):
            widen_bf16(model)
        if plan.engine != TENSORRT and model.opset_imports.get("", 0) >= _MAX_POOL_REVISED:
            replace_max_pools(model)
        return plan

    def finish(self, model: "ir.Model", plan: RunPlan) -> RunPlan:
        from narrowcast.engines.cuda.channels_last import put_channels_last
        from narrowcast.engines.cuda.crossings import carry_across

        if plan.engine == TENSORRT:
            return fit_profile(model, plan)
        if not plan.replay_obstacle:
            carry_across(model)
        if plan.optimize:
            put_channels_last(model, plan.precision)
        for node in model.graph:  # onnxruntime tells by name which nodes it leaves to the CPU
            node.name = node.name or node.outputs[0].name
        return plan

    def pin(self, memory: Array) -> Callable[[], None] | None:
        from narrowcast.engines.cuda.pinned import pin

        return pin(memory, self._gpus[0].place)

    def load(self, graph: Graph) -> Predictor:
        return self.load_pool(graph, 1)[0]

    def load_pool(self, graph: Graph, count: int | None = None) -> list[Predictor]:
        if not self.present:
            raise Refused(f"{self.name} is not present on this machine, so nothing can run on it")
        count = count or self.slots
        with ExitStack() as undo:
            pool = []
            for index, gpu in enumerate(self._gpus[:count]):
                share = len(range(index, count, len(self._gpus)))
                pool += [undo.enter_context(closing(one)) for one in self._load_on(gpu, graph, share)]
            undo.pop_all()
        return [profiled(guarded(predictor, graph.plan), graph.plan) for predictor in pool]

    def prove(self) -> None:
        """Runs a kernel on each GPU: libraries that load can still be wrong for the hardware."""
        with tempfile.TemporaryDirectory() as folder:
            graph = Graph(Path(folder, "model.onnx"), RunPlan(engine=ENGINE))
            graph.path.write_bytes(trial_model())
            for predictor in self.load_pool(graph, len(self._gpus)):
                with closing(predictor):
                    predictor.run({"x": np.ones(2, np.float32)})

    def usage(self) -> list[Usage]:
        found = []
        for gpu in self._gpus if self._nvml else ():
            with suppress(self._nvml.NVMLError):  # a MIG instance has no utilisation
                handle = self._nvml.nvmlDeviceGetHandleByPciBusId(gpu.bus)
                memory = self._nvml.nvmlDeviceGetMemoryInfo(handle)
                busy = self._nvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
                found.append(Usage(gpu.place, busy, memory.used, memory.total))
        return found

    def fingerprint(self) -> str:
        names = ", ".join(sorted({gpu.name for gpu in self._gpus})) or "no GPU"
        return f"{names}; {runtime_version()}; tensorrt {self._tensorrt}"

    def _load_on(self, gpu: Gpu, graph: Graph, count: int) -> list[Predictor]:
        budget = self._budgets.get(gpu.place)
        sessions = Sessions(graph, gpu.place, budget)
        with blaming_a_dead_gpu(gpu.place):
            session = sessions.general()
        if not (self._has_cupy and can_bind(session)):
            return [_PlainPredictor(sessions, session) for _ in range(count)]
        from narrowcast.engines.cuda.program import CudaPredictor, CudaProgram
        from narrowcast.engines.cuda.stream import CudaStream

        program, new_stream = CudaProgram(sessions, session), partial(CudaStream, gpu.place, budget)
        return [CudaPredictor(new_stream, program, graph.plan, gpu.place) for _ in range(count)]

    @cached_property
    def _tensorrt(self) -> int | None:
        return tensorrt_version() if self.present else None

    @cached_property
    def _nvml(self) -> Any:
        try:
            import pynvml

            pynvml.nvmlInit()
        except Exception as error:
            log.warning("there are no GPU metrics: %s", error)
            return None
        return pynvml


class _PlainPredictor(SessionPredictor):
    """Leaves the copies to onnxruntime."""

    def __init__(self, sessions: Sessions, session: Any) -> None:
        super().__init__(
            session, partial(sessions.execution, session, "it has strings, or CuPy is absent"), sessions.place
        )
        self._attempt = sessions.attempt

    def run(self, feeds: Tensors) -> Tensors:
        with blaming_a_dead_gpu(self.place):
            return self._attempt(partial(super().run, feeds))

    def close(self) -> None:
        with LOADING:
            super().close()
