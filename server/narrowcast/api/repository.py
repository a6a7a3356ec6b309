"""Triton's model repository calls, in the registry's terms."""

from collections.abc import Iterator, Mapping

from narrowcast.errors import InvalidInput, Refused
from narrowcast.precision.recipe import Recipe
from narrowcast.registry import triton_config
from narrowcast.registry.catalog import split_name
from narrowcast.registry.incoming import IncomingFile, local_files
from narrowcast.registry.jobs import Watcher
from narrowcast.registry.models import State
from narrowcast.registry.registry import Registry
from narrowcast.registry.uploads import Upload
from narrowcast.serving.options import ServingOptions
from narrowcast_client.files import MODEL_FILE
from narrowcast_client.protos.inference_pb2 import RepositoryIndexResponse, RepositoryModelLoadRequest
from narrowcast_client.protos.model_config_pb2 import ModelConfig

_FILE = "file:"
_STATES = {State.READY: "READY", State.LOADING: "LOADING"}


def index(registry: Registry, only_ready: bool) -> RepositoryIndexResponse:
    """A version is in the state of its default precision."""
    reply = RepositoryIndexResponse()
    for model in registry.views.models():
        for version in model["versions"]:
            default = version["variants"][0]
            state = _STATES.get(default["state"], "UNAVAILABLE")
            if state == "READY" or not only_ready:
                reason = "" if state == "READY" else default["reason"]
                number = str(version["version"] or "")
                reply.models.add(name=model["name"], version=number, state=state, reason=reason)
    for name, cause in [] if only_ready else sorted(registry.refused.items()):
        reply.models.add(name=name, state="UNAVAILABLE", reason=cause)
    return reply


def load(registry: Registry, request: RepositoryModelLoadRequest, watcher: Watcher) -> int | None:
    """Returns the version that is now the default, if the call chose one."""
    name = request.model_name
    config, files = _parameters(request)
    if not files and name in registry.refused:
        raise Refused(f"model {name!r} was refused at start: {registry.refused[name]}")
    if config is None and not files:
        registry.admin.load(name)
        return None

    config = config or ModelConfig()
    options = triton_config.recipe_options(config)
    name, precision = split_name(name)
    if precision:
        options["precision"] = precision
    if not files:
        return _reconfigure(registry, name, config, options, watcher)

    recipe, serving = Recipe.parse(**options), triton_config.serving_options(config, files.get)
    present = filter(None, (triton_config.version_number(path.partition("/")[0]) for path in files))
    numbers = triton_config.served_versions(config, present)
    contents = {
        number: _version_files(files, number, triton_config.model_filename(config)) for number in numbers
    }
    *older, version = [
        registry.admin.upload(Upload(name, own, recipe, serving, number, number == numbers[-1]), watcher)[0]
        for number, own in contents.items()
    ]
    for number in older:  # every version that the policy selects is ready, as in Triton
        registry.admin.load(name, number)
    registry.refused.pop(name, None)
    return version


def _parameters(request: RepositoryModelLoadRequest) -> tuple[ModelConfig | None, dict[str, bytes]]:
    config, files = None, {}
    for key, value in request.parameters.items():
        if key == "config" and value.HasField("string_param"):
            config = triton_config.parse_json(value.string_param) if value.string_param else None
        elif key.startswith(_FILE) and value.HasField("bytes_param"):
            files[key.removeprefix(_FILE)] = value.bytes_param
        else:
            raise InvalidInput(
                f"cannot use the load parameter {key[:200]!r}; there are 'config', a string of JSON, and "
                "files such as 'file:1/model.onnx', in bytes"
            )
    return config, files


def _version_files(files: Mapping[str, bytes], number: int, filename: str) -> list[IncomingFile]:
    """The model and all that lies beside it, which may be its external data."""
    for model in (f"{number}/{filename}", f"{number}/{filename}/{MODEL_FILE}"):
        if model in files:
            folder = model.rpartition("/")[0] + "/"
            own = {
                path.removeprefix(folder): files[path]
                for path in files
                if path.startswith(folder) and path != model
            }
            own[MODEL_FILE] = files[model]
            return [IncomingFile(path, len(data), [data]) for path, data in own.items()]
    raise InvalidInput(f"version {number} needs the parameter '{_FILE}{number}/{filename}'")


def _reconfigure(
    registry: Registry, name: str, config: ModelConfig, options: Mapping[str, object], watcher: Watcher
) -> int:
    """Serves the default version's files under the config. What the config leaves out stays as it is."""
    catalog = registry.catalog
    model = catalog.model(name)
    version = catalog.version(model, model.routing.default_version or 0)
    manifest = version.manifest
    recipe = Recipe.parse(**manifest.recipe.model_dump() | dict(options))
    serving = _merged(manifest.options, config)

    if (
        serving == manifest.options
        and manifest.recipe.model_copy(update={"precision": recipe.precision}) == recipe
    ):
        # Precisions are variants of one version, so this keeps its number.
        if "precision" in options:
            registry.admin.promote(name, version.number, recipe.precision[0])
            for precision in recipe.precision[1:]:
                registry.admin.load(name, version.number, precision)
        else:
            registry.admin.load(name)
        return version.number

    def stored() -> Iterator[IncomingFile]:
        samples = catalog.store.fetch(manifest.samples) if manifest.samples else None
        yield from local_files(catalog.store.fetch(manifest.model) / MODEL_FILE, samples)

    return registry.admin.upload(Upload(name, stored(), recipe, serving), watcher)[0]


def _merged(stored: ServingOptions, config: ModelConfig) -> ServingOptions:
    """A label file is not stored, but the labels that came from it are."""
    label_files = {
        output.label_filename: "".join(f"{label}\n" for label in stored.labels[output.name]).encode()
        for output in config.output
        if output.name in stored.labels
    }
    given = triton_config.serving_options(config, label_files.get)
    return stored.model_copy(update={field: value for field, value in given if value not in (None, {})})
