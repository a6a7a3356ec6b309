"""The server's CPU time for 32 images of ResNet-50's size, at fp16, on a device that takes no time.

python -m benchmarks.transport [--batches 200] [--callers 1] [WAY...]
"""

import argparse
import contextlib
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import numpy as np
import tritonclient.grpc
import tritonclient.http

from benchmarks.null_device import IMAGE, answer, model
from benchmarks.rig import ROOT
from narrowcast_client import Client
from tests.engines.helpers import install
from tests.harness import Server

ROWS = 32
MODEL = "images:fp16"


def check(served, images):
    np.testing.assert_allclose(served, answer(images), atol=1e-4)


@contextlib.contextmanager
def over_grpc(server, parts):
    with Client(server.grpc) as client, ThreadPoolExecutor(len(parts)) as pool:

        def one(images):
            outputs = client.infer(MODEL, [images])
            assert outputs.precision == "fp16"
            return outputs["y"]

        yield lambda: list(pool.map(one, parts))


@contextlib.contextmanager
def in_a_stream(server, parts):
    with Client(server.grpc) as client:
        yield lambda: [outputs["y"] for outputs in client.infer_many(MODEL, [[part] for part in parts])]


@contextlib.contextmanager
def over_http(server, parts):
    with tritonclient.http.InferenceServerClient(server.http) as client:
        inputs = [
            tritonclient.http.InferInput("x", part.shape, "FP32").set_data_from_numpy(part) for part in parts
        ]
        yield lambda: [client.infer(MODEL, [each]).as_numpy("y") for each in inputs]


@contextlib.contextmanager
def in_shared_memory(server, parts):
    data, size = np.concatenate(parts).tobytes(), parts[0].nbytes
    memory = SharedMemory(create=True, size=len(data))
    try:
        memory.buf[: len(data)] = data
        with (
            tritonclient.grpc.InferenceServerClient(server.grpc) as client,
            ThreadPoolExecutor(len(parts)) as pool,
        ):
            client.register_system_shared_memory(memory.name, memory.name, len(data))
            inputs = [tritonclient.grpc.InferInput("x", part.shape, "FP32") for part in parts]
            for position, each in enumerate(inputs):
                each.set_shared_memory(memory.name, size, position * size)
            yield lambda: list(pool.map(lambda each: client.infer(MODEL, [each]).as_numpy("y"), inputs))
            client.unregister_system_shared_memory(memory.name)
    finally:
        memory.close()
        memory.unlink()


WAYS = {"grpc": over_grpc, "stream": in_a_stream, "http": over_http, "shared": in_shared_memory}


def measure(server, way, requests, batches, callers):
    """Milliseconds a batch: of the server, of its busiest thread, of the callers, and on the clock."""
    images = np.random.default_rng(0).standard_normal((ROWS, *IMAGE), np.float32)
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(callers) as pool:
        sends = [stack.enter_context(way(server, np.split(images, requests))) for _ in range(callers)]

        def run(count):
            def loop(send):
                return [send() for _ in range(count)][-1]

            # tritonclient's HTTP connections belong to the thread that made them
            for served in pool.map(loop, sends) if callers > 1 and way is not over_http else map(loop, sends):
                check(np.concatenate(served), images)

        run(10)
        before, own, started = server.thread_seconds(), time.process_time(), time.monotonic()
        run(each := max(batches // callers, 1))
        own, elapsed = time.process_time() - own, time.monotonic() - started
        spent = [now - before.get(task, 0) for task, now in server.thread_seconds().items()]
    return [1e3 * seconds / (each * callers) for seconds in (sum(spent), max(spent), own, elapsed)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ways", nargs="*", metavar="WAY", default=list(WAYS), help=", ".join(WAYS))
    parser.add_argument("--batches", type=int, default=200)
    parser.add_argument("--callers", type=int, default=1, help="each on a connection of its own")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        install(Path(folder), "null-device", {"null": "benchmarks.null_device:NullDevice"})
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), folder, str(ROOT)]))
        with Server("--device", "null", "--shared-memory", env={"PYTHONPATH": path}) as server:
            server.upload("images", model(), precision="fp16")
            print(f"{'ms a batch':20}{'server':>8}{'a thread':>10}{'callers':>9}{'clock':>8}")
            for name in arguments.ways:
                for requests in (1, ROWS):
                    figures = measure(server, WAYS[name], requests, arguments.batches, arguments.callers)
                    label = f"{name} {requests} x {ROWS // requests}"
                    print("{:20}{:8.2f}{:10.2f}{:9.2f}{:8.2f}".format(label, *figures), flush=True)


if __name__ == "__main__":
    main()
