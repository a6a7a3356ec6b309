"""An upload's way from its files to the version that serves."""

import hashlib
import time
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

from narrowcast.errors import Cancelled, Damaged, InvalidInput, NotFound, Refused
from narrowcast.precision.engine_choice import check_engine
from narrowcast.precision.recipe import Recipe
from narrowcast.registry import rollout
from narrowcast.registry.builder import Source
from narrowcast.registry.catalog import Catalog
from narrowcast.registry.incoming import IncomingFile, receive
from narrowcast.registry.jobs import Watcher
from narrowcast.registry.models import Model, Version
from narrowcast.registry.pools import Pool
from narrowcast.registry.records import Manifest, Routing
from narrowcast.registry.store import check_name
from narrowcast.serving.options import ServingOptions
from narrowcast.tensors import Signature

_IN_USE = 300  # seconds since its last request, for a variant that was converted on demand


@dataclass(frozen=True)
class Upload:
    name: str
    files: Iterable[IncomingFile]
    recipe: Recipe
    options: ServingOptions = field(default_factory=ServingOptions)
    version: int | None = None  # the number that a Triton repository gave it; kept unless it is taken
    make_default: bool = True
    at_start: bool = False  # from `serve MODEL`, which a restart repeats


def run_upload(catalog: Catalog, upload: Upload, watcher: Watcher) -> tuple[int, bool]:
    """Returns the version, once it serves, and whether it is new. A failure changes nothing."""
    check_name(upload.name)
    check_engine(catalog.pools.device, upload.recipe)
    with catalog.store.workspace() as workspace:
        source = Source(*receive(upload.files, workspace, catalog.settings.max_upload_size), upload.recipe)
        return _Arrival(catalog, catalog.entry(upload.name), upload, source, watcher).run()


@dataclass(frozen=True)
class _Arrival:
    """Changes to one model take turns; conversions do not."""

    catalog: Catalog
    model: Model
    upload: Upload
    source: Source
    watcher: Watcher

    def run(self) -> tuple[int, bool]:
        catalog, model, upload = self.catalog, self.model, self.upload
        with model.changing:
            if number := self._reuse(upload.version):
                return number, False
        manifest = self._convert()
        with ExitStack() as unused:
            pools = self._warm_up(unused) if upload.make_default else {}
            with model.changing:
                if number := self._reuse(upload.version):  # the same upload, made twice at once
                    return number, False
                if self.watcher.gone():
                    raise Cancelled("the uploader went away")
                add = partial(
                    catalog.store.add_version, model.name, manifest, make_default=upload.make_default
                )
                try:
                    number = add(number=upload.version)
                except InvalidInput:  # that number has stood for other contents
                    if number := self._reuse(None):
                        return number, False
                    number = add()
                model.versions[number] = Version(model.name, number, manifest)
                routing = self._record(number, list(pools))
                unused.pop_all()
                catalog.apply(
                    model, routing, {(number, precision): pool for precision, pool in pools.items()}
                )
        return number, True

    def _convert(self) -> Manifest:
        upload, source = self.upload, self.source
        # fp32 is always built, so that the twin can load later without a job.
        precisions = list(dict.fromkeys([*upload.recipe.precision, "fp32"]))
        original = self.catalog.builder.build(source, precisions, self.watcher)["fp32"].build
        assert original
        _check_options(upload.options, original.signature)
        return Manifest(
            model=source.model,
            samples=source.samples,
            recipe=upload.recipe,
            options=upload.options,
            signature=original.signature,
            created=time.time(),
        )

    def _warm_up(self, unused: ExitStack) -> dict[str, Pool]:
        """The recipe's precisions, and those that callers would miss at the switch."""
        upload, pools = self.upload, {}
        for precision in dict.fromkeys([*upload.recipe.precision, *self._in_use()]):
            self.watcher.progress(f"{precision}: warming up")
            try:
                pools[precision] = self.catalog.loader.prepare(
                    self.source, precision, upload.options, self.watcher
                )
            except Refused as refusal:
                if precision in upload.recipe.precision:
                    raise
                self.watcher.progress(
                    f"{precision} is in use, but the new version cannot serve it: {refusal}"
                )
            else:
                unused.callback(pools[precision].close)
        return pools

    def _in_use(self) -> list[str]:
        routing = self.model.routing
        outgoing = self.model.versions.get(routing.default_version or 0)
        return [
            precision
            for precision, slot in (outgoing.slots.items() if outgoing else ())
            if rollout.mark(slot.version.number, precision) in routing.loaded
            or (
                self.catalog.settings.convert_on_demand
                and slot.asked_for
                and precision not in slot.version.manifest.recipe.precision
                and (variant := slot.variant)
                and time.monotonic() - variant.last_used < _IN_USE
            )
        ]

    def _record(self, number: int, warmed: list[str]) -> Routing:
        """What follows from a version that has just been listed."""
        outgoing = self.model.routing.default_version

        def change(routing: Routing) -> Routing:
            return self._with_command(rollout.hand_over(routing, outgoing, number, warmed))

        store = self.catalog.store
        routing = store.routing(self.model.name)
        return routing if change(routing) == routing else store.update_routing(self.model.name, change)

    def _reuse(self, wished: int | None) -> int | None:
        """If these bytes and this recipe are stored, makes that version the default and returns it."""
        catalog, model, upload = self.catalog, self.model, self.upload
        try:
            routing = catalog.store.routing(model.name)
        except Damaged:  # adding a version mends the record
            return None
        version = self._stored([number for number in routing.versions if wished in (None, number)])
        # What operators did since `serve` last ran this command stands, even if they deleted its version.
        restarted = bool(routing.versions) and routing.served_command == self._command()
        if restarted or (version and not upload.make_default):
            catalog.apply(model, routing)  # the upload may have mended a damaged blob
            return version.number if version else routing.default_version
        if version is None:
            return None
        catalog.change_warm(
            version,
            upload.recipe.precision,
            lambda now: self._with_command(rollout.upload_again(now, version.number, upload.recipe)),
        )
        return version.number

    def _stored(self, numbers: list[int]) -> Version | None:
        for number in reversed(numbers):
            try:
                version = self.catalog.version(self.model, number)
            except (Damaged, NotFound):
                continue
            if (version.source, version.manifest.options) == (self.source, self.upload.options):
                return version
        return None

    def _command(self) -> str | None:
        """Tells one `serve MODEL` from another."""
        upload = self.upload
        if not (upload.at_start and upload.make_default):
            return None
        # Defaults are left out, so that an option which a later release adds does not make it another.
        settings = [part.model_dump_json(exclude_defaults=True) for part in (upload.recipe, upload.options)]
        return hashlib.sha256(repr([self.source.id, upload.version, *settings]).encode()).hexdigest()

    def _with_command(self, routing: Routing) -> Routing:
        return routing.model_copy(update={"served_command": self._command() or routing.served_command})


def _check_options(options: ServingOptions, signature: Signature) -> None:
    names = [spec.name for spec in signature.inputs + signature.outputs]
    for name in [*options.reshapes, *options.labels]:
        if name not in names:
            raise InvalidInput(f"the configuration names {name!r}, but the model's tensors are {names}")
