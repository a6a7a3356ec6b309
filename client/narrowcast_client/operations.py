"""Everything that a client can do, written once. The two clients differ only in how they run it."""

import json
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from typing import Any, ClassVar

from narrowcast_client.channels import Channel
from narrowcast_client.errors import ClientError, DeadlineExceeded, InvalidArgument, NotFound, Unavailable
from narrowcast_client.inference import Inference
from narrowcast_client.messages import Call, Inputs
from narrowcast_client.pipeline import Pipeline, Requests
from narrowcast_client.protos.inference_pb2 import ModelReadyRequest, ModelReadyResponse, ServerReadyResponse
from narrowcast_client.protos.registry_pb2 import ModelList, ReportReply, Target
from narrowcast_client.servers import INFERENCE, REGISTRY, Servers
from narrowcast_client.transfer import Samples, send_model
from narrowcast_client.values import (
    Metadata,
    Model,
    Outputs,
    Progress,
    StrPath,
    TensorInfo,
    Tls,
    Uploaded,
    Variant,
    Version,
)

VersionNumber = int | str | None


class Connection:
    _channel_kind: ClassVar[type[Channel]]

    def __init__(
        self,
        address: str | Sequence[str] = "localhost:8001",
        token: str | None = None,
        tls: bool | Tls = False,
        timeout: float | None = None,
    ) -> None:
        """Connects on first use.

        `address` is HOST:PORT, or those of several replicas in a list or joined by commas. `timeout`, in
        seconds, applies to every call that gives none, but for those that may convert a model: upload, load
        and promote.
        """
        self._servers = Servers(self._channel_kind, address, token, tls)
        self._inference = Inference(self._servers)
        self._timeout = timeout


async def close(self: Connection) -> None:
    """Closes the connections, and cancels the calls that still run."""
    await self._servers.close()


async def infer(
    self: Connection,
    name: str,
    inputs: Inputs,
    precision: str | None = None,
    version: VersionNumber = None,
    outputs: Sequence[str] | None = None,
    timeout: float | None = None,
    priority: int = 0,
    *,
    replay: bool = True,
) -> Outputs:
    """Runs a model on inputs given by name, or in a list in declared order.

    Each is converted to the model's type if that changes no value; Python's own numbers are rounded.
    A priority of 1 is the highest, and 0 the default. Pass `replay=False` with made-up inputs, so that
    the server does not take their errors for drift.
    """
    call = _call(name, precision, version, outputs, priority, replay)
    return await self._inference.run(call, inputs, self._timeout if timeout is None else timeout)


async def infer_many(
    self: Connection,
    name: str,
    requests: Requests,
    precision: str | None = None,
    version: VersionNumber = None,
    outputs: Sequence[str] | None = None,
    timeout: float | None = None,
    priority: int = 0,
    *,
    window: int = 64,
    return_exceptions: bool = False,
) -> AsyncGenerator[Any, None]:
    """Runs each item of `requests` as `infer` would, and yields the `Outputs` in the same order.

    It reads at most `window` requests, or 64 MiB of them, ahead of the answers. `timeout` is for each
    request. One that fails raises in its turn, or with `return_exceptions` yields its error.
    """
    call = _call(name, precision, version, outputs, priority)
    pipeline = Pipeline(self._inference, call, self._timeout if timeout is None else timeout)
    async with aclosing(pipeline.run(requests, window)) as results:
        async for result in results:
            if isinstance(result, ClientError) and not return_exceptions:
                raise result
            yield result


async def metadata(
    self: Connection, name: str, version: VersionNumber = None, precision: str | None = None
) -> Metadata:
    """A model's versions, inputs and outputs."""
    call = _call(name, precision, version)
    reply = await self._inference.metadata(call.model, call.version, self._timeout)
    inputs, outputs = (
        tuple(TensorInfo(tensor.name, tensor.datatype, tuple(tensor.shape)) for tensor in tensors)
        for tensors in (reply.inputs, reply.outputs)
    )
    return Metadata(reply.name, tuple(map(int, reply.versions)), inputs, outputs)


