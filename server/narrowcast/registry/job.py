"""The child process that converts, checks and tries out variants. `jobs.py` is the parent's side."""

import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

from narrowcast.engines.base import Device, Graph, Padding, RowSizes, RunPlan
from narrowcast.engines.cores import limit_cores
from narrowcast.engines.devices import open_device, place
from narrowcast.errors import Exhausted, InvalidInput, NarrowcastError, Refused
from narrowcast.graph.files import load_model
from narrowcast.graph.rows import Coupled
from narrowcast.graph.signature import read_signature
from narrowcast.graph.tokens.places import Reached
from narrowcast.logs import configure_logging
from narrowcast.memory import drop_garbage
from narrowcast.precision.generate import generate_samples
from narrowcast.precision.independence import independent_sizes, rows_hold
from narrowcast.precision.report import Report
from narrowcast.precision.samples import Samples, load_samples
from narrowcast.precision.search import find_variant
from narrowcast.registry.build import Build, Order, Outcome, write_warm_up
from narrowcast.registry.store.local import FULL
from narrowcast.serving.binding import as_declared
from narrowcast.serving.padding import find_padding, has_tokens, padding_holds, without_padding
from narrowcast.tensors import Signature

_log = logging.getLogger("narrowcast.job")

# A batch should take about this long, so that it holds nobody up for much longer than that.
_BATCH_SECONDS = 0.1
_FEWEST_ROWS, _MOST_ROWS = 4, 64
_BATCHES_A_SLICE = 4  # the work, and so the memory, that one run of a very large request takes


def fulfil(order: Order, progress: Callable[[str], None]) -> Iterator[tuple[str, Outcome]]:
    """Stops at the first refusal, since that fails the whole upload."""
    progress("reading the model")
    model = load_model(order.model)
    signature = read_signature(model)
    device, moved = place(
        model, open_device(order.device, threads=order.threads, gpu_memory=order.gpu_memory)
    )
    if order.samples:
        samples = load_samples(order.samples, signature, order.recipe.shapes)
    else:
        samples = generate_samples(model, signature, order.recipe.shapes)
    del model
    drop_garbage()
    sizes, obstacle = None, None
    try:
        sizes = independent_sizes(order.model, signature, samples)
    except Coupled as reason:
        obstacle = str(reason)
    padding, unpadded = _padding(order, signature, samples, sizes, device)

    for precision in order.precisions:
        drop_garbage()
        folder = order.folder / precision
        folder.mkdir(parents=True)
        try:
            # On the CPU, fp32 is the upload itself.
            used = padding if device.pads_lengths or precision != "fp32" else None
            seen = without_padding(samples, used) if used and not used.added else samples
            graph, report = find_variant(
                order.model,
                seen,
                precision,
                order.recipe,
                device,
                folder,
                progress,
                independent_rows=not obstacle,
            )
            graph = replace(graph, plan=graph.plan.model_copy(update={"padding": used, "row_sizes": sizes}))
            notes = filter(None, (moved, used and not used.added and _skipping_note(used)))
            report = report.model_copy(update={"notes": (*notes, *report.notes)})
            progress(f"{precision}: trial run")
            typed = signature if order.recipe.keep_io_types else _retyped(signature, graph)
            build = _try_out(graph, report, typed, samples, obstacle, unpadded, device, folder)
            yield precision, Outcome(build=build)
        except Refused as refusal:
            yield precision, Outcome(refusal=str(refusal))
            return


def _padding(
    order: Order, signature: Signature, samples: Samples, sizes: RowSizes | None, device: Device
) -> tuple[Padding | None, str]:
    """The padding that the device may add or leave out; or else why it may not, if it had a use for that."""
    skips = device.name == "cpu" and order.precisions != ("fp32",)
    if not (sizes and has_tokens(signature) and (device.pads_lengths or skips)):
        return None, ""
    if not order.recipe.optimize:
        return None, "optimization is off"
    try:
        ranges = order.recipe.shapes
        return find_padding(order.model, signature, samples, sizes, ranges, added=device.pads_lengths), ""
    except Reached as reason:
        return None, str(reason)


def _batching_note(plan: RunPlan, unpadded: str) -> str:
    note, sizes = "on: rows are independent", plan.row_sizes
    if sizes and sizes.exact:
        note += " at the samples' sizes, and other sizes run alone"
    if padding := plan.added_padding:
        return f"{note}; lengths up to {padding.longest} share batches, padded under {padding.mask!r}"
    return f"{note}; lengths are not mixed: {unpadded}" if unpadded else note


