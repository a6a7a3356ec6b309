"""The calls of the inference protocol other than inference. Both transports call these methods."""

from narrowcast.api import describe, repository
from narrowcast.api.access import audited
from narrowcast.api.calls import Caller
from narrowcast.api.inference import Inference
from narrowcast.api.shared_memory import Regions
from narrowcast.api.statistics import statistics
from narrowcast.registry.jobs import Watcher
from narrowcast.registry.registry import Registry
from narrowcast.settings import Settings
from narrowcast_client.protos import inference_pb2 as pb


class Protocol:
    """Thread-safe. Any method but the two for the server's health may block."""

    def __init__(self, registry: Registry, settings: Settings) -> None:
        self.registry = registry
        self._regions = Regions(settings.shared_memory)
        self.inference = Inference(registry, self._regions, settings)

    def ServerLive(self, request: pb.ServerLiveRequest, caller: Caller) -> pb.ServerLiveResponse:
        return pb.ServerLiveResponse(live=self.registry.live)

    def ServerReady(self, request: pb.ServerReadyRequest, caller: Caller) -> pb.ServerReadyResponse:
        return pb.ServerReadyResponse(ready=self.registry.ready)

    def ModelReady(self, request: pb.ModelReadyRequest, caller: Caller) -> pb.ModelReadyResponse:
        return pb.ModelReadyResponse(ready=self.registry.views.is_ready(request.name, request.version))

    def ServerMetadata(self, request: pb.ServerMetadataRequest, caller: Caller) -> pb.ServerMetadataResponse:
        return describe.server_metadata(self._regions.enabled)

    def ModelMetadata(self, request: pb.ModelMetadataRequest, caller: Caller) -> pb.ModelMetadataResponse:
        model = self.registry.views.describe(request.name, request.version)
        return describe.model_metadata(request.name, model)

    def ModelConfig(self, request: pb.ModelConfigRequest, caller: Caller) -> pb.ModelConfigResponse:
        model = self.registry.views.describe(request.name, request.version)
        return pb.ModelConfigResponse(config=describe.model_config(request.name, model))

    def ModelStatistics(
        self, request: pb.ModelStatisticsRequest, caller: Caller
    ) -> pb.ModelStatisticsResponse:
        return statistics(self.registry.catalog, request.name, request.version)

    def RepositoryIndex(
        self, request: pb.RepositoryIndexRequest, caller: Caller
    ) -> pb.RepositoryIndexResponse:
        return repository.index(self.registry, request.ready)

    def RepositoryModelLoad(
        self, request: pb.RepositoryModelLoadRequest, caller: Caller
    ) -> pb.RepositoryModelLoadResponse:
        with audited("load", caller.peer(), request.model_name) as details:
            watcher = Watcher(gone=lambda: not caller.is_active())
            details["version"] = repository.load(self.registry, request, watcher)
        return pb.RepositoryModelLoadResponse()

    def RepositoryModelUnload(
        self, request: pb.RepositoryModelUnloadRequest, caller: Caller
    ) -> pb.RepositoryModelUnloadResponse:
        with audited("unload", caller.peer(), request.model_name):
            self.registry.admin.unload(request.model_name)
        return pb.RepositoryModelUnloadResponse()

    def SystemSharedMemoryStatus(
        self, request: pb.SystemSharedMemoryStatusRequest, caller: Caller
    ) -> pb.SystemSharedMemoryStatusResponse:
        status = pb.SystemSharedMemoryStatusResponse.RegionStatus
        return pb.SystemSharedMemoryStatusResponse(
            regions={
                each.name: status(name=each.name, key=each.key, offset=each.offset, byte_size=each.size)
                for each in self._regions.listed(request.name)
            }
        )

    def SystemSharedMemoryRegister(
        self, request: pb.SystemSharedMemoryRegisterRequest, caller: Caller
    ) -> pb.SystemSharedMemoryRegisterResponse:
        self._regions.register(request.name, request.key, request.offset, request.byte_size)
        return pb.SystemSharedMemoryRegisterResponse()

    def SystemSharedMemoryUnregister(
        self, request: pb.SystemSharedMemoryUnregisterRequest, caller: Caller
    ) -> pb.SystemSharedMemoryUnregisterResponse:
        self._regions.unregister(request.name)
        return pb.SystemSharedMemoryUnregisterResponse()
