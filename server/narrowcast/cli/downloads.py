"""Downloads a model with the files that it needs. Each source imports its library only when it is used."""

import posixpath
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from urllib.parse import quote, unquote, urlsplit

from narrowcast.cli import paddle
from narrowcast.errors import InvalidInput, NotFound, Unavailable
from narrowcast_client.files import MODEL_FILE, external_sizes

USUAL_PLACES = (MODEL_FILE, f"onnx/{MODEL_FILE}")  # in a repository or a folder

# Fetches a file by its path from the source's root, into a tree of the same layout. None: no such file.
Getter = Callable[[str], Path | None]


def download_model(url: str, scratch: Path) -> Path:
    """The ONNX file or Paddle program. Files from the hub go to its own cache, and others to `scratch`."""
    sources = {"hf": _hub, "s3": _bucket, "https": _web, "http": _web}
    try:
        scheme = urlsplit(url).scheme
    except ValueError as error:
        raise InvalidInput(f"the model's URL is malformed: {error}") from None
    if scheme not in sources:
        raise InvalidInput(f"cannot fetch {scheme}:// URLs; a model is a path, or hf://, s3:// or https://")
    get, path = sources[scheme](url, scratch)
    names_a_file = path.endswith((".onnx", *paddle.PROGRAMS)) or scheme.startswith("http")
    candidates = [] if names_a_file else [posixpath.join(path, place) for place in USUAL_PLACES]
    if path and not path.endswith("/"):
        candidates.append(path)
    found, model = _first(get, candidates, url)
    is_paddle = paddle.program_of(model) is not None
    try:
        companions = [model.stem + paddle.WEIGHTS] if is_paddle else list(external_sizes(model))
    except ValueError as error:
        raise InvalidInput(str(error).replace(str(model), _shown(url))) from None
    for name in companions:
        if get(posixpath.join(posixpath.dirname(found), name)) is None:
            raise NotFound(f"{_shown(url)} needs the file {name!r} beside it, which is not there")
    return model


def _first(get: Getter, candidates: list[str], url: str) -> tuple[str, Path]:
    failures = []
    for candidate in candidates:
        try:
            if file := get(candidate):
                return candidate, file
        except Unavailable as error:  # with the hub out of reach, its cache may still hold the next one
            failures.append(error)
    if failures:
        raise failures[0]
    raise NotFound(f"found no model at {_shown(url)}; looked for {', '.join(candidates) or 'a file name'}")


def _hub(url: str, scratch: Path) -> tuple[Getter, str]:
    from huggingface_hub import errors, hf_hub_download, parse_hf_uri

    try:
        place = parse_hf_uri(url.rstrip("/"))
    except ValueError as error:
        raise InvalidInput(f"expected hf://OWNER/REPOSITORY[@REVISION][/PATH]: {error}") from None
    revision = place.revision

    def get(path: str) -> Path | None:
        nonlocal revision
        try:
            file = Path(str(hf_hub_download(place.id, path, repo_type=place.type, revision=revision)))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.LocalEntryNotFoundError as error:
            if (
                isinstance(error.__cause__, errors.HfHubHTTPError)
                and error.__cause__.response.status_code == 404
            ):
                return None  # a mirror answers without the hub's own error codes
            cause = str(error.__cause__ or error).partition("\n")[0]
            raise Unavailable(f"{url} is not in the cache, and the hub did not provide it: {cause}") from None
        except errors.RevisionNotFoundError:
            raise NotFound(f"{place.id} has no revision {revision!r}") from None
        except errors.RepositoryNotFoundError:
            raise NotFound(f"{place.id} is not on the hub, or needs a login (HF_TOKEN)") from None
        except Exception as error:  # its HTTP library's errors have no base that it exports
            raise Unavailable(f"cannot download {url}: {error}") from None
        if not file.is_file():  # the cache answers for a folder too
            return None
        # The snapshot's folder is named after its commit: the weights must come from the same one.
        revision = file.parents[len(PurePosixPath(path).parts) - 1].name
        return file

    return get, place.path_in_repo


def _bucket(url: str, scratch: Path) -> tuple[Getter, str]:
    from narrowcast.registry.store.bucket import Bucket

    name, _, key = url.partition("://")[2].partition("/")
    bucket = Bucket(f"s3://{name}")

    def get(path: str) -> Path | None:
        target = _target(scratch, path)
        return target if bucket.download(path, target) else None

    return get, key


def _web(url: str, scratch: Path) -> tuple[Getter, str]:
    import httpx

    parts = urlsplit(url)
    own_path = unquote(parts.path).lstrip("/")

    def get(path: str) -> Path | None:
        # A signed address must be sent exactly as it was given.
        address = url if path == own_path else parts._replace(path=quote(f"/{path}")).geturl()
        target = _target(scratch, path)
        try:
            with httpx.stream("GET", address, follow_redirects=True, timeout=60) as response:
                if response.status_code == httpx.codes.NOT_FOUND:
                    return None
                if not response.is_success:
                    status = f"{response.status_code} {response.reason_phrase}"
                    raise Unavailable(f"cannot download {_shown(address)}: the server answered {status}")
                with target.open("wb") as file:
                    file.writelines(response.iter_bytes())
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            raise Unavailable(f"cannot download {_shown(address)}: {error}") from None
        return target

    return get, own_path


def _target(scratch: Path, path: str) -> Path:
    target = scratch / posixpath.normpath(f"/{path}").lstrip("/")
    target.parent.mkdir(parents=True, exist_ok=True)
    return target


def _shown(url: str) -> str:
    """Without a password or a query, which may be a signature."""
    parts = urlsplit(url)
    host = parts.netloc.rpartition("@")[2]
    return f"{parts.scheme}://{host}{parts.path}"
