"""An inference call on any transport: its parameters, its way to the registry, and its extensions."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from narrowcast.api.budget import Budget, Hold
from narrowcast.api.classification import classify
from narrowcast.api.shared_memory import Regions, Span
from narrowcast.errors import InvalidInput, Unsupported
from narrowcast.registry.registry import Registry
from narrowcast.serving.request import Request, Response
from narrowcast.settings import Settings
from narrowcast.tensors import Array
from narrowcast_client import codec
from narrowcast_client.framing import LARGE

Parameters = Mapping[str, object]  # those that we do not know are ignored, as the protocol asks
REGION, SHARED_SIZE, _OFFSET = "shared_memory_region", "shared_memory_byte_size", "shared_memory_offset"
_SEQUENCE = ("sequence_id", "sequence_start", "sequence_end")


@dataclass(frozen=True)
class Wish:
    """How the caller wants an output, where that is not simply in the response."""

    classes: int
    span: Span | None


Wishes = dict[str, Wish]


class Inference:
    """Thread-safe."""

    def __init__(self, registry: Registry, regions: Regions, settings: Settings) -> None:
        self._catalog, self._regions = registry.catalog, regions
        self.submit, self.describe = registry.submit, registry.views.describe
        self.start_queued = registry.start_queued
        self._device_memory = registry.input_memory
        self.traced = bool(settings.otlp_endpoint)
        # One message must always fit: compressed, expanded and decoded.
        self.budget = Budget(max(settings.max_queue_size, 2 * settings.max_message_size))

    def memory(self, size: int) -> Array:
        """Where an input's one copy goes: a large one, to where the device can fetch it by itself."""
        return self._device_memory(size) if size > LARGE else codec.new_memory(size)

    def shared_input(
        self, name: str, datatype: str, shape: Sequence[int], parameters: Parameters, hold: Hold
    ) -> Array:
        span = self._span(name, parameters)
        hold.admit(span.size)
        return codec.decode(name, datatype, shape, span.read(self.memory))

    def wishes(self, outputs: Mapping[str, Parameters]) -> Wishes:
        wishes = {}
        for name, parameters in outputs.items():
            classes = count(parameters, "classification")
            span = self._span(name, parameters) if REGION in parameters else None
            if classes or span:
                wishes[name] = Wish(classes, span)
        return wishes

    def grant(self, wishes: Wishes, response: Response) -> set[str]:
        """Puts classes in the place of scores. Returns the outputs that went into shared memory."""
        shared = []
        for name, wish in wishes.items():
            if wish.classes:
                version = self._catalog.version(self._catalog.model(response.model), int(response.version))
                response.outputs[name] = classify(
                    name, response.outputs[name], wish.classes, version.manifest
                )
            if wish.span:
                shared.append((wish.span, data := raw(response.outputs[name])))
                wish.span.check_room(len(data))
        for span, data in shared:
            span.write(data)
        return {span.tensor for span, _ in shared}

    def _span(self, name: str, parameters: Parameters) -> Span:
        region = self._regions.find(text(parameters, REGION))
        if SHARED_SIZE not in parameters:
            raise InvalidInput(f"tensor {name!r} has a {REGION}, so it needs a {SHARED_SIZE}")
        return Span(name, region, count(parameters, _OFFSET), count(parameters, SHARED_SIZE))


def apply_parameters(request: Request, parameters: Parameters) -> None:
    for name in _SEQUENCE:
        if parameters.get(name):
            raise Unsupported(f"narrowcast does not support sequences (the parameter {name!r})")
    request.precision = text(parameters, "precision")
    request.priority = count(parameters, "priority")
    request.replay = parameters.get("replay") is not False
    if microseconds := count(parameters, "timeout"):
        own = request.arrived + microseconds / 1e6
        request.deadline = own if request.deadline is None else min(request.deadline, own)


def count(parameters: Parameters, name: str) -> int:
    value = parameters.get(name, 0)
    if type(value) is not int or not 0 <= value < 1 << 64:
        raise InvalidInput(f"the parameter {name!r} must be an integer, 0 or more; got {reprlib.repr(value)}")
    return value


def text(parameters: Parameters, name: str) -> str:
    value = parameters.get(name, "")
    if not isinstance(value, str):
        raise InvalidInput(f"the parameter {name!r} must be a string; got {reprlib.repr(value)}")
    return value


def raw(array: Array) -> bytes | memoryview:
    """A large array is not copied."""
    if array.nbytes > 4096 and array.flags.c_contiguous and not array.dtype.hasobject:
        return array.reshape(-1).view("u1").data
    return codec.encode(array)
