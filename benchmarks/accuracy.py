"""Measures int8 and `auto` on inputs that the converter never saw, beside the stock quantizers.

    python -m benchmarks.accuracy [MODEL ...] [--methods METHOD ...]

Run it with `make accuracy`. Each result is kept in .cache/accuracy/ until the hardware, a runtime or the
converter's version changes, or --fresh is given. It rewrites the table in docs/accuracy.md, and exits with 1
if one of narrowcast's results misses its bound.
"""

import argparse
import json
import re
import subprocess
import sys
from contextlib import closing
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.rig import CACHE
from benchmarks.workloads import MODELS, real_models
from narrowcast.engines.base import Graph, RunPlan
from narrowcast.engines.cpu import ONNXRUNTIME, OPENVINO, CpuDevice
from narrowcast.engines.ort import reference
from narrowcast.errors import Refused
from narrowcast.graph.files import load_model
from narrowcast.graph.signature import read_signature
from narrowcast.precision.compare import is_float, relative_error
from narrowcast.precision.evidence import Row
from narrowcast.precision.lab import judge
from narrowcast.precision.recipe import TOLERANCES, Recipe
from narrowcast.precision.samples import load_samples
from narrowcast.precision.version import CONVERTER_VERSION
from narrowcast.registry.build import Order
from narrowcast.registry.job import fulfil

RESULTS = CACHE / "accuracy"
PAGE = Path(__file__).parent.parent / "docs" / "accuracy.md"
STOCK_PYTHON = CACHE / "stock-venv" / "bin" / "python"
STOCK_ENGINES = {"onnxruntime": ONNXRUNTIME, "nncf": OPENVINO}
METHODS = {"int8": "**int8**", "auto": "**auto**", "onnxruntime": "onnxruntime's", "nncf": "NNCF's"}
LOUDNESS, PAIRS = 300, 4
ROUNDING = 1e-4  # the most that a batch mate may move a row


@cache
def unseen(name):
    signature = read_signature(load_model(MODELS / name / "model.onnx"))
    samples = load_samples(MODELS / name / "unseen.npz", signature, {})
    with closing(reference(MODELS / name / "model.onnx")) as fp32:
        return [Row(feeds, fp32.run(feeds)) for feeds in samples.feeds]


def moved_by_mate(predictor, rows):
    """The most that a row changes between running alone and beside another, whose floats are far larger."""
    worst = 0.0
    for row, other in zip(rows[:PAIRS], rows[PAIRS:], strict=False):
        mate = {name: array * LOUDNESS if is_float(array) else array for name, array in other.feeds.items()}
        together = predictor.run_batch([row.feeds, mate])
        for name, alone in predictor.run(row.feeds).items():
            worst = max(worst, relative_error(alone, together[name][:1]))
    return worst


def build(name, method, device, folder):
    """The graph, and what is known of how it was made."""
    if method in STOCK_ENGINES:
        path, flags = folder / "model.onnx", ["--no-vnni"] * device.saturates_int8
        script = Path(__file__).with_name("stock_int8.py")
        subprocess.run([STOCK_PYTHON, script, method, MODELS / name, path, *flags], check=True)
        engine = STOCK_ENGINES[method]
        return Graph(path, RunPlan(engine=engine, precision="int8")), {"runs": f"int8, {engine}"}
    source = MODELS / name / "model.onnx"
    order = Order(
        model=source,
        samples=MODELS / name / "samples.npz",
        recipe=Recipe(),
        precisions=(method,),
        folder=folder,
        device=device.name,
        threads=device.threads,
        gpu_memory=None,
    )
    ((_, outcome),) = fulfil(order, print)
    if not (made := outcome.build):
        raise Refused(outcome.refusal)
    graph, report = Graph(folder / method / made.graph if made.graph else source, made.plan), made.report
    facts = {"runs": f"{report.executed}, {report.engine}", "lowered": report.lowered_share}
    return graph, facts | {"report": report.model_dump()}


def measure(name, method, device):
    with TemporaryDirectory(dir=RESULTS) as folder:
        try:
            graph, facts = build(name, method, device, Path(folder))
            predictor = device.load(graph)
        except (Refused, subprocess.CalledProcessError) as failure:
            print(failure, file=sys.stderr)
            return {"runs": "refused" if isinstance(failure, Refused) else "failed", "holds": False}
        with closing(predictor):
            verdict = judge(predictor.run, unseen(name))
            mate = moved_by_mate(predictor, unseen(name))
    holds = verdict.holds(TOLERANCES.get(method, TOLERANCES["int8"]))
    worst = max(verdict.outputs, key=lambda output: output.error)
    return facts | worst.model_dump() | {"mate": mate, "holds": bool(holds)}


def table(results, hardware):
    columns = {
        "Runs as": ("runs", "{}"),
        "Lowered": ("lowered", "{:.0%}"),
        "Error": ("error", "{:.3f}"),
        "By slice": ("slice_error", "{:.3f}"),
        "Worst row": ("worst_row", "{:.3f}"),
        "Top class": ("top_class_agreement", "{:.0%}"),
        "Batch mate": ("mate", "{:.2g}"),
    }
    lines = [["Model", "Method", *columns, "Holds"], ["---"] * (len(columns) + 3)]
    for (name, method), result in results.items():
        cells = [
            "" if result.get(key) is None else form.format(result[key]) for key, form in columns.values()
        ]
        lines.append([name, METHODS[method], *cells, "yes" if result["holds"] else "no"])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\nMeasured on {hardware}.\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", default=real_models())
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--fresh", action="store_true", help="measure again what is already known")
    options, device = parser.parse_args(), CpuDevice(threads=1)
    if unknown := set(options.models) - set(real_models()):
        parser.error(f"no model {', '.join(sorted(unknown))}; `make models` writes them")
    RESULTS.mkdir(parents=True, exist_ok=True)
    results = {}
    for name in real_models():
        for method in METHODS:
            path = RESULTS / f"{name}-{method}.json"
            key = [device.fingerprint(), None if method in STOCK_ENGINES else CONVERTER_VERSION]
            known = path.exists() and json.loads(path.read_text())["key"] == key
            if name in options.models and method in options.methods and (options.fresh or not known):
                print(f"{name}: {method}", flush=True)
                path.write_text(json.dumps(measure(name, method, device) | {"key": key}, indent=1))
            elif not known:
                continue
            results[name, method] = json.loads(path.read_text())
    print(text := table(results, device.fingerprint()))
    PAGE.write_text(re.sub("(?s)(?<=<!-- table -->\n).*(?=<!-- end -->)", lambda _: text, PAGE.read_text()))
    ours = [result for (_, method), result in results.items() if method not in STOCK_ENGINES]
    sys.exit(not all(result["holds"] and result["mate"] <= ROUNDING for result in ours))


if __name__ == "__main__":
    main()
