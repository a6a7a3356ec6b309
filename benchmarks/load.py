"""Entrants that load a server. Each checks the answers, and its runner fails if any timed call does."""

import os
import re
import struct
import subprocess
import tempfile
import time
from collections import deque
from itertools import cycle, islice

import grpc
import httpx
import tritonclient.http as triton_http
from tritonclient.grpc import service_pb2

from benchmarks.rig import CACHE, WORK, Wrong
from benchmarks.servers import MESSAGE_BYTES
from benchmarks.workloads import ROUNDING
from narrowcast_client import codec

H2LOAD = CACHE / "peers" / "h2load" / "usr"
SERVICE = "/inference.GRPCInferenceService/"
STREAM_MESSAGES = 1000
FRAME = struct.Struct(">xI")  # before each gRPC message
PATIENCE = 300


def request(endpoint, feed, typed=False):
    message = service_pb2.ModelInferRequest(model_name=endpoint.model)
    for name, array in feed.items():
        tensor = message.inputs.add(name=name, datatype=codec.datatype_of(array.dtype), shape=array.shape)
        if typed:
            tensor.contents.fp32_contents.extend(array.ravel().tolist())
        else:
            message.raw_input_contents.append(codec.encode(array))
    return message


def outputs(reply):
    raw = reply.raw_output_contents
    return {
        tensor.name: codec.decode(tensor.name, tensor.datatype, tensor.shape, raw[index])
        if raw
        else codec.decode_contents(tensor.name, tensor.datatype, tensor.shape, tensor.contents)
        for index, tensor in enumerate(reply.outputs)
    }


def send(endpoint, messages, in_flight=32):
    """The replies, as bytes. Several are in flight, so that a server that batches is checked doing so."""
    with _channel(endpoint) as channel:
        call = channel.unary_unary(SERVICE + "ModelInfer", service_pb2.ModelInferRequest.SerializeToString)
        replies, waiting = [], deque()
        for message in messages:
            if len(waiting) == in_flight:
                replies.append(waiting.popleft().result())
            waiting.append(call.future(message, PATIENCE))
        return replies + [future.result() for future in waiting]


def verify(endpoint, work, tolerance=ROUNDING, rows=None, typed=False):
    """Checks the first `rows` requests, or all. Returns the error and the first reply."""
    replies = send(endpoint, [request(endpoint, feed, typed) for feed in work.feeds[:rows]])
    answers = [outputs(service_pb2.ModelInferResponse.FromString(reply)) for reply in replies]
    return work.check(answers, tolerance), replies[0]


def unary(endpoint, work, in_flight, tolerance=ROUNDING, rows=4, typed=False):
    _, reply = verify(endpoint, work, tolerance, rows, typed)
    return repeating(endpoint, request(endpoint, work.feeds[0], typed), reply, in_flight)


def repeating(endpoint, message, reply, in_flight):
    return _grpc_runner(endpoint, "ModelInfer", [message], [reply], in_flight)


def stream(endpoint, work):
    """One stream at a time, written as fast as the server reads it."""
    messages = [request(endpoint, work.feeds[0])] * STREAM_MESSAGES
    with _channel(endpoint) as channel:
        call = channel.stream_stream(
            SERVICE + "ModelStreamInfer", service_pb2.ModelInferRequest.SerializeToString
        )
        replies = list(call(iter(messages), PATIENCE))
    if len(replies) != len(messages):
        raise Wrong(f"{len(replies)} replies to {len(messages)} requests")
    for reply in map(service_pb2.ModelStreamInferResponse.FromString, replies):
        if reply.error_message:
            raise Wrong(reply.error_message)
        work.check([outputs(reply.infer_response)])
    run = _grpc_runner(endpoint, "ModelStreamInfer", messages, replies, 1)
    return lambda count: run(-(-count // STREAM_MESSAGES)) * STREAM_MESSAGES


def varied(endpoint, work, in_flight, tolerance=ROUNDING):
    """Whole passes over the requests. h2load can send only one body, so these go through grpcio."""
    verify(endpoint, work, tolerance)
    messages = [request(endpoint, feed) for feed in work.feeds]

    def run(count):
        count = max(1, round(count / len(messages))) * len(messages)
        started = time.perf_counter()
        send(endpoint, islice(cycle(messages), count), in_flight)
        return count / (time.perf_counter() - started)

    return run


def http(endpoint, work, in_flight, binary):
    inputs = [
        triton_http.InferInput(name, array.shape, codec.datatype_of(array.dtype)).set_data_from_numpy(
            array, binary
        )
        for name, array in work.feeds[0].items()
    ]
    wanted = [triton_http.InferRequestedOutput(name, binary) for name in work.expected[0]]
    body, json_bytes = triton_http.InferenceServerClient.generate_request_body(inputs, wanted)
    headers = {"content-type": "application/octet-stream" if binary else "application/json"}
    if binary:
        headers["inference-header-content-length"] = str(json_bytes)
    url = f"http://{endpoint.http}/v2/models/{endpoint.model}/infer"
    reply = httpx.post(
        url, content=body, headers=headers, timeout=PATIENCE, trust_env=False
    ).raise_for_status()
    result = triton_http.InferenceServerClient.parse_response_body(
        reply.content, header_length=reply.headers.get("inference-header-content-length")
    )
    work.check([{name: result.as_numpy(name) for name in work.expected[0]}])
    options = ["--h1", f"--clients={in_flight}"]
    return lambda count: _h2load(url, options, headers, body, max(count, in_flight), len(reply.content))


def _channel(endpoint):
    return grpc.insecure_channel(endpoint.grpc, [("grpc.max_receive_message_length", MESSAGE_BYTES)])


def _grpc_runner(endpoint, method, messages, replies, in_flight):
    body = b"".join(FRAME.pack(message.ByteSize()) + message.SerializeToString() for message in messages)
    reply_bytes = sum(FRAME.size + len(reply) for reply in replies)
    url, options = f"http://{endpoint.grpc}{SERVICE}{method}", [f"--max-concurrent-streams={in_flight}"]
    headers = {"content-type": "application/grpc", "te": "trailers"}
    return lambda count: _h2load(url, options, headers, body, count, reply_bytes)


def _h2load(url, options, headers, body, count, reply_bytes):
    """h2load takes a gRPC error for a success, so the replies must also add up to the right size."""
    with tempfile.NamedTemporaryFile(dir=WORK) as data:
        data.write(body)
        data.flush()
        command = [H2LOAD / "bin" / "h2load", url, f"--requests={count}", f"--data={data.name}", *options]
        command += [f"--header={name}: {value}" for name, value in headers.items()]
        environment = os.environ | {"LD_LIBRARY_PATH": str(H2LOAD / "lib" / "x86_64-linux-gnu")}
        text = subprocess.check_output(command, env=environment, text=True, timeout=PATIENCE)
    succeeded, received = (int(re.search(p, text)[1]) for p in (r"(\d+) succeeded", r"\((\d+)\) data"))
    if (succeeded, received) != (count, count * reply_bytes):
        raise Wrong(f"{succeeded} of {count} calls gave {received} bytes, not {count * reply_bytes}")
    return float(re.search(r"([\d.]+) req/s", text)[1])
