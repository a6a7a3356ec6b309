"""Turns the MODEL of a command into a local ONNX file. The server never fetches for a remote caller."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

from narrowcast.cli import downloads, paddle
from narrowcast.errors import InvalidInput
from narrowcast_client.files import MODEL_FILE

_SUFFIXES = (".onnx", *paddle.SUFFIXES)
# What exporters call a model or its folder, and the numbers of Triton's versions.
_GENERIC = re.compile(r"(inference[_-]?)?model|inference|onnx|\d+", re.IGNORECASE)
# A file on the hub, in its cache or at its address. Both name a revision after the repository.
_HUB_PATH = re.compile(r"/models--(?:[^/]+--)?([^/]+)/snapshots/[^/]+|/([^/]+)/resolve/[^/]+(?=/)")


@contextmanager
def fetch_model(location: str) -> Iterator[Path]:
    """Downloads or converts as need be. What it makes lasts until the block ends."""
    with tempfile.TemporaryDirectory(prefix="narrowcast-") as scratch:
        if _is_url(location):
            path = downloads.download_model(location, Path(scratch, "download"))
        else:
            path = _local_model(Path(os.path.expanduser(location)))
        yield paddle.to_onnx(path, Path(scratch, "paddle")) if path.suffix in paddle.PROGRAMS else path


def default_name(location: str) -> str:
    """The file's name or, if that says nothing, the name of its repository or folder."""
    if _is_url(location):
        url = urlsplit(location)
        path = re.sub(r"@(refs/\w+/)?[^/]*", "", url.path) if url.scheme == "hf" else url.path
        path = f"/{url.hostname}{unquote(path)}"
    else:
        path = Path(os.path.abspath(os.path.expanduser(location))).as_posix()  # a link keeps its own name
    parts = PurePosixPath(_HUB_PATH.sub(r"/\1\2", path)).parts[1:]
    names = (
        os.path.splitext(part)[0] if part.lower().endswith(_SUFFIXES) else part for part in reversed(parts)
    )
    name = next((name for name in names if not _GENERIC.fullmatch(name)), "")
    return re.sub(r"[^A-Za-z0-9._-]+", "-", name).strip("._-")[:128] or "model"


def _is_url(location: str) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", location) is not None


def _local_model(path: Path) -> Path:
    if os.path.isdir(path):
        return _only_model(path)
    if program := paddle.program_of(path):
        return program
    if not os.path.exists(path):
        looks_like_repository = len(path.parts) == 2 and not (
            path.suffix in _SUFFIXES or path.parent.exists()
        )
        hint = f"; for a model on the Hugging Face hub, write hf://{path}" if looks_like_repository else ""
        raise InvalidInput(f"{path} does not exist{hint}")
    return path


def _only_model(folder: Path) -> Path:
    for name in downloads.USUAL_PLACES:
        if (folder / name).is_file():
            return folder / name
    files = sorted(file for file in folder.glob("[!.]*") if file.is_file())
    models = [file for file in files if file.suffix.lower() == ".onnx"]
    if not models:  # a model saved in both of Paddle's formats is still one
        prefixes = {file.with_suffix(paddle.WEIGHTS) for file in files if file.suffix in paddle.PROGRAMS}
        models = sorted(filter(None, map(paddle.program_of, prefixes)))
    if len(models) > 1:
        raise InvalidInput(f"{folder} holds several models; name one: {', '.join(m.name for m in models)}")
    if not models:
        raise InvalidInput(f"{folder} holds no .onnx file, such as {MODEL_FILE}, and no Paddle model")
    return models[0]
