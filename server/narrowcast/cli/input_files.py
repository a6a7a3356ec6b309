"""Reads one request's inputs from an .npz, .npy or JSON file."""

import json
import sys
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from narrowcast.errors import InvalidInput
from narrowcast_client import Metadata, TensorInfo
from narrowcast_client.codec import DTYPES, coerce


def read_inputs(path: Path, model: Metadata) -> dict[str, Any]:
    """`-` is JSON on standard input. A bare array is for a model with one input."""
    try:
        found = _read_arrays(path) if path.suffix.lower() in (".npz", ".npy") else _read_json(path)
    except (ValueError, EOFError, zipfile.BadZipFile, RecursionError) as error:
        raise InvalidInput(f"{path} is not a readable .npz, .npy or JSON file: {error}") from None
    specs = {spec.name: spec for spec in model.inputs}
    if isinstance(found, dict) and list(found) == ["arr_0"] and "arr_0" not in specs:  # np.savez(file, array)
        found = found["arr_0"]
    if not isinstance(found, dict):
        if len(specs) != 1:
            raise InvalidInput(f"{path} holds one unnamed array, but the model's inputs are {list(specs)}")
        found = {model.inputs[0].name: found}
    return {name: _fitted(value, specs[name]) if name in specs else value for name, value in found.items()}


def _read_arrays(path: Path) -> Any:
    loaded = np.load(path, allow_pickle=False)
    if isinstance(loaded, np.ndarray):
        return loaded
    with loaded:
        return dict(loaded)


def _read_json(path: Path) -> Any:
    found = json.loads(sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes())
    match found:
        case {"inputs": [{"name": _, "data": _}, *_] as tensors}:  # the body of a v2 REST request
            try:
                arrays = {
                    each["name"]: np.array(each["data"], object).reshape(each["shape"]) for each in tensors
                }
            except (KeyError, TypeError):
                raise ValueError('each of "inputs" needs a name, a shape and data') from None
            if len(arrays) < len(tensors):
                raise ValueError("an input is named twice")
            return {
                name: array.tolist() if array.size else np.empty(array.shape)
                for name, array in arrays.items()
            }
    return found


def _fitted(value: Any, spec: TensorInfo) -> Any:
    """People save float64 without meaning to, and one sample without its batch axis."""
    if isinstance(value, np.ndarray) and value.dtype == np.float64 and "F" in spec.datatype:
        with np.errstate(over="ignore"):
            rounded = value.astype(DTYPES[spec.datatype])
        if (np.isfinite(rounded) == np.isfinite(value)).all():
            value = rounded
    array = coerce(spec.name, value, spec.datatype)
    return array[None] if array.ndim + 1 == len(spec.shape) and spec.shape[0] in (-1, 1) else array
