"""One HTTP request and its reply, as a handler sees them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import orjson

from narrowcast.api.budget import Hold, check_size
from narrowcast.api.calls import Caller
from narrowcast.api.http import compression
from narrowcast.api.http.body import Body
from narrowcast.api.http.compression import Part

JSON = (b"content-type", b"application/json")


@dataclass(slots=True)
class Call:
    path: Mapping[str, str]  # the route's parameters
    headers: Mapping[bytes, bytes]
    caller: Caller
    chunks: list[bytes]
    hold: Hold
    limit: int  # on the size of a message

    def take_body(self) -> Body:
        chunks, self.chunks = self.chunks, []
        coding = self.headers.get(b"content-encoding", b"").lower()
        if coding in (b"", b"identity"):
            return Body(chunks)
        pieces, size = [], 0
        for piece in compression.expand(coding, chunks):
            check_size("the decompressed request", size := size + len(piece), self.limit)
            self.hold.add(len(piece))
            pieces.append(piece)
        return Body(pieces)


@dataclass(slots=True)
class Reply:
    parts: Sequence[Part]
    status: int = 200
    headers: Sequence[tuple[bytes, bytes]] = (JSON,)


def json_reply(value: object, status: int = 200) -> Reply:
    return Reply([orjson.dumps(value)], status)
