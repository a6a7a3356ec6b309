"""ModelInfer messages to requests, and responses to the bytes of ModelInfer messages."""

import functools
from collections.abc import Container, Iterator, Mapping

from narrowcast.api.budget import Hold
from narrowcast.api.inference import REGION, Inference, Parameters, Wishes, apply_parameters, raw
from narrowcast.errors import InvalidInput
from narrowcast.serving.request import Request, Response
from narrowcast.tensors import Array
from narrowcast_client import codec
from narrowcast_client.framing import field_start
from narrowcast_client.protos.inference_pb2 import (
    InferParameter,
    ModelInferRequest,
    ModelInferResponse,
    ModelStreamInferResponse,
)

_ID, _RAW_OUTPUT = ModelInferResponse.ID_FIELD_NUMBER, ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER
_STREAM_RESPONSE = ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER


def read_request(
    message: ModelInferRequest, deadline: float | None, inference: Inference
) -> tuple[Request, Wishes | None]:
    request = Request(
        message.model_name, _inputs(message, inference), message.model_version, deadline=deadline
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


def _inputs(message: ModelInferRequest, inference: Inference) -> Iterator[tuple[str, Array]]:
    tensors, blobs = message.inputs, message.raw_input_contents
    if len(blobs) != len(tensors):
        yield from _other_inputs(message, inference)
        return
    for tensor, data in zip(tensors, blobs, strict=True):
        if tensor.HasField("contents"):
            _refuse_contents(tensor, "raw_input_contents")
        name = tensor.name
        yield name, codec.decode(name, tensor.datatype, tensor.shape, data)


def _other_inputs(message: ModelInferRequest, inference: Inference) -> Iterator[tuple[str, Array]]:
    """Where some are typed, or in shared memory."""
    blobs = message.raw_input_contents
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
                yield tensor.name, codec.decode(*described, next(remaining))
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
