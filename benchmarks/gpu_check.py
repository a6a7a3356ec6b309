"""`make gpu-check`: the conformance suite, the traps and the benchmark on a GPU, offline, into one file.

`--device NAME --small` rehearses it on a plug-in or the CPU. Those figures say nothing about a GPU.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import closing
from pathlib import Path

from benchmarks import gpu_operators
from benchmarks.gpu_networks import BATCH, compare
from narrowcast.engines.devices import open_device
from narrowcast.errors import NarrowcastError
from narrowcast.graph.files import load_model
from narrowcast.graph.signature import read_signature
from narrowcast.precision.recipe import TOLERANCES, Recipe
from narrowcast.precision.samples import load_samples
from narrowcast.precision.search import find_variant
from tests.precision.converting import save, worst_error
from tests.precision.test_traps import in_fp32, one_request
from tests.precision.traps import TRAPS

SUITE_SECONDS = 200
NETWORKS = ["resnet50:torchscript", "bert_base:dynamo", "vit_base:dynamo"]
SMALL_NETWORKS = ["bert_tiny:torchscript", "vit_tiny:dynamo"]


def variant(model, feeds, precision, device, folder):
    path, samples = save(folder, model, feeds)
    samples = load_samples(samples, read_signature(load_model(path)), {})
    return path, *find_variant(path, samples, precision, Recipe(), device, folder / "out", lambda _: None)


def conformance(device, options):
    kind = device.name.partition(":")[0]
    command = [sys.executable, "-m", "pytest", "tests/engines", "-q", "-rfEs", "--tb=line", "-k", kind]
    env = os.environ | ({} if kind in ("cuda", "cpu") else {"NARROWCAST_TEST_DEVICES": device.name})
    done = subprocess.run(command, capture_output=True, text=True, timeout=SUITE_SECONDS, env=env)
    return {"passed": done.returncode == 0, "output": done.stdout.splitlines()[-40:]}


def operators(device, options):
    return gpu_operators.summary(gpu_operators.sweep(device))


def traps(device, options):
    errors, passed = {}, True
    for precision in options.precisions:
        for name, (model, feeds) in TRAPS.items():
            request = one_request(model, feeds)
            try:
                with tempfile.TemporaryDirectory() as folder:
                    path, graph, _ = variant(model, feeds, precision, device, Path(folder))
                    with closing(device.load(graph)) as predictor:
                        predictor.warm_up(request, batch_limit=1)
                        error = float(worst_error(in_fp32(path, request), predictor.run(request).values()))
                passed &= error < TOLERANCES[precision]
            except NarrowcastError as failure:
                error, passed = str(failure), False
            errors[f"{precision}: {name}"] = error
    return {"passed": passed, "errors": errors}


def benchmark(device, options):
    labels = options.networks or (SMALL_NETWORKS if options.small else NETWORKS)
    with tempfile.TemporaryDirectory() as folder:
        results = compare(labels, device, Path(folder), options.seconds)
    held = (one["error"] < TOLERANCES["fp16"] and not one["fallbacks"] for one in results.values())
    return {"passed": all(held), **results}


def pytorch(device, options):
    """For comparison only, so it fails nothing."""
    command = [
        options.torch_python,
        Path(__file__).with_name("gpu_torch.py"),
        str(BATCH),
        str(options.seconds),
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=90)
    return {"not_run": done.stderr.splitlines()[-1:]} if done.returncode else json.loads(done.stdout)


STEPS = {step.__name__: step for step in (conformance, operators, traps, benchmark, pytorch)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--precisions", nargs="+", default=["fp16", "bf16"], help="for the traps")
    parser.add_argument("--small", action="store_true", help="thin networks")
    parser.add_argument("--networks", nargs="+", metavar="NAME:EXPORTER", help="of benchmarks.exported")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--seconds", type=float, default=2, help="for each timing")
    parser.add_argument("--torch-python", default=sys.executable, help="an interpreter that has PyTorch")
    parser.add_argument("--output", type=Path, default=Path("build/gpu-check.json"))
    options = parser.parse_args()
    try:
        device = open_device(options.device)
    except NarrowcastError as error:
        sys.exit(str(error))
    results = {"device": device.name, "hardware": device.fingerprint(), "small": options.small}
    options.output.parent.mkdir(parents=True, exist_ok=True)
    failed = False
    for step in map(STEPS.get, options.steps):
        start = time.monotonic()
        try:
            result = step(device, options)
        except Exception as error:  # time on a GPU is scarce, so the other steps still run
            traceback.print_exc()
            result = {"passed": False, "failure": f"{type(error).__name__}: {error}"}
        failed |= not result.get("passed", True)
        results[step.__name__] = result | {"seconds": round(time.monotonic() - start, 1)}
        options.output.write_text(json.dumps(results, indent=2) + "\n")
        print(step.__name__, {True: "passed", False: "FAILED"}.get(result.get("passed"), "done"), flush=True)
    print(f"results: {options.output}")
    sys.exit(failed)


if __name__ == "__main__":
    main()
