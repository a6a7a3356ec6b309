"""Sample inputs for a model that came without any. Sizes and values are tried until the model runs."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx_ir as ir

from narrowcast.engines.base import Predictor
from narrowcast.engines.ort import reference
from narrowcast.engines.sizes import sized_by_request
from narrowcast.errors import InvalidInput, NarrowcastError
from narrowcast.graph.facts import Facts
from narrowcast.graph.files import save_model
from narrowcast.graph.indices import likely_ranges
from narrowcast.graph.walk import all_tensors, inlined
from narrowcast.precision.inventions import Setting, invent
from narrowcast.precision.samples import Samples, Shapes, check_shapes
from narrowcast.tensors import Signature, Tensors, TensorSpec
from narrowcast_client.codec import DTYPES

FEEDS = 64
MIN_FEEDS = 4
SMALL_BYTES, SMALL_FEEDS = 256, 256  # small rows say little each, and cost little
TOTAL_BYTES = 128 << 20  # large inputs get fewer feeds
MAX_FEED_BYTES = 1 << 30
MAX_TRIALS = 80

_LENGTHS = (48, 16, 8, 128, 4, 1, 2, 3, 16000, 512)  # 16000 is a second of audio
_SMALL_SIZES = (1, 8)  # for integers that set the size of a tensor
_SIDES = (224, 256, 384, 32, 28, 64, 128, 299, 512, 640, 8, 1)


@dataclass(frozen=True)
class _Guess:
    length: int  # for free axes
    side: int  # for the height and width of images
    rows: int = 1  # for a free axis 0
    width: int | None = None  # for a free last axis, where it must differ from the others
    rank: int = 2  # for inputs that declare none
    cautious: bool = False


def generate_samples(model: ir.Model, signature: Signature, shapes: Shapes) -> Samples:
    """Seeded. If no guess runs, the feeds are the first guess, and the caller meets the engine's error."""
    check_shapes(signature, shapes)
    maker = _Maker(model, signature, shapes)
    guesses = list(itertools.islice(_guesses(model, maker), MAX_TRIALS))
    with TemporaryDirectory(prefix="narrowcast-") as folder:
        save_model(model, path := Path(folder, "model.onnx"))
        try:
            predictor = reference(path)
        except NarrowcastError:
            feeds = maker.feeds(guesses[:1])  # only a plug-in device has its ops
        else:
            feeds = maker.feeds(_working(guesses, maker, predictor))
            predictor.close()
    return Samples(feeds, f"{len(feeds)} generated inputs", generated=True)


