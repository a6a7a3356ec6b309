"""Format 1: where things are kept, and how records are written.

    narrowcast-store.json     the format version
    routing/NAME              a Routing
    versions/NAME/NUMBER      a Manifest; empty once deleted, so that the number stays taken
    recipes/NAME/NUMBER       the recipe's options that a Manifest has no place for; absent if none is set
    derived/SOURCE/KEY        a line of bundle digests, then the caller's bytes
    blobs/DIGEST/PATH         the files of a bundle
    holds/WORKSPACE/DIGEST    empty; keeps a bundle for as long as locks/WORKSPACE is held
    locks/NAME                a locked file, or in a bucket a lease
    clock                     in a bucket only: written to learn the server's time

A record starts with a line that holds the SHA-256 of the rest.
"""

import hashlib
import json
import re
from collections.abc import Iterable
from typing import TypeVar

from pydantic import ValidationError

from narrowcast.errors import Damaged, InvalidInput
from narrowcast.records import Record
from narrowcast.registry.records import Bundle, Manifest
from narrowcast.registry.store.backend import Backend

FORMAT = 1
MARKER = "narrowcast-store.json"
# Held to add a reference to a bundle, and to collect: so collection sees every reference.
REFERENCES_LOCK = "locks/references"
WORKSPACE_PREFIX = "work-"
# Release 0.1.0 cannot read a manifest that has these, and would then free nothing in the whole store.
_LATER_OPTIONS = {"engine"}

R = TypeVar("R", bound=Record)


def check_format(backend: Backend) -> None:
    """Marks an empty place as a store, and refuses anything else that is not a store of our format."""
    marker = backend.get(MARKER)
    if marker is None:
        if next(backend.list(""), None) is None:
            backend.swap(MARKER, json.dumps({"format": FORMAT}).encode(), None)
        marker = backend.get(MARKER)  # another process may have been first
    if marker is None:
        raise InvalidInput(f"{backend.location} is not empty, and is not a store: it has no {MARKER}")
    try:
        found = json.loads(marker.data)["format"]
    except (ValueError, KeyError, TypeError) as error:
        raise Damaged(f"{backend.location}/{MARKER} does not give the store's format") from error
    if found != FORMAT:
        raise InvalidInput(
            f"the store at {backend.location} has format {found!r}, and this release reads format {FORMAT}: "
            "upgrade narrowcast"
        )


def is_name(name: str) -> bool:
    return re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}", name) is not None


def check_name(name: str) -> str:
    if not is_name(name):
        raise InvalidInput(
            f"bad model name {name[:140]!r}: use 1 to 128 letters, digits, '.', '_' or '-', "
            "starting with a letter or a digit"
        )
    return name


def source_id(model: Bundle, samples: Bundle | None) -> str:
    """Names what a conversion starts from."""
    return f"{model.digest}-{samples.digest if samples else 'none'}"


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def routing_key(name: str) -> str:
    return f"routing/{check_name(name)}"


def manifest_key(name: str, version: int) -> str:
    return f"versions/{check_name(name)}/{version}"


def later_options_key(manifest_key: str) -> str:
    return f"recipes/{manifest_key.removeprefix('versions/')}"


def derived_key(source: str, key: str) -> str:
    return f"derived/{source}/{sha256(key.encode())}"


def seal(body: bytes) -> bytes:
    return sha256(body).encode() + b"\n" + body


def unseal(key: str, data: bytes) -> bytes:
    checksum, _, body = data.partition(b"\n")
    if checksum != sha256(body).encode():
        raise Damaged(f"the stored record {key} does not match its checksum")
    return body


def write_record(record: Record) -> bytes:
    return seal(record.model_dump_json().encode())


def read_record(kind: type[R], key: str, data: bytes) -> R:
    try:
        return kind.model_validate_json(unseal(key, data))
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        raise Damaged(f"this release cannot read the stored record {key}: {field}: {first['msg']}") from error


def write_manifest(manifest: Manifest) -> tuple[bytes, bytes | None]:
    """The manifest's record, and that of its later options if any is set."""
    later = manifest.recipe.model_dump(mode="json", include=_LATER_OPTIONS, exclude_defaults=True)
    body = manifest.model_dump_json(exclude={"recipe": _LATER_OPTIONS})
    return seal(body.encode()), seal(json.dumps(later).encode()) if later else None


def with_later_options(manifest: Manifest, key: str, data: bytes) -> Manifest:
    """Options that this release does not know are passed over, so that the next can add its own."""
    known = {name: value for name, value in json.loads(unseal(key, data)).items() if name in _LATER_OPTIONS}
    return manifest.model_copy(update={"recipe": manifest.recipe.model_copy(update=known)})


def write_derived(bundles: Iterable[Bundle], data: bytes) -> bytes:
    return seal(" ".join(bundle.digest for bundle in bundles).encode() + b"\n" + data)


def read_derived(key: str, data: bytes) -> tuple[list[str], bytes]:
    digests, _, body = unseal(key, data).partition(b"\n")
    return digests.decode().split(), body
