"""Inference requests from arrays, and arrays from responses."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from narrowcast_client import codec
from narrowcast_client.errors import ClientError, InvalidArgument
from narrowcast_client.framing import Data, field_start
from narrowcast_client.protos.bulk_pb2 import Bundle
from narrowcast_client.protos.inference_pb2 import ModelInferRequest, ModelInferResponse
from narrowcast_client.values import Outputs

# By name, in declared order, or the one array of a model with one input.
Inputs = Mapping[str, Any] | Sequence[Any] | codec.Array
# Each input's name and type, in declared order.
Signature = tuple[tuple[str, str], ...]


class Call(NamedTuple):
    """All of a request but its tensors."""

    model: str  # NAME or NAME:PRECISION
    version: str  # empty for the default
    outputs: tuple[str, ...] = ()
    priority: int = 0
    timeout_us: int = 0
    replay: bool = True


def pack(
    call: Call, signature: Signature, inputs: Inputs, request_id: str = "", bundled: bool = False
) -> bytes:
    """A serialized ModelInferRequest, with each input in the type that the model takes; or a Bundle of it.

    Messages merge when they are joined, so each tensor is appended to a cached header. That copies it once,
    where building a message copies it three times.
    """
    datatypes = dict(signature)
    if by_name := isinstance(inputs, dict | Mapping):
        named = inputs.items()
    else:
        values = inputs if isinstance(inputs, list | tuple) else [inputs]
        if len(values) > len(datatypes):
            names = ", ".join(datatypes)
            raise InvalidArgument(f"got a list of {len(values)} inputs, but {call.model} takes only {names}")
        named = dict(zip(datatypes, values, strict=False)).items()
    described = []
    parts: list[Any] = [b""]
    for name, value in named:
        if name not in datatypes:
            raise InvalidArgument(
                f"{call.model} has no input {name!r}; its inputs are {', '.join(datatypes)}"
            )
        try:
            array = codec.coerce(name, value, datatypes[name])
        except codec.CodecError as error:
            raise InvalidArgument(str(error)) from None
        # The server binds unnamed inputs in order, which stays right if a rollout has just reordered them.
        described.append((name if by_name else "", datatypes[name], array.shape))
        raw = codec.encode(array) if array.dtype.hasobject else array.ravel().view(np.uint8)
        parts += (field_start(ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER, len(raw)), raw)
    parts[0] = _header(call, tuple(described))
    if request_id:  # not last: the server can use a tensor in place if it ends the message
        parts[0] += field_start(ModelInferRequest.ID_FIELD_NUMBER, len(request_id)) + request_id.encode(
            "ascii"
        )
    if bundled:
        parts[0] = field_start(Bundle.MESSAGES_FIELD_NUMBER, sum(map(len, parts))) + parts[0]
    return b"".join(parts)


def inputs_of(request: bytes) -> Inputs:
    """What `pack` was given, as it was then: a caller may have reused its arrays since."""
    message = ModelInferRequest.FromString(request)
    names = [tensor.name for tensor in message.inputs]
    arrays = [
        codec.decode(tensor.name, tensor.datatype, tensor.shape, raw)
        for tensor, raw in zip(message.inputs, message.raw_input_contents, strict=True)
    ]
    return dict(zip(names, arrays, strict=True)) if all(names) else arrays


def unpack(response: ModelInferResponse, contents: Sequence[Data]) -> Outputs:
    """`contents` stands for its raw_output_contents."""
    outputs = Outputs()
    try:
        for tensor, raw in zip(response.outputs, contents, strict=True):
            name = tensor.name
            outputs[name] = codec.decode(name, tensor.datatype, tensor.shape, raw, share=False)
        outputs.model_version = int(response.model_version or 0)
    except ValueError as error:
        raise ClientError(f"the server's response is malformed: {error}") from None
    outputs.precision = response.parameters["precision"].string_param
    return outputs


@lru_cache(maxsize=1024)
def _header(call: Call, inputs: tuple[tuple[str, str, tuple[int, ...]], ...]) -> bytes:
    request = ModelInferRequest(model_name=call.model, model_version=call.version)
    for name, datatype, shape in inputs:
        request.inputs.add(name=name, datatype=datatype, shape=shape)
    for name in call.outputs:
        request.outputs.add(name=name)
    for name, value in (("priority", call.priority), ("timeout", call.timeout_us)):
        if value:
            request.parameters[name].int64_param = value
    if not call.replay:
        request.parameters["replay"].bool_param = False
    return request.SerializeToString()
