"""Reads a Triton model repository: NAME/config.pbtxt and NAME/VERSION/model.onnx."""

import os
from dataclasses import dataclass
from pathlib import Path

from narrowcast.errors import InvalidInput, NarrowcastError
from narrowcast.registry import triton_config
from narrowcast.serving.options import ServingOptions
from narrowcast_client.files import MODEL_FILE

_CONFIG = "config.pbtxt"


@dataclass(frozen=True)
class RepositoryModel:
    name: str  # its folder's, whatever the configuration says
    versions: dict[int, Path]  # the ONNX files that version_policy selects
    recipe: dict[str, object]  # only the options that the configuration sets, for Recipe.parse
    options: ServingOptions


def is_repository(path: Path) -> bool:
    """Whether this is a repository, or the folder of one of its models."""
    return bool(_model_folders(path))


def read_repository(path: Path) -> tuple[list[RepositoryModel], dict[str, str]]:
    """The models that can be served, and for each of the others the cause."""
    models, refusals = [], {}
    for folder in _model_folders(path):
        try:
            models.append(_read_model(folder))
        except NarrowcastError as error:
            refusals[folder.name] = str(error)
        except OSError as error:
            refusals[folder.name] = f"cannot read {error.filename}: {error.strerror}"
    return models, refusals


def _model_folders(path: Path) -> list[Path]:
    path = Path(os.path.abspath(path))
    # Folders such as .git and __MACOSX are not meant as models.
    folders = [folder for folder in _folders(path) if not folder.name.startswith((".", "_"))]
    if any(map(_is_model, folders)):
        return folders
    return [path] if _versions(path) and _is_model(path) else []


def _is_model(folder: Path) -> bool:
    return os.path.isfile(folder / _CONFIG) or any(any(v.glob("model.*")) for v in _versions(folder).values())


def _folders(path: Path) -> list[Path]:
    return sorted(path.glob("*/")) if os.path.isdir(path) else []


def _versions(folder: Path) -> dict[int, Path]:
    return {number: path for path in _folders(folder) if (number := triton_config.version_number(path.name))}


def _read_model(folder: Path) -> RepositoryModel:
    def read(name: str) -> bytes | None:
        return (folder / name).read_bytes() if os.path.lexists(folder / name) else None

    config = triton_config.parse_pbtxt(read(_CONFIG) or b"")
    present = _versions(folder)
    filename = triton_config.model_filename(config)
    return RepositoryModel(
        name=folder.name,
        versions={
            n: _model_file(present[n], filename) for n in triton_config.served_versions(config, present)
        },
        recipe=triton_config.recipe_options(config),
        options=triton_config.serving_options(config, read),
    )


def _model_file(version: Path, filename: str) -> Path:
    path = version / filename
    if path.is_dir():  # a model with external data
        path /= MODEL_FILE
    if not path.exists():
        found = ", ".join(sorted(file.name for file in version.iterdir())[:5]) or "nothing"
        raise InvalidInput(
            f"version {version.name} has no ONNX file {path.relative_to(version)}; it holds {found}"
        )
    return path
