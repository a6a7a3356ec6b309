"""What operators do to the registry. Each call returns once this process serves the new state."""

import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial

from narrowcast.errors import Cancelled, Damaged, InvalidInput, NotFound
from narrowcast.precision.recipe import Recipe
from narrowcast.registry import rollout
from narrowcast.registry.builder import Source
from narrowcast.registry.catalog import Catalog, split_name
from narrowcast.registry.incoming import IncomingFile, receive
from narrowcast.registry.jobs import Watcher
from narrowcast.registry.loader import Need
from narrowcast.registry.models import Model, Version
from narrowcast.registry.pools import Pool
from narrowcast.registry.records import Manifest, Routing
from narrowcast.registry.store import check_name
from narrowcast.serving.options import ServingOptions
from narrowcast.tensors import Signature


@dataclass(frozen=True)
class Upload:
    name: str
    files: Iterable[IncomingFile]
    recipe: Recipe
    options: ServingOptions = field(default_factory=ServingOptions)
    version: int | None = None  # the number that a Triton repository gave it; kept unless it is taken
    make_default: bool = True
    at_start: bool = False  # from `serve MODEL`, which a restart repeats


class Admin:
    """Thread-safe. Changes to one model take turns; conversions do not."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def upload(self, upload: Upload, watcher: Watcher) -> tuple[int, bool]:
        """Returns the version and whether it is new. A failure changes nothing."""
        check_name(upload.name)
        catalog = self._catalog
        with catalog.store.workspace() as workspace, ExitStack() as unused:
            source = Source(
                *receive(upload.files, workspace, catalog.settings.max_upload_size), upload.recipe
            )
            model = catalog.entry(upload.name)
            with model.changing:
                if number := self._reuse(model, upload, source):
                    return number, False

            # fp32 is always built, so that the twin can load later without a job.
            precisions = list(dict.fromkeys([*upload.recipe.precision, "fp32"]))
            original = catalog.builder.build(source, precisions, watcher)["fp32"].build
            assert original
            _check_options(upload.options, original.signature)
            pools: dict[str, Pool] = {}
            for precision in upload.recipe.precision if upload.make_default else ():
                watcher.progress(f"{precision}: warming up")
                pools[precision] = catalog.loader.prepare(source, precision, upload.options, watcher)
                unused.callback(pools[precision].close)
            manifest = Manifest(
                model=source.model,
                samples=source.samples,
                recipe=upload.recipe,
                options=upload.options,
                signature=original.signature,
                created=time.time(),
            )

            with model.changing:
                if number := self._reuse(model, upload, source):  # the same upload, made twice at once
                    return number, False
                if watcher.gone():
                    raise Cancelled("the uploader went away")
                add = partial(
                    catalog.store.add_version, upload.name, manifest, make_default=upload.make_default
                )
                try:
                    number = add(number=upload.version)
                except InvalidInput:  # that number has stood for other contents
                    if number := self._reuse(model, replace(upload, version=None), source):
                        return number, False
                    number = add()
                model.versions[number] = Version(upload.name, number, manifest)
                routing = catalog.store.routing(upload.name)
                if upload.at_start and upload.make_default:
                    routing = catalog.store.update_routing(upload.name, lambda now: _served(now, number))
                unused.pop_all()
                catalog.apply(
                    model, routing, {(number, precision): pool for precision, pool in pools.items()}
                )
            return number, True

    def load(self, name: str, version: int | None = None, precision: str = "") -> None:
        model, target, precision = self._target(name, version, precision)
        recipe = target.manifest.recipe
        precisions = [precision] if precision else rollout.offered(model.routing, target.number, recipe)
        self._warm(target, precisions)

        def load(routing: Routing) -> Routing:
            if not version and not precision:  # undoes an unload of the whole model
                routing = routing.model_copy(update={"unloaded": ()})
            return rollout.load(routing, target.number, precisions, recipe)

        self._change(model, target, load)

    def unload(self, name: str, version: int | None = None, precision: str = "") -> None:
        """With neither a version nor a precision, the whole model."""
        model, target, precision = self._target(name, version, precision)
        self._change(
            model,
            target,
            lambda now: rollout.unload(
                now, (target.number,) if version or precision else now.versions, precision
            ),
        )

    def promote(self, name: str, version: int | None = None, precision: str = "") -> None:
        model, target, precision = self._target(name, version, precision)
        precision = precision or rollout.default_precision(
            model.routing, target.number, target.manifest.recipe
        )
        self._warm(target, [precision])
        self._change(model, target, lambda routing: rollout.promote(routing, target.number, precision))
        self._catalog.loader.set_demoted(target.slots[precision], False)  # even if never recorded

    def delete(self, name: str, version: int | None = None, precision: str = "") -> None:
        name, precision = split_name(name, precision)
        if precision:
            raise InvalidInput("delete takes a model or a version; to stop one precision, unload it")
        with suppress(Damaged):  # deleting is one way to be rid of the damage
            rollout.require_version(name, self._current(name).routing, version)
        model = self._catalog.entry(name)
        with model.changing:
            self._catalog.apply(model, self._catalog.store.delete(name, version or None))

    def _reuse(self, model: Model, upload: Upload, source: Source) -> int | None:
        """If these bytes and this recipe are stored, makes that version the default and returns it."""
        catalog = self._catalog
        try:
            routing = catalog.store.routing(model.name)
        except Damaged:  # adding a version mends the record
            return None
        for number in reversed(routing.versions):
            try:
                version = catalog.version(model, number)
            except (Damaged, NotFound):
                continue
            if (version.source, version.manifest.options) == (source, upload.options) and (
                upload.version in (None, number)
            ):
                break
        else:
            return None

        # What operators did since `serve` first brought this version stands, unless its command has changed.
        if not upload.make_default or (upload.at_start and routing.served_version in (None, number)):
            if upload.at_start and upload.make_default and routing.served_version is None:
                routing = catalog.store.update_routing(model.name, lambda now: _served(now, number))
            catalog.apply(model, routing)  # the upload may have mended a damaged blob
            return number

        def again(now: Routing) -> Routing:
            now = rollout.upload_again(now, number, upload.recipe)
            return _served(now, number) if upload.at_start else now

        self._warm(version, upload.recipe.precision)
        self._change(model, version, again)
        return number

    def _current(self, name: str) -> Model:
        """The model as the store has it now: another replica may have changed it since the last poll."""
        catalog = self._catalog
        check_name(name)
        routing = catalog.store.routing(name)
        if routing.versions or name in catalog.models:
            model = catalog.entry(name)
            with model.changing:
                if routing.revision > model.routing.revision:
                    catalog.apply(model, routing)
        return catalog.model(name)

    def _target(self, name: str, version: int | None, precision: str) -> tuple[Model, Version, str]:
        name, precision = split_name(name, precision)
        model = self._current(name)
        return (
            model,
            self._catalog.version(model, rollout.require_version(name, model.routing, version)),
            precision,
        )

    def _warm(self, version: Version, precisions: Iterable[str]) -> None:
        """Raises if one cannot serve, before anything is recorded."""
        loader = self._catalog.loader
        for precision in precisions:
            loader.ensure(loader.slot(version, precision), Need.OPERATOR).result()

    def _change(self, model: Model, version: Version, change: Callable[[Routing], Routing]) -> None:
        def checked(routing: Routing) -> Routing:
            rollout.require_version(model.name, routing, version.number)
            return change(routing)

        self._catalog.change(model, checked)


def _served(routing: Routing, version: int) -> Routing:
    return routing.model_copy(update={"served_version": version})


def _check_options(options: ServingOptions, signature: Signature) -> None:
    names = [spec.name for spec in signature.inputs + signature.outputs]
    for name in [*options.reshapes, *options.labels]:
        if name not in names:
            raise InvalidInput(f"the configuration names {name!r}, but the model's tensors are {names}")
