"""Several messages of a stream in one of gRPC's, as the service narrowcast.Bulk takes and gives them."""

from collections.abc import Iterable

from narrowcast_client.framing import field_start
from narrowcast_client.protos.bulk_pb2 import Bundle

MAX_REQUESTS = 128
FULL_BYTES = 32 << 10  # past this, another message saves nothing


def bundle(messages: Iterable[bytes]) -> bytes:
    parts: list[bytes] = []
    for message in messages:
        parts += (field_start(Bundle.MESSAGES_FIELD_NUMBER, len(message)), message)
    return b"".join(parts)
