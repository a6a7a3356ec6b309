"""Streams a model and its samples to the registry, a chunk at a time."""

import hashlib
import json
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from narrowcast_client.codec import DTYPES
from narrowcast_client.errors import ClientError, InvalidArgument
from narrowcast_client.files import model_files, sample_files
from narrowcast_client.protos.registry_pb2 import UploadReply, UploadRequest
from narrowcast_client.servers import REGISTRY, Servers
from narrowcast_client.values import Progress, StrPath, Uploaded

# A path, arrays by input name, or several such sets where their shapes differ.
Samples = StrPath | Mapping[str, Any] | Sequence[Mapping[str, Any]]

_CHUNK_BYTES = 2**20
_Files = list[tuple[UploadRequest.File, Path]]


async def send_model(
    servers: Servers,
    name: str,
    path: StrPath,
    samples: Samples | None,
    recipe: Mapping[str, object],
    progress: Callable[[Progress], object],
    timeout: float | None,
) -> Uploaded:
    given = {option: value for option, value in recipe.items() if value is not None}
    header = UploadRequest.Header(name=name, recipe_json=json.dumps(given, default=_plain))
    with ExitStack() as stack:
        files = await servers.offload(lambda: _files(path, samples, stack))
        sent, total = 0, sum(file.size for file, _ in files)
        stream = await servers.open(REGISTRY + "Upload", timeout=timeout)
        stack.callback(stream.cancel)
        parts = _parts(header, files)
        progress(Progress(sent, total))
        # A server that refuses the upload ends the call early; `receive` then raises its reason.
        while (part := await servers.offload(lambda: next(parts, None))) and await stream.drain():
            message, size = part
            stream.send(message)
            if size:
                sent += size
                progress(Progress(sent, total))
        stream.send(None)
        while (data := await stream.receive()) is not None:
            reply = UploadReply.FromString(data)
            if reply.HasField("result"):
                return Uploaded(
                    reply.result.version, reply.result.created, json.loads(reply.result.report_json)
                )
            progress(Progress(sent, total, reply.progress))
    raise ClientError("the server ended the upload without a result")


def _plain(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(value)
    raise InvalidArgument(f"{value!r} is not a value that a recipe can hold")


def _files(path: StrPath, samples: Samples | None, stack: ExitStack) -> _Files:
    try:
        by_role = {UploadRequest.File.MODEL: model_files(path)}
        if isinstance(samples, Mapping | list | tuple):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="narrowcast-")))
            for index, arrays in enumerate([samples] if isinstance(samples, Mapping) else samples):
                _save_arrays(folder / f"{index:06}.npz", arrays)
            samples = folder
        if samples is not None:
            by_role[UploadRequest.File.SAMPLES] = sample_files(samples)  # type: ignore[arg-type]
    except ValueError as error:
        raise InvalidArgument(str(error)) from None
    return [
        (UploadRequest.File(role=role, path=name, size=file.stat().st_size), file)
        for role, files in by_role.items()
        for name, file in files.items()
    ]


def _save_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """Writes the same bytes for the same arrays, so that uploading them again makes no new version."""
    if not isinstance(arrays, Mapping):
        raise ValueError("samples are a path, a dict of arrays by input name, or a list of such dicts")
    with zipfile.ZipFile(path, "w") as archive:  # numpy.savez cannot take an input named "file"
        for name in sorted(arrays):
            array = np.asarray(arrays[name])
            if array.dtype == DTYPES["BF16"]:  # which the format has no name for
                array = array.astype(np.float32)
            elif array.dtype.kind in "OT":  # which it would pickle
                texts = [item.decode() if isinstance(item, bytes) else item for item in array.flat]
                array = np.array(texts).reshape(array.shape)
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, array, allow_pickle=False)


def _parts(header: UploadRequest.Header, files: _Files) -> Iterator[tuple[bytes, int]]:
    """Each message, with the number of file bytes in it."""
    yield UploadRequest(header=header).SerializeToString(), 0
    for start, path in files:
        yield UploadRequest(file=start).SerializeToString(), 0
        digest = hashlib.sha256()
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                digest.update(chunk)
                yield UploadRequest(chunk=chunk).SerializeToString(), len(chunk)
        yield UploadRequest(sha256=digest.hexdigest()).SerializeToString(), 0
