"""This checkout's rate and CPU time against another's, with both servers up and timed in turns.

python -m benchmarks.checkouts OTHER [--models minilm resnet50] [--seconds 2] [--rounds 7] [--pinned]
"""

import argparse
import os
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks import load, workloads
from benchmarks.rig import PINNED, ROOT, WORK, looping, seconds_of, warm_up
from benchmarks.servers import Endpoint
from tests.harness import Server


def runner(server, work, in_flight, tolerance):
    """Through h2load where `make bench` has fetched it: a Python caller hides much of the server's cost."""
    endpoint = Endpoint(server.grpc, server.http, work.name)
    if load.H2LOAD.exists():
        return load.unary(endpoint, work, in_flight, tolerance)
    load.verify(endpoint, work, tolerance, rows=4)
    if in_flight == 1:
        return looping(lambda: server.client.infer(work.name, work.feeds[0]))
    message = load.request(endpoint, work.feeds[0])
    return lambda count: count / seconds_of(lambda: load.send(endpoint, [message] * count, in_flight))


def compare(servers, work, in_flight, tolerance, arguments):
    runs = [runner(server, work, in_flight, tolerance) for server in servers]
    count = max(round(min(map(warm_up, runs)) * arguments.seconds), in_flight)
    rates, costs = ([], []), ([], [])
    for turn in range(arguments.rounds):
        for side in (0, 1)[:: -1 if turn % 2 else 1]:
            before = servers[side].thread_seconds()
            rates[side].append(runs[side](count))
            spent = sum(now - before.get(task, 0) for task, now in servers[side].thread_seconds().items())
            costs[side].append(1e6 * spent / count)
    kept = statistics.median(ours / theirs for theirs, ours in zip(*rates, strict=True))
    figures = "".join(f"{statistics.median(values):10,.0f}" for values in (*rates, *costs))
    print(f"{f'{work.name}, {in_flight} in flight':26}{figures}{kept:8.1%}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other", type=Path, help="a folder that holds server/ and client/")
    parser.add_argument("--models", nargs="*", default=[], help="from `make models`, served at auto")
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--pinned", action="store_true", help="keep the servers to one core")
    arguments = parser.parse_args()
    cores = os.sched_getaffinity(0)
    WORK.mkdir(parents=True, exist_ok=True)
    cases = [(workloads.matmul(), "fp32", (1, 32)), (workloads.negate(1 << 20), "fp32", (1, 4))]
    cases += [(workloads.real(name), "auto", (1, 32)) for name in arguments.models]
    with ExitStack() as stack:
        # One store, so that where the converters agree, both serve the very same variant.
        store, servers = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        for root in (arguments.other.resolve(), ROOT):
            environment = {"PYTHONPATH": f"{root / 'server'}{os.pathsep}{root / 'client'}"}
            prefix = PINNED if arguments.pinned else ()
            servers.append(stack.enter_context(Server(store=store, env=environment, prefix=prefix)))
        print(f"{'':26}{'requests/s':>20}{'CPU us a request':>20}")
        print(f"{'':26}{'other':>10}{'this':>10}{'other':>10}{'this':>10}{'rate':>8}")
        for work, precision, loads in cases:
            for server in servers:
                server.client.upload(work.name, work.path, precision, work.samples)
            work.expected  # noqa: B018 (computing these leaves this process on the callers' core)
            if not arguments.pinned:
                os.sched_setaffinity(0, cores)
            for in_flight in loads:
                compare(
                    servers, work, in_flight, workloads.ROUNDING if precision == "fp32" else 0.06, arguments
                )


if __name__ == "__main__":
    main()
