"""One server process: the registry behind all its ports."""

from narrowcast.api.access import Access
from narrowcast.api.http.app import make_app
from narrowcast.api.http.server import HttpServer
from narrowcast.api.ports import allow_open_files, join_address, listen, resolve
from narrowcast.api.protocol import Protocol
from narrowcast.api.rpc.server import RpcServer
from narrowcast.api.scrape import ScrapeServer
from narrowcast.memory import collect_rarely, keep_large_buffers
from narrowcast.metrics import GpuCollector
from narrowcast.processes import forbid_core_dumps
from narrowcast.registry.registry import Registry
from narrowcast.settings import Settings


class Server:
    """Listens from the moment that it is made, and is ready once `registry.started` is set."""

    def __init__(self, settings: Settings) -> None:
        forbid_core_dumps()
        keep_large_buffers()
        collect_rarely()
        allow_open_files(3 * settings.max_connections + 8192)
        self._settings = settings
        host = resolve(settings.host)[1]
        # A busy port is told before the store is made or a device is opened.
        listen("gRPC", host, settings.grpc_port).close()
        web = listen("HTTP", host, settings.http_port)
        scrapes = listen("metrics", host, settings.metrics_port)

        self.access = Access(settings)
        self.registry = Registry(settings)
        GpuCollector(self.registry.catalog.pools.device.usage)
        protocol = Protocol(self.registry, settings)
        self._http = HttpServer(web, make_app(protocol, self.access, settings), settings)
        self._rpc = RpcServer(protocol, self.access, settings)
        ScrapeServer(scrapes, self.registry)
        self._rpc.start()
        self._http.start()
        self.addresses = {
            "grpc": join_address(host, self._rpc.port),
            "http": join_address(host, web.getsockname()[1]),
            "metrics": join_address(host, scrapes.getsockname()[1]),
        }

    def stop(self) -> None:
        """Turns unready, then lets the calls under way finish, for up to the drain timeout."""
        self.registry.stop()
        drained = self._rpc.stop(self._settings.drain_timeout)
        self._http.stop()
        drained.wait()
        self.registry.close()
