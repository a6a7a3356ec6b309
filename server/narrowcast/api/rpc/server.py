"""Puts the gRPC services on a port."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2
from grpc_reflection.v1alpha.reflection import ReflectionServicer

from narrowcast.api.access import Access
from narrowcast.api.calls import Policy, policies
from narrowcast.api.ports import join_address, listen
from narrowcast.api.protocol import Protocol
from narrowcast.api.rpc.dispatch import STOPPING, Dispatcher
from narrowcast.api.rpc.events import EventLoop
from narrowcast.api.rpc.hanging_up import hang_up, stop_listening
from narrowcast.api.rpc.health import HealthService
from narrowcast.api.rpc.inference import InferenceCalls
from narrowcast.api.rpc.registry import RegistryService
from narrowcast.errors import Unavailable
from narrowcast.settings import Settings
from narrowcast_client.protos import POOL, bulk_pb2, inference_pb2, registry_pb2

_INFERENCE = "/inference.GRPCInferenceService"
_REFLECTION_V1 = "grpc.reflection.v1.ServerReflection"  # the same on the wire as v1alpha
_MOST_UNSEEN = 1 << 16


class RpcServer:
    def __init__(self, protocol: Protocol, access: Access, settings: Settings) -> None:
        options = [
            ("grpc.so_reuseport", 0),  # or a second server would share a busy port in silence
            ("grpc.max_receive_message_length", settings.max_message_size),
            ("grpc.max_allowed_incoming_connections", settings.max_connections),
            # gRPC cancels calls past these before we have seen them, and so before we can say why.
            ("grpc.server.max_pending_requests", _MOST_UNSEEN),
            ("grpc.server.max_pending_requests_hard_limit", _MOST_UNSEEN),
            # Pings find clients that vanished without closing, so that their calls end.
            ("grpc.keepalive_time_ms", 60_000),
            ("grpc.keepalive_permit_without_calls", 1),
            ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
        ]
        refusals = ThreadPoolExecutor(2, "refusal")  # every admitted call runs in a lane instead
        policy = policies(settings)
        self._dispatcher = _dispatcher(protocol, access, policy)
        self._server = grpc.server(refusals, [self._dispatcher], options=options)
        self._calls = calls = InferenceCalls(protocol.inference, access, policy, settings)
        self._events = EventLoop(
            self._server,
            {
                f"{_INFERENCE}/ModelInfer": calls.unary,
                f"{_INFERENCE}/ModelStreamInfer": calls.stream,
                "/narrowcast.Bulk/Infer": partial(calls.stream, bundled=True),
            },
            protocol.inference.memory,
        )

        with listen("gRPC", settings.host, settings.grpc_port) as probe:  # grpcio hides why a bind fails
            address = join_address(probe.getsockname()[0], settings.grpc_port)
        try:
            if settings.tls_cert and settings.tls_key:
                pair = settings.tls_key.read_bytes(), settings.tls_cert.read_bytes()
                authority = settings.tls_client_ca.read_bytes() if settings.tls_client_ca else None
                credentials = grpc.ssl_server_credentials([pair], authority, authority is not None)
                self.port = self._server.add_secure_port(address, credentials)
            else:
                self.port = self._server.add_insecure_port(address)
        except RuntimeError as error:
            raise Unavailable(f"cannot listen for gRPC on {address}: {error}") from None

    def start(self) -> None:
        self._server.start()
        self._events.start()

    def stop(self, grace: float) -> threading.Event:
        """Takes no new calls. The event is set once those under way have ended, or the grace has."""
        drained = threading.Event()
        stop_listening(self.port)
        self._dispatcher.stop()
        self._calls.stop()
        threading.Thread(target=self._drain, args=(grace, drained), name="drain", daemon=True).start()
        return drained

    def _drain(self, grace: float, drained: threading.Event) -> None:
        deadline = time.monotonic() + grace
        try:
            while time.monotonic() < deadline:
                # A proxy retries a call whose connection ends but not one that is refused, so that is last.
                late, busy = self._calls.take_latecomers(), self._busy_peers()
                if not (hang_up(self.port, busy) or busy):
                    break
                for call in late:
                    call.finish(None, Unavailable.code, STOPPING.encode())
                time.sleep(0.01)
            hang_up(self.port, (), patient=False)
            self._server.stop(0)
        finally:
            drained.set()

    def _busy_peers(self) -> list[str]:
        calls = [*self._calls.under_way(), *self._events.finishing.copy()]  # in the order that a call goes
        return [*self._dispatcher.busy_peers(), *(call.peer() for call in calls)]


def _dispatcher(protocol: Protocol, access: Access, policy: Callable[[str], Policy]) -> Dispatcher:
    services = {
        inference_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]: protocol,
        registry_pb2.DESCRIPTOR.services_by_name["Registry"]: RegistryService(protocol.registry),
        health_pb2.DESCRIPTOR.services_by_name["Health"]: HealthService(protocol.registry),
    }
    for standard in (health_pb2, reflection_pb2):
        POOL.AddSerializedFile(standard.DESCRIPTOR.serialized_pb)
    reflection = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]
    listed = (*services, bulk_pb2.DESCRIPTOR.services_by_name["Bulk"], reflection)
    services[reflection] = ReflectionServicer([each.full_name for each in listed], POOL)

    dispatcher = Dispatcher(access)
    for descriptor, service in services.items():
        dispatcher.mount(descriptor, service, policy)
    dispatcher.mount(reflection, services[reflection], policy, _REFLECTION_V1)
    return dispatcher
