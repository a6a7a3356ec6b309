"""`narrowcast.convert`: one model to one file, with the server's own checks and no server."""

import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx_ir as ir

from narrowcast.engines.cpu import ONNXRUNTIME, CpuDevice
from narrowcast.engines.devices import open_device, place
from narrowcast.errors import InvalidInput
from narrowcast.graph.files import load_model, save_model
from narrowcast.graph.signature import read_signature
from narrowcast.precision.engine_choice import check_engine
from narrowcast.precision.generate import generate_samples
from narrowcast.precision.independence import batching_obstacle
from narrowcast.precision.recipe import Recipe
from narrowcast.precision.report import Report
from narrowcast.precision.samples import Samples, load_samples
from narrowcast.precision.search import Order, search
from narrowcast.tensors import Array, Signature


def convert(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    precision: str = "fp16",
    device: str = "cpu",
    samples: str | os.PathLike[str] | Mapping[str, Array] | None = None,
    progress: Callable[[str], None] | None = None,
    **recipe_options: object,
) -> Report:
    """Writes `output` whole or not at all. The report's `engine` is the one that the file was made for.

    The options are a recipe's: tolerance, black_list, white_list, keep_fp32, keep_io_types, optimize, shapes
    and engine. `device` need not be present. Raises InvalidInput, which is a ValueError, for a wrong model,
    sample or option, and Refused with the measured error if the precision does not hold.
    """
    start = time.perf_counter()
    recipe = Recipe.parse(precision=precision, **recipe_options)
    if len(recipe.precision) > 1:
        raise InvalidInput(
            f"convert writes one file, so it takes one precision, not {', '.join(recipe.precision)}"
        )
    source, target = Path(model), Path(output)
    _check_target(source, target)
    opened = open_device(device, offline=True)
    check_engine(opened, recipe)
    loaded = load_model(source)
    carried = _as_carried(loaded)
    signature = read_signature(carried)
    feeds = _samples(carried, signature, samples, recipe)
    chosen, moved = place(loaded, opened)
    if isinstance(chosen, CpuDevice):
        chosen.saturates_int8 = True  # the file may travel to a CPU that does
    times_batches = chosen.present and not isinstance(chosen, CpuDevice)
    independent = times_batches and not batching_obstacle(source, signature, feeds)
    show = progress or (lambda _: None)
    order = Order(source, loaded, feeds, recipe.precision[0], recipe, chosen, show, independent)
    with (
        TemporaryDirectory(dir=target.parent, prefix=".trials-") as folder,
        search(order, Path(folder)) as found,
    ):
        report = found.report
    notes = [moved] if moved else []
    written = found.model.clone()
    if not isinstance(chosen, CpuDevice):
        chosen.adapt(written, found.plan)  # so that the file uses only kernels that the device has
    elif (report.chosen, report.engine) == ("bf16", ONNXRUNTIME):
        notes.append(
            "onnxruntime has no bf16 kernels for the CPU: the server widens this file as it loads it"
        )
    order.progress(f"writing {target}")
    save_model(written, target)
    return report.model_copy(
        update={"notes": (*notes, *report.notes), "seconds": time.perf_counter() - start}
    )


def _as_carried(model: ir.Model) -> ir.Model:
    """A file may have outputs, such as sequences, that the protocol could not carry."""
    model = model.clone()
    carried = [value for value in model.graph.outputs if isinstance(value.type, ir.TensorType | None)]
    model.graph.outputs.clear()
    model.graph.outputs.extend(carried)
    return model


def _samples(
    model: ir.Model,
    signature: Signature,
    given: str | os.PathLike[str] | Mapping[str, Array] | None,
    recipe: Recipe,
) -> Samples:
    if given is None:
        return generate_samples(model, signature, recipe.shapes)
    if not isinstance(given, Mapping):
        return load_samples(Path(given), signature, recipe.shapes)
    with TemporaryDirectory() as folder:
        np.savez(Path(folder, "samples.npz"), allow_pickle=True, **given)
        return load_samples(Path(folder, "samples.npz"), signature, recipe.shapes)


def _check_target(source: Path, target: Path) -> None:
    if target.is_dir():
        raise InvalidInput(
            f"the output {str(target)!r} is a folder; name a file, such as {target / 'model.onnx'}"
        )
    if target.exists() and source.exists() and target.samefile(source):
        raise InvalidInput("the output is the model itself, whose fp32 weights would be lost")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        TemporaryDirectory(dir=target.parent).cleanup()
    except OSError as error:
        raise InvalidInput(f"cannot write in {str(target.parent)!r}: {error.strerror}") from None
