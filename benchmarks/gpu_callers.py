"""Callers for `make gpu-check`, each in a process of its own, since one interpreter cannot feed a GPU."""

import itertools
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from multiprocessing.shared_memory import SharedMemory

import grpc

from narrowcast_client import Client, codec
from narrowcast_client.protos import inference_pb2 as protocol

PROCESSES = 8
WARMING_SECONDS = 1.0
_SERVICE = "/inference.GRPCInferenceService/"


@contextmanager
def over_grpc(address, model, requests):
    with Client(address) as client:
        yield (client.infer(model, feeds) for feeds in itertools.cycle(requests))


@contextmanager
def in_a_stream(address, model, requests):
    with Client(address) as client:
        yield client.infer_many(model, itertools.cycle(requests))


@contextmanager
def in_shared_memory(address, model, requests):
    """The inputs are written there once, as perf_analyzer does. The answers come over gRPC."""
    (feeds,) = requests
    message = protocol.ModelInferRequest(model_name=model)
    with grpc.insecure_channel(address) as channel, ExitStack() as regions:
        for name, array in feeds.items():
            region = SharedMemory(create=True, size=array.nbytes)
            regions.callback(region.unlink)
            region.buf[: array.nbytes] = array.tobytes()
            wanted = protocol.SystemSharedMemoryRegisterRequest(
                name=region.name, key=region.name, byte_size=array.nbytes
            )
            channel.unary_unary(f"{_SERVICE}SystemSharedMemoryRegister")(wanted.SerializeToString())
            tensor = message.inputs.add(name=name, datatype=codec.datatype_of(array.dtype), shape=array.shape)
            tensor.parameters["shared_memory_region"].string_param = region.name
            tensor.parameters["shared_memory_byte_size"].int64_param = array.nbytes
        infer, data = channel.unary_unary(f"{_SERVICE}ModelInfer"), message.SerializeToString()

        def call():
            reply = protocol.ModelInferResponse.FromString(infer(data))
            assert "fallback" not in reply.parameters
            return {
                one.name: codec.decode(one.name, one.datatype, one.shape, raw)
                for one, raw in zip(reply.outputs, reply.raw_output_contents, strict=True)
            }

        yield iter(call, None)


def _call(way, address, model, requests, start, seconds):
    """The time of each answer from `start` on, and the latest answer to each request."""
    times, latest = [], {}
    with way(address, model, requests) as answers:
        for place, answer in zip(itertools.cycle(range(len(requests))), answers):
            latest[place] = dict(answer.items())
            if (now := time.monotonic()) > start + seconds:
                return times, latest
            if now >= start:
                times.append(now)


class Callers(ProcessPoolExecutor):
    def __init__(self):
        super().__init__(PROCESSES, multiprocessing.get_context("spawn"))
        list(self.map(time.sleep, [0.2] * PROCESSES))  # starts them

    def rate(self, way, address, model, requests, callers, seconds):
        """Requests a second, and (place in `requests`, answer) pairs to check."""
        start = time.monotonic() + WARMING_SECONDS
        calls = [self.submit(_call, way, address, model, requests, start, seconds) for _ in range(callers)]
        results = [call.result() for call in calls]
        answers = [pair for _, latest in results for pair in latest.items()]
        return sum(len(times) for times, _ in results) / seconds, answers
