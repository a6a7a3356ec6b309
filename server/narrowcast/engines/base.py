"""The interface between the server and a device. Plug-in devices implement the same one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from narrowcast.errors import NarrowcastError
from narrowcast.records import Record
from narrowcast.tensors import Array, ShapeRange, Tensors, join_rows

if TYPE_CHECKING:
    import onnx_ir as ir


class Padding(Record):
    """Places along axis 1 where `mask` is 0, at the ends of a row, which do not change the answer."""

    mask: str
    inputs: tuple[str, ...]  # those that have that axis, the mask included
    longest: int  # the most places that the model takes, or with which this was tried
    added: bool = False  # the server adds such places; otherwise the CPU leaves them out
    leading: bool = False
    trailing: bool = True
    holes: bool = True  # whether the rest of the row may have zeros in its mask too
    outputs: dict[str, tuple[int, ...]] = {}  # noqa: RUF012 (the token axes of those that have any)


class RowSizes(Record):
    """The sizes of the inputs' other free axes at which rows were shown to be independent."""

    axes: tuple[tuple[str, int], ...]
    shown: tuple[tuple[int, ...], ...]  # each has a size for each axis
    exact: bool  # otherwise a size of 2 stands for every larger one too

    def cover(self, feeds: Tensors) -> bool:
        sizes = (feeds[name].shape[axis] for name, axis in self.axes)
        return tuple(size if self.exact else min(size, 2) for size in sizes) in self.shown


class Part(Record):
    """One of the files, beside the graph's own, that run in turn where no one engine may run all of it."""

    file: str
    engine: str
    inputs: tuple[str, ...]
    guards: dict[str, str]  # as in RunPlan
    kept: tuple[str, ...]  # the tensors that are still needed after it; of the last, the graph's outputs


class RunPlan(Record):
    """How to run a graph file. Stored beside it."""

    engine: str
    precision: str = "fp32"  # only "tf32" lets an engine narrow anything that the graph types as fp32
    optimize: bool = True  # whether the engine may rewrite the graph
    shapes: dict[str, ShapeRange] = {}  # noqa: RUF012 (pydantic copies defaults)
    # Extra boolean outputs that are false when an index or size is out of range, with the message for each.
    guards: dict[str, str] = {}  # noqa: RUF012
    # The largest magnitude of each integer input that the engine computes with exactly.
    exact_up_to: dict[str, int] = {}  # noqa: RUF012
    replay_obstacle: str = ""  # why a recorded run could not stand for another of the same shapes
    padding: Padding | None = None
    row_sizes: RowSizes | None = None  # at any other sizes, a request gets no rows but its own
    independent_rows: bool = False  # at some sizes, at least: so at all, if only axis 0 is free
    profile: dict[str, ShapeRange] = {}  # noqa: RUF012 (the shapes that TensorRT's engine is built for)
    parts: tuple[Part, ...] = ()

    @property
    def added_padding(self) -> Padding | None:
        return self.padding if self.padding and self.padding.added else None

    @property
    def skipped_padding(self) -> Padding | None:
        return None if self.added_padding else self.padding


@dataclass(frozen=True)
class Graph:
    """A typed ONNX file, ready for one engine."""

    path: Path
    plan: RunPlan
    cache: Path | None = None  # a folder for what the engine compiles; stored with the variant


@dataclass(frozen=True)
class Execution:
    """What the engine made of a graph."""

    # "fp32", "fp16", "bf16" or "int8" by node name, where the engine tells
    precisions: dict[str, str] = field(default_factory=dict)
    widened: bool = False  # nothing computes below fp32
    cpu_nodes: tuple[str, ...] = ()
    fused: dict[str, int] = field(default_factory=dict)  # its ops for attention, norms and GELU, counted
    notes: tuple[str, ...] = ()  # for the report


class Usage(NamedTuple):
    """One GPU, as its driver sees it."""

    place: int
    utilisation: float  # 0..1
    used_bytes: int
    total_bytes: int


