"""Viewing a large field in place must be indistinguishable from protobuf's own parsing."""

import random

import numpy as np
import pytest
from google.protobuf.message import DecodeError

from narrowcast_client.framing import LARGE, field_start, parse_apart
from narrowcast_client.protos.inference_pb2 import ModelInferRequest
from tests.wire import request

FIELD = "raw_input_contents"
BLOB = np.random.default_rng(0).bytes(LARGE + 1)
ODD_FIELDS = [
    b"\x38\x05",  # the field's number, as a varint
    b"\x3d1234",  # and as four bytes, which could pass for a value
    b"\x3912345678",
    b"\xba\x00\x01a",  # a longer key than need be
    b"\xba\x80\x80\x80\x80\x00\x01a",
    b"\x3a\x81\x00a",  # a longer length
    b"\x3a\x81\x80\x80\x80\x80\x00a",
    b"\x3a\x00",
    b"\x7b\x3a\x01a\x7c",  # a group that holds the field's number
    b"\x7b",
    b"\x7c",
    b"\x00\x00",
    b"\x78" + b"\xff" * 9 + b"\x7f",
    b"\xf8\xff\xff\xff\xff\x01\x00",
    b"\x0a\x01\xff",  # a name that is not UTF-8
    b"\x2a\x02\x0a\x05",  # an input that ends inside its name
    b"\x78\x00" * 600,
]


def outcome(parse, data):
    try:
        message, values = parse(data)
    except DecodeError:
        return None
    values = [bytes(value) for value in values]
    message.ClearField(FIELD)
    return message.SerializeToString(deterministic=True), values


def whole(data):
    message = ModelInferRequest.FromString(data)
    return message, message.raw_input_contents


def apart(data):
    return parse_apart(ModelInferRequest, data, FIELD)


@pytest.mark.parametrize("form", [bytes, memoryview])
def test_large_values_are_not_copied(form):
    data = request("m", {"a": np.frombuffer(BLOB, np.uint8), "b": [1]}, id="7").SerializeToString()
    message, values = apart(form(data))
    assert message.id == "7" and [value.obj is data for value in values] == [True, True]
    assert values[0] == BLOB


def test_odd_and_damaged_messages_parse_as_in_protobuf():
    rng, seen = random.Random(0), {"refused": 0, "viewed": 0, "copied": 0}
    head = request("m", {"a": [1.0], "b": [[2]]}, id="7").SerializeToString()
    for _ in range(6000):
        parts = [head, field_start(7, len(BLOB)), *rng.sample(ODD_FIELDS, rng.choice([0, 0, 1, 2]))]
        start = parts[1]
        rng.shuffle(parts)
        blob_after = parts.index(start)
        if rng.random() < 0.6:
            part = bytearray(parts[which := rng.randrange(len(parts))])
            at = rng.randrange(len(part))
            part[at : at + rng.randint(0, 2)] = rng.randbytes(rng.randint(0, 2))
            parts[which] = bytes(part)
        parts.insert(blob_after + 1, BLOB)
        data = b"".join(parts)
        expected = outcome(whole, data)
        assert outcome(apart, data) == expected, [part[:40] for part in parts]
        viewed = expected and any(isinstance(value, memoryview) for value in apart(data)[1])
        seen["viewed" if viewed else "copied" if expected else "refused"] += 1
    assert min(seen.values()) > 500, seen
