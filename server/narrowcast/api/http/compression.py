"""The content codings gzip and deflate."""

import functools
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence

from narrowcast.errors import InvalidInput, Unsupported

Part = bytes | memoryview

_WINDOWS = {b"gzip": zlib.MAX_WBITS | 16, b"deflate": zlib.MAX_WBITS}
_STEP, _PROBE = 1 << 20, 16 << 10


class UnknownCoding(Unsupported):
    http_status = 415


def expand(coding: bytes, chunks: Iterable[bytes]) -> Iterator[bytes]:
    """In small pieces, so that the reader can stop at its limit."""
    name = coding.decode("latin-1")[:50]
    if coding not in _WINDOWS:
        raise UnknownCoding(f"narrowcast does not support the Content-Encoding {name!r}; use gzip or deflate")
    stream = zlib.decompressobj(_WINDOWS[coding])
    try:
        for chunk in chunks:
            while chunk:
                if stream.eof:  # gzip files may be joined
                    stream = zlib.decompressobj(_WINDOWS[coding])
                yield stream.decompress(chunk, _STEP)
                chunk = stream.unused_data if stream.eof else stream.unconsumed_tail
        yield stream.flush()
    except zlib.error as error:
        raise InvalidInput(f"the body is not valid {name}: {error}") from None
    if not stream.eof:
        raise InvalidInput(f"the body is not valid {name}: it ends early")


@functools.lru_cache(64)
def choose(accepted: bytes) -> bytes:
    """The coding that an Accept-Encoding header likes best, or none."""
    offers = re.findall(rb"([a-z*-]+)\s*(?:;\s*q=([01](?:\.\d*)?))?", accepted.lower())
    weights = {name: float(weight or 1) for name, weight in offers}
    best = max([*_WINDOWS, b"identity"], key=lambda name: weights.get(name, 0))
    return best if best in _WINDOWS and weights.get(best) else b""


def compress(coding: bytes, parts: Sequence[Part]) -> list[Part]:
    """Many clients accept gzip unasked, and dense floats barely shrink, so those are only wrapped."""
    sample = max(parts, key=len)[:_PROBE]
    dense = len(sample) == _PROBE and len(zlib.compress(sample, 1)) > 0.85 * _PROBE
    stream = zlib.compressobj(0 if dense else 1, wbits=_WINDOWS[coding])
    return [*map(stream.compress, parts), stream.flush()]
