"""The devices of this process, and the loading of a build onto one."""

import threading
import time
from dataclasses import dataclass
from pathlib import Path

from narrowcast.engines.base import Device, Graph, Predictor
from narrowcast.engines.devices import open_device
from narrowcast.engines.padded import Padded
from narrowcast.memory import return_free_memory
from narrowcast.registry.build import Build, Outcome, read_warm_up
from narrowcast.registry.records import Bundle
from narrowcast.registry.store import Store
from narrowcast.serving.binding import as_text
from narrowcast.serving.options import ServingOptions
from narrowcast.serving.scheduler import Scheduler
from narrowcast.settings import Settings
from narrowcast_client.files import MODEL_FILE


@dataclass(frozen=True)
class Pool:
    """A build's predictors, warm and ready for traffic."""

    build: Build
    predictors: list[Predictor]
    device: Device
    scheduler: Scheduler
    batch_limit: int
    load_seconds: float

    def close(self) -> None:
        while self.predictors:
            self.predictors.pop().close()
        return_free_memory()


class Pools:
    """Thread-safe. Beside the chosen device there may be the CPU, for models that the first cannot run."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self._store, self._settings = store, settings
        self._lock = threading.Lock()
        self._opened: dict[str, tuple[Device, Scheduler]] = {}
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

        predictors = device.load_pool(graph, options.predictors)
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
            Pool(build, predictors, device, scheduler, limit, 0).close()
            raise
        return_free_memory()
        return Pool(build, predictors, device, scheduler, limit, time.monotonic() - started)

    def start_queued(self) -> None:
        for _, scheduler in list(self._opened.values()):
            scheduler.start_queued()

    def fault(self) -> str:
        return "; ".join(
            fault for _, scheduler in list(self._opened.values()) if (fault := scheduler.fault())
        )

    def _open(self, name: str) -> tuple[Device, Scheduler]:
        with self._lock:
            if name not in self._opened:
                settings = self._settings
                device = open_device(name, threads=settings.threads, gpu_memory=settings.gpu_memory)
                scheduler = Scheduler(device, settings.stall_timeout)
                self._opened[name] = self._opened[device.name] = device, scheduler
            return self._opened[name]
