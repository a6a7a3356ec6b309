"""Sample inputs, read from files as people save them and cut into single requests."""

import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from narrowcast.errors import InvalidInput
from narrowcast.tensors import Array, ShapeRange, Signature, Tensors, TensorSpec
from narrowcast_client.codec import DTYPES, CodecError, coerce

MAX_BYTES = 2 << 30  # over all files, once decompressed
MAX_FEEDS = 4096  # of more, an even spread is kept

Shapes = Mapping[str, ShapeRange]


@dataclass(frozen=True)
class Samples:
    feeds: list[Tensors]  # each a valid request, as small as the model allows
    origin: str
    generated: bool = False
    # What a variant's engine gets for a feed. fp32, which it is held to, gets the feed itself.
    as_run: Callable[[Tensors], Tensors] = dict


def check_shapes(signature: Signature, shapes: Shapes) -> None:
    """Raises InvalidInput unless each range belongs to an input and fits it."""
    specs = {spec.name: spec for spec in signature.inputs}
    for name, limits in shapes.items():
        if name not in specs:
            raise InvalidInput(f"--shape names {name!r}, but the model's inputs are {list(specs)}")
        for shape in (limits.min, limits.opt, limits.max):
            if not _fits(shape, specs[name].shape):
                raise InvalidInput(
                    f"--shape gives {name!r} {list(shape)}, but it takes {_takes(specs[name])}"
                )


def load_samples(path: Path | str, signature: Signature, shapes: Shapes) -> Samples:
    """Reads an .npz or .npy file, or a folder of them. Raises InvalidInput with the file and the cause."""
    check_shapes(signature, shapes)
    files = _sample_files(Path(path))
    reader = _Reader()
    feeds: list[Tensors] = []
    total = 0
    for label, arrays in _array_sets(files, signature, reader):
        try:
            count, requests = _requests(_bound(arrays, signature), signature, shapes)
        except (InvalidInput, CodecError) as error:
            raise InvalidInput(f"samples in {label!r}: {error}") from None
        total += count
        feeds += requests
    feeds = [feeds[index] for index in _spread(len(feeds))]
    count_text = f"{total}" if total == len(feeds) else f"{len(feeds)} of {total}"
    source = next(iter(files)) if len(files) == 1 else f"{len(files)} files"
    return Samples(feeds, f"{count_text} sample{'s' * (total > 1)} from {source}")


