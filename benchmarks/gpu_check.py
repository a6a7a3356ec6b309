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
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from queue import SimpleQueue

import numpy as np

from benchmarks import generated
from narrowcast.cli.timing import measure
from narrowcast.engines.devices import open_device
from narrowcast.errors import NarrowcastError
from narrowcast.graph.files import load_model
from narrowcast.graph.signature import read_signature
from narrowcast.precision.recipe import TOLERANCES, Recipe
from narrowcast.precision.samples import load_samples
from narrowcast.precision.search import find_variant
from tests.harness import Server
from tests.precision.converting import save, worst_error
from tests.precision.test_traps import in_fp32, one_request
from tests.precision.traps import TRAPS

BATCH = 32
SUITE_SECONDS = 200
TARGET = 2.0  # on an H100: for served throughput, and for latency at the pool


def networks(small):
    """Each with the maker of its inputs."""
    side, vocabulary = (32, 100) if small else (224, 30522)
    resnet = generated.resnet50(width=8 if small else 64, side=side)
    yield "resnet50", resnet, partial(generated.resnet50_inputs, side=side)
    bert = generated.bert_base(vocabulary=vocabulary, **({"layers": 1, "width": 48} if small else {}))
    yield "bert_base", bert, partial(generated.bert_base_inputs, vocabulary=vocabulary)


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
    results = {}
    for name, model, inputs in networks(options.small):
        with tempfile.TemporaryDirectory() as folder:
            results[name] = compare(model, inputs, device, Path(folder), options.seconds)
    return {"passed": all(one["error"] < TOLERANCES["fp16"] for one in results.values()), **results}


def compare(model, inputs, device, folder, seconds):
    """fp16 at the pool and through gRPC, against `session.run` on the upload with every default."""
    import onnxruntime

    path, graph, report = variant(model, inputs(8), "fp16", device, folder)
    provider = "CUDAExecutionProvider" if device.name.startswith("cuda") else "CPUExecutionProvider"
    plain = onnxruntime.InferenceSession(path, providers=[provider], enable_fallback=False)
    one, batch = inputs(1, seed=1), inputs(BATCH, seed=2)
    with ExitStack() as stack:
        idle = SimpleQueue()
        for predictor in device.load_pool(graph):
            stack.enter_context(closing(predictor)).warm_up(one, BATCH)
            idle.put(predictor)

        def pool(feeds):
            predictor = idle.get()
            try:
                return predictor.run(feeds)
            finally:
                idle.put(predictor)

        server = stack.enter_context(Server("--device", device.name))
        server.client.upload("model", path, precision=["fp16"], samples=folder / "samples.npz")
        served = partial(server.client.infer, "model")
        (expected,) = in_fp32(path, batch)
        answers = [answer for run in (pool, served) for answer in run(batch).values()]
        error = max(np.linalg.norm(answer - expected) for answer in answers) / np.linalg.norm(expected)

        def timed(run, feeds, callers):
            return measure({"": partial(run, feeds)}, seconds, callers)[""]

        runs = {"plain": partial(plain.run, None), "pool": pool, "served": served}
        callers = {"plain": 1, "pool": device.slots, "served": 2 * device.slots}
        latency = {name: timed(run, one, 1).p50_ms for name, run in runs.items()}
        rows = {name: BATCH * timed(run, batch, callers[name]).per_second for name, run in runs.items()}
    gains = {
        "served_throughput": rows["served"] / rows["plain"],
        "pool_latency": latency["plain"] / latency["pool"],
    }
    return {
        "error": float(error),
        "baseline": plain.get_providers()[0],
        "cpu_nodes": report.cpu_nodes,
        "batch_1_ms": latency,
        f"batch_{BATCH}_rows_per_second": rows,
        "gains": gains,
        "targets_met": {name: gain >= TARGET for name, gain in gains.items()},
    }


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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--precisions", nargs="+", default=["fp16", "bf16"], help="for the traps")
    parser.add_argument("--small", action="store_true", help="thin networks")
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
    for step in (conformance, traps, benchmark, pytorch):
        start = time.monotonic()
        try:
            result = step(device, options)
        except Exception as error:  # time on a GPU is scarce, so the other steps still run
            result = {"passed": False, "failure": f"{type(error).__name__}: {error}"}
        failed |= not result.get("passed", True)
        results[step.__name__] = result | {"seconds": round(time.monotonic() - start, 1)}
        options.output.write_text(json.dumps(results, indent=2) + "\n")
        print(step.__name__, {True: "passed", False: "FAILED"}.get(result.get("passed"), "done"), flush=True)
    print(f"results: {options.output}")
    sys.exit(failed)


if __name__ == "__main__":
    main()
