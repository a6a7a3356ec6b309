"""The service narrowcast.Registry."""

import json
import threading
from collections.abc import Callable, Iterator
from queue import SimpleQueue

import grpc

from narrowcast.api.access import audited
from narrowcast.errors import InvalidInput
from narrowcast.precision.recipe import Recipe
from narrowcast.registry.incoming import IncomingFile
from narrowcast.registry.jobs import Watcher
from narrowcast.registry.registry import Registry
from narrowcast.registry.uploads import Upload
from narrowcast_client.protos.registry_pb2 import ModelList, ReportReply, Target, UploadReply, UploadRequest

Context = grpc.ServicerContext


class RegistryService:
    def __init__(self, registry: Registry) -> None:
        self._admin, self._views = registry.admin, registry.views

    def Upload(self, parts: Iterator[UploadRequest], context: Context) -> Iterator[UploadReply]:
        events: SimpleQueue[UploadReply | Exception] = SimpleQueue()
        watcher = Watcher(
            lambda message: events.put(UploadReply(progress=message)), lambda: not context.is_active()
        )
        peer = context.peer()

        def work() -> None:
            try:
                events.put(UploadReply(result=self._upload(parts, peer, watcher)))
            except Exception as error:
                events.put(error)

        worker = threading.Thread(target=work, name="upload", daemon=True)
        worker.start()
        try:
            while True:
                event = events.get()
                if isinstance(event, Exception):
                    raise event
                yield event
                if event.HasField("result"):
                    return
        finally:
            worker.join()  # an upload keeps its place in the lane until it has cleaned up

    def List(self, target: Target, context: Context) -> ModelList:
        return ModelList(models=self._views.models(target.name))

    def Report(self, target: Target, context: Context) -> ReportReply:
        return ReportReply(
            report_json=json.dumps(self._views.report(target.name, target.version, target.precision))
        )

    def Load(self, target: Target, context: Context) -> ModelList:
        return self._change(self._admin.load, target, context)

    def Unload(self, target: Target, context: Context) -> ModelList:
        return self._change(self._admin.unload, target, context)

    def Promote(self, target: Target, context: Context) -> ModelList:
        return self._change(self._admin.promote, target, context)

    def Delete(self, target: Target, context: Context) -> ModelList:
        return self._change(self._admin.delete, target, context)

    def _change(self, action: Callable[[str, int, str], None], target: Target, context: Context) -> ModelList:
        with audited(
            action.__name__, context.peer(), target.name, version=target.version, precision=target.precision
        ):
            action(target.name, target.version, target.precision)
        return ModelList(models=self._views.models(target.name, missing_ok=True))

    def _upload(self, parts: Iterator[UploadRequest], peer: str, watcher: Watcher) -> UploadReply.Result:
        first = next(parts, UploadRequest())
        if not first.HasField("header"):
            raise InvalidInput("an upload starts with a header")
        name = first.header.name
        with audited("upload", peer, name) as details:
            version, created = self._admin.upload(Upload(name, _files(parts), _recipe(first.header)), watcher)
            details["version"] = version
        report = json.dumps(self._views.report(name, version))
        return UploadReply.Result(version=version, created=created, report_json=report)


def _recipe(header: UploadRequest.Header) -> Recipe:
    try:
        options = json.loads(header.recipe_json or "{}")
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"recipe_json is not valid JSON: {error}") from None
    if not isinstance(options, dict):
        raise InvalidInput("recipe_json must be a JSON object")
    return Recipe.parse(**options)


def _files(parts: Iterator[UploadRequest]) -> Iterator[IncomingFile]:
    def chunks(file: IncomingFile) -> Iterator[bytes]:
        for part in parts:
            if part.HasField("sha256"):
                file.sha256 = part.sha256
                return
            if not part.HasField("chunk"):
                break
            yield part.chunk
        raise InvalidInput(f"{file.path!r} is truncated: its checksum never came")

    for part in parts:
        if not part.HasField("file"):
            raise InvalidInput(f"expected the start of a file, not a {part.WhichOneof('part')}")
        file = IncomingFile(part.file.path, part.file.size, (), part.file.role == UploadRequest.File.SAMPLES)
        file.chunks = chunks(file)
        yield file
