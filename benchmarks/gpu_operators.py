"""The onnx package's node tests that onnxruntime passes on the CPU, launched and then replayed on a device.

Each share runs in a process of its own, which is started again after a case that ends it.
"""

import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import onnx_ir as ir

from narrowcast.engines.base import RunPlan
from narrowcast.engines.cores import usable_cores
from narrowcast.engines.devices import open_device
from narrowcast.engines.staging import stage
from narrowcast.engines.wrapper import innermost
from narrowcast.errors import DeviceLost, NarrowcastError
from tests.protocol import node_cases

RIGHT = ("launched", "replayed")
_STARTED = "crashed"  # stands until the case's outcome follows it
_MOST_PROCESSES, _SHARE_SECONDS = 8, 300


def outcome(case, device):
    feeds, expected = next(node_cases.data_sets(case))
    plan = RunPlan(engine=device.engines("fp32")[0])
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(device.load(stage(ir.from_proto(case.model), device, plan, Path(folder)))) as predictor,
    ):
        launched = predictor.run(feeds)
        predictor.warm_up(feeds, batch_limit=1)
        for outputs in (launched, predictor.run(feeds)):
            try:
                node_cases.compare(case, [outputs[one.name] for one in case.model.graph.output], expected)
            except AssertionError as error:
                run = "first" if outputs is launched else "warm"
                return f"{run} run differs: {' '.join(str(error).split())[:300]}"
        return RIGHT[bool(getattr(innermost(predictor), "replays", 0))]


def run_share(device_name, share, shares, first):
    device = open_device(device_name)
    cases = node_cases.generate(node_cases.OPERATORS[share::shares])
    for place, case in enumerate(cases[first:], first):
        if not node_cases.obstacle(case):
            print(json.dumps([place, case.name, _STARTED]), flush=True)
            try:
                result = outcome(case, device)
            except DeviceLost:
                raise
            except NarrowcastError as error:
                result = f"refused: {error}"
            print(json.dumps([place, case.name, result]), flush=True)


def sweep(device):
    """The outcome of each case, by name."""
    shares = min(usable_cores(), _MOST_PROCESSES)

    def run(share):
        found, first = {}, 0
        while True:
            command = [sys.executable, "-m", __spec__.name, device.name, str(share), str(shares), str(first)]
            done = subprocess.run(command, capture_output=True, text=True, timeout=_SHARE_SECONDS)
            lines = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("[")]
            found |= {name: result for _, name, result in lines}
            if not done.returncode:
                return found
            if not lines:
                raise RuntimeError(done.stderr[-2000:])
            first = lines[-1][0] + 1

    with ThreadPoolExecutor(shares) as threads:
        return {name: result for found in threads.map(run, range(shares)) for name, result in found.items()}


def summary(outcomes):
    """A refusal is listed, but only a wrong answer or a crash fails."""
    kinds = defaultdict(dict)
    for name, result in outcomes.items():
        kind, _, detail = result.partition(": ")
        kinds[kind][name] = detail
    counts = {kind: len(kinds.pop(kind, ())) for kind in RIGHT}
    return {"passed": any(counts.values()) and kinds.keys() <= {"refused"}, **counts, **kinds}


if __name__ == "__main__":
    run_share(sys.argv[1], *map(int, sys.argv[2:]))
