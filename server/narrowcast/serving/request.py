"""A request and its answer, as every transport sees them."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum

from narrowcast.serving.window import Window
from narrowcast.tensors import Array, Tensors


class Start(Enum):
    """How a request starts if the device is free. One that queues is taken by whoever frees the device."""

    WORKER = "on another thread"
    HERE = "on the submitting thread, which has nothing else to do"
    HERE_IF_INSTANT = "on the submitting thread if the same shapes have just taken less time than a handover"
    LATER = "at `start_queued`, since more requests that could share its batch may be at hand"


@dataclass(slots=True)
class Request:
    model: str  # may end in ":PRECISION"
    # Read once, after the variant is found, so that a generator's decoding errors count against it.
    # Inputs that all have empty names bind in declared order.
    inputs: Iterable[tuple[str, Array]]
    version: str = ""
    precision: str = ""
    outputs: Sequence[str] = ()  # none means all
    deadline: float | None = None  # on time.monotonic()
    priority: int = 0  # 1 is the highest; 0 comes last
    replay: bool = True  # whether it may be checked on fp32, and so count as drift
    traceparent: str = ""
    window: Window | None = None  # of the stream that it came in
    place: int = 0  # in that stream
    arrived: float = field(default_factory=time.monotonic)

    def expired(self, now: float, cancelled: bool) -> bool:
        # A client's own timer cancels the call a little before our copy of its deadline passes.
        return self.deadline is not None and now >= self.deadline - (0.05 if cancelled else 0)


@dataclass(slots=True)
class Response:
    model: str
    version: str
    precision: str  # what really answered
    outputs: Tensors
    fallback: str = ""  # why fp32 answered in place of the precision asked for
