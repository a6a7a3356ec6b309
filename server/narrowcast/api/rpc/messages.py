"""ModelInfer messages to requests, and responses to the bytes of ModelInfer messages."""

import functools
import time
from collections.abc import Iterator

from narrowcast.errors import InvalidInput
from narrowcast.serving.request import Request, Response
from narrowcast.tensors import Array
from narrowcast_client import codec
from narrowcast_client.protos.inference_pb2 import InferParameter, ModelInferRequest, ModelInferResponse

# Tags of length-delimited fields.
_ID, _RAW_OUTPUT, _STREAM_RESPONSE = b"\x1a", b"\x32", b"\x12"


def read_request(message: ModelInferRequest, deadline: float | None) -> Request:
    request = Request(message.model_name, _inputs(message), message.model_version, deadline=deadline)
    if message.outputs:
        request.outputs = [output.name for output in message.outputs]
    if parameters := message.parameters:
        if "precision" in parameters:
            if not parameters["precision"].HasField("string_param"):
                raise InvalidInput("the parameter 'precision' must be a string")
            request.precision = parameters["precision"].string_param
        if "priority" in parameters:
            request.priority = _count("priority", parameters["priority"])
        if "timeout" in parameters and (microseconds := _count("timeout", parameters["timeout"])):
            own = time.monotonic() + microseconds / 1e6
            request.deadline = own if deadline is None else min(deadline, own)
    return request


def write_response(response: Response, request_id: str, in_stream: bool = False) -> bytes:
    """Fields may follow each other in any order, so tensors go after a cached head and are copied once."""
    arrays = response.outputs
    layout = tuple([(name, array.dtype, array.shape) for name, array in arrays.items()])
    parts: list[bytes | memoryview] = [
        _head(response.model, response.version, response.precision, response.fallback, layout)
    ]
    if request_id:
        encoded = request_id.encode()
        parts += (_ID, _varint(len(encoded)), encoded)
    for array in arrays.values():
        raw = _raw(array)
        parts += (_RAW_OUTPUT, _varint(len(raw)), raw)
    if in_stream:
        parts[:0] = (_STREAM_RESPONSE, _varint(sum(map(len, parts))))
    return b"".join(parts)


def _inputs(message: ModelInferRequest) -> Iterator[tuple[str, Array]]:
    tensors, raw = message.inputs, message.raw_input_contents
    if not raw:
        for tensor in tensors:
            yield (
                tensor.name,
                codec.decode_contents(tensor.name, tensor.datatype, tensor.shape, tensor.contents),
            )
        return
    for tensor in tensors:
        if tensor.HasField("contents") and tensor.contents.ListFields():
            raise InvalidInput(
                f"input {tensor.name!r} has typed contents beside raw_input_contents; use one form"
            )
    if len(raw) != len(tensors):
        names = [tensor.name for tensor in tensors]
        raise InvalidInput(f"raw_input_contents has {len(raw)} entries; expected one for each of {names}")
    for tensor, data in zip(tensors, raw, strict=True):
        name = tensor.name
        yield name, codec.decode(name, tensor.datatype, tensor.shape, data)


def _count(name: str, parameter: InferParameter) -> int:
    if (
        parameter.WhichOneof("parameter_choice") not in ("int64_param", "uint64_param")
        or parameter.int64_param < 0
    ):
        raise InvalidInput(f"the parameter {name!r} must be an integer, 0 or more")
    return parameter.int64_param or parameter.uint64_param


@functools.lru_cache(4096)
def _head(
    model: str,
    version: str,
    precision: str,
    fallback: str,
    layout: tuple[tuple[str, str, tuple[int, ...]], ...],
) -> bytes:
    head = ModelInferResponse(model_name=model, model_version=version)
    head.parameters["precision"].string_param = precision
    if fallback:
        head.parameters["fallback"].string_param = fallback
    for name, dtype, shape in layout:
        head.outputs.add(name=name, datatype=codec.datatype_of(dtype), shape=shape)
    return head.SerializeToString()


def _raw(array: Array) -> bytes | memoryview:
    if array.nbytes > 4096 and array.flags.c_contiguous and not array.dtype.hasobject:
        return array.reshape(-1).view("u1").data
    return codec.encode(array)


@functools.lru_cache(4096)
def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
