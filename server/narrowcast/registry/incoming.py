"""Receives the files of an upload into a workspace, hashing them as they are written."""

import hashlib
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from narrowcast.errors import Damaged, Exhausted, InvalidInput, TooLarge
from narrowcast.registry.records import Bundle, FileEntry
from narrowcast.registry.store import Workspace
from narrowcast_client.files import MODEL_FILE, model_files, sample_files

MAX_FILES = 100_000
_CHUNK = 1 << 20


@dataclass
class IncomingFile:
    path: str  # as the sender wrote it
    size: int
    chunks: Iterable[bytes]
    is_sample: bool = False
    sha256: str | None = None  # the sender's, if it gives one; read after the last chunk


def local_files(model: Path, samples: Path | None = None) -> Iterator[IncomingFile]:
    """The upload of a model on this machine's disk."""

    def read(path: Path) -> Iterator[bytes]:
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK):
                yield chunk

    try:
        groups = ((False, model_files(model)), (True, sample_files(samples) if samples else {}))
    except ValueError as error:
        raise InvalidInput(str(error)) from None
    for is_sample, files in groups:
        for name, path in files.items():
            yield IncomingFile(name, path.stat().st_size, read(path), is_sample)


def receive(files: Iterable[IncomingFile], workspace: Workspace, limit: int) -> tuple[Bundle, Bundle | None]:
    """Returns the model and its samples, which stay stored only if a version comes to use them."""
    folders = {False: workspace.path / "model", True: workspace.path / "samples"}
    entries: dict[bool, dict[str, FileEntry]] = {False: {}, True: {}}
    total = 0
    for count, file in enumerate(files):
        total += file.size
        if total > limit:
            raise TooLarge(f"the upload is larger than {limit} bytes (--max-upload-size)")
        if count >= MAX_FILES:
            raise TooLarge(f"the upload has more than {MAX_FILES} files")
        if file.size > shutil.disk_usage(workspace.path).free:
            raise Exhausted(f"the store's disk has no space left for the {file.size} bytes of {file.path!r}")
        entries[file.is_sample][file.path] = _write(file, folders[file.is_sample])
    if MODEL_FILE not in entries[False]:
        raise InvalidInput(f"the upload has no file named {MODEL_FILE}")
    model = workspace.put(folders[False], entries[False])
    return model, workspace.put(folders[True], entries[True]) if entries[True] else None


def _write(file: IncomingFile, folder: Path) -> FileEntry:
    parts = file.path.split("/")
    if len(file.path) > 1024 or not all(_is_plain(part) for part in parts):
        raise InvalidInput(
            f"the file name {file.path[:200]!r} must be a plain relative path inside the upload"
        )
    target = folder.joinpath(*parts)
    digest, size = hashlib.sha256(), 0
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("xb") as output:
            for chunk in file.chunks:
                size += len(chunk)
                if size > file.size:
                    raise InvalidInput(f"{file.path!r} is longer than the {file.size} bytes announced")
                digest.update(chunk)
                output.write(chunk)
    except (FileExistsError, NotADirectoryError):
        raise InvalidInput(f"the upload names {file.path!r} twice") from None
    if size < file.size:
        raise InvalidInput(f"{file.path!r} is truncated: {size} of {file.size} bytes came")
    if file.sha256 is not None and file.sha256.lower() != digest.hexdigest():
        raise Damaged(f"{file.path!r} does not match its SHA-256 checksum; send it again")
    return FileEntry(sha256=digest.hexdigest(), size=size)


def _is_plain(part: str) -> bool:
    return (
        part not in ("", ".", "..") and "\\" not in part and part.isprintable() and len(part.encode()) <= 255
    )
