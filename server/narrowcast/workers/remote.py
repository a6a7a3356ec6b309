"""A device and its predictors, as the server sees them from outside their workers.

When a worker dies, each batch that it was running is run again in a new worker, by itself and a request at a
time. A request that ends that worker too is at fault: it fails, and its model moves to a worker of its own.
"""

import logging
import math
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from narrowcast.engines.base import Device, Graph, Predictor, Usage
from narrowcast.errors import Cancelled, Exhausted, NarrowcastError, Refused, TooLarge, Unavailable
from narrowcast.metrics import VariantMetrics
from narrowcast.tensors import Tensors, join_rows
from narrowcast.workers import wire
from narrowcast.workers.home import Home
from narrowcast.workers.link import Link, Lost, Unsent
from narrowcast.workers.repeats import Repeats
from narrowcast.workers.supervisor import TRIES, Supervisor
from narrowcast.workers.worker import Cause, Worker

_log = logging.getLogger(__name__)

_REMEMBERED_SECONDS = 600  # for which a request that was at fault is refused
_KILLS_TO_BLAME = 3  # a kill from outside says little about the request that was running
_FORGIVEN = 2  # after more offences, trying a model's requests must not take time from other models
_RELOAD_PAUSE = 5.0


class Interrupted(Cancelled):
    """The engine was stopped in the middle of a run, after `seconds`."""

    seconds = 0.0


class RemoteDevice(Device):
    """Serves graphs that a conversion has staged. It cannot stage one itself."""

    def __init__(self, supervisor: Supervisor, name: str) -> None:
        self.supervisor = supervisor
        self._lock = threading.Lock()
        self._pools: set[RemotePool] = set()
        self._own: dict[tuple[str, ...], Home] = {}  # by model and version
        self.shared = Home(supervisor, name, self._refill)
        self.name, self.reason, self.slots, self.batch_bytes, self._fingerprint = self.shared.open()

    def fingerprint(self) -> str:
        return self._fingerprint

    def usage(self) -> list[Usage]:
        """Nothing while the worker is away."""
        if (worker := self.shared.worker) and not worker.cause:
            with suppress(Lost, TimeoutError, NarrowcastError):
                return list(self.supervisor.link(worker).call(wire.ASK, "usage", timeout=1))
        return []

    def supports(self, op: str, dtype: str, opset: int) -> bool:
        return bool(self._ask("supports", op, dtype, opset))

    def engines(self, precision: str) -> Sequence[str]:
        return tuple(self._ask("engines", precision))

    def missing_engines(self) -> dict[str, str]:
        return dict(self._ask("missing_engines"))

    def load(self, graph: Graph) -> Predictor:
        return self.open_pool(graph, 1).predictors[0]

    def extra_bytes(self) -> int:
        """What the runtimes take in the workers that models have to themselves."""
        return sum(home.worker.bare_bytes for home in list(self._own.values()) if home.worker)

    def open_pool(self, graph: Graph, count: int | None) -> "RemotePool":
        pool = RemotePool(self, graph, count)
        with self._lock:
            self._pools.add(pool)
        return pool

    def place(self, pool: "RemotePool") -> None:
        """Once it has a name. If that is to move it, it moves at its next batch."""
        with self._lock:
            pool.home = self._own.get(pool.model, self.shared)

    def isolate(self, model: tuple[str, ...]) -> None:
        with self._lock:
            pools = [pool for pool in self._pools if pool.model == model]
            if model in self._own or not pools:
                return
            self._own[model] = home = Home(self.supervisor, self.name, self._refill)
            for pool in pools:
                pool.home = home
        _log.warning("model %r version %s moves to a worker of its own", *model)
        home.revive()

    def release(self, pool: "RemotePool") -> None:
        with self._lock:
            self._pools.discard(pool)
            last = not any(other.model == pool.model for other in self._pools)
            home = self._own.pop(pool.model, None) if last else None
        if home:
            home.close()

    def _ask(self, *call: object) -> Any:
        for _ in range(TRIES):
            with suppress(Lost):
                return self.supervisor.link(self.shared.living_worker()).call(wire.ASK, *call)
        raise Unavailable("the device's worker keeps ending")

    def _refill(self, home: Home) -> None:
        """A variant that is busy loads by itself, and may be about to move."""
        with self._lock:
            pools = list(self._pools)
        for pool in pools:
            if pool.home is home and not (home is self.shared and pool.busy):
                with suppress(NarrowcastError):
                    pool.links()