async def ready(
    self: Connection, name: str = "", version: VersionNumber = None, precision: str | None = None
) -> bool:
    """Whether the server, or one of its models, serves now. False too if it cannot be reached."""
    try:
        if not name:
            reply = await self._servers.ask(INFERENCE + "ServerReady", b"", self._timeout)
            return ServerReadyResponse.FromString(reply).ready
        call = _call(name, precision, version)
        request = ModelReadyRequest(name=call.model, version=call.version).SerializeToString()
        reply = await self._servers.ask(INFERENCE + "ModelReady", request, self._timeout)
        return ModelReadyResponse.FromString(reply).ready
    except (Unavailable, DeadlineExceeded, NotFound):
        return False


async def upload(
    self: Connection,
    name: str,
    path: StrPath,
    precision: str | Sequence[str] | None = None,
    samples: Samples | None = None,
    *,
    progress: Callable[[Progress], object] | None = None,
    timeout: float | None = None,
    **recipe: object,
) -> Uploaded:
    """Uploads an ONNX file with its external data, and returns once the new version serves.

    `samples` is an .npz, a folder of them, a dict of arrays with rows on axis 0, or a list of such dicts.
    The other options are tolerance, black_list, white_list, keep_fp32, keep_io_types, optimize, shapes and
    engine.
    """
    recipe["precision"] = precision
    return await send_model(self._servers, name, path, samples, recipe, progress or (lambda _: None), timeout)


async def models(self: Connection, name: str = "") -> list[Model]:
    """Every model, or the one named, with the state of each variant."""
    return _models(await self._servers.ask(REGISTRY + "List", _target(name), self._timeout))


async def report(
    self: Connection, name: str, version: VersionNumber = None, precision: str | None = None
) -> dict[str, Any]:
    """For each variant of a version: its measured error and speed, and what stayed in fp32 and why."""
    reply = await self._servers.ask(REGISTRY + "Report", _target(name, version, precision), self._timeout)
    return dict(json.loads(ReportReply.FromString(reply).report_json))


async def load(
    self: Connection,
    name: str,
    version: VersionNumber = None,
    precision: str | None = None,
    timeout: float | None = None,
) -> list[Model]:
    """Makes a model, a version or a variant serve, converting it if need be. Returns the state it left."""
    return _models(await self._servers.tell(REGISTRY + "Load", _target(name, version, precision), timeout))


async def promote(
    self: Connection,
    name: str,
    version: VersionNumber = None,
    precision: str | None = None,
    timeout: float | None = None,
) -> list[Model]:
    """Makes a version, or a precision of it, the default. Returns the state it left."""
    return _models(await self._servers.tell(REGISTRY + "Promote", _target(name, version, precision), timeout))


async def unload(
    self: Connection, name: str, version: VersionNumber = None, precision: str | None = None
) -> list[Model]:
    """Stops serving a model, a version or a variant, which stays stored. Returns the state it left."""
    return _models(
        await self._servers.tell(REGISTRY + "Unload", _target(name, version, precision), self._timeout)
    )


async def delete(
    self: Connection, name: str, version: VersionNumber = None, precision: str | None = None
) -> list[Model]:
    """Removes a model or a version from the store. Returns the state it left. A precision is refused."""
    return _models(
        await self._servers.tell(REGISTRY + "Delete", _target(name, version, precision), self._timeout)
    )


def _call(
    name: str,
    precision: str | None,
    version: VersionNumber,
    outputs: Sequence[str] | None = None,
    priority: int = 0,
    replay: bool = True,
) -> Call:
    names = () if outputs is None else (outputs,) if isinstance(outputs, str) else tuple(outputs)
    model = f"{name}:{precision}" if precision else name
    return Call(model, "" if version is None else str(_number(version)), names, priority, replay=replay)


def _target(name: str, version: VersionNumber = None, precision: str | None = None) -> bytes:
    number = 0 if version is None else _number(version)
    return Target(name=name, version=number, precision=precision).SerializeToString()


def _number(version: int | str) -> int:
    # On the wire 0 stands for every version, so a stray 0 would make `delete` remove the whole model.
    if not (str(version).isdecimal() and 0 < int(version) < 2**63):
        raise InvalidArgument(f"versions are numbered from 1; got {version!r}")
    return int(version)


def _models(reply: bytes) -> list[Model]:
    def version_of(message: ModelList.Version) -> Version:
        variants = (Variant(v.precision, v.state, v.reason, v.demoted) for v in message.variants)
        return Version(message.version, message.default_precision, tuple(variants))

    return [
        Model(model.name, model.default_version or None, tuple(map(version_of, model.versions)))
        for model in ModelList.FromString(reply).models
    ]