def _spread(count: int) -> list[int]:
    kept = min(count, MAX_FEEDS)
    return [index * count // kept for index in range(kept)]


def _sample_files(path: Path) -> dict[str, Path]:
    if path.is_file():
        return {path.name: path}
    if not path.is_dir():
        raise InvalidInput(f"the samples {path.name!r} do not exist")
    files = {
        label: file
        for file in sorted(path.rglob("*"))
        if file.suffix.lower() in (".npy", ".npz") and file.is_file()
        if not _is_litter(label := file.relative_to(path).as_posix())
    }
    if not files:
        raise InvalidInput("the samples folder holds no .npz or .npy file")
    return files


def _is_litter(name: str) -> bool:
    return any(part.startswith(".") or part == "__MACOSX" for part in name.split("/"))


class _Reader:
    """Counts the bytes that it is about to unpack."""

    def __init__(self) -> None:
        self._room = MAX_BYTES

    def read(self, label: str, file: Path) -> Tensors:
        """The arrays by name. That of a bare .npy is named after the file."""
        try:
            with file.open("rb") as stream:
                magic = stream.read(6)
                stream.seek(0)
                if magic == np.lib.format.MAGIC_PREFIX:
                    self._spend(file.stat().st_size)
                    return {file.stem: np.lib.format.read_array(stream, allow_pickle=False)}
                if not magic.startswith(b"PK"):
                    raise ValueError("it is neither an .npz nor an .npy file")
                with zipfile.ZipFile(stream) as archive:
                    return dict(self._members(archive))
        except (
            ValueError,
            OSError,
            EOFError,
            MemoryError,
            RuntimeError,
            zipfile.BadZipFile,
            zlib.error,
        ) as error:
            cause = getattr(error, "strerror", None) or str(error)
            if "allow_pickle" in cause:
                cause = (
                    "it holds pickled objects, which are never loaded; save text with dtype=str, "
                    "and arrays of differing lengths as a folder of files"
                )
            raise InvalidInput(f"cannot read the samples in {label!r}: {cause}") from None

    def _members(self, archive: zipfile.ZipFile) -> Iterator[tuple[str, Array]]:
        members = [
            member
            for member in archive.infolist()
            if member.filename.endswith(".npy") and not member.filename.startswith("__MACOSX/")
        ]
        self._spend(sum(member.file_size for member in members))
        for member in members:
            with archive.open(member) as stream:
                yield (
                    member.filename.removesuffix(".npy"),
                    np.lib.format.read_array(stream, allow_pickle=False),
                )

    def _spend(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise ValueError(f"the samples pass the limit of {MAX_BYTES >> 20} MiB once decompressed")


def _array_sets(
    files: dict[str, Path], signature: Signature, reader: _Reader
) -> Iterator[tuple[str, Tensors]]:
    """Each file's arrays. Bare arrays in one folder go together where they are named after the inputs."""
    names = {spec.name for spec in signature.inputs}
    folders: dict[Path, Tensors] = {}
    named = {file.parent for file in files.values() if file.stem in names and file.suffix == ".npy"}
    for label, file in files.items():
        if len(names) > 1 and file.suffix == ".npy" and file.parent in named:
            folders.setdefault(Path(label).parent, {}).update(reader.read(label, file))
        else:
            yield label, reader.read(label, file)
    for folder, arrays in folders.items():
        yield f"{folder}/*.npy", arrays


def _bound(arrays: Tensors, signature: Signature) -> Tensors:
    """The arrays by input, in each input's type. Others, such as labels, are left out."""
    required = [spec.name for spec in signature.inputs if not spec.optional]
    unnamed = list(arrays) == [f"arr_{index}" for index in range(len(arrays))]
    known = any(spec.name in arrays for spec in signature.inputs)
    if not known and len(arrays) == len(required) and (unnamed or len(arrays) == 1):
        arrays = dict(zip(required, arrays.values(), strict=True))
    if missing := [name for name in required if name not in arrays]:
        raise InvalidInput(f"no array for the inputs {missing}; the arrays are {list(arrays)[:20]}")
    feeds = {spec.name: _typed(arrays[spec.name], spec) for spec in signature.inputs if spec.name in arrays}
    for bound in signature.bounds:
        array = feeds.get(bound.input, np.empty(0))
        if (wrong := array[(array < bound.low) | (array > bound.high)]).size:
            raise InvalidInput(
                f"{bound.input!r} holds {wrong[0]}, but it is an index into a table at {bound.node} "
                f"and must lie in {bound.low}..{bound.high}"
            )
    return feeds


def _typed(array: Array, spec: TensorSpec) -> Array:
    name, dtype = spec.name, DTYPES[spec.datatype]
    if array.size and not array.itemsize:
        raise InvalidInput(f"{name!r} has elements of no size")
    if array.dtype == np.dtype("V2"):  # numpy saves bfloat16 as two bare bytes
        array = array.view(DTYPES["BF16"])
    if spec.datatype == "BYTES":
        if array.dtype.kind not in "SU":
            raise InvalidInput(f"{name!r} takes text, but the array holds {array.dtype}")
        try:
            return (np.strings.decode(array, "utf-8") if array.dtype.kind == "S" else array).astype(object)
        except UnicodeDecodeError:
            raise InvalidInput(f"{name!r} holds text that is not UTF-8") from None
    if array.dtype.kind == "f" and dtype.kind not in "biu":
        # Rounding to the input's own width is what any client would do with these values.
        with np.errstate(over="ignore"):
            rounded = array.astype(dtype)
        if (large := array[np.isinf(rounded) & np.isfinite(array)]).size:
            raise InvalidInput(f"{name!r} holds {large[0]}, which is too large for {spec.datatype}")
        array = rounded
    array = coerce(name, array, spec.datatype)
    # Minus infinity passes: additive attention masks hold it.
    if dtype.kind not in "biu" and (wrong := np.isnan(array) | (array == np.inf)).any():
        place = [int(index) for index in np.unravel_index(wrong.argmax(), array.shape)]
        raise InvalidInput(f"{name!r} holds {'NaN' if np.isnan(array[*place]) else 'infinity'} at {place}")
    return array


def _fits(shape: tuple[int, ...], wanted: tuple[int | str | None, ...] | None) -> bool:
    return wanted is None or (
        len(shape) == len(wanted)
        and all(size == dim for size, dim in zip(shape, wanted, strict=True) if isinstance(dim, int))
    )


def _takes(spec: TensorSpec) -> str:
    return f"[{', '.join('?' if dim is None else str(dim) for dim in spec.shape or ())}]"


def _stacked(array: Array, spec: TensorSpec) -> Array:
    """The array as a stack of whole requests: its shape is (count, *a shape that the input takes)."""
    wanted = spec.shape
    if _fits(array.shape, wanted):
        return array[np.newaxis]
    assert wanted is not None
    if array.ndim and _fits(array.shape[1:], wanted):
        return array
    for rows in (array, array[np.newaxis], array[..., np.newaxis]) if wanted else ():
        if rows.ndim and _fits(rows.shape[1:], wanted[1:]):
            batch = wanted[0]
            if not isinstance(batch, int):
                return rows[np.newaxis]
            # A fixed batch size: rows that do not fill a batch are dropped, or repeated if they are all.
            count = max(len(rows) // max(batch, 1), 1)
            return np.resize(rows, (count, batch, *rows.shape[1:]))
    raise InvalidInput(f"{spec.name!r} has the shape {list(array.shape)}, but the model takes {_takes(spec)}")


def _requests(arrays: Tensors, signature: Signature, shapes: Shapes) -> tuple[int, list[Tensors]]:
    """How many requests the arrays hold, and up to MAX_FEEDS of them."""
    specs = {spec.name: spec for spec in signature.inputs if spec.name in arrays}
    for name, array in arrays.items():
        if array.ndim and not len(array):
            raise InvalidInput(f"{name!r} has no rows")
    stacks = {name: _stacked(array, specs[name]) for name, array in arrays.items()}
    _check_named_sizes(stacks, specs)
    stacks |= _single_rows(stacks, specs, shapes)
    for name, stack in stacks.items():
        if (limits := shapes.get(name)) and not (
            stack.ndim - 1 == len(limits.min)
            and all(a <= b <= c for a, b, c in zip(limits.min, stack.shape[1:], limits.max, strict=True))
        ):
            raise InvalidInput(
                f"{name!r} has the shape {list(stack.shape[1:])}, outside its --shape range "
                f"{list(limits.min)} to {list(limits.max)}"
            )
    counts = {name: len(stack) for name, stack in stacks.items()}
    count = max(counts.values(), default=1)
    # An input given once, such as a scalar setting, goes with every request.
    if set(counts.values()) - {1, count}:
        raise InvalidInput(f"the arrays disagree on the number of samples: {counts}")
    return count, [
        {name: np.asarray(stack[index % len(stack), ...], order="C") for name, stack in stacks.items()}
        for index in _spread(count)
    ]


def _check_named_sizes(stacks: Tensors, specs: dict[str, TensorSpec]) -> None:
    """Exporters reuse a name for sizes that need not agree, so this holds only axis 0 to it."""
    first: dict[str, tuple[str, int]] = {}
    for name, stack in stacks.items():
        if (shape := specs[name].shape) and isinstance(shape[0], str):
            other, rows = first.setdefault(shape[0], (name, stack.shape[1]))
            if rows != stack.shape[1]:
                raise InvalidInput(f"{other!r} has {rows} rows, but {name!r} has {stack.shape[1]}")


def _single_rows(stacks: Tensors, specs: dict[str, TensorSpec], shapes: Shapes) -> Tensors:
    """Cuts the inputs whose axis 0 is free into their smallest requests, if that axis counts samples."""
    free = {
        name: stack
        for name, stack in stacks.items()
        if stack.ndim > 1 and not isinstance((specs[name].shape or (None,))[0], int)
    }
    leading = {(specs[name].shape or (None,))[0] for name in free} - {None}
    if leading.intersection(dim for spec in specs.values() for dim in (spec.shape or ())[1:]):
        return {}  # such as a matrix of [nodes, nodes]
    layouts = {stack.shape[:2] for stack in free.values()}
    if len(layouts) != 1:
        return {}  # such as [nodes, 8] with [edges, 2]
    [(count, rows)] = layouts
    step = max([1, *(shapes[name].min[0] for name in free if name in shapes)])
    if rows < step or (count > 1 and any(len(stacks[name]) > 1 for name in stacks.keys() - free.keys())):
        return {}
    return {
        name: stack[:, : rows - rows % step].reshape(count * (rows // step), step, *stack.shape[2:])
        for name, stack in free.items()
    }
