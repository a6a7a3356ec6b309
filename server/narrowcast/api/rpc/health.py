"""The standard service grpc.health.v1.Health, answered from the registry's present state."""

import time
from collections.abc import Iterator

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from narrowcast.errors import NotFound
from narrowcast.registry.registry import Registry

_LIVENESS = "live"
_READINESS = ("", "inference.GRPCInferenceService", "narrowcast.Registry")


class HealthService:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    def Check(self, request: HealthCheckRequest, context: grpc.ServicerContext) -> HealthCheckResponse:
        status = self._status(request.service)
        if status == "SERVICE_UNKNOWN":
            raise NotFound(f"unknown service {request.service!r}; ask for {_LIVENESS!r}, or '' for readiness")
        return HealthCheckResponse(status=status)

    def Watch(
        self, request: HealthCheckRequest, context: grpc.ServicerContext
    ) -> Iterator[HealthCheckResponse]:
        told = None
        while context.is_active():
            stopping = self._registry.stopping
            if (status := self._status(request.service)) != told:
                yield HealthCheckResponse(status=(told := status))
            if stopping:  # an open watch would hold up the drain
                return
            time.sleep(0.2)

    def _status(self, service: str) -> str:
        if service != _LIVENESS and service not in _READINESS:
            return "SERVICE_UNKNOWN"
        healthy = self._registry.live if service == _LIVENESS else self._registry.ready
        return "SERVING" if healthy else "NOT_SERVING"
