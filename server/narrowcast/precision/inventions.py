"""Made-up values for one input. An input's type, shape and name hint at what real ones look like."""

import re
from dataclasses import dataclass

import numpy as np

from narrowcast.tensors import Array, TensorSpec
from narrowcast_client.codec import DTYPES

_WORDS = (
    "the a of and to in is was it for on with as at by not this that good bad very film book day water "
    "red green blue small large one two three 42 2024 Paris London café naïve"
)
_UNBOUNDED = (0, 99)


@dataclass(frozen=True)
class Setting:
    """What the inputs of one request share."""

    rng: np.random.Generator
    filled: float  # the share of each sequence that is not padding
    length: int  # the size of the free axes
    cautious: bool  # small positive floats and the smallest integers, for models that take nothing else


def invent(
    spec: TensorSpec, shape: tuple[int, ...], valid: tuple[int, int] | None, setting: Setting
) -> Array:
    """`valid` is the range of an integer input that indexes a table."""
    dtype, rng, name = DTYPES[spec.datatype], setting.rng, spec.name.lower()
    values: Array
    if spec.datatype == "BYTES":
        texts = [
            " ".join(rng.choice(_WORDS.split(), rng.integers(1, 6))) for _ in range(np.prod(shape, dtype=int))
        ]
        return np.array(texts, object).reshape(shape)
    if "mask" in name and shape:
        values = np.broadcast_to(np.arange(shape[-1]) < max(1, round(setting.filled * shape[-1])), shape)
    elif spec.datatype == "BOOL":
        values = np.zeros(shape) if setting.cautious else rng.integers(0, 2, shape)
    elif dtype.kind in "iu":
        values = _integers(name, shape, dtype == np.uint8, valid, setting)
    elif setting.cautious:
        values = rng.uniform(0.05, 1, shape)
    elif len(shape) == 4 and shape[1] <= 4 < min(shape[2:]):
        values = _image(shape, rng)
    elif len(shape) == 4 and shape[3] <= 4 < min(shape[1:3]):
        values = _image((shape[0], shape[3], *shape[1:3]), rng).transpose(0, 2, 3, 1)
    else:
        values = rng.standard_normal(shape)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        low, high = valid or (limits.min, limits.max)
        values = np.clip(np.asarray(values, np.int64), max(low, limits.min), min(high, limits.max, 2**62))
    return np.array(values, dtype, order="C")


def _integers(
    name: str, shape: tuple[int, ...], is_byte: bool, valid: tuple[int, int] | None, setting: Setting
) -> Array:
    rng = setting.rng
    places = np.broadcast_to(np.arange(shape[-1]), shape) if shape else np.zeros(shape)
    if re.search("position|(^|_)pos(_|$)", name):
        return places
    if re.search("(token_?type|segment)", name) and shape:
        second_half = rng.random() < 0.5 and not setting.cautious
        return (places >= shape[-1] // 2) * second_half
    if re.search("length|(^|_)lens?(_|$)", name) and len(shape) <= 1:
        return np.full(shape, max(1, round(setting.filled * setting.length)))
    if setting.cautious:
        return np.ones(shape)
    low, high = valid or ((0, 255) if is_byte else _UNBOUNDED)
    if valid is None and np.prod(shape) <= 1:
        low, high = 1, 8  # often a count of steps or of results
    return rng.integers(low, high, shape, endpoint=True)


def _image(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Like a normalised photograph: most of the contrast is coarse, and the channels move together."""
    *_, height, width = shape
    picture = np.zeros(shape, np.float32)
    for cell in (1, 4, 16, 64):
        grid = (-(-height // cell), -(-width // cell))
        patches = rng.standard_normal((shape[0], 1, *grid), np.float32)
        patches = patches + 0.4 * rng.standard_normal((*shape[:2], *grid), np.float32)
        picture += cell**0.4 * patches.repeat(cell, 2).repeat(cell, 3)[..., :height, :width]
    scaled: Array = picture * (rng.uniform(0.7, 1.3) / (picture.std() or 1.0))
    return np.clip(scaled, -2.6, 2.6)