class RemotePool:
    """Thread-safe. One variant's predictors, which it loads again in each new worker."""

    def __init__(self, device: RemoteDevice, graph: Graph, count: int | None) -> None:
        self.device, self.home = device, device.shared
        self.metrics: VariantMetrics | None = None
        self.harmful: Repeats[NarrowcastError] = Repeats()
        self.offences = 0
        self._graph, self._count = graph, count
        self._warm_up: tuple[Tensors, int] | None = None
        self._lock = threading.Lock()
        self._links: list[Link] = []
        self._places: list[int] = []
        self._failure: tuple[NarrowcastError, float] | None = None  # of the latest load, and until when
        self.links()
        self.predictors = [RemotePredictor(self, *each) for each in enumerate(self._places)]

    @property
    def model(self) -> tuple[str, ...]:
        return self.metrics.labels[:2] if self.metrics else ()

    @property
    def busy(self) -> bool:
        return any(predictor.busy for predictor in self.predictors)

    def serve_as(self, metrics: VariantMetrics) -> None:
        self.metrics = metrics
        self.device.place(self)

    def ready_links(self) -> list[Link] | None:
        links = self._links
        return (
            links if links and (worker := links[0].worker) is self.home.worker and not worker.cause else None
        )

    def links(self) -> list[Link]:
        """One for each predictor. Waits for a worker and a load, if need be."""
        with self._lock:
            if links := self.ready_links():
                return links
            if self._failure and time.monotonic() < self._failure[1]:
                raise _copy(self._failure[0])
            stale, self._links = self._links, []
            for link in stale:
                link.retire()
            try:
                self._links = self._load_at_home()
            except Unavailable:
                raise  # there is no worker, which is not this model's doing
            except NarrowcastError as error:
                self._failure = _copy(error), time.monotonic() + _RELOAD_PAUSE
                if self.metrics:
                    _log.warning(
                        "model %r version %s, %s cannot be loaded again: %s", *self.metrics.labels, error
                    )
                raise
            return self._links

    def warm_up(self, index: int, feeds: Tensors, batch_limit: int) -> None:
        link = self.links()[index]
        self._warm_up = feeds, batch_limit
        try:
            link.warm_up(feeds, batch_limit)
            link.worker.loaded_bytes = link.worker.memory()
        except Lost:
            self.links()

    def load_in(self, worker: Worker, count: int | None) -> list[Link]:
        supervisor = self.device.supervisor
        loader = supervisor.link(worker)
        places = loader.call(wire.LOAD, self._graph, count)
        self._places = self._places or places
        links = [supervisor.link(worker) for _ in places]
        for link in links:
            link.call(wire.ADOPT, loader.number)
        worker.loaded_bytes = worker.memory()
        return links

    def blame(self, cause: Cause, detail: str) -> None:
        self.offences += 1
        if self.metrics:
            _log.error(
                "model %r version %s, %s ended a worker (%s): %s", *self.metrics.labels, cause.value, detail
            )
            self.metrics.worker_failures[cause.value] += 1
            self.device.isolate(self.model)

    def close(self) -> None:
        with self._lock:
            links, self._links = self._links, []
            self._failure = Unavailable("the model has been unloaded"), float("inf")
        for link in links:
            link.close()
        if links:
            links[0].worker.loaded_bytes = min(links[0].worker.loaded_bytes, links[0].worker.memory())
        self.device.release(self)

    def _load_at_home(self) -> list[Link]:
        strikes = 0
        for _ in range(TRIES):
            worker = self.home.living_worker()
            try:
                links = self.load_in(worker, self._count)
                if self._warm_up:
                    for link in links:
                        link.warm_up(*self._warm_up)
                    worker.loaded_bytes = worker.memory()
                return links
            except Lost:
                strikes += worker.cause is not Cause.KILLED
                if strikes > 2:
                    break
        cause = worker.wait()
        self.blame(cause, worker.detail)
        kind = Exhausted if cause in (Cause.MEMORY, Cause.KILLED) else Refused
        raise kind(f"the worker ended each time that it loaded the model: {worker.detail}")


