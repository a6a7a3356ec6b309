"""What the store holds. A change here that old stores cannot satisfy needs a new store format."""

from narrowcast.precision.recipe import Recipe
from narrowcast.records import Record
from narrowcast.serving.options import ServingOptions
from narrowcast.tensors import Signature


class FileEntry(Record):
    sha256: str
    size: int


class Bundle(Record):
    """A folder of immutable files, addressed by their names and contents together.

    The runtimes find external data by relative path and refuse links, so files that belong together are
    stored together and loaded in place.
    """

    digest: str
    files: dict[str, FileEntry]  # by relative POSIX path


class Manifest(Record):
    """One version of a model. Never changes."""

    model: Bundle  # holds model.onnx
    samples: Bundle | None = None
    recipe: Recipe
    options: ServingOptions = ServingOptions()
    signature: Signature
    created: float


class Routing(Record):
    """The one mutable record of a model. A version exists from the moment that it is listed here."""

    versions: tuple[int, ...] = ()
    default_version: int | None = None
    default_precisions: dict[int, str] = {}  # noqa: RUF012 (by version, where `promote` chose one)
    # The next three hold "VERSION:PRECISION"; "VERSION:*" unloads a whole version.
    loaded: tuple[str, ...] = ()  # by `load`, beyond the default version's recipe
    unloaded: tuple[str, ...] = ()
    demoted: tuple[str, ...] = ()
    served_command: str = ""  # a digest of what `serve MODEL` last uploaded
    revision: int = 0  # rises with each change, so that a late reader cannot undo a newer state