class _Maker:
    def __init__(self, model: ir.Model, signature: Signature, shapes: Shapes) -> None:
        self.specs = [spec for spec in signature.inputs if not spec.optional]
        self._shapes = shapes
        model = inlined(model)
        suspects = model.graph.inputs if sized_by_request(model) else ()
        sizing = [value.name or "" for value in suspects if sized_by_request(model, [value])]
        self._valid = dict.fromkeys(sizing, _SMALL_SIZES) | likely_ranges(Facts(model))
        for bound in signature.bounds:
            # The negative half names the same rows again.
            self._valid[bound.input] = (min(max(bound.low, 0), max(bound.high, bound.low)), bound.high)
        self._inner = {dim for spec in self.specs for dim in (spec.shape or ())[1:] if isinstance(dim, str)}

    def shapes(self, guess: _Guess) -> tuple[tuple[int, ...], ...]:
        named: dict[int | str | None, int] = {}
        found = {}
        # Inputs with a range go first, so that others with the same named axes follow them.
        for spec in sorted(self.specs, key=lambda spec: spec.name not in self._shapes):
            limits = self._shapes.get(spec.name)
            dims = (None,) * (len(limits.opt) if limits else guess.rank) if spec.shape is None else spec.shape
            sizes = []
            for axis, dim in enumerate(dims):
                size = dim if isinstance(dim, int) else self._free_size(spec, dims, axis, guess)
                if limits:
                    size = min(max(size, limits.min[axis]), limits.max[axis])
                sizes.append(named.setdefault(dim, size) if isinstance(dim, str) else size)
            found[spec.name] = tuple(sizes)
        return tuple(found[spec.name] for spec in self.specs)

    def _free_size(
        self, spec: TensorSpec, dims: tuple[int | str | None, ...], axis: int, guess: _Guess
    ) -> int:
        name = str(dims[axis]).lower()
        if "batch" in name or (axis == 0 and dims[0] not in self._inner):
            return guess.rows
        if limits := self._shapes.get(spec.name):
            return limits.opt[axis] * guess.length // _LENGTHS[0]
        if "past" in name and "+" not in name:
            return 0  # a decoder's first step, at which the mask covers just the new tokens
        if _is_image(spec, dims):
            channels = 3 if dims[3] in (1, 3, 4) else 1
            return guess.side if axis != channels else guess.width or 3
        return guess.width if guess.width and axis == len(dims) - 1 else guess.length

    def feed_bytes(self, guess: _Guess) -> int:
        sizes = zip(self.specs, self.shapes(guess), strict=True)
        return sum(int(np.prod(shape, dtype=float)) * DTYPES[spec.datatype].itemsize for spec, shape in sizes)

    def feed(self, guess: _Guess, index: int) -> Tensors:
        if self.feed_bytes(guess) > MAX_FEED_BYTES:
            raise InvalidInput(
                f"one request to this model takes over {MAX_FEED_BYTES >> 30} GiB, too much to generate"
            )
        rng = np.random.default_rng(index)
        setting = Setting(rng, rng.uniform(0.4, 1) if index % 2 else 1.0, guess.length, guess.cautious)
        return {
            spec.name: invent(spec, shape, self._valid.get(spec.name), setting)
            for spec, shape in zip(self.specs, self.shapes(guess), strict=True)
        }

    def feeds(self, guesses: list[_Guess]) -> list[Tensors]:
        size = max(self.feed_bytes(guesses[0]), 1)
        count = SMALL_FEEDS if size <= SMALL_BYTES else min(max(TOTAL_BYTES // size, MIN_FEEDS), FEEDS)
        # In pairs, so that each size comes both with padding and without.
        return [self.feed(guesses[index // 2 % len(guesses)], index) for index in range(count)]


def _is_image(spec: TensorSpec, dims: tuple[int | str | None, ...]) -> bool:
    channels = dims[1] if len(dims) == 4 and dims[3] not in (1, 3, 4) else dims[-1]
    few_channels = not isinstance(channels, int) or channels <= 4
    return len(dims) == 4 and few_channels and spec.datatype in ("FP32", "FP16", "BF16", "FP64", "UINT8")


def _guesses(model: ir.Model, maker: _Maker) -> Iterator[_Guess]:
    """The likeliest first, each giving other shapes than those before it."""
    first = _Guess(_LENGTHS[0], _SIDES[0])
    # A size that must match a weight is among the weights' own.
    sizes = list(
        dict.fromkeys(size for tensor in all_tensors(model) for size in tensor.shape.numpy() if size)
    )
    usual = [_Guess(*pair) for pair in itertools.zip_longest(_LENGTHS, _SIDES, fillvalue=_LENGTHS[0])]
    candidates = itertools.chain(
        usual,
        (replace(first, rank=rank) for rank in (1, 3, 4, 0)),
        (replace(guess, width=1) for guess in usual),
        (replace(first, width=size, rank=rank) for size in sizes[:12] for rank in (2, 1)),
        (_Guess(size, size, rows) for size in (*sizes[:12], 2, 8) for rows in (1, size)),
    )
    seen: set[object] = set()
    for guess in candidates:
        if (shapes := maker.shapes(guess)) not in seen and (
            not seen or maker.feed_bytes(guess) <= TOTAL_BYTES
        ):
            seen.add(shapes)
            yield guess


def _working(guesses: list[_Guess], maker: _Maker, predictor: Predictor) -> list[_Guess]:
    """The first guess that runs, with the shorter lengths that run too."""

    def outcome(guess: _Guess) -> int:
        """0 if the model fails, 1 if it gives a value that is not finite, else 2."""
        worst = 2
        for index in range(4 if maker.feed_bytes(guess) < 1 << 16 else 1):
            feed = maker.feed(guess, index)
            try:
                outputs = predictor.run(feed)
            except NarrowcastError:
                return 0
            if not all(np.isfinite(array).all() for array in outputs.values() if array.dtype.kind in "fV"):
                worst = 1
        return worst

    for guess in guesses:
        best = outcome(guess)
        if best < 2 and (careful := outcome(replace(guess, cautious=True))) > best:
            guess, best = replace(guess, cautious=True), careful
        if best:
            shorter = (replace(guess, length=max(guess.length * part // 3, 1)) for part in (2, 1))
            others = [other for other in shorter if maker.shapes(other) != maker.shapes(guess)]
            return [guess, *(other for other in others if outcome(other) >= best)]
    return guesses[:1]
