"""Inference over HTTP: tensors as JSON, as bytes that follow the JSON, or in shared memory."""

import math
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import orjson

from narrowcast.api.budget import check_size
from narrowcast.api.http import compression
from narrowcast.api.http.body import Body
from narrowcast.api.http.compression import Part
from narrowcast.api.http.exchange import Call, Reply
from narrowcast.api.http.json_text import Numbers, read_data, read_object, write_data
from narrowcast.api.inference import REGION, Inference, apply_parameters, count, raw
from narrowcast.errors import InvalidInput, NarrowcastError
from narrowcast.metrics import UNROUTED
from narrowcast.serving.binding import wire_shape
from narrowcast.serving.request import Request, Response, Start
from narrowcast.tensors import Array
from narrowcast_client import codec
from narrowcast_client.framing import LARGE

_JSON_LENGTH = b"inference-header-content-length"
_BINARY_SIZE = "binary_data_size"
_KINDS = {str: "a string", list: "an array", dict: "an object", bool: "true or false"}
_T = TypeVar("_T")


def infer(inference: Inference, call: Call) -> Reply:
    try:
        message, blobs = _split(inference, call)
        request_id, parameters = _field(message, "id", str), _field(message, "parameters", dict)
        inputs = _inputs(inference, call, _objects(message, "inputs"), blobs)
        request = Request(call.path["name"], inputs, call.path.get("version", ""))
        if parameters:
            apply_parameters(request, parameters)
        if inference.traced:
            request.traceparent = call.headers.get(b"traceparent", b"").decode("latin-1")
        asked = _objects(message, "outputs")
        request.outputs = [_field(output, "name", str) for output in asked]
        outputs = {output.get("name", ""): _field(output, "parameters", dict) for output in asked}
        wishes = inference.wishes(outputs)
        usually = _field(parameters, "binary_data_output", bool)
        binary = {
            name: _field(own, "binary_data", bool) for name, own in outputs.items() if "binary_data" in own
        }
        del message, blobs
    except NarrowcastError as error:
        UNROUTED.labels(error.code).inc()
        raise

    answer = inference.submit(request, Start.HERE)
    if answer.outcome is None and not call.caller.add_callback(answer.cancel):  # the caller has gone
        answer.cancel()
    response = answer.result()
    shared = inference.grant(wishes, response) if wishes else set()
    in_binary = {name for name in response.outputs if binary.get(name, usually)} - shared
    reply = _write(call, response, request_id, in_binary, shared)
    if coding := compression.choose(call.headers.get(b"accept-encoding", b"")[:200]):
        headers = [*reply.headers, (b"content-encoding", coding)]
        return Reply(compression.compress(coding, reply.parts), 200, headers)
    return reply


def _split(inference: Inference, call: Call) -> tuple[dict[str, Any], Body]:
    body = call.take_body()
    length = call.headers.get(_JSON_LENGTH)
    if length is None:
        return read_object(body.read()), body
    if not length.isdigit() or len(length) > 20 or int(length) > len(body):
        raise InvalidInput(
            f"Inference-Header-Content-Length must be a number up to the body's {len(body)} bytes"
        )
    if not int(length):
        return _bare_tensor(inference, call, body)
    return read_object(body.read(int(length))), body


def _bare_tensor(inference: Inference, call: Call, body: Body) -> tuple[dict[str, Any], Body]:
    """With no JSON, the body is the model's only input. Its length gives the last free size; others are 1."""
    inputs = inference.describe(call.path["name"], call.path.get("version", "")).signature.inputs
    if len(inputs) != 1 or wire_shape(inputs[0])[1:].count(-1) > 1:
        raise InvalidInput(
            "a request with no JSON needs a model with one input, of at most one free size a row"
        )
    (spec,) = inputs
    declared = wire_shape(spec)
    shape = [abs(size) for size in declared]
    if spec.datatype == "BYTES":
        body = Body([codec.encode(np.array([body.read()], object))])
    elif -1 in declared:
        step = math.prod(shape) * codec.DTYPES[spec.datatype].itemsize
        shape[len(shape) - 1 - declared[::-1].index(-1)] = len(body) // max(step, 1)
    tensor = {
        "name": spec.name,
        "datatype": spec.datatype,
        "shape": shape,
        "parameters": {_BINARY_SIZE: len(body)},
    }
    return {"inputs": [tensor], "parameters": {"binary_data_output": True}}, body