class RemotePredictor(Predictor):
    def __init__(self, pool: RemotePool, index: int, place: int) -> None:
        self.place = place
        self.busy = False
        self.engine_seconds = math.inf  # of the latest run, without the way there and back
        self._pool, self._index = pool, index
        self._link: Link | None = None  # of the run under way
        self._begun: Tensors | None = None

    def run(self, feeds: Tensors) -> Tensors:
        return self.run_batch([feeds])

    def run_batch(self, parts: Sequence[Tensors]) -> Tensors:
        pool, self.busy = self._pool, True
        begun, self._begun = self._begun, None
        try:
            for _ in range(TRIES):
                try:
                    if self._link is None or parts[0] is not begun:
                        self._refuse_repeats(parts)
                        self._start((pool.ready_links() or pool.links())[self._index], parts)
                    assert self._link
                    worker = self._link.worker
                    return self._finish(parts)
                except Unsent:
                    continue
                except Lost:
                    if worker.cause is not Cause.HANG and (outputs := self._run_apart(parts)) is not None:
                        return outputs
            raise Unavailable("the model's worker keeps ending")
        finally:
            self.busy = False

    def begin(self, feeds: Tensors, seconds: float) -> bool:
        """For a thread that must not wait. Says whether `run`, which must follow, will return at once."""
        pool = self._pool
        if pool.harmful.recall(feeds) or not (links := pool.ready_links()):
            return False
        try:
            self._start(link := links[self._index], [feeds])
        except (Unsent, NarrowcastError):
            return False
        self._begun = feeds
        return link.answers_within(seconds)

    def cancel(self) -> None:
        if link := self._link:
            link.cancel()

    def warm_up(self, feeds: Tensors, batch_limit: int) -> None:
        self._pool.warm_up(self._index, feeds, batch_limit)

    def close(self) -> None:
        """With the rest of its pool."""
        self._pool.close()

    def _refuse_repeats(self, parts: Sequence[Tensors]) -> None:
        harmful = self._pool.harmful
        for part in parts if harmful.known else ():
            if error := harmful.recall(part):
                raise _copy(error)

    def _start(self, link: Link, parts: Sequence[Tensors]) -> None:
        link.start(parts)
        self._link = link

    def _finish(self, parts: Sequence[Tensors]) -> Tensors:
        link, pool = self._link, self._pool
        assert link
        started = link.started
        try:
            outputs = link.finish()
        except Cancelled:
            pass
        except Lost:
            if not link.hung:
                raise
            pool.blame(Cause.HANG, link.worker.detail)
        else:
            self.engine_seconds = link.engine_seconds
            if link.replayed and pool.metrics:
                pool.metrics.graph_replays += 1
            return outputs
        finally:
            self._link = None
        if link.stalled:
            limit = pool.device.supervisor.stall_timeout
            raise self._noted(
                parts, Refused(f"the model ran for over {limit:g} s on this request (--stall-timeout)")
            )
        raise _interrupted(time.monotonic() - started)

    def _run_apart(self, parts: Sequence[Tensors]) -> Tensors | None:
        """None if no worker beside the usual one can hold the model."""
        pool, answers, kills = self._pool, list[Tensors](), 0
        for _ in range(TRIES):
            link = worker = None
            try:
                worker = pool.device.supervisor.start(pool.device.name, humble=pool.offences > _FORGIVEN)[0]
                link = pool.load_in(worker, 1)[0]
                for part in parts[len(answers) :]:
                    self._start(link, [part])
                    answers.append(self._finish([part]))
                    kills = 0
                break
            except Lost as lost:
                assert worker
                if link is None or isinstance(lost, Unsent):
                    continue
                cause = worker.wait()
                if cause is not Cause.KILLED or (kills := kills + 1) >= _KILLS_TO_BLAME:
                    pool.blame(cause, worker.detail)
                    raise self._noted([parts[len(answers)]], _harm(cause, worker.detail)) from None
            except NarrowcastError:
                if link is None:
                    return None
                raise
            finally:
                if worker:
                    worker.kill(Cause.RETIRED)
        else:
            return None
        return join_rows(answers)

    def _noted(self, parts: Sequence[Tensors], error: NarrowcastError) -> NarrowcastError:
        if len(parts) == 1:
            self._pool.harmful.remember(parts[0], _copy(error), _REMEMBERED_SECONDS)
        return error


def _harm(cause: Cause, detail: str) -> NarrowcastError:
    """With a status that tells a client not to take the request to the next replica."""
    if cause in (Cause.MEMORY, Cause.KILLED):
        return TooLarge(f"the model runs out of memory on this request: {detail}")
    return Refused(f"the model's engine crashes on this request: {detail}")


def _interrupted(seconds: float) -> Interrupted:
    error = Interrupted("the run was cut short, since its callers had gone")
    error.seconds = seconds
    return error


def _copy(error: NarrowcastError) -> NarrowcastError:
    """One that has been raised would keep its request alive."""
    return type(error)(str(error))
