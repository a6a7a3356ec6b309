"""Seeded damage to good requests. Each must be answered or refused as the caller's fault."""

import copy
import gzip
import json
import random

import grpc
import numpy as np
import pytest

from narrowcast.api.http import json_text
from narrowcast.errors import InvalidInput
from narrowcast_client import codec
from narrowcast_client.protos.inference_pb2 import ModelInferRequest
from tests.protocol.support import X, extremes, fetch, json_request
from tests.wire import INFER, Wire, request

ODD = [
    None,
    True,
    -1,
    0,
    1,
    2**31,
    2**63,
    2**64,
    -(2**70),
    1.5,
    float("nan"),
    "",
    "x",
    "\0",
    "\ud800",
    "BYTES",
    "BOOL",
]
ODD += [[], [[]], [None], [0, 2**62], [2, 4], ["a"], [[1], 2], [{}], {}, {"\0": 0}, {"name": "y"}, [1] * 70]


def damaged(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        new = rng.choice([rng.randbytes(1), b"\xff" * 4, b"", bytes([rng.choice(b'[]{}",:-.e0')])])
        data[at : at + rng.choice([0, 1, 1, 4])] = new
    return bytes(data)


def with_odd_value(message, rng):
    holder = message = copy.deepcopy(message)
    while True:
        key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not (isinstance(holder[key], dict | list) and holder[key] and rng.random() < 0.85):
            holder[key] = rng.choice(ODD)
            return message
        holder = holder[key]


def test_http_bodies(served):
    rng = random.Random(0)
    wishes = {"binary_data": False, "classification": 2}
    shared = {"shared_memory_region": "r", "shared_memory_byte_size": 32, "shared_memory_offset": 0}
    tensor = {"name": "x", "datatype": "FP32", "shape": [2, 4]}
    parameters = {
        "priority": 1,
        "timeout": 0,
        "precision": "fp32",
        "binary_data_output": True,
        "sequence_id": 0,
    }
    infer = "/v2/models/double/infer"
    seeds = [
        (infer, {"inputs": [tensor | {"data": X.tolist()}]}, b""),
        (
            infer,
            json_request(id="a", parameters=parameters, outputs=[{"name": "y", "parameters": wishes}]),
            b"",
        ),
        (infer, {"inputs": [tensor | {"parameters": {"binary_data_size": 32}}]}, X.tobytes()),
        (infer, {"inputs": [tensor | {"parameters": shared}]}, b""),
        ("/v2/repository/index", {"ready": True}, b""),
        (
            "/v2/repository/models/absent/load",
            {"parameters": {"config": {"max_batch_size": 1}, "file:a": "AA=="}},
            b"",
        ),
        (
            "/v2/systemsharedmemory/region/r/register",
            {"key": "/narrowcast-absent", "offset": 0, "byte_size": 1},
            b"",
        ),
    ]
    seen = set()
    for _ in range(2500):
        path, message, blob = rng.choice(seeds)
        kind = rng.random()
        text = json.dumps(with_odd_value(message, rng) if kind < 0.7 else message).encode()
        body, headers = text + blob, {"Inference_Header_Content_Length": len(text)} if blob else {}
        if kind > 0.9:
            body, headers["Content_Encoding"] = gzip.compress(body, mtime=0), "gzip"
        answer = fetch(served, path, body if kind < 0.7 else damaged(body, rng), **headers)
        assert answer.status in (200, 400, 404, 501, 504), (path, text, answer.body, served.output()[-1500:])
        seen.add(answer.status)
    assert {200, 400, 404} <= seen


def test_grpc_messages(served):
    rng = random.Random(0)
    typed = ModelInferRequest(model_name="double", parameters={"priority": {"uint64_param": 1}})
    typed.inputs.add(name="x", datatype="FP32", shape=[2, 4], contents={"fp32_contents": X.ravel()})
    typed.outputs.add(name="y", parameters={"classification": {"int64_param": 2}})
    seeds = [
        each.SerializeToString() for each in (typed, request("double", {"x": X}), request("echo", extremes()))
    ]
    seen = set()
    with Wire(served.grpc) as wire:
        call = wire.channel.unary_unary(INFER)
        for _ in range(2000):
            data = damaged(rng.choice(seeds), rng)
            try:
                call(data)
                seen.add("OK")
            except grpc.RpcError as error:
                assert error.code().name in ("INVALID_ARGUMENT", "NOT_FOUND"), (data, served.output()[-1500:])
                seen.add(error.code().name)
    assert len(seen) == 3


@pytest.mark.parametrize("datatype", ["FP32", "INT64", "BYTES"])
def test_json_read_in_slices_agrees_with_json_read_whole(monkeypatch, datatype):
    def read(text, slice_bytes):
        monkeypatch.setattr(json_text, "_SLICE_BYTES", slice_bytes)
        try:
            (tensor,) = json_text.read_object(text)["inputs"]
            return codec.encode(json_text.read_data("x", datatype, [6, 4], tensor["data"]))
        except (InvalidInput, codec.CodecError, KeyError):
            return None

    rng, compared = random.Random(0), 0
    values = np.arange(-9, 15).reshape(6, 4) * 37
    data = (values.astype(str) if datatype == "BYTES" else values).tolist()
    good = json.dumps(data).encode()
    for _ in range(3000):
        text = b'{"id": "\\"data\\": [1, 2]", "inputs": [{"data": %s, "shape": [6, 4]}]}' % damaged(good, rng)
        whole, sliced = read(text, 1 << 20), read(text, 16)
        if whole is not None:
            assert sliced == whole, text
            compared += 1
    assert compared > 100