class Predictor(ABC):
    """Runs one loaded graph. One call at a time, from any thread."""

    place = 0  # which of the device's GPUs it runs on

    @abstractmethod
    def run(self, feeds: Tensors) -> Tensors:
        """Returns every output, in arrays that the caller owns. Feeds may be read-only and unaligned.

        Raises InvalidInput if the feeds are at fault, Exhausted when out of memory, and DeviceLost.
        """

    def run_batch(self, parts: Sequence[Tensors]) -> Tensors:
        """Runs the parts joined along axis 0. Overridden to gather straight into device buffers."""
        return self.run(join_rows(parts))

    def run_each(self, parts: Sequence[Tensors]) -> list[Tensors]:
        """Runs the parts as one batch, and gives each its own rows. Only wrappers override it."""
        if len(parts) == 1:
            return [self.run(parts[0])]
        joined, answers, start = self.run_batch(parts), [], 0
        for part in parts:
            end = start + len(next(iter(part.values())))
            answers.append({name: array[start:end] for name, array in joined.items()})
            start = end
        if any(len(array) != start for array in joined.values()):
            raise NarrowcastError("the outputs do not have a row for each row of the inputs")
        return answers

    def warm_up(self, feeds: Tensors, batch_limit: int) -> None:
        """Called once before traffic. A batch limit above 1 means that rows are independent."""
        self.run(feeds)

    def cancel(self) -> None:  # noqa: B027 (optional)
        """Called from another thread, again and again, while a run lasts that nobody waits for.

        It must not block, nor affect a later run. The run may then raise anything.
        """

    def execution(self) -> Execution:
        return Execution()

    def close(self) -> None:  # noqa: B027 (most predictors hold nothing that outlives them)
        """Frees the device's memory. Never called during a run."""


class Device(ABC):
    """Thread-safe. Opened by name, once in each process."""

    name: str  # opens the same device in a child process
    reason = ""  # why `auto` took it
    present = True  # false when converting for hardware that this machine lacks
    slots = 1  # batches that run at once, over all models
    batch_bytes = 4 << 20  # joining inputs past this size costs more than it gains
    partitions = False  # it leaves single nodes to the CPU by itself, so no model has to move there whole
    pads_lengths = False  # a few large runs of recurring shapes gain it more than padding costs
    pins_inputs = False  # it can fetch an input from where it lies, after `pin`
    saturates_int8 = False  # sums of two u8 x s8 products clip at 16 bits, so weights need 7 bits

    @abstractmethod
    def supports(self, op: str, dtype: str, opset: int) -> bool:
        """Whether `op` may be typed as `dtype` ("float", "float16", "bfloat16", "int16"...)."""

    @abstractmethod
    def engines(self, precision: str) -> Sequence[str]:
        """The engines that can run `precision`, the usual best first. Raises Refused with the cause."""

    @abstractmethod
    def load(self, graph: Graph) -> Predictor:
        """Raises Refused if the engine cannot take the graph, and Exhausted when out of memory."""

    def load_pool(self, graph: Graph, count: int | None = None) -> list[Predictor]:
        """The predictors that serve one variant."""
        return [self.load(graph) for _ in range(count or self.slots)]

    def native(self, precision: str) -> bool:
        """Whether the hardware computes in `precision`, so that it is worth a try for `auto`."""
        return True

    def missing_engines(self) -> dict[str, str]:
        """Engines that it would offer if they were installed, each with how to get it."""
        return {}

    def keeps_fp32(self, engine: str) -> bool:
        """Whether the fp32 nodes of a 16-bit graph stay fp32 on `engine`."""
        return True

    def checks_indices(self, engine: str) -> bool:
        """Whether `engine` raises on an index out of range. If not, the graph gets guards."""
        return False

    def takes_untouched(self, model: "ir.Model", engine: str) -> bool:
        """Whether `engine` is safe on the upload itself, which saves staging a copy. Not for overriding."""
        from narrowcast.engines.division import unsafe_divisions
        from narrowcast.engines.empties import fatal_if_empty
        from narrowcast.engines.sizes import sized_by_request

        hazards = (unsafe_divisions, sized_by_request, fatal_if_empty)
        return self.checks_indices(engine) and not any(found(model) for found in hazards)

    def adapt(self, model: "ir.Model", plan: RunPlan) -> RunPlan:
        """Rewrites a private copy of the model for `plan.engine`. Raises Refused if it must not run it."""
        return plan

    def finish(self, model: "ir.Model", plan: RunPlan) -> RunPlan:
        """Like `adapt`, but last, once the guards are in, and only for the file that the engine loads."""
        return plan

    def files(self, model: "ir.Model", plan: RunPlan, name: str) -> tuple[RunPlan, dict[str, "ir.Model"]]:
        """What to save of the finished model, by file name. `name` has its inputs and outputs."""
        return plan, {name: model}

    def pin(self, memory: Array) -> Callable[[], None] | None:
        """With `pins_inputs`, this is called once for each block of bytes in which large inputs will come.

        Returns what undoes it, or None if it could not be done.
        """
        return None

    def usage(self) -> list[Usage]:
        """Read at each scrape of the metrics."""
        return []

    def fingerprint(self) -> str:
        """Names the hardware and the runtimes' versions. Part of every cache key."""
        return self.name
