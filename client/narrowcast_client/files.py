"""The local files that make up a model or its samples. Every problem is a ValueError that names it."""

import mmap
import os
import zipfile
from pathlib import Path, PurePosixPath

from narrowcast_client.outline import external_data
from narrowcast_client.values import StrPath

MODEL_FILE = "model.onnx"

_LFS_POINTER = b"version https://git-lfs"
_LFS_POINTER_LIMIT = 1024
# What people most often mistake for an ONNX file, by its first bytes.
_LOOKALIKES = {
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint or an .npz",
    b"\x1f\x8b": "gzip-compressed",
    b"\x89HDF": "an HDF5 file, such as a Keras model",
    b"GGUF": "a GGUF file",
    b"<": "a web page or other markup",
}


def model_files(path: StrPath) -> dict[str, Path]:
    """A model and its external data, by the relative paths under which they are stored."""
    path = Path(path)
    files = {MODEL_FILE: path}
    for name, needed in external_sizes(path).items():
        file = path.parent / name
        if not _stays_inside(file, path.parent):
            raise ValueError(f"{path} has external data {name!r} that is a link out of the model's folder")
        try:
            size = _checked_size(file)
        except ValueError as error:
            raise ValueError(f"{path} needs external data, but {error}") from None
        if size < needed:
            raise ValueError(f"{file} is truncated: it has {size} bytes, and {path.name} needs {needed}")
        files[name] = file
    return files


def external_sizes(path: Path) -> dict[str, int]:
    """The least size of each file that a model names, by a relative path that stays in its folder.

    The files themselves need not be there yet.
    """
    if not _checked_size(path):
        raise ValueError(f"{path} is empty")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for magic, kind in _LOOKALIKES.items():
            if data[: len(magic)] == magic:
                raise ValueError(f"{path} is not an ONNX model: it is {kind}")
        try:
            locations = external_data(data)
        except ValueError as error:
            raise ValueError(f"{path} {error}") from None
    sizes: dict[str, int] = {}
    for location, size in sorted(locations.items()):
        if not is_inner_path(location):
            raise ValueError(f"{path} has external data at {location!r}, which is outside the model's folder")
        name = PurePosixPath(location).as_posix()
        if name == MODEL_FILE:
            raise ValueError(
                f"{path} has external data in {name!r}, a name that is kept for the model itself"
            )
        sizes[name] = max(size, sizes.get(name, 0))
    return sizes


def is_inner_path(location: str) -> bool:
    """Whether a path that a file names is, as text, somewhere below that file's folder on every system."""
    path = PurePosixPath(location)
    foreign = "\\" in location or "\0" in location or location[1:2] == ":"
    return bool(path.parts) and not (foreign or path.is_absolute() or ".." in path.parts)


def sample_files(path: StrPath) -> dict[str, Path]:
    """An .npz file, or those in a folder, by the names under which they are stored."""
    path = Path(path)
    if path.is_dir():
        found = (file for file in sorted(path.glob("*.npz")) if not file.name.startswith("."))
        files = {file.name: file for file in found}
        if not files:
            raise ValueError(f"{path} holds no .npz file")
    else:
        # One name for all, so that renaming the file does not make a new version.
        files = {"samples.npz": path}
    for file in files.values():
        if not _checked_size(file):
            raise ValueError(f"{file} is empty")
        if not zipfile.is_zipfile(file):
            raise ValueError(
                f"{file} is not a whole .npz file; numpy.savez writes one, with an array per input"
            )
    return files


def _checked_size(path: Path) -> int:
    """The size of a readable, regular file that is not a Git LFS pointer."""
    try:
        size = path.stat().st_size
        if not path.is_file():
            raise ValueError(f"{path} is {'a folder, ' if path.is_dir() else ''}not a file")
        with path.open("rb") as file:
            if size < _LFS_POINTER_LIMIT and file.read().startswith(_LFS_POINTER):
                raise ValueError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")
    except FileNotFoundError:
        raise ValueError(f"{path} does not exist") from None
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}") from None
    return size


def _stays_inside(file: Path, folder: Path) -> bool:
    folder = Path(os.path.realpath(folder))
    roots = [folder]
    # A Hugging Face snapshot, CACHE/models--NAME/snapshots/REVISION, is all links to blobs: the
    # repository's own, or those that the whole cache shares.
    for parent in folder.parents:
        if parent.name == "snapshots" and parent.parent.name.startswith("models--"):
            roots += [parent.parent / "blobs", parent.parent.parent / "blobs"]
    target = Path(os.path.realpath(file))
    return any(target.is_relative_to(root) for root in roots)
