"""The plain values that the client takes and returns."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from narrowcast_client.codec import Array

StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Tls:
    """Paths of PEM files."""

    ca: StrPath | None = None  # who may sign the server's certificate; without it, gRPC's own roots
    cert: StrPath | None = None  # with `key`, for a server that asks who its clients are
    key: StrPath | None = None


class Outputs(dict[str, "Array"]):
    """Writable arrays by name, and which variant answered."""

    precision: str
    model_version: int


@dataclass(frozen=True)
class TensorInfo:
    name: str
    datatype: str  # the protocol's name: FP32, INT64, BYTES...
    shape: tuple[int, ...]  # -1 is a free size


@dataclass(frozen=True)
class Metadata:
    """Inputs and outputs are in declared order."""

    name: str
    versions: tuple[int, ...]
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]


@dataclass(frozen=True)
class Variant:
    precision: str
    state: str  # LOADING, READY, UNLOADED or FAILED
    reason: str
    demoted: bool


@dataclass(frozen=True)
class Version:
    version: int
    default_precision: str
    variants: tuple[Variant, ...]


@dataclass(frozen=True)
class Model:
    name: str
    default_version: int | None
    versions: tuple[Version, ...]


@dataclass(frozen=True)
class Progress:
    """A step of an upload: first the bytes go out, then the server says what it is doing."""

    sent: int
    total: int
    message: str | None = None


@dataclass(frozen=True)
class Uploaded:
    version: int
    created: bool  # false if these bytes and this recipe were already stored
    report: dict[str, Any]
