"""What a conversion job is asked, and what it leaves for the server to load."""

from pathlib import Path

from narrowcast.engines.base import RunPlan
from narrowcast.precision.recipe import Recipe
from narrowcast.precision.report import Report
from narrowcast.records import Record
from narrowcast.registry.records import Bundle
from narrowcast.tensors import Signature, Tensors
from narrowcast_client import codec

_WARM_UP = "warm-up"


class Order(Record):
    model: Path
    samples: Path | None
    recipe: Recipe
    precisions: tuple[str, ...]
    folder: Path  # gets a subfolder for each precision
    device: str
    threads: int | None
    gpu_memory: int | None


class Build(Record):
    """A variant that passed its check. Paths are relative to its folder."""

    report: Report
    plan: RunPlan
    device: str
    signature: Signature
    graph: str | None  # None where the upload runs as it is
    cache: str | None
    batch_limit: int
    slice_size: int | None  # a request with more bytes of input than this runs in slices of rows
    batching: str  # why, in words
    warm_up: tuple[tuple[str, str, tuple[int, ...]], ...] | None  # name, type and shape of each feed


class Outcome(Record):
    """The cached result of one conversion: a build with its files, or a refusal."""

    build: Build | None = None
    files: Bundle | None = None
    refusal: str = ""


def write_warm_up(feeds: Tensors, folder: Path) -> tuple[tuple[str, str, tuple[int, ...]], ...]:
    for position, array in enumerate(feeds.values()):
        (folder / f"{_WARM_UP}-{position}").write_bytes(codec.encode(array))
    return tuple((name, codec.datatype_of(array.dtype), array.shape) for name, array in feeds.items())


def read_warm_up(build: Build, folder: Path) -> Tensors:
    return {
        name: codec.decode(name, datatype, shape, (folder / f"{_WARM_UP}-{position}").read_bytes())
        for position, (name, datatype, shape) in enumerate(build.warm_up or ())
    }
