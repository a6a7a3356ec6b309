"""The devices of this server, and the loading of a build onto one."""

import threading
import time
from dataclasses import dataclass
from pathlib import Path

from narrowcast.engines.base import Graph, Predictor
from narrowcast.engines.padded import Padded
from narrowcast.memory import return_free_memory
from narrowcast.registry.build import Build, Outcome, read_warm_up
from narrowcast.registry.records import Bundle
from narrowcast.registry.store import Store
from narrowcast.serving.binding import as_text
from narrowcast.serving.options import ServingOptions
from narrowcast.serving.scheduler import Scheduler
from narrowcast.settings import Settings
from narrowcast.workers.remote import RemoteDevice, RemotePool
from narrowcast.workers.supervisor import Supervisor
from narrowcast_client.files import MODEL_FILE


@dataclass(frozen=True)
class Pool:
    """A build's predictors, warm and ready for traffic."""

    build: Build
    predictors: list[Predictor]
    remote: RemotePool
    scheduler: Scheduler
    batch_limit: int
    load_seconds: float

    @property
    def device(self) -> RemoteDevice:
        return self.remote.device

    def close(self) -> None:
        self.remote.close()
        return_free_memory()


class Pools:
    """Thread-safe. Beside the chosen device there may be the CPU, for models that the first cannot run."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self._store, self._supervisor = store, Supervisor(settings)
        self.input_memory = self._supervisor.inputs.offer
        self._lock = threading.Lock()
        self._opened: dict[str, tuple[RemoteDevice, Scheduler]] = {}
        self.device = self._open(settings.device)[0]

    def load(self, model: Bundle, outcome: Outcome, options: ServingOptions) -> Pool:
        build = outcome.build
        assert build
        started = time.monotonic()
        device, scheduler = self._open(build.device)
        folder = self._store.fetch(outcome.files) if outcome.files else Path()
        path = folder / build.graph if build.graph else self._store.fetch(model) / MODEL_FILE
        graph = Graph(path, build.plan, folder / build.cache if build.cache else None)
        limit = build.batch_limit
        if options.max_batch_size is not None:
            limit = max(min(limit, options.max_batch_size), 1)

        remote = device.open_pool(graph, options.predictors)
        predictors: list[Predictor] = list(remote.predictors)
        if padding := build.plan.added_padding:
            predictors = [Padded(predictor, padding) for predictor in predictors]
        try:
            if build.warm_up is not None:
                feeds = read_warm_up(build, folder)
                feeds |= {
                    name: as_text(name, array) for name, array in feeds.items() if array.dtype == object
                }
                for predictor in predictors:
                    predictor.warm_up(feeds, limit)
        except BaseException:
            remote.close()
            raise
        return Pool(build, predictors, remote, scheduler, limit, time.monotonic() - started)

    def start_queued(self) -> None:
        for _, scheduler in list(self._opened.values()):
            scheduler.start_queued()

    def fault(self) -> str:
        """Why only a restart of the server can help, or nothing."""
        faults = [self._supervisor.fault(), *(device.shared.failure for device in self._devices())]
        return "; ".join(filter(None, faults))

    def extra_bytes(self) -> int:
        return sum(device.extra_bytes() for device in self._devices())

    def close(self) -> None:
        self._supervisor.close()

    def _devices(self) -> set[RemoteDevice]:
        return {device for device, _ in list(self._opened.values())}

    def _open(self, name: str) -> tuple[RemoteDevice, Scheduler]:
        with self._lock:
            if name not in self._opened:
                device = RemoteDevice(self._supervisor, name)
                self._opened[name] = self._opened[device.name] = device, Scheduler(device)
            return self._opened[name]
