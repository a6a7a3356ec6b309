"""onnxruntime sessions on one GPU, on the CUDA provider or on TensorRT in front of it."""

import re
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import onnx_ir as ir

from narrowcast.engines.base import Execution, Graph
from narrowcast.engines.cuda.budget import Budget
from narrowcast.engines.cuda.driver import PROVIDER
from narrowcast.engines.cuda.tensorrt import TENSORRT, TENSORRT_PROVIDER, tensorrt_options
from narrowcast.engines.layers import summarize
from narrowcast.engines.ort import cpu_nodes, open_session, session_options
from narrowcast.errors import Refused
from narrowcast.graph.walk import from_request

# Opening or closing a session waits for the whole GPU, which CUDA forbids while any stream is capturing.
# So those and captures take turns. Runs and replays never wait for it.
LOADING = threading.RLock()
_MET_A_CAPTURE = re.compile(r"CUDA failure 900\b")
# Attention's kernels. cuDNN's would build a plan for each new shape, and those from TensorRT keep a table in
# the arena, where an earlier recording could write over it.
_FLASH, _MEMORY_EFFICIENT, _UNFUSED = 1, 2, 16
_T = TypeVar("_T")


@dataclass(frozen=True)
class Sessions:
    graph: Graph
    place: int
    budget: Budget | None = None

    def general(self) -> Any:
        """For every shape. It is thread-safe, and gives each concurrent run a stream of its own."""
        with LOADING:
            if self.budget:
                self.budget.trim()  # weights that landed in a large free block would keep all of it
            return self._open(self._options(), self.providers())

    def recording(self, stream: int, limit: int) -> Any:
        """For CUDA graphs on `stream`, with an arena of its own, of `limit` bytes unless that is 0."""
        cuda = {"user_compute_stream": str(stream)}
        if limit:
            cuda["gpu_mem_limit"] = str(limit)
        return self._open(self._options(shared_arena=False), self.providers(**cuda))

    def attempt(self, run: Callable[[], _T]) -> _T:
        """Runs the general session, and again if it failed only for what other work was doing."""
        attempt = partial(self.budget.with_room, run) if self.budget else run
        try:
            return attempt()
        except Exception as error:
            if not _MET_A_CAPTURE.search(str(error)):
                raise
        with LOADING:
            return attempt()

    def providers(self, **cuda: str) -> list[tuple[str, dict[str, str]]]:
        plan = self.graph.plan
        cuda |= {
            "device_id": str(self.place),
            "use_tf32": "1" if plan.precision == "tf32" else "0",
            "cudnn_conv_algo_search": "HEURISTIC",  # the default times every algorithm at each new shape
            "sdpa_kernel": str(_FLASH | _MEMORY_EFFICIENT | _UNFUSED),
            "fuse_conv_bias": "1" if plan.optimize and plan.precision in ("fp16", "tf32") else "0",
        }
        if plan.engine != TENSORRT:
            return [(PROVIDER, cuda)]
        workspace = self.budget.workspace_bytes if self.budget else None
        return [(TENSORRT_PROVIDER, tensorrt_options(self.graph, self.place, workspace)), (PROVIDER, cuda)]

    def execution(self, session: Any, replay_obstacle: str) -> Execution:
        notes = (f"it runs without CUDA graphs, since {replay_obstacle}",) if replay_obstacle else ()
        if self.graph.plan.engine == TENSORRT:  # its engines do not show their layers
            return Execution(cpu_nodes=self.work_on_cpu(session), notes=notes)
        from narrowcast.engines.ort_layers import executed_layers

        with LOADING:
            layers = executed_layers(self.graph, self._options(), self.providers())
        if self.graph.plan.precision == "tf32":
            layers = [one._replace(precision="tf32") if one.heavy else one for one in layers]
        return replace(summarize(layers, self.work_on_cpu(session)), notes=notes)

    def work_on_cpu(self, session: Any) -> tuple[str, ...]:
        """The nodes there that read a request's values. Arithmetic on shapes belongs there."""
        if not (nodes := cpu_nodes(session)):
            return ()
        model = ir.load(self.graph.path)
        held = from_request(model)
        working = {node.name for node in model.graph.all_nodes() if not held.isdisjoint(node.outputs)}
        return tuple(name for name in nodes if name in working)

    def _options(self, *, shared_arena: bool = True) -> Any:
        # Under a cap, the weights must come from the arena too, or they would not count.
        options = session_options(self.graph.plan, threads=1, weights_in_arena=self.budget is not None)
        if self.budget and shared_arena:
            options.add_session_config_entry("session.use_env_allocators", "1")
        return options

    def _open(self, options: Any, providers: list[tuple[str, dict[str, str]]]) -> Any:
        session = open_session(self.graph, options, providers)
        # A provider that fails to start is dropped with only a line in the log.
        if absent := [name for name, _ in providers if name not in session.get_providers()]:
            raise Refused(f"onnxruntime could not start its {absent[0]} on GPU {self.place}")
        takers = {part.ep_name for part in session.get_provider_graph_assignment_info()}
        if self.graph.plan.engine == TENSORRT and TENSORRT_PROVIDER not in takers:
            raise Refused("tensorrt takes none of the model's nodes")
        return session
