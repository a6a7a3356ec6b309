"""The REST routes. Each but inference is a call of the protocol, with its messages as JSON."""

import base64
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import orjson
from google.protobuf import json_format
from google.protobuf.message import Message

from narrowcast.api.http.exchange import Call, Reply, json_reply
from narrowcast.api.http.infer import infer
from narrowcast.api.http.json_text import plain, read_object
from narrowcast.api.protocol import Protocol
from narrowcast.errors import InvalidInput, Unsupported
from narrowcast_client.protos import inference_pb2 as pb

_MODEL = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
_REGION = "/v2/systemsharedmemory/region/{name}"
_REPOSITORY = "/v2/repository/models/{model_name}"
_LACKING = {
    "/v2/cudasharedmemory/{rest:path}": "CUDA shared memory",
    "/v2/trace/setting": "trace settings",
    "/v2/models/{name}/trace/setting": "trace settings",
    "/v2/logging": "log settings",
    **{
        f"{model}/{end}": "the generate extension"
        for model in _MODEL
        for end in ("generate", "generate_stream")
    },
}


class Route(NamedTuple):
    verbs: str
    path: str
    method: str  # the gRPC call, whose policy it follows
    handler: Callable[[Call], Reply]


def routes(protocol: Protocol) -> Iterator[Route]:
    """In the order in which they are tried."""

    def bridge(
        verb: str, method: str, *paths: str, present: Callable[[Any], Reply] = _whole
    ) -> Iterator[Route]:
        def handler(call: Call) -> Reply:
            return present(getattr(protocol, method)(_message(method, call), call.caller))

        return (Route(verb, path, method, handler) for path in paths)

    def model_ready(call: Call) -> Reply:
        name, version = call.path["name"], call.path.get("version", "")
        ready = protocol.registry.views.is_ready(name, version)
        if not ready:
            protocol.registry.catalog.model(name.partition(":")[0])  # an unknown one is a 404
        return json_reply({"name": name, "ready": ready}, 200 if ready else 503)

    for model in _MODEL:
        yield Route("POST", f"{model}/infer", "ModelInfer", functools.partial(infer, protocol.inference))
    yield from bridge("GET", "ServerLive", "/v2/health/live", present=_health)
    yield from bridge("GET", "ServerReady", "/v2/health/ready", present=_health)
    yield from bridge("GET", "ServerMetadata", "/v2", "/v2/")
    yield from bridge("GET", "ModelStatistics", "/v2/models/stats", *(f"{model}/stats" for model in _MODEL))
    yield from bridge("GET", "ModelMetadata", *_MODEL)
    for model in _MODEL:
        yield Route("GET", f"{model}/ready", "ModelReady", model_ready)
        yield from bridge("GET", "ModelConfig", f"{model}/config", present=lambda reply: _whole(reply.config))
    yield from bridge("POST", "RepositoryIndex", "/v2/repository/index", present=_index)
    yield from bridge("POST", "RepositoryModelLoad", f"{_REPOSITORY}/load")
    yield from bridge("POST", "RepositoryModelUnload", f"{_REPOSITORY}/unload")
    status = ("/v2/systemsharedmemory/status", f"{_REGION}/status")
    yield from bridge("GET", "SystemSharedMemoryStatus", *status, present=_regions)
    yield from bridge("POST", "SystemSharedMemoryRegister", f"{_REGION}/register")
    unregister = ("/v2/systemsharedmemory/unregister", f"{_REGION}/unregister")
    yield from bridge("POST", "SystemSharedMemoryUnregister", *unregister)
    for path, feature in _LACKING.items():
        yield Route("GET POST", path, "", functools.partial(_lacking, feature))


def _message(method: str, call: Call) -> Message:
    """From the path's parameters and the body's fields."""
    fields = read_object(call.take_body().read())
    parameters = fields.pop("parameters", None) or {}
    message: Message = getattr(pb, f"{method}Request")()
    try:
        json_format.ParseDict(fields | dict(call.path), message, ignore_unknown_fields=True)
    except json_format.ParseError as error:
        raise InvalidInput(f"the body does not suit {method}: {str(error)[:300]}") from None
    if isinstance(message, pb.RepositoryModelLoadRequest):
        _add_load_parameters(message, parameters)
    return message


def _add_load_parameters(message: pb.RepositoryModelLoadRequest, parameters: object) -> None:
    if not isinstance(parameters, dict):
        raise InvalidInput("'parameters' must be an object")
    for key, value in parameters.items():
        try:
            if key.startswith("file:"):
                message.parameters[key].bytes_param = base64.b64decode(value)
            else:  # by hand, a config is easier to write as an object than inside a string
                message.parameters[key].string_param = (
                    value if isinstance(value, str) else orjson.dumps(value).decode()
                )
        except (TypeError, ValueError) as error:
            raise InvalidInput(
                f"cannot read the parameter {key[:200]!r}; files are in base64: {error}"
            ) from None


def _whole(reply: Message) -> Reply:
    return json_reply(plain(reply))


def _health(reply: Message) -> Reply:
    fields = plain(reply)
    return json_reply(fields, 200 if all(fields.values()) else 503)


def _index(reply: pb.RepositoryIndexResponse) -> Reply:
    return json_reply(
        [{key: value for key, value in plain(model).items() if value} for model in reply.models]
    )


def _regions(reply: pb.SystemSharedMemoryStatusResponse) -> Reply:
    return json_reply(list(plain(reply)["regions"].values()))


def _lacking(feature: str, call: Call) -> Reply:
    raise Unsupported(f"narrowcast does not support {feature}")
