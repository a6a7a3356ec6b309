"""The life of a serving process: listen, load, serve until a signal, drain."""

import logging
import os
import re
import signal
import sys
import threading
import time
from pathlib import Path
from queue import SimpleQueue
from typing import NoReturn

from narrowcast.api.access import Right, audited
from narrowcast.api.server import Server
from narrowcast.cli.fetch import default_name, fetch_model
from narrowcast.cli.report_view import summary_line
from narrowcast.cli.triton_repository import is_repository, read_repository
from narrowcast.errors import InvalidInput, NarrowcastError
from narrowcast.logs import configure_logging, printable
from narrowcast.precision.recipe import Recipe
from narrowcast.registry.incoming import local_files
from narrowcast.registry.jobs import Watcher
from narrowcast.registry.registry import Registry
from narrowcast.registry.uploads import Upload
from narrowcast.settings import Settings

_log = logging.getLogger(__name__)


def run(settings: Settings, models: list[str], recipe: Recipe, samples: Path | None) -> NoReturn:
    configure_logging(settings.log_format)
    named = _named(models)
    endings: SimpleQueue[BaseException | None] = SimpleQueue()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: endings.put(None))

    server = Server(settings)
    catalog = server.registry.catalog
    _log.info("store: %s", catalog.store.location)
    _log.info("device: %s", ": ".join(filter(None, (catalog.pools.device.name, catalog.pools.device.reason))))
    _log.info("listening: %s", " ".join(f"{kind}={address}" for kind, address in server.addresses.items()))
    if not settings.admin_token and not server.access.is_open(Right.ADMIN):
        _log.info("the registry is read-only; --admin-token allows changes")

    def load() -> None:
        try:
            _load_models(server.registry, named, recipe, samples)
            server.registry.started = True
            _log.info("ready")
        except BaseException as error:
            endings.put(error)

    threading.Thread(target=load, name="start", daemon=True).start()
    while endings.empty():  # a signal that lands on another thread does not wake a blocked main one
        time.sleep(0.05)
    error = endings.get()
    if error is None:
        _log.info("stopping")
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)  # a second one does not wait
    elif isinstance(error, NarrowcastError | OSError):
        print("error:", printable(str(error)), file=sys.stderr)
    else:
        _log.error("could not start", exc_info=error)
    server.stop()
    sys.stderr.flush()
    os._exit(int(error is not None))  # threads that still wait for a worker would hold up an ordinary exit


def _named(models: list[str]) -> dict[str, str]:
    """Locations by model name. A repository's key is its path, which is no model's name."""
    named: dict[str, str] = {}
    for argument in models:
        match = re.fullmatch(r"([^=/]+)=(.+)", argument)
        if match and not Path(argument).exists():
            name, location = match.groups()
        elif is_repository(Path(argument)):
            name = location = str(Path(argument).resolve())
        else:
            name, location = default_name(argument), argument
        if named.setdefault(name, location) != location:
            raise InvalidInput(f"{named[name]} and {location} would both be named {name!r}; write NAME=MODEL")
    return named


def _load_models(registry: Registry, named: dict[str, str], recipe: Recipe, samples: Path | None) -> None:
    registry.catalog.start()
    for name, location in named.items():
        if Path(name).is_absolute():
            _load_repository(registry, Path(location), recipe)
            continue
        with fetch_model(location) as path:
            _upload(registry, Upload(name, local_files(path, samples), recipe, at_start=True))


def _load_repository(registry: Registry, folder: Path, recipe: Recipe) -> None:
    """One model that cannot be served does not keep the others from it."""
    models, refusals = read_repository(folder)
    for model in models:
        older = []
        for number, path in sorted(model.versions.items()):
            try:
                own = Recipe.parse(**recipe.model_dump() | model.recipe)
                latest = number == max(model.versions)
                upload = Upload(model.name, local_files(path), own, model.options, number, latest, True)
                version, created = _upload(registry, upload)
                if created and not latest:
                    older.append(version)
                while latest and older:  # a repository keeps every version that its policy selects loaded
                    registry.admin.load(model.name, older.pop())
            except NarrowcastError as error:
                refusals[model.name] = f"version {number}: {error}"
    for name, cause in refusals.items():
        _log.warning("model %s is refused: %s", name, cause)
    registry.refused.update(refusals)


def _upload(registry: Registry, upload: Upload) -> tuple[int, bool]:
    with audited("upload", "command-line", upload.name) as details:
        watcher = Watcher(lambda message: _log.info("%s: %s", upload.name, message))
        version, created = registry.admin.upload(upload, watcher)
        details["version"] = version
    if upload.version not in (None, version):
        _log.warning(
            "%s: version %d stood for other contents, so this is version %d",
            upload.name,
            upload.version,
            version,
        )
    if (
        upload.make_default
        and (default := registry.catalog.model(upload.name).routing.default_version) != version
    ):
        _log.info("%s: version %s stays the default, as it was before this restart", upload.name, default)
    for variant in registry.views.report(upload.name, version)["variants"]:
        _log.info("%s version %d, %s", upload.name, version, summary_line(variant))
    return version, created