def _skipping_note(padding: Padding) -> str:
    return (
        f"in rows of up to {padding.longest} places, the padding that {padding.mask!r} marks is skipped, "
        "since it changes no answer; the speed-up here leaves that gain out"
    )


def _retyped(signature: Signature, graph: Graph) -> Signature:
    lowered = read_signature(load_model(graph.path))
    types = {spec.name: spec.datatype for spec in lowered.inputs + lowered.outputs}
    inputs, outputs = (
        tuple(spec.model_copy(update={"datatype": types.get(spec.name, spec.datatype)}) for spec in specs)
        for specs in (signature.inputs, signature.outputs)
    )
    return signature.model_copy(update={"inputs": inputs, "outputs": outputs})


def _try_out(
    graph: Graph,
    report: Report,
    signature: Signature,
    samples: Samples,
    obstacle: str | None,
    unpadded: str,
    device: Device,
    folder: Path,
) -> Build:
    """Does here what the server will do, so that a crash costs this process and not that one."""
    samples = replace(samples, feeds=[as_declared(feeds, signature.inputs) for feeds in samples.feeds[:8]])
    warm_up, limit, slice_size, plan = None, 1, None, graph.plan
    with contextlib.closing(device.load(graph)) as predictor:
        try:
            for feeds in samples.feeds[:1]:
                predictor.run(feeds)
                warm_up = write_warm_up(feeds, folder)
        except InvalidInput:
            # Generated inputs need not suit the model, and the report has said that they did not run.
            if not samples.generated:
                raise
        if not obstacle and not (warm_up and rows_hold(predictor, samples, report.tolerance)):
            obstacle = f"in {report.precision}, rows were not shown to be independent"
        if (padding := plan.added_padding) and (
            obstacle or not padding_holds(predictor, samples, padding, plan.shapes, report.tolerance)
        ):
            plan = plan.model_copy(update={"padding": None})
            unpadded = f"in {report.precision}, a padded trial did not agree"
        if not obstacle:
            wall, spent = time.perf_counter(), time.process_time()
            predictor.run_batch(samples.feeds[:1] * _FEWEST_ROWS)
            seconds = time.perf_counter() - wall
            if device.name == "cpu":  # on a busy machine, this process waits longer than the server will
                seconds = min(seconds, max(time.process_time() - spent, 1e-6))
            fitting = _FEWEST_ROWS * _BATCH_SECONDS / seconds
            ceilings = [span.max[0] for span in graph.plan.shapes.values()]
            limit = min([max(int(fitting), _FEWEST_ROWS), _MOST_ROWS, *ceilings])
            if not ceilings:  # a range bounds requests already, and a slice might fall below it
                row_size = sum(array.nbytes for array in samples.feeds[0].values())
                slice_size = max(int(_BATCHES_A_SLICE * fitting), limit) * row_size
    return Build(
        report=report,
        plan=plan,
        device=device.name,
        signature=signature,
        graph=graph.path.relative_to(folder).as_posix() if graph.path.is_relative_to(folder) else None,
        cache=graph.cache.relative_to(folder).as_posix() if graph.cache else None,
        batch_limit=limit,
        slice_size=slice_size,
        batching=f"off: {obstacle}"
        if obstacle
        else _batching_note(plan, unpadded if device.pads_lengths else ""),
        warm_up=warm_up,
    )


def _explain(error: Exception) -> NarrowcastError:
    if isinstance(error, NarrowcastError):
        return error
    if isinstance(error, MemoryError):
        return Exhausted("the conversion ran out of memory")
    if isinstance(error, OSError) and error.errno in FULL:
        return Exhausted(f"the conversion could not write its files: {error.strerror}")
    _log.error("the conversion failed", exc_info=error)
    return NarrowcastError(f"the conversion failed: {type(error).__name__}: {error}")


def _die_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # the parent never writes, so this returns when it is gone
    os._exit(1)


def main() -> None:
    """Answers each Order with progress strings and (precision, Outcome) pairs, then None or an error."""
    threading.Thread(target=_die_with_parent, daemon=True).start()
    configure_logging(os.environ.get("NARROWCAST_LOG_FORMAT", "text"))
    parent: Connection[object, Order] = Connection(int(sys.argv[1]))
    with contextlib.suppress(EOFError, ConnectionError):
        while order := parent.recv():
            limit_cores(order.threads)
            try:
                for result in fulfil(order, parent.send):
                    parent.send(result)
                parent.send(None)
            except Exception as error:
                parent.send(_explain(error))


if __name__ == "__main__":
    main()
