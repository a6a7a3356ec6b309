"""Work so light that the server is what gets timed."""

import uuid
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import tritonclient.grpc as triton

from benchmarks import load, workloads
from benchmarks.rig import looping
from benchmarks.servers import AUTO, FP32, MLSERVER, TRITON, US, Narrowcast, peers, suited


def entrants(kind, endpoints, *arguments, **options):
    return {name: partial(kind, endpoint, *arguments, **options) for name, endpoint in endpoints.items()}


def triton_only(endpoints):
    return {name: endpoint for name, endpoint in endpoints.items() if name.startswith((US, TRITON))}


def tritonclient_loop(endpoint, work):
    client = triton.InferenceServerClient(endpoint.grpc)
    x = work.feeds[0]["x"]

    def call():
        tensor = triton.InferInput("x", x.shape, "FP32").set_data_from_numpy(x)
        return {"y": client.infer(endpoint.model, [tensor]).as_numpy("y")}

    work.check([call()])
    return looping(call)


def infer_many(client, work):
    work.check(list(client.infer_many(work.name, work.feeds)))
    feeds = work.feeds * 8
    return looping(lambda: list(client.infer_many(work.name, feeds)), len(feeds))


def tiny(bench):
    """a 4x4 MatMul: unary, over a stream, and through infer_many"""
    work = workloads.matmul()
    with peers(bench, [work], [work], batching=(TRITON, MLSERVER)) as others, Narrowcast("tiny") as server:
        endpoints = {US: server.upload(work), **others[work.name]}
        for in_flight in (1, 32):
            row = f"4x4 MatMul, {in_flight} in flight"
            bench.race(row, entrants(load.unary, suited(endpoints, in_flight), work, in_flight), in_flight)
        bench.race("4x4 MatMul, one stream", entrants(load.stream, triton_only(endpoints), work))
        loops = entrants(tritonclient_loop, suited(triton_only(endpoints), 1), work)
        clients = {f"tritonclient loop on {name}": loop for name, loop in loops.items()}
        bench.race(
            "4x4 MatMul, from Python", {"infer_many": partial(infer_many, server.client, work), **clients}
        )


def mlp(bench):
    """a 7M-weight MLP"""
    work = workloads.dense("mlp", 1024, 2048, 2048, 512)
    with peers(bench, [work], [work], batching=(TRITON, MLSERVER)) as others, Narrowcast("mlp") as server:
        auto = server.upload(work, "auto", "mlp-auto")
        endpoints = {FP32: server.upload(work), **others[work.name]}
        for in_flight in (1, 32):
            lowered = {AUTO: partial(load.unary, auto, work, in_flight, 0.02, rows=None)}
            plain = entrants(load.unary, suited(endpoints, in_flight), work, in_flight)
            bench.race(f"MLP, {in_flight} in flight", lowered | plain, in_flight)


@contextmanager
def region(client, size):
    memory = SharedMemory(f"narrowcast-bench-{uuid.uuid4().hex}", create=True, size=size)
    try:
        client.register_system_shared_memory(memory.name, f"/{memory.name}", size)
        yield memory
    finally:
        memory.unlink()


def shared_memory(endpoint, work, in_flight, stack):
    x, client = work.feeds[0]["x"], triton.InferenceServerClient(endpoint.grpc)
    source, target = (stack.enter_context(region(client, x.nbytes)) for _ in range(2))
    source.buf[:] = x.tobytes()
    message = load.request(endpoint, work.feeds[0])
    message.ClearField("raw_input_contents")
    for tensor, memory in ((message.inputs[0], source), (message.outputs.add(name="y"), target)):
        tensor.parameters["shared_memory_region"].string_param = memory.name
        tensor.parameters["shared_memory_byte_size"].int64_param = x.nbytes
    (reply,) = load.send(endpoint, [message])
    work.check([{"y": np.frombuffer(bytes(target.buf), np.float32).reshape(x.shape)}])
    return load.repeating(endpoint, message, reply, in_flight)


def large(bench):
    """4 MiB in and out: gRPC, HTTP and shared memory"""
    work = workloads.negate(1 << 20)
    with (
        peers(bench, [work]) as others,
        Narrowcast("large", "--shared-memory") as server,
        ExitStack() as stack,
    ):
        endpoints = {US: server.upload(work), **others[work.name]}
        pair = triton_only(endpoints)
        for n in (1, 4):
            bench.race(f"4 MiB, gRPC, {n} in flight", entrants(load.unary, endpoints, work, n), n)
            bench.race(f"4 MiB, HTTP, {n} in flight", entrants(load.http, pair, work, n, binary=True), n)
            bench.race(
                f"4 MiB, shared memory, {n} in flight", entrants(shared_memory, pair, work, n, stack), n
            )
