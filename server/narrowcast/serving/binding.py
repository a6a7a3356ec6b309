"""Checks a request against a signature, so that no engine sees a tensor that it might mishandle."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from narrowcast.engines.base import RunPlan
from narrowcast.errors import InvalidInput
from narrowcast.serving.options import ServingOptions
from narrowcast.tensors import Array, Signature, Tensors, TensorSpec, is_size_name
from narrowcast_client.codec import DTYPES, CodecError, datatype_of

_REMEMBERED_LAYOUTS = 1024


class Layout(NamedTuple):
    rows: int
    size: int  # in bytes, strings' contents apart
    batch_key: Hashable | None  # requests with equal keys may be joined; None runs alone
    uneven: bool = False  # axes that share a name differ, so nothing that was shown of the model covers it


def outer_signature(signature: Signature, options: ServingOptions) -> Signature:
    """The signature as clients see it."""

    def outer(spec: TensorSpec) -> TensorSpec:
        if reshape := options.reshapes.get(spec.name):
            return spec.model_copy(update={"shape": tuple(None if n < 0 else n for n in reshape.outer)})
        return spec

    inputs, outputs = tuple(map(outer, signature.inputs)), tuple(map(outer, signature.outputs))
    return signature.model_copy(update={"inputs": inputs, "outputs": outputs})


def wire_shape(spec: TensorSpec) -> list[int]:
    """The protocol has -1 for a free size, and no way to say that the rank is free."""
    return [-1] if spec.shape is None else [n if isinstance(n, int) else -1 for n in spec.shape]


def as_declared(tensors: Tensors, specs: tuple[TensorSpec, ...]) -> Tensors:
    """Variants of one version differ in their float types when those were not kept."""
    with np.errstate(over="ignore"):
        return {
            spec.name: tensors[spec.name].astype(DTYPES[spec.datatype], copy=False)
            for spec in specs
            if spec.name in tensors
        }


class Binder:
    """Thread-safe. Every InvalidInput names the tensor and what was expected."""

    def __init__(self, signature: Signature, plan: RunPlan, options: ServingOptions, batched: bool) -> None:
        self.signature = outer_signature(signature, options)
        self._inputs = {spec.name: spec for spec in self.signature.inputs}
        self._outputs = [spec.name for spec in signature.outputs]
        self._strings = [spec.name for spec in signature.inputs if spec.datatype == "BYTES"]
        self._ranges, self._row_sizes = plan.shapes, plan.row_sizes
        self._reshapes = options.reshapes
        self._max_rows = options.max_batch_size
        self._batched = batched
        self._layouts: dict[Hashable, Layout] = {}

    @staticmethod
    def read(inputs: Iterable[tuple[str, Array]]) -> list[tuple[str, Array]]:
        try:
            return list(inputs)
        except CodecError as error:
            raise InvalidInput(str(error)) from None

    def bind(self, named: list[tuple[str, Array]], outputs: Sequence[str]) -> tuple[Tensors, Layout]:
        if named and not named[0][0] and not any(name for name, _ in named):
            named = self._by_position(named)
        feeds = dict(named)

        # Traffic repeats a few layouts, so each is checked once.
        seen = (*[(name, array.dtype, array.shape) for name, array in named], *outputs)
        layout = self._layouts.get(seen)
        if layout is None:
            self._check_names([name for name, _ in named], outputs)
            layout = self._check_layout(feeds)
            if len(self._layouts) >= _REMEMBERED_LAYOUTS:
                self._layouts.clear()
            self._layouts[seen] = layout

        for bound in self.signature.bounds:
            if (indices := feeds.get(bound.input)) is not None and indices.size:
                low, high = indices.min(), indices.max()
                if not (low >= bound.low and high <= bound.high):
                    raise InvalidInput(
                        f"input {bound.input!r} holds {high if low >= bound.low else low}, but its values "
                        f"must lie in {bound.low}..{bound.high}: node {bound.node!r} uses them as indices"
                    )
        for name in self._strings:
            if name in feeds:
                layout = layout._replace(size=layout.size + sum(map(len, feeds[name].flat)))
                feeds[name] = as_text(name, feeds[name])
        return self._inner(feeds) if self._reshapes else feeds, layout

    def present(self, outputs: Tensors, wanted: Sequence[str]) -> Tensors:
        """The outputs that were asked for, in that order and in the shapes that clients expect."""
        chosen = {name: outputs[name] for name in wanted or self._outputs}
        for name, reshape in self._reshapes.items():
            if name in chosen:
                chosen[name] = _reshaped(chosen[name], reshape.inner, reshape.outer)
        return chosen

    def _inner(self, feeds: Tensors) -> Tensors:
        """In the shapes that the model takes."""
        return feeds | {
            name: _reshaped(feeds[name], reshape.outer, reshape.inner)
            for name, reshape in self._reshapes.items()
            if name in feeds
        }

    def _by_position(self, unnamed: list[tuple[str, Array]]) -> list[tuple[str, Array]]:
        if len(unnamed) > len(self._inputs):
            raise InvalidInput(f"got {len(unnamed)} inputs; the model takes {_listed(self._inputs)}")
        return [(name, array) for name, (_, array) in zip(self._inputs, unnamed, strict=False)]

    def _check_names(self, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        for role, names, known in (("input", inputs, self._inputs), ("output", outputs, self._outputs)):
            given = set()
            for name in names:
                if name not in known:
                    raise InvalidInput(f"unknown {role} {name!r}; the model has {_listed(known)}")
                if name in given:
                    raise InvalidInput(f"{role} {name!r} is named twice; name each {role} once")
                given.add(name)
        for spec in self._inputs.values():
            if not spec.optional and spec.name not in inputs:
                raise InvalidInput(f"input {spec.name!r} is missing; expected {spec.datatype} {_shape(spec)}")

    def _check_layout(self, feeds: Tensors) -> Layout:
        sizes: dict[str, int] = {}  # by the name that the model gives an axis
        batches: dict[str, tuple[str, int]] = {}  # by that name or "": the input that set its rows, and those
        uneven = False
        for name, array in feeds.items():
            spec = self._inputs[name]
            if array.dtype != DTYPES[spec.datatype]:
                raise InvalidInput(f"input {name!r} is {datatype_of(array.dtype)}; expected {spec.datatype}")
            self._check_shape(spec, array.shape)
            for symbol, size in zip(spec.shape or (), array.shape, strict=False):
                uneven |= is_size_name(symbol) and sizes.setdefault(str(symbol), size) != size
            if (self._max_rows or self._batched) and array.ndim and not spec.optional:
                # First axes with names of their own may differ; such a request runs alone.
                own = spec.shape[0] if spec.shape and is_size_name(spec.shape[0]) else ""
                other, expected = batches.setdefault("" if self._max_rows else str(own), (name, len(array)))
                if len(array) != expected:
                    raise InvalidInput(
                        f"input {name!r} of shape {list(array.shape)} has batch size {len(array)}; "
                        f"expected {expected}, as in input {other!r}"
                    )

        first, rows = batches.get("", ("", 0))
        if self._max_rows and rows > self._max_rows:
            raise InvalidInput(f"input {first!r} has {rows} rows; max_batch_size is {self._max_rows}")
        lengths = {len(array) for array in feeds.values() if array.ndim} if self._batched else set()
        rows = max(lengths, default=rows or 1)
        # Independence was shown with the optional inputs left out.
        joinable = len(lengths) == 1 and rows > 0 and not any(self._inputs[name].optional for name in feeds)
        joinable = (
            joinable and not uneven and (not self._row_sizes or self._row_sizes.cover(self._inner(feeds)))
        )
        key = tuple(sorted((name, array.shape[1:]) for name, array in feeds.items())) if joinable else None
        return Layout(rows, sum(array.nbytes for array in feeds.values()), key, uneven)

    def _check_shape(self, spec: TensorSpec, shape: tuple[int, ...]) -> None:
        if spec.shape is not None and (
            len(shape) != len(spec.shape)
            or any(isinstance(fixed, int) and fixed != n for fixed, n in zip(spec.shape, shape, strict=True))
        ):
            raise InvalidInput(f"input {spec.name!r} has shape {list(shape)}; expected {_shape(spec)}")
        if (span := self._ranges.get(spec.name)) and (
            len(shape) != len(span.min)
            or any(not low <= n <= high for low, n, high in zip(span.min, shape, span.max, strict=True))
        ):
            raise InvalidInput(
                f"input {spec.name!r} has shape {list(shape)}; "
                f"expected a shape from {list(span.min)} to {list(span.max)}"
            )


def as_text(name: str, array: Array) -> Array:
    try:
        texts = [item.decode() if isinstance(item, bytes) else item for item in array.flat]
    except UnicodeDecodeError as error:
        raise InvalidInput(f"input {name!r} must hold UTF-8 text, as ONNX strings do: {error}") from None
    return np.array(texts, object).reshape(array.shape)


def _reshaped(array: Array, source: tuple[int, ...], target: tuple[int, ...]) -> Array:
    """Free sizes carry over in order."""
    free = iter([size for declared, size in zip(source, array.shape, strict=False) if declared < 0])
    return array.reshape([next(free, -1) if size < 0 else size for size in target])


def _shape(spec: TensorSpec) -> str:
    return "of any shape" if spec.shape is None else str(wire_shape(spec))


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names)) or "none"