def _field(holder: Mapping[str, Any], name: str, kind: type[_T]) -> _T:
    """A field that is absent or null reads as empty."""
    value = holder.get(name)
    if value is None:
        return kind()
    if type(value) is not kind:
        raise InvalidInput(f"{name!r} must be {_KINDS[kind]}; got {reprlib.repr(value)}")
    return value


def _objects(message: Mapping[str, Any], name: str) -> list[dict[str, Any]]:
    items = _field(message, name, list)
    for item in items:
        if type(item) is not dict:
            raise InvalidInput(f"each of {name!r} must be an object; got {reprlib.repr(item)}")
    return items


def _inputs(
    inference: Inference, call: Call, tensors: list[dict[str, Any]], blobs: Body
) -> Iterator[tuple[str, Array]]:
    decoded = 0
    for tensor in tensors:
        name, datatype = _field(tensor, "name", str), _field(tensor, "datatype", str)
        shape, data, parameters = tensor.get("shape"), tensor.get("data"), _field(tensor, "parameters", dict)
        if type(shape) is not list:
            raise InvalidInput(f"input {name[:200]!r} needs a 'shape': an array of sizes")
        if (data is not None) + (_BINARY_SIZE in parameters) + (REGION in parameters) != 1:
            raise InvalidInput(
                f"input {name[:200]!r} needs exactly one of 'data', {_BINARY_SIZE} and {REGION}"
            )
        if REGION in parameters:
            yield name, inference.shared_input(name, datatype, shape, parameters, call.hold)
        elif data is None:
            size = count(parameters, _BINARY_SIZE)
            if size > len(blobs):
                raise InvalidInput(
                    f"input {name[:200]!r} has a {_BINARY_SIZE} of {size}, but only {len(blobs)} bytes are "
                    "left after the JSON (Inference-Header-Content-Length)"
                )
            plain = size <= LARGE or datatype == "BYTES"
            raw_data = blobs.read(size) if plain else blobs.read_into(inference.memory, size)
            yield name, codec.decode(name, datatype, shape, raw_data)
        else:
            if isinstance(data, Numbers) and datatype in codec.DTYPES:  # two bytes of text may become eight
                values = min(math.prod(codec.checked_shape(name, shape)[0]), (data.end - data.start) // 2)
                size = values * codec.DTYPES[datatype].itemsize
                check_size("the decoded request", decoded := decoded + size, call.limit)
                call.hold.add(size)
            yield name, read_data(name, datatype, shape, data)
    if blobs:
        raise InvalidInput(f"{len(blobs)} bytes after the JSON belong to no input's {_BINARY_SIZE}")


def _write(call: Call, response: Response, request_id: str, binary: set[str], shared: set[str]) -> Reply:
    head: dict[str, Any] = {"model_name": response.model, "model_version": response.version}
    if request_id:
        head["id"] = request_id
    head["parameters"] = {"precision": response.precision}
    if response.fallback:
        head["parameters"]["fallback"] = response.fallback

    # The text is put together by hand, so that long arrays are never copied into one piece.
    text: list[Part] = [orjson.dumps(head)[:-1], b',"outputs":[']
    blobs: list[Part] = []
    size = 0

    def counted(part: Part) -> Part:
        nonlocal size
        check_size("the response", size := size + len(part), call.limit)
        call.hold.resize(max(size, call.hold.size))
        return part

    for position, (name, array) in enumerate(response.outputs.items()):
        tensor: dict[str, Any] = {
            "name": name,
            "datatype": codec.datatype_of(array.dtype),
            "shape": array.shape,
        }
        if name in binary:
            blobs.append(counted(raw(array)))
            tensor["parameters"] = {_BINARY_SIZE: len(blobs[-1])}
        text += (b"," if position else b"", orjson.dumps(tensor)[:-1])
        if name not in binary and name not in shared:
            text += (b',"data":', *map(counted, write_data(name, array)))
        text.append(b"}")
    text.append(b"]}")
    if not blobs:
        return Reply(text)
    headers = [(b"content-type", b"application/octet-stream"), (_JSON_LENGTH, b"%d" % sum(map(len, text)))]
    return Reply([b"".join(text), *blobs], 200, headers)
