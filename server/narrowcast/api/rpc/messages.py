"""ModelInfer messages to requests, and responses to the bytes of ModelInfer messages."""

import functools
import math
from collections.abc import Container, Iterator, Mapping, Sequence

import numpy as np
from google.protobuf.message import DecodeError

from narrowcast.api.budget import Hold
from narrowcast.api.inference import REGION, SHARED_SIZE, Inference, Parameters, Wishes, apply_parameters, raw
from narrowcast.api.rpc.dispatch import malformed
from narrowcast.errors import InvalidInput
from narrowcast.serving.request import Request, Response
from narrowcast.tensors import Array
from narrowcast_client import codec
from narrowcast_client.bundles import MAX_REQUESTS
from narrowcast_client.framing import LARGE, Data, field_start, parse_apart, split_off
from narrowcast_client.protos.bulk_pb2 import Bundle
from narrowcast_client.protos.inference_pb2 import (
    InferParameter,
    ModelInferRequest,
    ModelInferResponse,
    ModelStreamInferResponse,
)

_ID, _RAW_OUTPUT = ModelInferResponse.ID_FIELD_NUMBER, ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER
_STREAM_RESPONSE = ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER

SHARED_MARK = SHARED_SIZE.encode()  # a message without these bytes has no tensor in shared memory


def parse_request(data: Data) -> tuple[ModelInferRequest, Sequence[Data]]:
    """With its raw_input_contents, which the message itself may lack."""
    try:
        return parse_apart(ModelInferRequest, data, "raw_input_contents")
    except DecodeError:
        raise malformed(ModelInferRequest) from None


def parse_bundle(data: Data) -> Sequence[Data]:
    try:
        messages = parse_apart(Bundle, data, "messages")[1]
    except DecodeError:
        raise malformed(Bundle) from None
    if len(messages) > MAX_REQUESTS:
        raise InvalidInput(f"a bundle holds at most {MAX_REQUESTS} requests; got {len(messages)}")
    return messages


def effort(data: Data) -> float:
    """The bytes to copy in reading a request. Infinite if it has many values to decode one by one."""
    if len(data) <= LARGE:
        head = bytes(data)
    else:
        split = split_off(data, ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER)
        if not split or len(head := split[0]) > LARGE or b"BYTES" in head:
            return math.inf
    if SHARED_MARK not in head:
        return len(data)
    try:
        sizes = [tensor.parameters.get(SHARED_SIZE) for tensor in ModelInferRequest.FromString(head).inputs]
    except DecodeError:
        return len(data)
    shared = sum([max(size.int64_param, size.uint64_param) for size in sizes if size])
    return math.inf if shared > LARGE and b"BYTES" in head else len(data) + shared


def read_request(
    message: ModelInferRequest, blobs: Sequence[Data], deadline: float | None, inference: Inference
) -> tuple[Request, Wishes | None]:
    request = Request(
        message.model_name, _inputs(message, blobs, inference), message.model_version, deadline=deadline
    )
    if message.parameters:
        apply_parameters(request, _plain(message.parameters))
    if outputs := message.outputs:
        request.outputs = [output.name for output in outputs]
        if special := {output.name: _plain(output.parameters) for output in outputs if output.parameters}:
            return request, inference.wishes(special)
    return request, None


def write_response(response: Response, request_id: str, shared: Container[str], in_stream: bool) -> bytes:
    """Fields may follow each other in any order, so tensors go after a cached head and are copied once."""
    arrays = response.outputs
    layout = tuple([(name, array.dtype, array.shape) for name, array in arrays.items()])
    head = _head(response.model, response.version, response.precision, response.fallback, layout, in_stream)
    parts: list[bytes | memoryview] = [head]
    if request_id:
        encoded = request_id.encode()
        parts += (field_start(_ID, len(encoded)), encoded)
    for name, array in arrays.items():
        data = b"" if name in shared else raw(array)  # clients find an output's bytes by position
        parts += (field_start(_RAW_OUTPUT, len(data)), data)
    if in_stream:
        parts.insert(0, field_start(_STREAM_RESPONSE, sum(map(len, parts))))
    return b"".join(parts)


def _inputs(
    message: ModelInferRequest, blobs: Sequence[Data], inference: Inference
) -> Iterator[tuple[str, Array]]:
    tensors = message.inputs[:]  # a list is quicker to walk than protobuf's container
    if len(blobs) != len(tensors):
        yield from _other_inputs(message, blobs, inference)
        return
    for tensor, data in zip(tensors, blobs[:], strict=True):
        if tensor.HasField("contents"):
            _refuse_contents(tensor, "raw_input_contents")
        yield _raw_input(tensor, data, inference)


def _raw_input(
    tensor: ModelInferRequest.InferInputTensor, data: Data, inference: Inference
) -> tuple[str, Array]:
    name, share = tensor.name, type(data) is bytes or _fills_input_memory(memoryview(data))
    return name, codec.decode(name, tensor.datatype, tensor.shape, data, inference.memory, share)


def _fills_input_memory(view: memoryview) -> bool:
    """A view keeps its whole message alive, and the queues count only the view."""
    return isinstance(view.obj, np.ndarray) and 2 * len(view) > view.obj.nbytes


def _other_inputs(
    message: ModelInferRequest, blobs: Sequence[Data], inference: Inference
) -> Iterator[tuple[str, Array]]:
    """Where some are typed, or in shared memory."""
    carried = [tensor for tensor in message.inputs if REGION not in tensor.parameters]
    for tensor in carried if blobs else ():
        _refuse_contents(tensor, "raw_input_contents")
    if blobs and len(blobs) != len(carried):
        names = [tensor.name for tensor in carried]
        raise InvalidInput(f"raw_input_contents has {len(blobs)} entries; expected one for each of {names}")
    remaining = iter(blobs)
    with Hold(inference.budget) as hold:  # from then on, the queue counts them
        for tensor in message.inputs:
            described = tensor.name, tensor.datatype, tensor.shape
            if REGION in tensor.parameters:
                _refuse_contents(tensor, REGION)
                yield tensor.name, inference.shared_input(*described, _plain(tensor.parameters), hold)
            elif blobs:
                yield _raw_input(tensor, next(remaining), inference)
            else:
                yield tensor.name, codec.decode_contents(*described, tensor.contents)


def _refuse_contents(tensor: ModelInferRequest.InferInputTensor, other: str) -> None:
    if tensor.contents.ListFields():
        raise InvalidInput(f"input {tensor.name!r} has typed contents beside {other}; use one form")


def _plain(parameters: Mapping[str, InferParameter]) -> Parameters:
    return {name: value for name, parameter in parameters.items() for _, value in parameter.ListFields()}


@functools.lru_cache(4096)
def _head(
    model: str,
    version: str,
    precision: str,
    fallback: str,
    layout: tuple[tuple[str, str, tuple[int, ...]], ...],
    in_stream: bool,
) -> bytes:
    head = ModelInferResponse(model_name=model, model_version=version)
    head.parameters["precision"].string_param = precision
    if fallback:
        head.parameters["fallback"].string_param = fallback
    if in_stream:  # Triton's streaming clients count answers by it
        head.parameters["triton_final_response"].bool_param = True
    for name, dtype, shape in layout:
        head.outputs.add(name=name, datatype=codec.datatype_of(dtype), shape=shape)
    return head.SerializeToString()
