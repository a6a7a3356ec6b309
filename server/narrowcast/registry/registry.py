"""The registry as the transports see it."""

from narrowcast.registry.admin import Admin
from narrowcast.registry.catalog import Catalog
from narrowcast.registry.router import Router
from narrowcast.registry.views import Views
from narrowcast.settings import Settings
from narrowcast.tracing import Tracer


class Registry:
    def __init__(self, settings: Settings) -> None:
        self._tracer = Tracer(settings.otlp_endpoint) if settings.otlp_endpoint else None
        self.catalog = Catalog(settings, self._tracer)
        self.submit = Router(self.catalog).submit
        self.start_queued = self.catalog.pools.start_queued
        self.input_memory = self.catalog.pools.input_memory
        self.admin = Admin(self.catalog)
        self.views = Views(self.catalog)
        self.started = False  # set once the stored defaults and the command line's models are loaded
        self.stopping = False
        self.refused: dict[str, str] = {}  # models of a Triton repository that do not serve, with the cause

    @property
    def live(self) -> bool:
        return not self.catalog.pools.fault()

    @property
    def ready(self) -> bool:
        return self.started and not self.stopping and self.live

    def stop(self) -> None:
        """Turns unready and ends conversions. Loaded variants go on answering."""
        self.stopping = True
        self.catalog.builder.jobs.stop()

    def close(self) -> None:
        if self._tracer:
            self._tracer.close()
        self.catalog.pools.close()
        self.catalog.store.close()
